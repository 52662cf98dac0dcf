"""What one event or one second read does to one row, case by case."""

import json
from typing import NamedTuple
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from consumer.errors import Halt, Refetch
from consumer.model import Change, Record, StoredMark, StoredNote, StoredRow
from consumer.sources.qilbeedb.settle import Page, Read, Unsettled, decode, settle
from consumer.sources.qilbeedb.wire import Position
from tests.engine.test_decisions import cursor

KEY, NOW = "r", 1000
EVENT_AT, READ_AFTER, HORIZON = 10, 12, 15  # the event, and the tips diagnosed before and after its read
NO_READ = object()


def record(revision, text="a", until=None, sources=()):
    body = json.dumps({"revision": revision, "text": text})
    return Record(KEY, revision, body, valid_until_millis=until, sources=sources)


def note(alive, revision, before=5, evaluated_at=NOW):
    """Of an earlier read. By default that was made before the event."""
    return Unsettled(alive, revision, before, before + 1, evaluated_at)


def fresh(alive, revision):
    """The note that this case's read leaves."""
    return Unsettled(alive, revision, READ_AFTER, HORIZON, NOW)


class Mirror:
    """The `Lookup` of one row."""

    def __init__(self, row, note, mark=None, provenance=None):
        self.row, self.note, self.mark, self.provenance = row, note, mark, provenance

    def held(self, ids):
        return {KEY: StoredRow(self.row.revision, self.row.valid_until_millis)} if self.row and KEY in ids else {}

    def marks(self, ids):
        return {KEY: StoredMark(self.mark, self.provenance)} if self.mark and KEY in ids else {}

    def texts(self, ids):
        return {KEY: self.row.json} if self.row and KEY in ids else {}

    def notes(self, ids):
        return {KEY: StoredNote(0, self.note.note.text, "c 1 1 1 abcd")} if self.note and KEY in ids else {}


def reads(read):
    return {} if read is NO_READ else {KEY: Read(READ_AFTER, {KEY: read}, NOW)}


def event(kind, revision, read=NO_READ):
    change = Change("e", kind, KEY, revision, 0)
    return Page(None, [change], {KEY: (EVENT_AT, change)}, reads=reads(read), horizon=cursor(HORIZON))


def recheck(asked_for, read):
    return Page(rechecks={KEY: asked_for}, reads=reads(read), horizon=cursor(HORIZON))


class Case(NamedTuple):
    row: Record | None
    note: Unsettled | None
    page: Page
    effect: object  # "put", a removal's reason, None, or the error
    note_after: Unsettled | None = None


AHEAD, NULL = note(True, 3, before=EVENT_AT), note(False, 2, before=EVENT_AT)
LIVE_2, NULL_2 = note(True, 2), note(False, 2)

CASES = {
    "a deletion needs no read, and ends a note": Case(record(2), LIVE_2, event("deleted", 3), "deleted"),
    "a settled row at the event's revision stays": Case(record(2), None, event("updated", 2, record(1)), None),
    "a settled row past the event stays": Case(record(3), None, event("updated", 2), None),
    # An earlier read covers the event.
    "its own event settles a read": Case(record(3), AHEAD, event("updated", 3), None),
    "an older event does not": Case(record(3), AHEAD, event("updated", 2), None, AHEAD),
    "nor does one diagnosed after the read": Case(record(2), LIVE_2, event("updated", 2), None, LIVE_2),
    "a review does not explain a null": Case(None, NULL, event("reviewed", 3), None, note(False, 3, EVENT_AT)),
    "a settled row cannot be behind a covered event": Case(record(1), None, event("updated", 2), Refetch),
    "a covered event of a row that is gone": Case(None, None, event("updated", 2), None),
    # The event has a read.
    "a new record is settled by its event": Case(None, None, event("created", 1, record(1)), "put"),
    "so is an update": Case(record(1), None, event("updated", 2, record(2)), "put"),
    "an explained read ends an older note": Case(record(2), LIVE_2, event("updated", 3, record(3)), "put"),
    "a read ahead of its event is unsettled": Case(None, None, event("created", 1, record(2)), "put", fresh(True, 2)),
    "a read is applied though an earlier one covers its event": Case(
        record(3), AHEAD, event("updated", 2, record(4)), "put", fresh(True, 4)
    ),
    "or though the row is past its event": Case(record(3), None, event("updated", 2, record(4)), "put", fresh(True, 4)),
    "a null for an event is unsettled though the row has expired": Case(
        record(3, until=NOW), None, event("updated", 2, None), "expired", fresh(False, 3)
    ),
    "a read behind its event is discarded": Case(record(1), None, event("updated", 3, record(2)), Refetch),
    "a null is unsettled": Case(record(1), None, event("reviewed", 2, None), "hidden", fresh(False, 2)),
    "so is a new record's": Case(None, None, event("created", 1, None), "hidden", fresh(False, 1)),
    "expiry does not explain a newer revision's null": Case(
        record(1, until=NOW), None, event("updated", 2, None), "expired", fresh(False, 2)
    ),
    "a second null removes nothing": Case(None, NULL_2, event("reviewed", 3, None), None, fresh(False, 3)),
    "a later revision may follow a null": Case(None, NULL_2, event("reviewed", 3, record(3)), "put"),
    # An event of an unknown kind.
    "it may rewrite a revision": Case(record(2), None, event("novel", 2, record(2, "b")), "put"),
    "it may lower a settled row": Case(record(3), None, event("novel", 2, record(2)), "put"),
    "it may not lower an unsettled one": Case(record(3), note(True, 3), event("novel", 2, record(2)), Halt),
    # A second read, or a read for expiry.
    "the same record settles": Case(record(2), LIVE_2, recheck(LIVE_2, record(2)), None),
    "a null again settles": Case(None, NULL_2, recheck(NULL_2, None), None),
    "but not a note that it was not made for": Case(record(2), LIVE_2, recheck(None, record(2)), None, fresh(True, 2)),
    "a later revision is a new read": Case(record(2), LIVE_2, recheck(LIVE_2, record(3)), "put", fresh(True, 3)),
    "so is a null": Case(record(2), LIVE_2, recheck(LIVE_2, None), "hidden", fresh(False, 2)),
    "a lower revision halts": Case(record(2), LIVE_2, recheck(LIVE_2, record(1)), Halt),
    "other content at one revision halts": Case(record(2), LIVE_2, recheck(LIVE_2, record(2, "b")), Halt),
    "a return from a null halts": Case(None, NULL_2, recheck(NULL_2, record(2)), Halt),
    "unless it had expired": Case(None, NULL_2, recheck(NULL_2, record(2, until=NOW)), "put", fresh(True, 2)),
    "or is derived, and the server's clock stepped back": Case(
        None, note(False, 2, 5, NOW + 1), recheck(None, record(2, sources=[("s", 1)])), "put", fresh(True, 2)
    ),
    "expiry explains a settled row's null": Case(record(2, until=NOW), None, recheck(None, None), "expired"),
    "not before its time": Case(record(2, until=NOW + 1), None, recheck(None, None), "hidden", fresh(False, 2)),
    "a row that has not expired stays settled": Case(record(2), None, recheck(None, record(2)), None),
    "a row deleted meanwhile stays deleted": Case(None, None, recheck(LIVE_2, record(2)), None),
}


