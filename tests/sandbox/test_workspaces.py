"""The administrator's list of workspaces."""

import pytest

from .support import WORKSPACES, error


def listed(api, query=""):
    return api.send("GET", f"{WORKSPACES}?contract_version=1{query}")


def test_it_pages_through_the_tenants_partitions_that_hold_a_record(api):
    api.key = api.server.issue_admin_key()
    backup = api.server.backup()
    api.partition.delete(api.partition.create())
    api.server.partition(visibility="private", subject="ann").create()
    api.server.partition(tenant="other").create()
    api.server.partition(agent_id="idle").activate()
    first = listed(api, "&limit=1").json()["page"]
    last = listed(api, f"&limit=1&after_workspace_id={first['next_after_workspace_id']}").json()["page"]
    assert last["next_after_workspace_id"] is None
    ids = {found["private_subject_id"]: found["workspace_id"] for found in first["workspaces"] + last["workspaces"]}
    assert (set(ids), list(ids.values())) == ({None, "ann"}, sorted(ids.values()))
    assert ids[None] == "966ccaa8c78e546b482b0379a1f379c5cfb576592d2ca3c8697e253f7a7d976e"
    api.server.restore(backup)
    assert listed(api).json()["page"]["workspaces"] == []


@pytest.mark.parametrize("query", ["&limit=0", "&limit=101", "&limit=x", "&after_workspace_id=ab", "&other=1"])
def test_the_capability_is_checked_before_the_query_string(api, query):
    assert error(listed(api, query)) == (403, "forbidden")
    api.key = api.server.issue_admin_key()
    assert error(listed(api, query)) == (400, "invalid_request")


def test_it_needs_a_slot_and_its_key_reads_no_scope(api):
    api.key = api.server.issue_admin_key()
    api.server.limits.read_slots = 0
    assert error(listed(api)) == (503, "retrieval_busy")
    assert api.changes().status == 403
