"""Decides what confirmed pages do to the mirror, and which reads must be made again.

A proxy can hide a restore between a read and its diagnose. So a read is trusted, or *settled*, only by an event that
explains it and was diagnosed before it, or by a second read that agrees. Until then the mirror keeps a note of it.

The read stage relies on one thing here: an event's read is always applied, unless the row already has all that it
shows. So the later events that this read covers need no read of their own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import msgspec
from msgspec.structs import replace

from consumer.errors import ConsumerError, Halt, Refetch
from consumer.model import Change, Note, Record, Removal, RemovalReason, Step, StoredNote, StoredRow, same_content
from consumer.ports import Lookup
from consumer.reasons import Reason
from consumer.sources.qilbeedb.provenance import LEAVES_RECORD_ALONE, is_delete, note_events
from consumer.sources.qilbeedb.wire import Cursor, FeedEntry, Position


class Unsettled(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A read that is made again once the mirror has reached `horizon`."""

    alive: bool
    revision: int  # for a null: the highest revision that it is known to follow
    before: int  # the tip diagnosed before the read
    horizon: int  # the tip diagnosed after it
    evaluated_at_millis: int

    @property
    def note(self) -> Note:
        return Note(self.horizon, encode(self).decode())


encode, decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(Unsettled).decode


def from_notes(notes: Mapping[str, StoredNote]) -> dict[str, Unsettled]:
    return {record_id: decode(note.text) for record_id, note in notes.items() if note.text}


@dataclass(slots=True, eq=False)
class Read:
    """One batch read. It is filled with ids in the order of the feed, so it may serve several pages."""

    before: int  # the tip that was diagnosed before it was sent
    records: dict[str, Record | None] = field(default_factory=dict)  # empty until it is answered
    evaluated_at_millis: int = 0


@dataclass(slots=True, eq=False)
class Page:
    """A page of the feed or, with no changes, a round of second reads and reads for expiry."""

    end: Cursor | None = None
    changes: Sequence[Change] = ()
    events: dict[str, tuple[int, Change]] = field(default_factory=dict)  # each record's last one, with its position
    rechecks: dict[str, Unsettled | None] = field(default_factory=dict)  # the note of each, or None for an expiry
    in_backlog: bool = False  # the feed had later events when this page was fetched
    unread: list[str] = field(default_factory=list)  # the ids whose read is still to be sent
    reads: dict[str, Read] = field(default_factory=dict)
    horizon: Cursor | None = None  # the tip that its diagnose reported
    size: int = 0  # the bytes of the server's budget that it holds


def page_of(entries: Sequence[FeedEntry], through: Cursor) -> Page:
    """Makes a page from the server's entries. `through` is the tip that the feed is fetching towards."""
    changes = [
        Change(e.cursor.prefix_digest, c.kind, c.record_id, c.record_revision, c.committed_at_millis)
        for e in entries
        for c in [e.change]
    ]
    numbered, end = enumerate(changes, entries[0].cursor.sequence), entries[-1].cursor
    events = {change.record_id: (at, change) for at, change in numbered if change.kind != LEAVES_RECORD_ALONE}
    return Page(end, changes, events, in_backlog=end != through)


CREATING = frozenset({"created", "derived"})
REVISING = frozenset({"updated", "reviewed"})
KNOWN = CREATING | REVISING


def settle(pages: Sequence[Page], position: Position, mirror: Lookup) -> Step:
    """Returns what the transaction must write for these pages."""
    settling = Settling(mirror, pages)
    for page in pages:
        settling.page(page)
    reads = set[Read]().union(*(page.reads.values() for page in pages))
    notes, stored = settling.notes, settling.stored_notes
    changed = {key: read.note for key, read in notes.items() if read is not stored.get(key)}
    return Step(
        witness=position.witness,
        puts=list(settling.puts.values()),
        removals=list(settling.removals.values()),
        changes=list(chain.from_iterable(page.changes for page in pages)),
        provenance=settling.provenance,
        at_millis=max((read.evaluated_at_millis for read in reads), default=0),
        notes=dict.fromkeys(stored.keys() - notes.keys()) | changed,
    )


