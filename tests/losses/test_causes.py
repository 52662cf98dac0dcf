"""The cause of one difference. The fork lies after position 10 and at 14 or before; the feed is read from 8."""

import json

import pytest
from msgspec.structs import replace

from consumer.losses import Kept
from consumer.model import Change
from consumer.sources.qilbeedb import causes, provenance, wire
from consumer.sources.qilbeedb.causes import Surviving
from consumer.sources.qilbeedb.surviving import Fork, ServerEvent


def cursor(sequence):
    return wire.Cursor(2, "journal", "generation", sequence, "0" * 64)


FORK = Fork(cursor(8), False, cursor(10), 14, 20, restored=True)
WHOLE = replace(FORK, start=cursor(0), whole=True)
INTACT = Fork(cursor(20), False, cursor(20), 21, 20, restored=False)
SCAN = provenance.scanned(20)


def record(revision, text="ours", expiry=None, created=100, **more):
    payload = {"episode_type": "Error", "content": {"primary": text}, "event_time_millis": 0, "tags": []}
    times = {"created_at_millis": created, "modified_at_millis": 500}
    whole = {"record_id": "x", "revision": revision, "payload": payload | {"valid_until_millis": expiry}}
    return wire.parse(json.dumps(whole | times | more))


def event(position, kind, revision, digest="bbbb", at=900):
    return ServerEvent(position, kind, revision, digest, at)


def seen(revision, listed, events):
    own = next((it for it in events if it.revision == revision), None)
    return Surviving(listed, events[-1] if events else None, own, now_millis=1000, first_at_millis=50)


