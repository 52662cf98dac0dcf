"""Reads the history that survived a restore, and finds where the mirror's parts from it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from consumer.base.runtime import monotonic
from consumer.losses import Loss, Survey, Trace
from consumer.model import Record, Witness
from consumer.sources.qilbeedb import causes, evidence
from consumer.sources.qilbeedb.causes import Fork, Surviving
from consumer.sources.qilbeedb.client import Client
from consumer.sources.qilbeedb.events import Events
from consumer.sources.qilbeedb.fork import count_surviving, holds
from consumer.sources.qilbeedb.horizon import tip_of
from consumer.sources.qilbeedb.wire import Cursor, Entry, Position

Traces = Callable[[Collection[str]], Awaitable[Mapping[str, Trace]]]


class Since(msgspec.Struct, frozen=True, array_like=True):
    """A kept row's evidence: any event on its record after `position` came after the restore."""

    fork: Cursor
    position: int


class FeedSurvey(Survey):
    _fork: Fork
    _events: Events

    def __init__(
        self,
        client: Client,
        clock: Callable[[], Awaitable[int]],
        lost: Witness,
        trail: Sequence[Witness],
        fork: str | None,
    ) -> None:
        self._client, self._clock, self._lost = client, clock, Position.of(lost)
        self._cursors = [Position.of(witness).applied for witness in trail] + [self._lost.applied]
        self._stored = msgspec.json.decode(fork, type=Fork) if fork else None
        self._searching: Cursor | None = None  # the tip, while the fork is being narrowed
        self._begun, self._skew_millis = False, 0

    async def find_fork(self, traces: Traces) -> str:
        if not self._begun:
            await self._begin()
        while self._searching and self._events.end.sequence + 1 < self._fork.parted:
            if not await self._narrow(self._searching, traces):
                break
        self._searching = None
        return msgspec.json.encode(self._fork).decode()

    async def read_through(self, witness: Witness) -> AsyncIterator[None]:
        while await self._events.read(Position.of(witness).horizon):
            yield

    def judge(self, record_id: str, trace: Trace | None, ours: Record | None, theirs: Record | None) -> Loss | None:
        known, events = evidence.decode(trace.evidence if trace else None), self._events
        revision = ours.revision if ours else known.revision if known else 0
        last = events.last(record_id)
        own = events.at_revision(record_id, revision) if last and last.revision >= revision else None
        seen = Surviving(theirs, last, own, int(monotonic() * 1000) + self._skew_millis, events.first_at_millis)
        if ours:
            cause, written_at = causes.of_row(ours, known, seen, self._fork), ours.modified_at_millis
        else:
            cause = causes.of_removal(trace.removed if trace else None, known, seen, self._fork)
            written_at = (known.at_millis or None) if known else None
        if cause is None:
            return None
        position = self._fork.shared.sequence
        if last and cause not in ("conflict", "unknown"):
            position = max(position, last.position)
        return Loss(
            cause, revision or None, written_at, msgspec.json.encode(Since(self._fork.shared, position)).decode()
        )

    def evidence(self, record_id: str, theirs: Record | None) -> str:
        """A reconcile applies the last event too, so a second restore can be told to have lost it."""
        last = self._events.last(record_id)
        if last is None or last.kind == evidence.OTHER or (theirs and theirs.revision != last.revision):
            return evidence.scanned(self._events.end.sequence)
        first = self._events.at_revision(record_id, 1)  # the restore to come may go back to before it
        before = evidence.created(first.position, first.digest) if first else None
        return evidence.following(before, last.kind, last.revision, last.position, last.digest, last.at_millis)

    def is_stale(self, record_id: str, evidence_text: str, /) -> bool:
        known = evidence.decode(evidence_text)
        if known is None or not causes.is_lost(known, None, self._fork):
            return False
        own = self._events.at_revision(record_id, known.revision)
        is_new = own and own.position == known.position and evidence_text == self.evidence(record_id, None)
        return causes.is_lost(known, own, self._fork) and not is_new

    def deleted(self) -> Iterator[list[str]]:
        return self._events.deleted()

    async def _begin(self) -> None:
        asked_at = monotonic()
        self._skew_millis = await self._clock() - int(asked_at * 1000)
        stored, applied, horizon = self._stored, self._lost.applied, self._lost.horizon
        seen, _ = await self._client.diagnose(horizon)
        tip = tip_of(seen)
        if stored and await holds(self._client, stored.shared):
            fork = stored
        elif seen.witness_status == "compatible":
            fork = Fork(applied, False, horizon, horizon.sequence + 1, applied.sequence, restored=False)
        else:
            count = await count_surviving(self._client, self._cursors)
            start = self._cursors[count - 1] if count else seen.baseline or tip
            gone = [*self._cursors[count:], horizon, *([stored.shared] if stored else [])]
            parted = min(cursor.sequence for cursor in gone)
            anew = start.journal_id != applied.journal_id
            fork = Fork(start, not count, start, parted, applied.sequence, restored=True, anew=anew)
            self._searching = tip
        self._fork, self._events, self._begun = fork, Events(self._client, fork.start), True

    async def _narrow(self, tip: Cursor, traces: Traces) -> bool:
        """Compares one more page with the events that the mirror remembers."""

        async def compare(entries: list[Entry]) -> None:
            entries = await self._past_the_load(entries, traces)
            ours = await traces({entry.change.record_id for entry in entries}) if entries else {}
            for entry in entries:
                if entry.cursor.sequence >= self._fork.parted:
                    return
                shared = is_shared(entry, ours.get(entry.change.record_id), self._fork)
                if shared is not None:
                    moved = {"shared": entry.cursor} if shared else {"parted": entry.cursor.sequence}
                    self._fork = replace(self._fork, **moved)

        return await self._events.read(tip, compare)

    async def _past_the_load(self, entries: list[Entry], traces: Traces) -> list[Entry]:
        """A creation whose record was loaded vouches for all before it, which spares looking up the whole mirror."""
        creations = (
            at
            for at in reversed(range(len(entries)))
            if evidence.KINDS.get(entries[at].change.kind) == evidence.CREATED
        )
        if not self._fork.whole or (at := next(creations, None)) is None:
            return entries
        cursor, key = entries[at].cursor, entries[at].change.record_id
        trace = (await traces([key])).get(key)
        known = evidence.decode(trace.evidence) if trace and not trace.removed else None
        if not (known and known.kind == evidence.SCANNED and cursor.sequence < self._fork.parted):
            return entries
        self._fork = replace(self._fork, shared=cursor)
        return entries[at + 1 :]


def is_shared(entry: Entry, trace: Trace | None, fork: Fork) -> bool | None:
    """Whether the mirror's history has this event too. None: the mirror cannot tell."""
    change, kind = entry.change, evidence.KINDS.get(entry.change.kind)
    if trace is None or kind is None:
        return None
    known = evidence.decode(trace.evidence)
    if known and (digits := known.digest_of(change.record_revision)):
        return entry.cursor.prefix_digest.startswith(digits)
    if kind == evidence.CREATED and trace.removed != "reconciled":  # ids are random, so no other history has it
        return True
    # Had it been ours, we would have applied it, unless a scan passed over it.
    passed = not fork.whole and entry.cursor.sequence <= fork.applied
    return False if known and passed and change.record_revision > known.revision else None