class Settling:
    """Works out the puts, removals and notes of some pages, in order. A record's reads come in the order made."""

    def __init__(self, mirror: Lookup, pages: Sequence[Page]) -> None:
        named = set[str]().union(*(page.events or page.rechecks for page in pages))
        created = {key for page in pages for key, (_, change) in page.events.items() if change.kind in CREATING}
        noted = mirror.notes(named - created)
        # If an unsettled read already shows an event, its note says all that the row would, so the row is not fetched.
        shown = {key for key, note in noted.items() if note.text and note.provenance}
        shown.difference_update(*(page.reads for page in pages))
        self._stored = mirror.held(named - shown)
        self._texts = mirror.texts(read_at_stored_revision(pages, self._stored))
        marks = mirror.marks(named.difference(self._stored, shown))
        # After a scan, the mirror may have a record before it applies the event that created it.
        noted |= mirror.notes(created & (self._stored.keys() | marks))
        self._stored_provenance = {key: trace.provenance or "" for key, trace in (noted | marks | self._stored).items()}
        self._deleted_ids = {key for key, mark in marks.items() if mark.reason == "deleted"}
        self._lost_deletes = lost_deletes({key: marks[key].provenance for key in self._deleted_ids}, pages)
        self.stored_notes = from_notes(noted)
        self._revisions = {key: note.revision for key in shown if (note := self.stored_notes[key]).alive}
        self._revisions |= {key: row.revision for key, row in self._stored.items()}
        self.provenance: dict[str, str] = {}
        self.notes = dict(self.stored_notes)
        self.puts: dict[str, Record] = {}
        self.removals: dict[str, Removal] = {}
        self._horizon = 0

    def page(self, page: Page) -> None:
        self._horizon = page.horizon.sequence if page.horizon else 0
        if page.end:
            note_events(page.changes, page.end.sequence, self._stored_provenance, self.provenance)
        for key, (at, change) in page.events.items():
            if key in page.reads:
                self._event_with_read(at, change, page.reads[key])
            elif change.kind == "deleted":
                self._deleted(key)
            else:
                self._event_after_read(at, change)
        for key, note in page.rechecks.items():
            self._recheck(key, note, page.reads[key])

    def _deleted(self, key: str) -> None:
        """Removes a record. Deletion is final, so the event alone is enough."""
        self._remove(key, "deleted")
        self._deleted_ids.add(key)
        self._lost_deletes.discard(key)
        self.notes.pop(key, None)

    def _event_after_read(self, at: int, change: Change) -> None:
        """Applies an event that an earlier read already covers. The event may settle that read."""
        key, note = change.record_id, self.notes.get(change.record_id)
        if note is None:
            if self._revisions.get(key, change.revision) < change.revision:
                raise older_than_event(key, at)
        elif not note.alive:
            # A review's event does not say whether it rejects, so it cannot explain a null.
            self.notes[key] = replace(note, revision=max(note.revision, change.revision))
        elif note.revision == change.revision and note.before >= at:
            del self.notes[key]

    def _event_with_read(self, at: int, change: Change, read: Read) -> None:
        """Applies an event and its read. The read is settled only if it shows the event's own revision."""
        key, known = change.record_id, change.kind in KNOWN
        record = read.records[key]
        explained = record is not None and record.revision == change.revision
        if record and key not in self.notes:
            if explained and key not in self._revisions:  # This is the common case.
                self._put(record)
                return
            if known and self._revisions.get(key, -1) >= max(record.revision, change.revision):
                return  # The row is settled, and already has this revision or a later one.
        if record and record.revision < change.revision:
            raise older_than_event(key, at)
        self._take(key, read, change.revision, unknown_kind=not known)
        if explained:
            self.notes.pop(key, None)

    def _recheck(self, key: str, asked_for: Unsettled | None, read: Read) -> None:
        """Applies a second read, or a read for expiry. It settles the note that it was made for, if the two agree."""
        note = self.notes.get(key)
        if note or key in self._revisions:
            agrees = self._take(key, read, 0)
            if key in self.puts and key not in self._stored and self._stored_provenance.get(key):
                # The record is visible again, so its new row takes over the provenance of its mark.
                self.provenance.setdefault(key, self._stored_provenance[key])
            if agrees and note == asked_for:
                self.notes.pop(key, None)

    def _take(self, key: str, read: Read, event_revision: int, *, unknown_kind: bool = False) -> bool:
        """Applies a read as unsettled, and says whether it agrees with the read before it."""
        record, note = read.records[key], self.notes.get(key)
        last = note.revision if note else self._revisions.get(key, 0)
        revision = record.revision if record else max(event_revision, last)
        new_note = Unsettled(record is not None, revision, read.before, self._horizon, read.evaluated_at_millis)
        if record is None:
            return self._take_null(key, new_note, for_event=event_revision > 0)
        return self._take_record(record, new_note, last, unknown_kind=unknown_kind)

    def _take_null(self, key: str, new_note: Unsettled, *, for_event: bool) -> bool:
        """Removes the row. A null needs a second read, unless it only confirms that a settled row has expired."""
        note, expiry = self.notes.get(key), self._expiry(key)
        expired = expiry is not None and expiry <= new_note.evaluated_at_millis
        was_null = note is not None and not note.alive
        # A record that is known to be deleted keeps its mark, and with it that reason.
        if key in self._revisions or not (was_null or key in self._deleted_ids):
            self._remove(key, "expired" if expired else "hidden")
        if note or for_event or not expired:
            self.notes[key] = new_note
        return was_null

    def _take_record(self, record: Record, new_note: Unsettled, last: int, *, unknown_kind: bool) -> bool:
        """Stores the record, unless it cannot follow what the last read showed."""
        key, note = record.record_id, self.notes.get(record.record_id)
        same_revision = self._revisions.get(key) == record.revision
        unchanged = same_revision and same_content(self._text(key), record.json)
        rewritten = same_revision and not unchanged and not unknown_kind
        # An unknown kind of change is taken as it is read, but it does not excuse an unsettled read that was lost.
        checked = note or not unknown_kind
        if checked and went_back(record, new_note.evaluated_at_millis, last, note, rewritten=rewritten):
            raise self._gone_back(key, record, last)
        if not unchanged:
            self._put(record)
        self.notes[key] = new_note
        return record.revision == last and (note is None or note.alive)

    def _gone_back(self, key: str, record: Record, last: int) -> ConsumerError:
        """Returns the error for a read that cannot follow the last one.

        It is a halt only if the lost read has already been committed.
        """
        seen = (
            f"Record {key} went back: a later read shows revision {record.revision}, which cannot follow "
            f"what an earlier read showed at revision {last}."
        )
        if self.notes.get(key) is not self.stored_notes.get(key) or key in self.puts:
            return Refetch(seen, halt_as=Reason.PROTOCOL_VIOLATION)  # The lost read has not been applied yet.
        return restored(seen)

    def _expiry(self, key: str) -> int | None:
        if key in self.puts:
            return self.puts[key].valid_until_millis
        return self._stored[key].expires_at_millis if key in self._revisions else None

    def _text(self, key: str) -> str:
        return self.puts[key].json if key in self.puts else self._texts[key]

    def _put(self, record: Record) -> None:
        key = record.record_id
        if key in self._deleted_ids and key not in self._lost_deletes:
            raise restored(f"Record {key} was deleted, and the server now shows it again.")
        self.puts[key], self._revisions[key] = record, record.revision
        self.removals.pop(key, None)

    def _remove(self, key: str, reason: RemovalReason) -> None:
        self.puts.pop(key, None)
        self._revisions.pop(key, None)
        self.removals[key] = Removal(key, reason)