def applied(mirror, *pages):
    step = settle(pages, Position(cursor(EVENT_AT), cursor(HORIZON)), mirror)
    if KEY in step.notes:
        mirror.note = step.notes[KEY] and decode(step.notes[KEY].text)
    return ["put" for _ in step.puts] + [removal.reason for removal in step.removals]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_one_row(case):
    mirror = Mirror(case.row, case.note)
    if isinstance(case.effect, type):
        with pytest.raises(case.effect):
            applied(mirror, case.page)
    else:
        assert applied(mirror, case.page) == ([case.effect] if case.effect else [])
        assert mirror.note == case.note_after


def test_losing_a_read_that_is_not_yet_stored_is_no_halt():
    with pytest.raises(Refetch, match="went back"):
        applied(Mirror(None, None), event("created", 1, record(3)), recheck(None, record(2)))


@pytest.mark.parametrize("page", [event("created", 1, record(1)), event("updated", 5, record(6))])
def test_a_record_that_we_saw_deleted_is_never_put(page):
    for mirror, before in ((Mirror(None, None, "deleted"), []), (Mirror(record(1), None), [event("deleted", 2)])):
        with pytest.raises(Halt, match="was deleted") as raised:
            applied(mirror, *before, page)
        assert raised.value.needs_reconcile
    assert applied(Mirror(None, None, "hidden"), page) == ["put"]
    assert applied(Mirror(record(0), None, "deleted"), page) == ["put"]  # a mark counts only while there is no row


def test_after_a_lost_delete_a_record_may_be_changed_but_not_created_again():
    def after(provenance, *page):
        return applied(Mirror(None, None, "deleted", provenance), event(*page))

    assert after("s 0 5 0 ", "updated", 5, record(5)) == ["put"]
    for provenance, kind in (("d 2 5 0 abcd 9", "updated"), ("s 0 5 0 ", "created")):
        with pytest.raises(Halt, match="was deleted"):
            after(provenance, kind, 5, record(5))


def test_a_null_does_not_replace_the_mark_of_a_deletion():
    assert applied(Mirror(None, None, "deleted"), event("created", 1, None)) == []


def test_the_last_word_on_a_row_is_the_only_one_written():
    assert applied(Mirror(None, None), event("created", 1, record(1)), event("deleted", 2)) == ["deleted"]
    assert applied(Mirror(record(1), None), event("reviewed", 2, None), recheck(None, record(3))) == ["put"]


def test_the_stored_texts_of_a_step_are_fetched_together():
    """A long backlog reads many records a second time, and a query for each would slow the writer."""
    reads_again = {f"r{number}": replace(record(2), record_id=f"r{number}") for number in range(50)}
    mirror = Mock(notes=lambda ids: {}, marks=lambda ids: {}, held=lambda ids: dict.fromkeys(ids, StoredRow(2, None)))
    mirror.texts.side_effect = lambda ids: dict.fromkeys(ids, record(2).json)
    read = Read(READ_AFTER, reads_again, NOW)
    page = Page(rechecks=dict.fromkeys(reads_again), reads=dict.fromkeys(reads_again, read), horizon=cursor(HORIZON))
    assert applied(mirror, page) == [] and mirror.texts.call_count == 1
