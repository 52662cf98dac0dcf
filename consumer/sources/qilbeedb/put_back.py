"""Chooses the next write for a kept row, and sends it. It never overwrites or ends what came after the restore."""

from collections.abc import AsyncIterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from consumer.base.runtime import monotonic
from consumer.base.scratch import Scratch
from consumer.errors import Diverged, Halt
from consumer.losses import KIND_OF, Kind, SourceWriter, Task, Version, Why, Write
from consumer.model import Record, Witness
from consumer.reasons import Reason
from consumer.sources import UNDECODABLE
from consumer.sources.qilbeedb import causes, commands
from consumer.sources.qilbeedb.events import Event, Events
from consumer.sources.qilbeedb.fork import holds
from consumer.sources.qilbeedb.horizon import tip_of
from consumer.sources.qilbeedb.source import Qilbee
from consumer.sources.qilbeedb.survey import Since
from consumer.sources.qilbeedb.wire import Cursor, Entry, Position
from consumer.sources.qilbeedb.writer import WriteClient

CITED = "CREATE TABLE cited (record_id TEXT PRIMARY KEY, position TEXT) WITHOUT ROWID"


class PutBack(SourceWriter):
    """It reads with the stream's own key, so a plan needs no other."""

    _events: Events

    def __init__(self, source: Qilbee, writer: WriteClient | None) -> None:
        self._source, self._client, self._writer = source, source.client, writer
        self._since: dict[str | None, int] = {}  # by a kept row's evidence
        self._cited = Scratch(CITED)  # for each record, where the last derived record that needs it was made
        self._ours: set[str] = set()  # written since the last catch-up
        self._skew_millis = self._baseline = 0

    async def identify(self) -> tuple[str, Mapping[Kind, str]]:
        return await self._keyed().identify()

    async def begin(self, witness: Witness, evidence: Sequence[str]) -> None:
        await self._source.identify()
        baseline, start = await self._diagnose(witness)
        asked_at = monotonic()
        self._skew_millis = await self._source.now_millis() - int(asked_at * 1000)
        held: dict[Cursor, bool] = {}
        fallback, self._baseline = baseline, baseline.sequence
        for text in reversed(evidence):  # a later restore may have gone back past an earlier fork
            since = msgspec.json.decode(text, type=Since)
            if since.fork not in held:
                held[since.fork] = await holds(self._client, since.fork)
            fallback = since.fork if held[since.fork] else fallback
            self._since[text] = since.position if held[since.fork] else fallback.sequence
            start = min(start, fallback, key=lambda cursor: cursor.sequence)
        self._events, self._cited = Events(self._client, start), Scratch(CITED)

    async def catch_up(self, witness: Witness, sent: Sequence[Write]) -> AsyncIterator[None]:
        _, tip = await self._diagnose(witness)
        while await self._events.read(tip, self._note_derived):
            yield
        self._ours.clear()
        if not all(map(self._event_of, sent)):
            raise Diverged("The server has lost a write that it had just acknowledged.")

    def took_effect(self, write: Write) -> bool:
        """A second restore may have lost it, and the application may have written the same revision since."""
        event = self._event_of(write)
        return event is not None and (write.kind == "creates" or event.at_millis == write.at_millis)

    def is_applied(self, write: Write, witness: Witness) -> bool:
        event = self._event_of(write)
        return event is not None and event.position <= Position.of(witness).applied.sequence

    def same_payload(self, one: Record, other: Record) -> bool:
        return causes.same_payload(one, other)

    async def next_write(self, task: Task) -> Write | Why:
        try:
            write = await self._choose(task)
        except (*UNDECODABLE, OverflowError):  # JSON that we can store, but no server would take
            return "refused"
        if isinstance(write, Write) and len(write.command.encode()) > commands.BODY_BYTES_MAX:
            return "too_large"
        return write

    async def objection(self, task: Task, write: Write) -> Why | None:
        """The server itself refuses to overwrite, but ends derived records without a word."""
        if write.kind == "creates":
            return None
        await self._read_on()
        key = task.versions[0].record_id if task.done else task.record_id
        last = self._events.last(key)
        can_apply = last is None or last.revision < write.revision
        return "ends_derived" if can_apply and self._is_cited(task, key) else None

    async def send(self, write: Write) -> Write | Why:
        receipt = await self._keyed().send(write)
        if isinstance(receipt, str):
            return receipt
        self._ours.add(receipt.record_id)
        return replace(write, record_id=receipt.record_id, revision=receipt.revision, at_millis=receipt.at_millis)

    async def _choose(self, task: Task) -> Write | Why:
        scope, record = self._client.scope, task.record
        kind: Kind = "reviews" if task.done else KIND_OF[task.loss.cause]
        stored = commands.parts(record) if record else None
        last = kind == "reviews" or not (stored and stored.review)
        expiry = record.valid_until_millis if record else None
        if expiry is not None and expiry <= monotonic() * 1000 + self._skew_millis and not task.unanswered:
            return "expired"
        if record and stored and kind == "creates":
            if self._events.last(task.record_id):  # a later restore brought it back
                return "changed"
            if record.revision > 1 and await self._predates_journal(task):
                return "unknown"
            if not (task.unanswered or all(self._is_intact(task, source) for source in task.versions)):
                return "source_changed"
            return Write(kind, commands.create(scope, record, stored, task.versions), last)
        target = task.versions[0] if task.done else await self._target(task)
        if task.unanswered and self._has_changed(task, target):
            return task.unanswered  # perhaps by this very command, which cannot overwrite anything
        if isinstance(target, str):
            return target
        if self._has_changed(task, target):
            return "changed"
        if self._is_cited(task, target.record_id):
            return "ends_derived"
        if kind == "deletes":
            command = commands.delete(scope, task, target)
        elif kind == "reviews":
            command = commands.review(scope, task, target, stored.review if stored else None)
        elif stored:
            command = commands.update(scope, task, target, stored)
        else:  # an update that left no text made the record expire
            return "expired"
        return Write(kind, command, last, target.revision + 1)

    async def _target(self, task: Task) -> Version | Why:
        """The record's present revision. Only a reviewer may ask for a hidden one's."""
        key, last = task.record_id, self._events.last(task.record_id)
        if revision := last.revision if last else task.held.get(key):
            return Version(key, revision)
        if self._writer is None:
            return Version(key, 0)
        revision = await self._writer.revision_of(key)
        await self._read_on()  # that revision may be a new write's
        return Version(key, revision) if revision else "hidden"

    async def _predates_journal(self, task: Task) -> bool:
        """Whether the backup had the record after all: hidden, so not listed, and with no event to name it."""
        unnamed = self._since[task.loss.evidence] == self._baseline
        return bool(unnamed and self._writer and await self._writer.revision_of(task.record_id))

    async def _read_on(self) -> None:
        while await self._events.read(None, self._note_derived):
            pass

    def _is_cited(self, task: Task, record_id: str) -> bool:
        """Whether a derived record that was made since the restore needs this one."""
        found = self._cited.rows("SELECT position FROM cited WHERE record_id = ?", record_id)
        return any(int(position) > self._since[task.loss.evidence] for (position,) in found)

    def _has_changed(self, task: Task, version: Version | Why) -> bool:
        """Whether the server has moved past this version of a record, or the one that it had at the restore."""
        if isinstance(version, str):
            return False
        last = self._events.last(version.record_id)
        if last is None:
            return False
        return last.revision > version.revision if version.put_back else last.position > self._since[task.loss.evidence]

    def _is_intact(self, task: Task, source: Version) -> bool:
        is_held = source.put_back or task.held.get(source.record_id) == source.revision
        return is_held and not self._has_changed(task, source)

    def _event_of(self, write: Write) -> Event | None:
        return self._events.at_revision(write.record_id, write.revision) if write.record_id else None

    async def _note_derived(self, entries: list[Entry]) -> None:
        """A derived record ends with any of its ancestors, so each generation is read in turn."""
        made = {
            entry.change.record_id: entry.cursor.sequence
            for entry in entries
            if entry.change.kind == "derived" and entry.change.record_id not in self._ours
        }
        needed: dict[str, int] = {}
        while made:
            keys = list(made)[: self._client.ids_per_read()]
            records = (await self._client.read(keys)).records
            for record, position in [(records[key], made.pop(key)) for key in keys]:
                for source, _ in record.sources if record else ():
                    if needed.get(source, -1) < position:
                        needed[source] = made[source] = position
        self._cited.put("cited", ((key, str(position)) for key, position in needed.items()))

    async def _diagnose(self, witness: Witness) -> tuple[Cursor, Cursor]:
        """The baseline and the tip."""
        seen, _ = await self._client.diagnose(Position.of(witness).horizon)
        if seen.witness_status != "compatible":
            raise Halt(Reason.HISTORY_INCOMPATIBLE, "The server no longer holds all that the mirror has applied.")
        return seen.baseline or tip_of(seen), tip_of(seen)

    def _keyed(self) -> WriteClient:
        if self._writer is None:
            raise RuntimeError("Writing needs a writer's key.")
        return self._writer