def read_at_stored_revision(pages: Sequence[Page], stored: Mapping[str, StoredRow]) -> set[str]:
    """Returns the records that a read shows at the revision of their row. Only their content is ever compared."""
    return {
        key
        for page in pages
        for key in page.reads.keys() & stored.keys()
        if (record := page.reads[key].records[key]) and record.revision == stored[key].revision
    }


def lost_deletes(provenance: Mapping[str, str | None], pages: Sequence[Page]) -> set[str]:
    """Returns the deleted records that a client may write again, because a restore has lost their delete.

    The provenance of such a record is no longer a delete, since a reconcile has replaced it. If an older version of the
    record returns, `Transaction.apply` halts the stream. A record that these pages create is left out: no client can
    create the same id twice, so the server must have been restored again.
    """
    lost = {key for key, text in provenance.items() if text and not is_delete(text)}
    # The set is nearly always empty, and then the events need not be gone through.
    return lost and lost - {it.record_id for page in pages for it in page.changes if it.kind in CREATING}


def went_back(record: Record, evaluated_at: int, last: int, note: Unsettled | None, *, rewritten: bool) -> bool:
    """Says whether no single history can hold both the last read and this record."""
    if note is None or note.alive:
        return record.revision < last or rewritten
    # Expiry explains a null that the server's clock has since stepped back over.
    own = record.valid_until_millis is not None and record.valid_until_millis <= note.evaluated_at_millis
    inherited = bool(record.sources) and evaluated_at < note.evaluated_at_millis
    return record.revision <= last and not (own or inherited)


def restored(seen: str) -> Halt:
    return Halt(Reason.HISTORY_INCOMPATIBLE, f"{seen} The server was probably restored.", needs_reconcile=True)


def older_than_event(key: str, at: int) -> Refetch:
    return Refetch(
        f"A read of record {key} is older than its event at position {at}.",
        halt_as=Reason.PROTOCOL_VIOLATION,
    )
