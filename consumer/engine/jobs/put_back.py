"""Writes the rows that a restore lost back to the source, each exactly once.

A command is stored before it is sent, and its receipt after. Only the feed says whether a write still stands.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, get_args

from msgspec.structs import replace

from consumer.base.backoff import persist
from consumer.engine.jobs.put_back_tasks import WAITING, Choice, Outcomes, Tasks
from consumer.engine.stream import Stream
from consumer.errors import ConsumerError, Diverged, Halt, Misconfigured, Refetch
from consumer.losses import KIND_OF, Kind, SourceWriter, Task, Write
from consumer.model import Witness
from consumer.store import kept, streams
from consumer.store.database import Lock, Sql
from consumer.store.kept import Kept

CHUNK_ROWS = 100  # whose commands are stored together
PLANNED_REVISION = 2**64  # no event is later

Writes = dict[int, tuple[Kept, Sequence[Write]]]


async def put_back(stream: Stream, writer: SourceWriter, choice: Choice, *, apply: bool) -> dict[str, Any]:
    """The counts are of writes. `left_alone` is an iterator, since there may be any number."""
    run = Run(stream, writer, choice)
    await persist(run.ready, stream.backoff())
    if not apply:
        return await run.finish()
    subject, lacks = await persist(writer.identify, stream.backoff())
    await require_capabilities(run, choice, lacks)
    database, lock = stream.destination.database, Lock(0, stream.id)
    if not await stream.destination.writes.submit(partial(database.try_lock, lock)):
        raise ConsumerError(f"Another put-back is at work on {stream.name}. Wait for it to finish, or stop it.")
    try:
        if others := await stream.destination.read(partial(kept.senders, stream_id=stream.id)) - {subject}:
            raise Misconfigured(
                f"A put-back by subject {min(others)!r} left commands unanswered, and this key's is {subject!r}, "
                f"under which they could be made twice. Finish it with a key of {min(others)!r} first."
            )
        return await Run(stream, writer, choice, subject).finish()
    finally:
        database.unlock(lock)


async def require_capabilities(planner: "Run", choice: Choice, lacks: Mapping[Kind, str]) -> None:
    """A key that can make none of the chosen writes is refused even when there is nothing to write."""
    needed = list(choice.only or get_args(Kind))
    if lacks and not all(kind in lacks for kind in needed):
        plan = await planner.finish()
        needed = [kind for kind in lacks if plan[kind]]
    if lacks and needed:
        raise Misconfigured(
            f"The key lacks {lacks[needed[0]]}, which the {needed[0]} need, so nothing was written. "
            "Name a writer's key with --key-file or --key-env."
        )


class Run:
    """With no `subject` it only plans: nothing is stored or sent."""

    def __init__(self, stream: Stream, writer: SourceWriter, choice: Choice, subject: str | None = None) -> None:
        self._stream, self._writer, self._choice, self._subject = stream, writer, choice, subject
        self._counts: dict[str, int] = dict.fromkeys(KIND_OF.values(), 0)
        self._outcomes, self._epoch = Outcomes(), 0
        self._witness: Witness | None = None  # the mirror's, as last confirmed together with the feed that we read

    async def ready(self) -> Witness:
        stream = self._stream
        await stream.stored()
        stream.require_binding()
        if halt := stream.progress.halt:
            raise Halt(halt.reason, "Nothing can be put back until the stream has been reconciled.")
        if stream.progress.witness is None:
            raise ConsumerError(f"The destination holds nothing for {stream.name} yet. Start it with `consumer run`.")
        if self._epoch and self._epoch != stream.progress.epoch:
            raise Refetch("The stream was reconciled again meanwhile.")
        return stream.progress.witness

    async def finish(self) -> dict[str, Any]:
        await persist(self._attempt, self._stream.backoff())
        outcomes = self._outcomes
        return {**self._counts, "reasons": outcomes.reasons(), "left_alone": outcomes.left_alone()}

    async def _attempt(self) -> None:
        """Any error may have hidden a second restore, so each attempt reads the feed anew."""
        stream, read = self._stream, self._stream.destination.read
        self._epoch, self._outcomes, ids = 0, Outcomes(), [0]
        if self._subject is None:
            self._counts = dict.fromkeys(self._counts, 0)
        witness, self._epoch = await self.ready(), stream.progress.epoch
        while ids := await read(partial(kept.pending_ids, stream_id=stream.id, after=ids[-1])):
            self._outcomes.add(ids)
        try:
            await self._writer.begin(witness, await read(partial(kept.distinct_evidence, stream_id=stream.id)))
            await self._catch_up([])
            decided = -1
            while decided < self._outcomes.decided:  # a derived record waits for a later pass than its sources
                decided, ids = self._outcomes.decided, [0]
                while ids := self._outcomes.waiting(ids[-1], CHUNK_ROWS):
                    await self._chunk(ids)
                    stream.on_scan(self._outcomes.decided / self._outcomes.total)
        except Diverged as lost:
            raise Refetch(lost.message) from None

    async def _chunk(self, ids: list[int]) -> None:
        outcomes, written = self._outcomes, dict[int, Sequence[Write]]()
        tasks = Tasks(self._stream.source, self._writer, self._choice, outcomes)
        while ids:
            prepared = await self._stream.records(partial(tasks.prepare, ids, written))
            for key in set(ids).difference(row.id for row, _ in prepared):
                outcomes.done(key, None)
            if self._subject and any(isinstance(task, Task) for _, task in prepared):
                await self._catch_up([])  # a revision just read from the mirror may be a later write's
            anew: Writes = {row.id: (row, row.writes) for row, _ in prepared if any(it.kept_anew for it in row.writes)}
            if self._subject:
                await self._store(anew)  # the text that showed it may soon be erased
            states: Writes = {}
            for row, task in prepared:
                if isinstance(task, Task):
                    states[row.id] = row, await self._with_next(row, task)
                elif task != WAITING:
                    outcomes.leave(row, task)
            sent = await self._send(states, {row.id: task for row, task in prepared if isinstance(task, Task)})
            for key, (_, writes) in states.items():
                if writes and writes[-1].last:
                    outcomes.done(key, writes[-1])
            written = {key: states[key][1] for key in sent if not states[key][1][-1].last}
            ids = list(written)

    async def _with_next(self, row: Kept, task: Task) -> Sequence[Write]:
        if task.done and task.done[-1].last:
            return task.done
        write = await self._writer.next_write(task)
        if isinstance(write, Write):
            return [*task.done, write]
        self._outcomes.leave(row, write)
        return task.done

    async def _send(self, states: Writes, tasks: Mapping[int, Task]) -> list[int]:
        """Replaces each unanswered write with its answer, or drops it. Returns the rows that got one."""
        due = [key for key, (_, writes) in states.items() if writes and not writes[-1].record_id]
        if self._subject is None:
            for key in due:
                row, writes = states[key]
                self._answer(states, key, replace(writes[-1], record_id=row.record_id, revision=PLANNED_REVISION))
            return due
        gone, sent = await self._store(states), list[int]()
        try:
            for key in [*due]:
                row, writes = states[key]
                if key in gone:
                    self._outcomes.done(key, None)
                    del states[key]
                    continue
                objection = await self._writer.objection(tasks[key], writes[-1])
                due.remove(key)
                try:
                    answer = objection or await self._writer.send(writes[-1])
                except Misconfigured:  # refused outright
                    due.append(key)
                    raise
                if isinstance(answer, Write):
                    self._answer(states, key, answer)
                    sent.append(key)
                else:
                    self._outcomes.leave(row, answer)
                    states[key] = row, writes[:-1]
                self._stream.advances += 1
        except ConsumerError:
            # What this run never sent must not bar another subject.
            await self._store({key: (row, row.writes if key in due else it) for key, (row, it) in states.items()})
            raise
        await self._store(states)  # from now on, the worker erases each row as it applies its write
        if sent:
            await self._catch_up([states[key][1][-1] for key in sent])
            await self._store({key: states[key] for key in sent})
        return sent

    def _answer(self, states: Writes, key: int, answer: Write) -> None:
        row, writes = states[key]
        states[key] = row, [*writes[:-1], answer]
        self._counts[answer.kind] += 1

    async def _catch_up(self, sent: Sequence[Write]) -> None:
        witness, self._witness = await self.ready(), None
        async for _ in self._writer.catch_up(witness, sent):
            pass
        self._witness = witness

    async def _store(self, states: Writes) -> set[int]:
        """Also erases what the mirror applied before the receipt was stored. Returns the rows that are gone."""
        stream, writer = self._stream, self._writer

        def work(sql: Sql) -> set[int]:
            stored, gone = streams.named(sql, stream.name, 0, hold=True), set()
            now = stored.progress if stored else streams.Progress()
            witness = None if now.halt or now.epoch != self._epoch else self._witness
            for key, (row, writes) in states.items():
                last = writes[-1] if writes and writes[-1].last else None
                if last and (last.kept_anew or (witness and writer.is_applied(last, witness))):
                    kept.finish(sql, stream.id, row, last)
                elif not kept.store_writes(sql, stream.id, row, writes, self._subject):
                    gone.add(key)
            return gone

        return await stream.destination.write(work) if states else set()
