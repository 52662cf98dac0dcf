"""Decides what confirmed pages do to the mirror, and which reads must be made again.

A proxy can hide a restore between a read and its diagnose. So a read is settled only by an event that
explains it and was diagnosed before it, or by a second read that agrees.
"""

from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from consumer.errors import ConsumerError, Halt, Refetch
from consumer.model import Change, Record, Removal, RemovalReason, Step, same_content
from consumer.ports import Lookup
from consumer.reasons import Reason
from consumer.sources.qilbeedb.evidence import LEAVES_RECORD_ALONE, note_events
from consumer.sources.qilbeedb.reads import Call, Page
from consumer.sources.qilbeedb.unsettled import Unsettled, from_notes
from consumer.sources.qilbeedb.wire import Entry, Position

CREATING = frozenset({"created", "derived"})
REVISING = frozenset({"updated", "reviewed"})
KNOWN = CREATING | REVISING


def page_of(entries: Sequence[Entry]) -> Page:
    """Keeps only what is needed later, since many pages are held at once."""
    changes = [
        Change(e.cursor.prefix_digest, c.kind, c.record_id, c.record_revision, c.committed_at_millis)
        for e in entries
        for c in [e.change]
    ]
    numbered = enumerate(changes, entries[0].cursor.sequence)
    events = {change.record_id: (at, change) for at, change in numbered if change.kind != LEAVES_RECORD_ALONE}
    revised = {key for key, (_, change) in events.items() if change.kind not in CREATING}
    return Page(entries[-1].cursor, changes, events, revised)


def settle(pages: Sequence[Page], position: Position, mirror: Lookup) -> Step:
    """What the transaction must write."""
    settling = Settling(mirror, pages)
    for page in pages:
        settling.page(page)
    notes, stored = settling.notes, settling.stored_notes
    changed = {key: read.note for key, read in notes.items() if read is not stored.get(key)}
    return Step(
        witness=position.witness,
        puts=list(settling.puts.values()),
        removals=list(settling.removals.values()),
        changes=list(chain.from_iterable(page.changes for page in pages)),
        evidence=settling.evidence,
        at_millis=max((it.answer.evaluated_at_millis for page in pages for it in page.calls if it.answer), default=0),
        notes=dict.fromkeys(stored.keys() - notes.keys()) | changed,
    )


