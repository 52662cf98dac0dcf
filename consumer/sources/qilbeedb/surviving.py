"""Reads the history that survived a restore, and finds the fork, where the mirror's history parts from it."""

import contextlib
import json
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from consumer.base.files import Scratch
from consumer.errors import Blocked, Diverged
from consumer.model import Record, Witness
from consumer.ports import ResumePoint
from consumer.sources.qilbeedb.client import PAGE_EVENTS_MAX, Client
from consumer.sources.qilbeedb.positions import count_surviving, from_receipt, holds, tip_of
from consumer.sources.qilbeedb.provenance import (
    CREATED,
    DELETED,
    DIGITS,
    KINDS,
    LEAVES_RECORD_ALONE,
    OTHER,
    SCANNED,
    Provenance,
    created,
    decode,
    following,
    scanned,
)
from consumer.sources.qilbeedb.wire import Cursor, FeedEntry, Position

# Positions count from the start of the stretch, and revisions are text, so that all 64 bits of each fit.
COLUMNS = "record_id TEXT, position INTEGER, kind TEXT, revision TEXT, digest TEXT, at_millis INTEGER"
TABLES = f"""CREATE TABLE events ({COLUMNS}, PRIMARY KEY (record_id, position)) WITHOUT ROWID;
    CREATE TABLE unsorted ({COLUMNS})"""
UNSORTED_MAX = 100_000  # ids are random, so filing events one by one would read and write a page for each
CHUNK = 1000


class ServerEvent(NamedTuple):
    """One event of the surviving history."""

    position: int
    kind: str
    revision: int
    digest: str  # only its first digits
    at_millis: int


class Current(NamedTuple):
    """What the server has of a family now."""

    record_id: str  # the member that exists in the server's history, if any is known to
    record: Record | None  # None if it is hidden, deleted or unknown
    last: ServerEvent | None

    @property
    def is_deleted(self) -> bool:
        return self.last is not None and self.last.kind == DELETED


class Events:
    """The server's events after `start`, stored in a temporary table so that they can be looked up by record."""

    def __init__(self, client: Client, start: Cursor) -> None:
        self._client, self._start, self.end = client, start.sequence, start
        self._scratch = Scratch(TABLES)
        self._unsorted = 0
        self.first_at_millis: int | None = None

    async def read(
        self, tip: Cursor | None, inspect: Callable[[list[FeedEntry]], Awaitable[None]] | None = None
    ) -> bool:
        """Reads one more page towards `tip`, or towards the server's own tip. Returns False once it is there.

        If `inspect` fails, the next call reads the same page again.
        """
        if tip == self.end:
            return False
        if tip and tip.sequence <= self.end.sequence:
            raise Diverged(f"The server no longer holds position {self.end.sequence}.")
        entries = await self._client.changes(self.end, tip, PAGE_EVENTS_MAX)
        if inspect:
            await inspect(entries)
        if entries:
            self._store(entries)
        return tip is not None or len(entries) == PAGE_EVENTS_MAX

    def of(self, record_id: str, rest: str = "ORDER BY position", *params: str) -> list[ServerEvent]:
        query = f"SELECT position, kind, revision, digest, at_millis FROM events WHERE record_id = ? {rest}"
        found = self._rows(query, record_id, *params)
        return [ServerEvent(at + self._start, kind, int(revision), *more) for at, kind, revision, *more in found]

    def last(self, record_id: str) -> ServerEvent | None:
        return next(iter(self.of(record_id, "ORDER BY position DESC LIMIT 1")), None)

    def at_revision(self, record_id: str, revision: int) -> ServerEvent | None:
        return next(iter(self.of(record_id, "AND revision = ? ORDER BY position LIMIT 1", str(revision))), None)

    def last_kinds(self, ids: Collection[str]) -> dict[str, str]:
        """Returns the kind of the last event of each of these records that has one."""
        query = """SELECT record_id, kind, max(position) FROM events
            WHERE record_id IN (SELECT value FROM json_each(?)) GROUP BY 1"""
        return {key: kind for key, kind, _ in self._rows(query, json.dumps([*ids]))}

    def current(self, ids: Sequence[str], records: Mapping[str, Record | None]) -> Current:
        """Picks the member that is visible, or else the one that an event named last, or else the first."""
        members = [Current(key, records.get(key), self.last(key)) for key in ids]
        return max(members, key=lambda it: (it.record is not None, it.last.position if it.last else -1))

    def deleted(self) -> Iterator[list[str]]:
        query, after = f"SELECT record_id FROM events WHERE record_id > ? AND kind = ? ORDER BY 1 LIMIT {CHUNK}", ""
        while ids := [key for (key,) in self._rows(query, after, DELETED)]:
            yield ids
            after = ids[-1]

    def _store(self, entries: list[FeedEntry]) -> None:
        rows = [
            (
                change.record_id,
                entry.cursor.sequence - self._start,
                KINDS.get(change.kind, OTHER),
                str(change.record_revision),
                entry.cursor.prefix_digest[:DIGITS],
                change.committed_at_millis,
            )
            for entry in entries
            if (change := entry.change).kind != LEAVES_RECORD_ALONE
        ]
        self._scratch.put("unsorted", rows)
        self._unsorted += len(entries)
        if self._unsorted >= UNSORTED_MAX:
            self._sort()
        self.end = entries[-1].cursor
        if self.first_at_millis is None:
            self.first_at_millis = entries[0].change.committed_at_millis

    def _sort(self) -> None:
        if self._unsorted:
            self._scratch.rows("REPLACE INTO events SELECT * FROM unsorted ORDER BY record_id")
            self._scratch.rows("DELETE FROM unsorted")
            self._unsorted = 0

    def _rows(self, query: str, *params: str) -> list[Any]:
        self._sort()
        return self._scratch.rows(query, *params)