APPROVED = {"review": {"disposition": "approved", "evidence_ref": "ticket"}}
DERIVED = {"derivation": {"sources": [{"record_id": "y", "revision": 1}]}}
UPDATE, REVIEW = "u 2 15 3 aaaa", "r 3 16 3 aaaa 500"
ROWS = {
    "a create": (record(1), "c 1 15 15 aaaa", None, [], FORK, "lost_create"),
    "a create that was then updated": (record(2), "u 2 16 15 aaaa", None, [], FORK, "lost_create"),
    "an update that ended an expiry": (record(2), UPDATE, None, [], FORK, "lost_update"),
    "an update": (record(2), UPDATE, record(1), [], FORK, "lost_update"),
    "a review": (record(3, **APPROVED), f"{REVIEW} 5", record(2), [], FORK, "lost_review"),
    "an update, then a review": (record(3, **APPROVED), f"{REVIEW} 15", record(1, "old"), [], FORK, "lost_update"),
    "a review that lifted a rejection": (record(3, **APPROVED), f"{REVIEW} 3", None, [], FORK, "lost_review"),
    "the same, after an update": (record(3, **APPROVED), f"{REVIEW} 15", None, [], FORK, "lost_update"),
    "another r2 in the same place": (record(2), UPDATE, record(2, "new"), [event(15, "u", 2)], FORK, "conflict"),
    "another r2, then r3": (record(2), UPDATE, record(3), [event(11, "u", 2), event(12, "u", 3)], FORK, "conflict"),
    "a later write, in the bounds": (record(9), "u 9 19 3 aaaa", record(2), [event(11, "u", 2)], FORK, "conflict"),
    "earlier by the clock": (record(9), "u 9 19 3 aaaa", record(2), [event(11, "u", 2, at=400)], FORK, "unknown"),
    "a shared one": (record(9), "u 9 19 3 aaaa", record(2), [event(10, "u", 2)], FORK, "lost_update"),
    "a clock set back": (record(9), "u 9 19 3 aaaa", record(2), [event(14, "u", 2, at=400)], FORK, "conflict"),
    "digits that agree by chance": (record(2), UPDATE, record(2, "n"), [event(15, "u", 2, "aaaa")], FORK, "conflict"),
    "applied by this reconcile, then changed": (
        record(2),
        UPDATE,
        record(3),
        [event(15, "u", 2, "aaaa", at=500), event(16, "u", 3)],
        FORK,
        None,
    ),
    "an unknown kind of change": (record(2), UPDATE, record(1), [event(15, "o", 1)], FORK, "unknown"),
    "lost, then deleted": (record(2), UPDATE, None, [event(15, "d", 2)], FORK, None),
    "changed while halted": (record(1), "c 1 3 3 aaaa", record(2), [event(15, "u", 2)], FORK, None),
    "rejected while halted": (
        record(1),
        "c 1 9 9 aaaa",
        None,
        [event(9, "c", 1, "aaaa"), event(15, "r", 2)],
        FORK,
        None,
    ),
    "expired while halted": (record(1, expiry=999), "c 1 3 3 aaaa", None, [], FORK, None),
    "its source changed": (record(1, **DERIVED), "c 1 3 3 aaaa", None, [], FORK, None),
    "gone with no event": (record(1, expiry=1001), "c 1 3 3 aaaa", None, [], FORK, "unknown"),
    "the mirror was restored": (record(2), UPDATE, record(3), [event(21, "u", 3)], INTACT, None),
    "a hidden restore": (record(2), SCAN, record(2, "new"), [], INTACT, "unknown"),
    "a scanned create": (record(2), SCAN, None, [], WHOLE, "lost_create"),
    "a scanned row older than the journal": (record(2, created=49), SCAN, None, [], WHOLE, "unknown"),
    "a scanned update": (record(2), SCAN, record(1), [event(3, "c", 1)], WHOLE, "lost_update"),
    "a scanned row that survived": (record(2), SCAN, record(3), [event(9, "u", 2), event(15, "u", 3)], WHOLE, None),
    "or may have": (record(2), SCAN, record(3), [event(11, "u", 2, at=500), event(15, "u", 3)], WHOLE, "unknown"),
    "read ahead of its event": (record(2), "c 1 3 3 aaaa", record(2, "new"), [event(14, "u", 2)], FORK, "conflict"),
    "no provenance, but the feed decides": (record(1), None, record(2), [event(15, "u", 2)], FORK, None),
    "no provenance": (record(2), None, None, [], FORK, "unknown"),
}
DELETE = "d 2 15 3 aaaa 500"
ENDS = {
    "a delete": ("deleted", DELETE, "lost_delete"),
    "a delete that only a reconcile saw": ("reconciled", DELETE, "lost_delete"),
    "a rejection": ("hidden", "r 2 15 3 aaaa 500 3", "lost_review"),
    "an update that made it expire": ("expired", UPDATE, "lost_update"),
    "the same, and then a review": ("expired", "r 3 16 3 aaaa 500 15", "lost_update"),
    "its source's change": ("source_changed", "r 2 15 3 aaaa 500 3", None),
    "a record that was never visible": ("hidden", "c 1 15 15 aaaa", None),
}
AFTER_A_DELETE = {
    "no event": (None, "lost_delete"),
    "its creation": (event(12, "c", 1), "lost_delete"),
    "a shared update": (event(10, "u", 2), "lost_delete"),
    "an update that led up to the delete": (event(12, "u", 2, at=400), "lost_delete"),
    "a later update whose digits agree by chance": (event(12, "u", 2), "conflict"),
    "another update, earlier by the clock": (event(12, "u", 2, "cccc", at=400), "unknown"),
}


@pytest.mark.parametrize("case", ROWS)
def test_a_row(case):
    ours, known, listed, events, fork, cause = ROWS[case]
    assert causes.of_row(ours, provenance.decode(known), seen(ours.revision, listed, events), fork) == cause


@pytest.mark.parametrize("case", ENDS)
def test_what_ended_a_record(case):
    reason, known, cause = ENDS[case]
    assert causes.end_of(reason, provenance.decode(known)) == cause


@pytest.mark.parametrize("case", AFTER_A_DELETE)
def test_whether_a_lost_delete_stands(case):
    last, cause = AFTER_A_DELETE[case]
    end = Kept("x", "added", "lost_delete", None, 3, 500, provenance="d 3 15 3 aaaabbbb 500")
    assert causes.of_end(end, last, FORK.shared.sequence, [end]) == cause


def test_provenance_remembers_a_records_birth_and_its_last_events():
    kinds = ["created", "updated", "embedding_attached", "updated", "reviewed", "reviewed"]
    changes = [
        Change(str(n) * 64, kind, "x", r, 70) for n, (kind, r) in enumerate(zip(kinds, [1, 2, 2, 3, 4, 5], strict=True))
    ]
    noted = {}
    provenance.note_events([*changes, Change("f" * 64, "updated", "old", 7, 70)], 107, {"old": ""}, noted)
    assert provenance.decode(noted["x"]) == ("r", 5, 106, 101, "55554444333311110000", 70, 104)
    assert provenance.decode(noted["old"]).born == provenance.UNKNOWN
