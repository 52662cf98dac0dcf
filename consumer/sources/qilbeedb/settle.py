"""Decides what confirmed pages do to the mirror, and which reads must be made again.

A proxy can hide a restore between a read and its diagnose. So a read is settled only by an event that
explains it and was diagnosed before it, or by a second read that agrees.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from consumer.errors import ConsumerError, Halt, Refetch
from consumer.model import Change, Record, Removal, RemovalReason, Step, same_content
from consumer.ports import Bookkeeping, Lookup
from consumer.sources.qilbeedb.reads import Call, Page
from consumer.sources.qilbeedb.unsettled import Unsettled, from_notes
from consumer.sources.qilbeedb.wire import Entry, Position

CREATING = frozenset({"created", "derived"})
REVISING = frozenset({"updated", "reviewed"})
LEAVES_RECORD_ALONE = "embedding_attached"


def page_of(entries: Sequence[Entry]) -> Page:
    """It keeps only what is needed later, since many pages are held at once."""
    changes = [
        Change(e.cursor.prefix_digest, c.kind, c.record_id, c.record_revision, c.committed_at_millis)
        for e in entries
        for c in [e.change]
    ]
    numbered = enumerate(changes, entries[0].cursor.sequence)
    events = {change.record_id: (at, change) for at, change in numbered if change.kind != LEAVES_RECORD_ALONE}
    return Page(entries[-1].cursor, changes, events)


def settle(pages: Sequence[Page], position: Position, mirror: Bookkeeping) -> Step:
    settling = Settling(mirror, pages)
    for page in pages:
        settling.page(page)
    notes, stored = settling.notes, settling.stored_notes
    changed = {key: notes.get(key) for key in stored | notes if notes.get(key) is not stored.get(key)}
    mirror.set_notes({key: read.note if read else None for key, read in changed.items()})
    return Step(
        witness=position.witness,
        puts=list(settling.puts.values()),
        removals=list(settling.removals.values()),
        changes=[change for page in pages for change in page.changes],
    )


class Settling:
    """The rows that some pages name, as those pages change them. Reads of one id come in time order."""

    def __init__(self, mirror: Lookup, pages: Sequence[Page]) -> None:
        self._mirror = mirror
        ids = {key for page in pages for key in (page.events or page.rechecks)}
        created = {key for page in pages for key, (_, change) in page.events.items() if change.kind in CREATING}
        self._stored = mirror.held(ids)
        self.stored_notes = from_notes(mirror.notes(ids - created.difference(self._stored)))  # none precedes creation
        self.notes = dict(self.stored_notes)
        self._revisions = {key: held.revision for key, held in self._stored.items()}
        self.puts: dict[str, Record] = {}
        self.removals: dict[str, Removal] = {}
        self._horizon = 0

    def page(self, page: Page) -> None:
        self._horizon = page.horizon.sequence if page.horizon else 0
        for key, (at, change) in page.events.items():
            self._event(at, change, page.reads.get(key))
        for key, note in page.rechecks.items():
            self._recheck(key, note, page.reads[key])

    def _event(self, at: int, change: Change, call: Call | None) -> None:
        key, kind, revision = change.record_id, change.kind, change.revision
        if kind == "deleted":  # final, so the event alone is enough
            self._remove(key, "deleted")
            self.notes.pop(key, None)
            return
        known = kind in CREATING or kind in REVISING
        held, note = self._revisions.get(key), self.notes.get(key)
        if known and not note and held is not None and held >= revision:
            return
        if call is None or call.answer is None or (known and note and note.before >= at):
            self._covered_event(key, at, revision, note)
            return
        record = call.answer.records[key]
        if record and record.revision < revision:
            raise older_than_event(key, at)
        explained = record is not None and record.revision == revision
        if record and explained and held is None and not note:  # the common case
            self._put(record)
            return
        self._take(key, call, revision, forced=not known)
        if explained:
            self.notes.pop(key, None)

    def _covered_event(self, key: str, at: int, revision: int, note: Unsettled | None) -> None:
        """An earlier read already shows the state at or after this event."""
        if note is None:
            if key in self._revisions:
                raise older_than_event(key, at)
        elif not note.alive:
            # A review's event does not say whether it rejects, so it cannot explain a null.
            self.notes[key] = replace(note, revision=max(note.revision, revision))
        elif note.revision == revision and note.before >= at:
            del self.notes[key]

    def _recheck(self, key: str, asked_for: Unsettled | None, call: Call) -> None:
        note = self.notes.get(key)
        if note or key in self._revisions:
            agrees = self._take(key, call, 0)
            if agrees and note == asked_for:
                self.notes.pop(key, None)

    def _take(self, key: str, call: Call, prompt: int, *, forced: bool = False) -> bool:
        """Applies a read as unsettled, and says whether it agrees with the one before it."""
        if call.answer is None or call.before is None:
            raise RuntimeError("A page was confirmed before its reads were answered.")
        record, evaluated_at = call.answer.records[key], call.answer.evaluated_at_millis
        held, note = self._revisions.get(key), self.notes.get(key)
        last = note.revision if note else held or 0
        if record is None:
            expiry = self._expiry(key)
            expired = expiry is not None and expiry <= evaluated_at
            if held is not None or not note or note.alive:
                self._remove(key, "expired" if expired else "hidden")
            if note or not expired or prompt > last:
                self.notes[key] = Unsettled(False, max(prompt, last), call.before, self._horizon, evaluated_at)
            return note is not None and not note.alive
        same = held == record.revision and same_content(self._text(key), record.json)
        rewritten = held == record.revision and not same and not forced
        # An unknown kind of change is taken as it is read, but it does not excuse an unsettled read that was lost.
        if (note or not forced) and went_back(record, evaluated_at, last, note, rewritten=rewritten):
            raise self._gone_back(key, record, last)
        if not same:
            self._put(record)
        self.notes[key] = Unsettled(True, record.revision, call.before, self._horizon, evaluated_at)
        return record.revision == last and (note is None or note.alive)

    def _gone_back(self, key: str, record: Record, last: int) -> ConsumerError:
        seen = (
            f"Record {key} went back: a later read shows revision {record.revision}, which cannot follow "
            f"what an earlier read showed at revision {last}."
        )
        if self.notes.get(key) is not self.stored_notes.get(key) or key in self.puts:
            return Refetch(seen, halt_as="protocol_violation")  # what was lost is not applied yet
        return Halt("history_incompatible", f"{seen} The server was probably restored.", needs_reconcile=True)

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
    if note is None or note.alive:
        return record.revision < last or rewritten
    # Expiry explains a null that the server's clock has since stepped back over.
    own = record.valid_until_millis is not None and record.valid_until_millis <= note.evaluated_at_millis
    inherited = bool(record.sources) and evaluated_at < note.evaluated_at_millis
    return record.revision <= last and not (own or inherited)


def older_than_event(key: str, at: int) -> Refetch:
    return Refetch(
        f"A read of record {key} is older than its event at position {at}.",
        halt_as="protocol_violation",
    )
