"""The checks that QilbeeDB's routes share, and their order."""

import json

import pytest

from .support import BATCH, PAYLOAD, SCOPE, SHAPES, UNKNOWN_ID, V1, V2, error, headers_for


def test_public_routes_and_identity(api):
    assert api.send("GET", "/health", authorization="").json()["status"] == "healthy"
    assert set(SHAPES) <= set(api.send("GET", "/openapi.json", authorization="").json()["paths"])
    assert api.send("GET", "/api/v1/identity").json()["credential"]["spec"]["scope_policy"]
    api.key = api.server.issue_key(tenant="other", grants=[SCOPE])
    credential = api.send("GET", "/api/v1/identity").json()["credential"]
    assert (credential["tenant_id"], credential["spec"]["grants"]) == ("other", [SCOPE])
    profiles = api.server.handle("GET", f"{V1}/ranking-profiles", headers_for(api.key), b"")
    assert profiles.json()["execution_limits"] == {"max_concurrent_retrievals": 2}


def test_the_first_failing_check_wins(api):
    api.server.limits.read_slots = 0
    api.key = "wrong"
    body = {"contract_version": 9, "scope": SCOPE | {"agent_id": " "}, "record_ids": [], "x": "x" * 70_000}

    def outcome(method="POST", path=BATCH):
        return error(api.send(method, path, json.dumps(body).encode()))

    assert outcome("PUT", "/nowhere") == (404, "not_found")
    assert outcome("PUT") == (405, "method_not_allowed")
    assert outcome() == (401, "unauthorized")
    api.key = api.server.issue_key(grants=[SCOPE | {"mission_id": "m"}])
    assert outcome() == (413, "invalid_request")
    body["x"] = 1
    assert outcome() == (400, "invalid_request")
    del body["x"]
    assert outcome() == (400, "unsupported_contract_version")
    body["contract_version"] = 1
    assert outcome() == (400, "invalid_request")
    body["scope"] = SCOPE
    assert outcome() == (403, "forbidden")
    api.key = api.server.key
    assert outcome() == (503, "retrieval_busy")
    api.server.limits.read_slots = 1
    assert outcome() == (400, "invalid_request")


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"scope":"\xff"}', b"[" * 60_000])
def test_a_body_that_is_not_the_request_is_refused(api, body):
    assert error(api.send("POST", BATCH, body)) == (400, "invalid_request")


def test_a_wrong_version_on_a_v2_route_is_an_invalid_request(api):
    assert error(api.post(f"{V2}/changes/activate", contract_version=1)) == (400, "invalid_request")


def test_no_capability_implies_another(api):
    api.key = api.server.key
    assert api.post(f"{V2}/changes/activate").status == 403
    api.key = api.server.issue_key(capabilities=["memory_write"])
    record_id = api.command("create", record=PAYLOAD).json()["receipt"]["record_id"]
    assert api.derive((record_id, 1)).status == 403
    assert api.record("not-a-uuid").status == 403


def test_a_policy_allows_only_what_it_names(api):
    api.key = api.server.issue_key(policy={"agents": {"mode": "only", "ids": ["clerk"]}, "visibilities": ["shared"]})
    assert api.send("GET", "/api/v1/identity").json()["credential"]["spec"]["scope_policy"]["agents"]["ids"]
    changes = [{}, {"mission_id": "m"}, {"agent_id": "other"}, {"visibility": "private"}]
    statuses = [api.post(f"{V2}/changes", scope=SCOPE | change, query={"limit": 1}).status for change in changes]
    assert statuses == [200, 200, 403, 403]


def test_review_state_tells_hidden_from_unknown(api):
    def state(record_id):
        return api.post(f"{V1}/reviews/state", record_id=record_id)

    record_id = api.partition.create(valid_until_millis=0)
    api.partition.review(record_id, "rejected")
    seen = state(record_id).json()["state"]
    assert (seen["revision"], seen["review"]["disposition"], seen["expired"]) == (2, "rejected", True)
    api.partition.delete(record_id)
    seen = state(record_id).json()["state"]
    assert (seen["revision"], seen["deleted"], seen["expired"]) == (3, True, False)
    assert error(state(UNKNOWN_ID)) == (404, "review_not_found")


def test_revoked_and_expired_keys_stop_at_once(api):
    api.server.revoke_key(api.key)
    assert api.changes().status == 401
    api.key = api.server.issue_key(expires_at_millis=api.server.now_millis() + 1000)
    assert api.changes().status == 200
    api.clock.now += 1
    assert api.changes().status == 401


def test_partitions_are_apart_by_tenant_and_by_private_subject(api):
    private = SCOPE | {"visibility": "private"}
    api.partition.create()
    api.server.partition(visibility="private").create()

    def sees(scope, **identity):
        api.key = api.server.issue_key(**identity)
        return len(api.post(f"{V1}/query", scope=scope, filter={"limit": 5}).json()["page"]["records"])

    assert [sees(SCOPE, subject="other"), sees(private)] == [1, 1]
    assert [sees(SCOPE, tenant="other"), sees(private, subject="other")] == [0, 0]


def test_an_older_build_answers_a_batch_read_with_405(api):
    del api.server.routes[BATCH]
    assert api.batch([UNKNOWN_ID]).status == 405
    assert BATCH not in api.send("GET", "/openapi.json").json()["paths"]
