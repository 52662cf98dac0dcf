"""QilbeeDB's feed and checkpoints, and what restores do to them."""

from collections import Counter

from .support import V2, Caller, error

CONFLICT = (409, "journal_history_conflict")


def test_an_inactive_journal(api):
    assert api.changes().json()["page"]["active"] is False
    assert api.changes(route="changes/audit").json()["audit"]["links_checked"] == 0
    other = api.server.partition(agent_id="other")
    other.create()
    assert error(api.changes(after=other.cursor())) == CONFLICT
    assert api.diagnose(other.cursor())["witness_status"] == "history_incompatible"


def test_pages_stop_at_the_fence_and_echo_it(api):
    api.partition.write(10)
    at = api.partition.cursor
    page = api.changes(3, after=at(2), through=at(7)).json()["page"]
    assert [entry["cursor"] for entry in page["changes"]] == [at(3), at(4), at(5)]
    assert (page["next_cursor"], page["high_watermark"], page["complete"]) == (at(5), at(7), False)
    empty = api.changes(after=at(10)).json()["page"]
    assert (empty["changes"], empty["next_cursor"], empty["complete"]) == ([], at(10), True)
    audit = api.changes(route="changes/audit", after=at(2)).json()["audit"]
    assert (audit["links_checked"], audit["checked_after"], audit["checked_through"]) == (8, at(2), at(10))
    assert error(api.changes(after=at(3) | {"prefix_digest": "0" * 64})) == CONFLICT
    assert api.changes(after=at(3) | {"prefix_digest": "short"}).status == 400
    assert api.changes(after=at(3), through=at(2)).status == 400
    assert api.changes(257).status == 400


def test_records_older_than_a_huge_baseline_have_no_events(api):
    with api.partition.unjournaled():
        api.partition.write(3, "creates")
    assert api.partition.tip is None
    api.partition.activate(baseline=2**63)
    api.partition.create()
    assert [entry["cursor"]["sequence"] for entry in api.changes().json()["page"]["changes"]] == [2**63 + 1]
    assert api.post(f"{V2}/changes/activate").json()["baseline"]["sequence"] == 2**63
    assert len(api.partition.visible()) == 4


def test_commits_compare_and_set(api):
    api.partition.write(5)
    at = api.partition.cursor
    assert error(api.post(f"{V2}/checkpoints/read", consumer_id="c")) == (404, "checkpoint_not_found")
    first = api.commit(at(2), idempotency_key="first")
    stored = first.json()["receipt"]["checkpoint"]
    assert api.post(f"{V2}/checkpoints/read", consumer_id="c").json()["checkpoint"] == stored
    assert api.commit(at(3), expected_revision=1).status == 400
    assert error(api.commit(at(3) | {"version": 1})) == (409, "revision_conflict")
    assert api.commit(at(3) | {"version": 1}, stored).status == 400
    assert error(api.commit(at(3) | {"sequence": 1}, stored)) == CONFLICT
    assert error(api.commit(at(1), stored, idempotency_key="unused")) == (409, "checkpoint_regression")
    assert api.commit(at(2), stored, idempotency_key="unused").json()["receipt"]["checkpoint"]["revision"] == 2
    assert api.commit(at(2), idempotency_key="first").body == first.body
    assert error(api.commit(at(2), idempotency_key="first", consumer_id="d")) == (409, "idempotency_conflict")
    relations = [api.diagnose(at(sequence))["checkpoint_relative_to_witness"] for sequence in (1, 2, 3)]
    assert (relations, api.diagnose()["pending_positions"]) == (["after", "equal", "before"], 3)


def test_after_a_whole_restore_only_a_witness_shows_the_loss(api):
    record_id = api.partition.create()
    api.commit(api.partition.cursor())
    backup = api.server.backup()
    later_key = api.server.issue_key()
    for _ in range(2):
        api.partition.update(record_id)
        witness = api.partition.cursor()
        api.commit(witness, api.partition.checkpoint("c"))
        api.server.restore(backup)
        assert api.partition.tip == 1
    api.partition.update(record_id)  # the very same change, at the same moment
    diagnostics = api.diagnose(witness)
    assert diagnostics["checkpoint_status"] == "compatible"
    assert diagnostics["witness_status"] == "history_incompatible"
    assert diagnostics["high_watermark"] | {"prefix_digest": ""} == witness | {"prefix_digest": ""}
    assert error(api.changes(after=witness)) == CONFLICT
    api.key = later_key
    assert api.changes().status == 401


def test_a_partial_restore_breaks_the_checkpoint_until_it_is_recovered(api):
    api.partition.create()
    backup = api.server.backup()
    api.partition.create()
    api.commit(api.partition.cursor())
    api.server.restore(backup, keep_checkpoints=True)
    diagnostics = api.diagnose()
    stored, tip = diagnostics["checkpoint"], diagnostics["high_watermark"]
    assert diagnostics["checkpoint_status"] == "history_incompatible"
    assert error(api.post(f"{V2}/checkpoints/read", consumer_id="c")) == (500, "storage_inconsistency")
    assert error(api.commit(tip, stored)) == (500, "storage_inconsistency")
    assert error(api.recover(tip, stored | {"revision": 9})) == (409, "revision_conflict")
    assert error(api.recover(stored["cursor"], stored)) == CONFLICT
    recovery = api.recover(tip, stored).json()
    assert api.partition.recoveries("c") == [recovery["receipt"]]
    receipts = [api.post(f"{V2}/checkpoints/recoveries/read", consumer_id="c", revision=n) for n in range(3)]
    assert [reply.status for reply in receipts] == [400, 404, 200]
    assert receipts[2].json() == recovery
    assert api.diagnose()["checkpoint_status"] == "compatible"


def test_a_backup_from_before_the_journal_leads_to_a_new_one(api):
    backup = api.server.backup()
    api.partition.create()
    old = api.partition.cursor()
    api.server.restore(backup)
    assert api.diagnose()["active"] is False
    api.partition.create()
    assert api.partition.cursor()["generation"] != old["generation"]


def test_a_seed_replays_exactly_and_has_every_kind():
    callers = [Caller(seed) for seed in (1, 1, 2)]
    for caller in callers:
        caller.partition.write(120)
    first, same, other = [(caller.partition.cursor(), caller.partition.visible()) for caller in callers]
    assert first == same != other
    kinds = Counter(entry["change"]["kind"] for entry in callers[0].changes().json()["page"]["changes"])
    assert (len(kinds), kinds.total()) == (6, 120)