class Settling:
    """Works out the puts, removals and notes of some pages, in order. Reads of one id come in time order."""

    def __init__(self, mirror: Lookup, pages: Sequence[Page]) -> None:
        self._mirror = mirror
        read = set[str]().union(*(page.reads for page in pages))
        older = set[str]().union(*(page.revised or page.rechecks for page in pages))
        noted = mirror.notes(older)  # no note or mark precedes a creation
        # For the events that an unsettled read already shows, its note says all that the row would.
        shown = {key for key, note in noted.items() if note.text and note.evidence} - read
        self._stored = mirror.held(read | (older - shown))
        noted |= mirror.notes(self._stored.keys() - older)  # a scan's rows, whose creation is still to come
        self.stored_notes = from_notes(noted)
        traces = noted | mirror.marks(older.difference(self._stored, shown)) | self._stored
        self._stored_evidence = {key: trace.evidence or "" for key, trace in traces.items()}
        self._revisions = {key: note.revision for key in shown if (note := self.stored_notes[key]).alive}
        self._revisions |= {key: row.revision for key, row in self._stored.items()}
        self.evidence: dict[str, str] = {}
        self.notes = dict(self.stored_notes)
        self.puts: dict[str, Record] = {}
        self.removals: dict[str, Removal] = {}
        self._horizon = 0

    def page(self, page: Page) -> None:
        self._horizon = page.horizon.sequence if page.horizon else 0
        if page.end:
            note_events(page.changes, page.end.sequence, self._stored_evidence, self.evidence)
        for key, (at, change) in page.events.items():
            self._event(at, change, page.reads.get(key))
        for key, note in page.rechecks.items():
            self._recheck(key, note, page.reads[key])

    def _event(self, at: int, change: Change, call: Call | None) -> None:
        key, known = change.record_id, change.kind in KNOWN
        note = self.notes.get(key)
        if change.kind == "deleted":
            self._deleted(key)
        elif known and not note and self._revisions.get(key, -1) >= change.revision:
            pass  # a settled row already has this revision or a later one
        elif call is None or call.answer is None or (known and note and note.before >= at):
            self._event_after_read(at, change)
        else:
            self._event_with_read(at, change, call, call.answer.records[key])

    def _deleted(self, key: str) -> None:
        """Deletion is final, so the event alone is enough."""
        self._remove(key, "deleted")
        self.notes.pop(key, None)

    def _event_after_read(self, at: int, change: Change) -> None:
        """A read that is already applied shows the state at or after this event, which may now settle it."""
        key, note = change.record_id, self.notes.get(change.record_id)
        if note is None:
            if key in self._revisions:
                raise older_than_event(key, at)
        elif not note.alive:
            # A review's event does not say whether it rejects, so it cannot explain a null.
            self.notes[key] = replace(note, revision=max(note.revision, change.revision))
        elif note.revision == change.revision and note.before >= at:
            del self.notes[key]

    def _event_with_read(self, at: int, change: Change, call: Call, record: Record | None) -> None:
        """The read is settled only if it shows the event's own revision."""
        key = change.record_id
        if record and record.revision < change.revision:
            raise older_than_event(key, at)
        explained = record is not None and record.revision == change.revision
        if record and explained and key not in self._revisions and key not in self.notes:  # the common case
            self._put(record)
            return
        self._take(key, call, change.revision, unknown_kind=change.kind not in KNOWN)
        if explained:
            self.notes.pop(key, None)

    def _recheck(self, key: str, asked_for: Unsettled | None, call: Call) -> None:
        """A second read settles the note that it was made for, if the two agree."""
        note = self.notes.get(key)
        if note or key in self._revisions:
            agrees = self._take(key, call, 0)
            if key in self.puts and key not in self._stored and self._stored_evidence.get(key):
                self.evidence.setdefault(key, self._stored_evidence[key])  # its mark's
            if agrees and note == asked_for:
                self.notes.pop(key, None)

    def _take(self, key: str, call: Call, event_revision: int, *, unknown_kind: bool = False) -> bool:
        """Applies a read as unsettled, and says whether it agrees with the read before it."""
        if call.answer is None or call.before is None:
            raise RuntimeError("A page was confirmed before its reads were answered.")
        record, note = call.answer.records[key], self.notes.get(key)
        last = note.revision if note else self._revisions.get(key, 0)
        revision = record.revision if record else max(event_revision, last)
        read = Unsettled(record is not None, revision, call.before, self._horizon, call.answer.evaluated_at_millis)
        if record is None:
            return self._take_null(key, read, last)
        return self._take_record(record, read, last, unknown_kind=unknown_kind)

    def _take_null(self, key: str, read: Unsettled, last: int) -> bool:
        """Removes the row. Only the expiry of a settled row, with no newer event, needs no second read."""
        note, expiry = self.notes.get(key), self._expiry(key)
        expired = expiry is not None and expiry <= read.evaluated_at_millis
        was_null = note is not None and not note.alive
        if key in self._revisions or not was_null:
            self._remove(key, "expired" if expired else "hidden")
        if note or not expired or read.revision > last:
            self.notes[key] = read
        return was_null

    def _take_record(self, record: Record, read: Unsettled, last: int, *, unknown_kind: bool) -> bool:
        """Stores the record, unless it cannot follow what the last read showed."""
        key, note = record.record_id, self.notes.get(record.record_id)
        same_revision = self._revisions.get(key) == record.revision
        unchanged = same_revision and same_content(self._text(key), record.json)
        rewritten = same_revision and not unchanged and not unknown_kind
        # An unknown kind of change is taken as it is read, but it does not excuse an unsettled read that was lost.
        if (note or not unknown_kind) and went_back(record, read.evaluated_at_millis, last, note, rewritten=rewritten):
            raise self._gone_back(key, record, last)
        if not unchanged:
            self._put(record)
        self.notes[key] = read
        return record.revision == last and (note is None or note.alive)

    def _gone_back(self, key: str, record: Record, last: int) -> ConsumerError:
        seen = (
            f"Record {key} went back: a later read shows revision {record.revision}, which cannot follow "
            f"what an earlier read showed at revision {last}."
        )
        if self.notes.get(key) is not self.stored_notes.get(key) or key in self.puts:
            return Refetch(seen, halt_as=Reason.PROTOCOL_VIOLATION)  # what was lost is not applied yet
        return Halt(Reason.HISTORY_INCOMPATIBLE, f"{seen} The server was probably restored.", needs_reconcile=True)

    def _expiry(self, key: str) -> int | None:
        if key in self.puts:
            return self.puts[key].valid_until_millis
        return self._stored[key].expires_at_millis if key in self._revisions else None

    def _text(self, key: str) -> str:
        return self.puts[key].json if key in self.puts else self._mirror.texts([key])[key]

    def _put(self, record: Record) -> None:
        key = record.record_id
        self.puts[key], self._revisions[key] = record, record.revision
        if self.removals:
            self.removals.pop(key, None)

    def _remove(self, key: str, reason: RemovalReason) -> None:
        self.puts.pop(key, None)
        self._revisions.pop(key, None)
        self.removals[key] = Removal(key, reason)


def went_back(record: Record, evaluated_at: int, last: int, note: Unsettled | None, *, rewritten: bool) -> bool:
    """Whether no single history can hold both the last read and this record."""
    if note is None or note.alive:
        return record.revision < last or rewritten
    # Expiry explains a null that the server's clock has since stepped back over.
    own = record.valid_until_millis is not None and record.valid_until_millis <= note.evaluated_at_millis
    inherited = bool(record.sources) and evaluated_at < note.evaluated_at_millis
    return record.revision <= last and not (own or inherited)


def older_than_event(key: str, at: int) -> Refetch:
    return Refetch(
        f"A read of record {key} is older than its event at position {at}.",
        halt_as=Reason.PROTOCOL_VIOLATION,
    )