class Fork(Struct, frozen=True):
    """The place where the two histories begin to differ. It is after `shared`, and no later than `parted`."""

    start: Cursor  # the surviving feed is read from here
    whole: bool  # `start` is the journal's baseline, because none of the mirror's earlier witnesses survives
    shared: Cursor
    parted: int
    applied: int
    restored: bool  # False if the server still holds all that the mirror has seen
    anew: bool = False  # the backup had no journal for the scope, and the server has begun another
    forgotten: bool = False  # the server shows a recovery that this mirror has no record of


class StoredFork(Struct, frozen=True, array_like=True):
    """The form in which a kept row stores its fork."""

    cursor: Cursor


@lru_cache(64)
def fork_cursor(stored: str | None) -> Cursor:
    return msgspec.json.decode(stored or "", type=StoredFork).cursor


@lru_cache(64)
def fork_text(cursor: Cursor) -> str:
    return msgspec.json.encode(StoredFork(cursor)).decode()


def is_lost(provenance: Provenance, own: ServerEvent | None, fork: Fork) -> bool:
    """Returns whether the provenance names an event that the surviving history lacks."""
    if provenance.kind == SCANNED or (not fork.whole and provenance.position <= fork.start.sequence):
        return False
    if not (own and own.position == provenance.position and own.digest == provenance.digest_of(own.revision)):
        return True
    # Past the fork a few digits could agree by chance. If the time agrees too, this reconcile applied that event.
    return own.position >= fork.parted and provenance.at_millis not in (0, own.at_millis)


class RowOrigin(NamedTuple):
    """What the mirror has of a record, without its text. That is a row, or else the mark of its removal."""

    provenance: str | None
    removed: str | None = None  # the mark's reason


OriginLookup = Callable[[Collection[str]], Awaitable[Mapping[str, RowOrigin]]]


class SurvivingHistory:
    """The server's feed from the fork on. After an error, each call goes on from where it stopped."""

    fork: Fork
    events: Events

    def __init__(self, client: Client, lost: ResumePoint, stored: Fork | None) -> None:
        self._client, self._lost, self._stored = client, Position.of(lost.require_witness()), stored
        self._receipt = from_receipt(lost.receipt)
        self._searching: Cursor | None = None  # the tip, while the fork is being narrowed
        self.begun = False

    async def begin(self, trail: Sequence[Witness]) -> None:
        """Makes a first estimate of the fork, from the latest witness of `trail` that the server still holds."""
        stored, applied, horizon = self._stored, self._lost.applied, self._lost.horizon
        seen, _ = await self._client.diagnose(horizon)
        tip = tip_of(seen)
        if stored and await holds(self._client, stored.shared):
            fork = stored
        elif seen.witness_status == "compatible":
            fork = Fork(applied, False, horizon, horizon.sequence + 1, applied.sequence, restored=False)
        else:
            cursors = [Position.of(witness).applied for witness in trail] + [applied]
            count = await count_surviving(self._client, cursors)
            start = cursors[count - 1] if count else seen.baseline or tip
            gone = [*cursors[count:], horizon, *([stored.shared] if stored else [])]
            parted = min(cursor.sequence for cursor in gone)
            anew = start.journal_id != applied.journal_id
            fork = Fork(start, not count, start, parted, applied.sequence, restored=True, anew=anew)
            self._searching = tip
        self.fork, self.events, self.begun = fork, Events(self._client, fork.start), True

    async def find_fork(self, origins: OriginLookup, *, any_kept: bool) -> None:
        """Narrows `fork`. Call it before the mirror changes, because the mirror's rows show where the fork is."""
        while self._searching and self.events.end.sequence + 1 < self.fork.parted:
            if not await self.events.read(self._searching, partial(self._narrow, origins)):
                break
        self._searching = None
        if self.fork is not self._stored and (self.fork.restored or any_kept):
            self.fork = replace(self.fork, forgotten=await self._shows_unknown_recovery())
        self._stored = self.fork

    def provenance_for(self, record_id: str, theirs: Record | None) -> str:
        """Returns the provenance for what replaces the mirror's row, so that a later restore can be judged too."""
        events, text = self.events.of(record_id), None
        if not events or events[-1].kind == OTHER or (theirs and theirs.revision != events[-1].revision):
            return scanned(self.events.end.sequence)
        for position, kind, revision, digest, at_millis in events:
            if kind == CREATED:
                text = created(position, digest)
            elif kind != OTHER:
                text = following(text, kind, revision, position, digest, at_millis)
        return text or ""

    def is_lost(self, record_id: str, known: Provenance | None) -> bool:
        """Returns whether the provenance names an event that the surviving history lacks."""
        if known is None or not is_lost(known, None, self.fork):  # This is the usual case, and needs no lookup.
            return False
        return is_lost(known, self.events.at_revision(record_id, known.revision), self.fork)

    async def _narrow(self, origins: OriginLookup, entries: list[FeedEntry]) -> None:
        """Moves the bounds of the fork, by comparing one page with the events that the mirror remembers."""
        entries = await self._past_the_load(entries, origins)
        ours = await origins({entry.change.record_id for entry in entries}) if entries else {}
        for entry in entries:
            if entry.cursor.sequence >= self.fork.parted:
                return
            shared = is_shared(entry, ours.get(entry.change.record_id), self.fork)
            if shared is not None:
                moved = {"shared": entry.cursor} if shared else {"parted": entry.cursor.sequence}
                self.fork = replace(self.fork, **moved)

    async def _past_the_load(self, entries: list[FeedEntry], origins: OriginLookup) -> list[FeedEntry]:
        """Skips the entries up to the last creation, if the mirror loaded that record.

        That creation vouches for every event before it, which saves looking up the whole mirror.
        """
        creations = [at for at, it in enumerate(entries) if KINDS.get(it.change.kind) == CREATED]
        if not (self.fork.whole and creations):
            return entries
        cursor, key = entries[creations[-1]].cursor, entries[creations[-1]].change.record_id
        origin = (await origins([key])).get(key)
        known = decode(origin.provenance) if origin and not origin.removed else None
        if not (known and known.kind == SCANNED and cursor.sequence < self.fork.parted):
            return entries
        self.fork = replace(self.fork, shared=cursor)
        return entries[creations[-1] + 1 :]

    async def _shows_unknown_recovery(self) -> bool:
        """Returns whether the server's checkpoint went through a recovery that this mirror has no record of.

        The mirror was then restored from a backup, and clients may have changed its records in ways that it has
        forgotten. A restore of the source alone leaves a checkpoint that is no newer than our last commit.
        """
        seen, _ = await self._client.diagnose(None)
        checkpoint, ours = seen.checkpoint, self._receipt
        if checkpoint is None or (ours and checkpoint.updated_at_millis <= ours.updated_at_millis):
            return False
        known = ours.revision if ours else 0
        past_fork = seen.checkpoint_status == "compatible" and checkpoint.cursor.sequence > self.fork.shared.sequence
        begun_anew = ours and checkpoint.revision == 1  # a reconcile that finds no checkpoint creates one
        # Neither case can be a commit of ours whose answer we missed.
        if self.fork.restored and (past_fork or begun_anew):
            return True
        for revision in range(checkpoint.revision, min(known, checkpoint.revision - 1), -1):
            with contextlib.suppress(Blocked):  # The server answers 404 for a revision that a plain commit made.
                return bool(await self._client.recovery_receipt(revision))
        return False


def is_shared(entry: FeedEntry, origin: RowOrigin | None, fork: Fork) -> bool | None:
    """Returns whether the mirror's history has this event too, or None if the mirror cannot tell."""
    change, kind = entry.change, KINDS.get(entry.change.kind)
    if origin is None or kind is None:
        return None
    known = decode(origin.provenance)
    if known and (digits := known.digest_of(change.record_revision)):
        return entry.cursor.prefix_digest.startswith(digits)
    # Ids are random, so no other history creates a record that ours has. But a removal that no event vouches for may
    # be of a record from a history that an earlier restore took away.
    if kind == CREATED and not (origin.removed and known and known.kind == SCANNED):
        return True
    # If the event had been ours we would have applied it, unless a scan passed over it.
    passed = not fork.whole and entry.cursor.sequence <= fork.applied
    return False if known and passed and change.record_revision > known.revision else None
