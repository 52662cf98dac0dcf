"""Writes the rows that a restore lost back to the source, each of them once.

The rows go a chunk at a time: read what the source has, decide, send, and then find each write in the feed. A row
keeps its text until the mirror has applied its write, so a write that another restore loses is simply made again.
"""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, get_args

import msgspec

from consumer.base.files import Scratch
from consumer.base.runtime import retry
from consumer.engine.stream import Stream
from consumer.errors import ConsumerError, Diverged, Halt, Misconfigured, Refetch
from consumer.losses import KIND_OF, Family, Kept, Kind
from consumer.model import Witness
from consumer.reasons import Reason
from consumer.recovery.incident import reconciles
from consumer.sources.qilbeedb import writes
from consumer.sources.qilbeedb.put_back import PLANNED, Decision, Planner, Why
from consumer.sources.qilbeedb.source import Qilbee
from consumer.sources.qilbeedb.wire import Position
from consumer.sources.qilbeedb.writes import Version, Write, WriteClient
from consumer.store import kept, streams
from consumer.store.database import Lock, Sql
from consumer.store.records import Records

CHUNK_ROWS = 100
WAITING, BACK = "waiting", "back"
OPEN_ROWS = "outcome = 'kept'"


class Choice(NamedTuple):
    """Which rows the operator wants back."""

    only: Collection[Kind] = ()
    before_millis: int | None = None


class Task(NamedTuple):
    row: Kept
    family: Family
    sources: Sequence[Version] | None = ()  # the present versions of the row's sources, or None if one is gone


class Results:
    """What one run has decided for each row. It is a temporary table, since there may be any number of rows."""

    def __init__(self) -> None:
        self._scratch = Scratch("CREATE TABLE results (id INTEGER PRIMARY KEY, state, record_id, cause, version)")
        self.total = self.decided = 0

    def add(self, rows: Iterator[Kept]) -> None:
        while some := list(islice(rows, kept.CHUNK)):
            self._scratch.put("results", ((row.id, WAITING, None, None, None) for row in some))
            self.total += len(some)

    def set(self, row: Kept, result: Version | Why) -> None:
        state, version = (result, None) if isinstance(result, str) else (BACK, msgspec.json.encode(result))
        self._scratch.put("results", [(row.id, state, row.record_id, row.cause, version)])
        self.decided += 1

    def chunks(self, condition: str) -> Iterator[list[Any]]:
        query, after = f"SELECT * FROM results WHERE id > ? AND {condition} ORDER BY id LIMIT {CHUNK_ROWS}", 0
        while found := self._scratch.rows(query, after):
            yield found
            after = found[-1][0]

    def version(self, row: Kept) -> Version | str:
        """Returns the version by which the source has the row again, or else the row's state."""
        if row.outcome != "kept":
            return Version(row.new_id, row.new_revision or 0, row.new_event) if row.new_id else row.outcome
        for state, version in self._scratch.rows("SELECT state, version FROM results WHERE id = ?", row.id):
            return msgspec.json.decode(version, type=Version) if version else str(state)
        return "not_selected"

    def as_json(self) -> dict[str, Any]:
        """`left_alone` is an iterator, so that it can be printed without being held in memory."""
        alone = f"state NOT IN ('{WAITING}', '{BACK}')"
        reasons = dict(self._scratch.rows(f"SELECT state, count(*) FROM results WHERE {alone} GROUP BY 1"))
        rows = (row for chunk in self.chunks(alone) for row in chunk) if reasons else ()
        left = ({"record_id": key, "cause": cause, "reason": why} for _, why, key, cause, _ in rows)
        return {"reasons": reasons, "left_alone": left}


class PutBack:
    """Puts back one stream's kept rows. With no `writer` it can only plan."""

    _planner: Planner

    def __init__(self, stream: Stream, source: Qilbee, writer: WriteClient | None, choice: Choice) -> None:
        self._stream, self._source, self._writer, self._choice = stream, source, writer, choice
        self._results, self._epoch = Results(), 0
        self._announced: set[int] = set()  # The epochs of the reconciles for which the history has this put-back.
        self._written, self._planned = Counter[Kind](), Counter[Kind]()

    @contextlib.asynccontextmanager
    async def permission(self) -> AsyncIterator[None]:
        """Checks the writer's key, and keeps any other put-back out. Whatever writes must run inside it."""
        stream, writer = self._stream, self._keyed()
        await stream.stored()
        await retry(writer.identify, stream.backoff())
        self._require_capabilities(self._choice.only or get_args(Kind), every=True)
        database, lock = stream.destination.database, Lock(0, stream.id)
        if not await stream.destination.writes.submit(partial(database.try_lock, lock)):
            raise ConsumerError(f"Another put-back is at work on {stream.name}. Wait for it to finish, or stop it.")
        try:
            senders = await stream.destination.read(lambda sql: kept.distinct(sql, stream.id, "sender", OPEN_ROWS))
            if others := set(senders) - {writer.subject}:  # The server keeps idempotency keys by subject.
                raise Misconfigured(
                    f"A put-back by subject {min(others)!r} left commands unanswered, and this key's is "
                    f"{writer.subject!r}, under which they could be made twice. Finish it with a key of "
                    f"{min(others)!r} first."
                )
            yield
        finally:
            database.unlock(lock)

    async def plan(self) -> dict[str, Any]:
        await retry(partial(self._run, OPEN_ROWS, sending=False), self._stream.backoff())
        return self._report(self._planned)

    async def apply(self) -> dict[str, Any]:
        """Returns the counts of all that this object has written, and the rows that it left alone."""
        if self._keyed().lacks:
            await self.plan()
            self._require_capabilities(self._planned)
        await retry(partial(self._run, OPEN_ROWS, sending=True), self._stream.backoff())
        return self._report(self._written)

    async def obstacles(self, fork: str, revived: AsyncIterator[list[Kept]]) -> Counter[str]:
        """For a reconcile that has stored nothing yet: counts the revived records that we could not end, by reason."""
        await self._begin([fork])
        reasons, kinds = Counter[str](), set[Kind]()
        async for rows in revived:
            tasks = await self._stream.records(partial(self._tasks, rows))
            for _, decision in await self._decide(tasks):
                reasons.update([decision] if isinstance(decision, str) else [])
                kinds.update([decision.kind] if isinstance(decision, Write) else [])
        self._require_capabilities(kinds)
        return reasons

    async def end_revived(self, epoch: int) -> None:
        """For a reconcile that has kept its revived records under this epoch, and has yet to list the source."""
        await self._run(f"{OPEN_ROWS} AND action = 'added' AND epoch = {epoch}", sending=True)

    async def require_reconciled(self) -> Witness:
        stream = self._stream
        await stream.stored()
        stream.require_binding()
        if halt := stream.progress.halt:
            raise Halt(halt.reason, "Nothing can be put back until the stream has been reconciled.")
        if (witness := stream.progress.witness) is None:
            raise ConsumerError(f"The destination holds nothing for {stream.name} yet. Start it with `consumer run`.")
        if self._epoch not in (0, stream.progress.epoch):
            raise Refetch("The stream was reconciled again meanwhile.")
        await self._source.identify()
        if not await self._source.holds(witness):
            raise Halt(Reason.HISTORY_INCOMPATIBLE, "The server no longer holds all that the mirror has applied.")
        return witness

    async def _run(self, condition: str, *, sending: bool) -> None:
        """Makes one attempt at the rows that meet the condition. An error may hide a restore, so it starts afresh."""
        stream, is_reconciling = self._stream, self._stream.writer is not None
        results, self._planned, self._epoch = Results(), Counter(), 0
        if not is_reconciling:
            await self.require_reconciled()
        self._results, self._epoch = results, stream.progress.epoch

        def load(sql: Sql) -> list[str]:
            results.add(kept.every(sql, stream.id, condition, text=False))
            return kept.distinct(sql, stream.id, "evidence", condition)

        try:
            await self._begin(await stream.destination.read(load))
            decided = -1
            while decided < results.decided:  # A derived record is decided in a later pass than its sources.
                decided = results.decided
                for chunk in results.chunks(f"state = '{WAITING}'"):
                    if not is_reconciling:
                        await self.require_reconciled()
                    await self._put_back([key for key, *_ in chunk], sending=sending)
                    stream.on_scan(results.decided / results.total)
            if sending and not is_reconciling:
                await self._close_applied()
        except Diverged as lost:
            raise lost if is_reconciling else Refetch(lost.seen) from None

    async def _begin(self, forks: list[str]) -> None:
        async def ended_before(ids: Collection[str]) -> list[str]:
            marks = await self._stream.records(lambda mirror: mirror.marks(ids))
            return [key for key, mark in marks.items() if mark.reason == "source_changed"]

        self._planner = Planner(self._source, self._writer, ended_before)
        await self._planner.begin(forks)

    async def _put_back(self, ids: list[int], *, sending: bool) -> None:
        def load(mirror: Records) -> list[Task]:
            rows = kept.select(mirror.sql, mirror.stream_id, f"{OPEN_ROWS} AND id = ANY(?) ORDER BY id", ids)
            return self._tasks(rows, mirror)

        decisions = await self._decide(await self._stream.records(load))
        due = [(task, it) for task, it in decisions if isinstance(it, Write)]
        results = [(task.row, it) for task, it in decisions if not isinstance(it, Write)]
        if not sending:
            self._planned.update(write.kind for _, write in due)
            self._planned.update("reviews" for _, write in due if write.then_review)
            results += [(task.row, Version(task.row.record_id, 0, PLANNED)) for task, _ in due]
        elif due:
            results += await self._send(due)
        if sending:
            await self._stream.destination.write(partial(self._note_versions, results))
        for row, result in results:
            self._results.set(row, result)

    def _tasks(self, rows: list[Kept], mirror: Records) -> list[Task]:
        """Gathers what the decision on each row depends on. A row whose sources are still undecided is left out."""
        cited = {row.id: self._source.parse(row.record).sources for row in rows if row.record}
        ids = [*(row.record_id for row in rows), *(key for sources in cited.values() for key, _ in sources)]
        families, tasks = kept.families(mirror.sql, mirror.stream_id, ids, text=False), []
        for row in rows:
            family = families.get(row.record_id, Family([row.record_id]))
            sources = [self._version_now(Version(*it), row, families) for it in cited.get(row.id, ())]
            found = [source for source in sources if isinstance(source, Version)]
            if WAITING not in sources:
                family = family if row.id else family._replace(rows=[*family.rows, row])
                tasks.append(Task(row, family, found if len(found) == len(sources) else None))
        return tasks

    def _version_now(self, cited: Version, row: Kept, families: Mapping[str, Family]) -> Version | str:
        """Follows a version that the row cites through each restore that lost it, and each put-back since."""
        for lost in families[cited.record_id].rows if cited.record_id in families else ():
            if lost.epoch >= row.epoch and not lost.is_end and (lost.record_id, lost.revision) == cited[:2]:
                if isinstance(now := self._results.version(lost), str):
                    return now
                cited = now
        return cited

    async def _decide(self, tasks: list[Task]) -> list[tuple[Task, Decision]]:
        ids = {key for task in tasks for key in (*task.family.ids, *(it.record_id for it in task.sources or ()))}
        await self._planner.read(sorted(ids))
        return [
            (task, self._planner.written(task.row) or self._why_not(task) or await self._planner.decide(*task))
            for task in tasks
        ]

    def _why_not(self, task: Task) -> Why | None:
        row, (only, before) = task.row, self._choice
        if row.cause == "conflict" or row.cause == "unknown":
            return row.cause
        if task.family.rows[-1].id != row.id:
            return "superseded"
        if only and KIND_OF[row.cause] not in only:
            return "not_selected"
        return "too_recent" if before is not None and (row.written_at_millis or before) >= before else None

    async def _send(self, due: list[tuple[Task, Write]]) -> list[tuple[Kept, Version | Why]]:
        """Sends a chunk's writes one at a time, since each takes the server's one lock."""
        write_store, answers = self._stream.destination.write, list[tuple[Kept, Version | Why]]()
        epochs = {task.row.epoch for task, _ in due} - self._announced
        due = await write_store(partial(self._note_sending, due, epochs))
        self._announced |= epochs
        unsent, copies = {task.row.id for task, _ in due if not task.row.sender}, list[tuple[Task, str]]()
        try:
            for task, write in due:
                answer = await self._send_one(task.row, write, unsent)
                if isinstance(answer, Version) and write.kind == "creates":
                    copies.append((task, answer.record_id))
                if isinstance(answer, Version) and write.then_review:
                    review = writes.review(self._source.client.scope, answer, write.then_review)
                    answer = await self._send_one(task.row, review, set())
                answers.append((task.row, answer))
        finally:
            await write_store(partial(self._note_answers, copies, unsent))
        await self._planner.read_feed()
        answers = [(row, it if isinstance(it, str) else self._planner.in_feed(*it[:2])) for row, it in answers]
        if any(isinstance(it, Version) and not it.digest for _, it in answers):
            raise Diverged("The server has lost a write that it had just acknowledged.")
        return answers

    async def _send_one(self, row: Kept, write: Write, unsent: set[int]) -> Version | Why:
        """Takes the row out of `unsent` unless the write surely did nothing."""
        if write.record_id:
            await self._planner.read_feed()
            if self._planner.ends_derived(row, write):
                return "ends_derived"
        was_unsent = unsent & {row.id}
        unsent -= was_unsent
        try:
            answer = await self._keyed().send(write)
        except Misconfigured:  # The server refused the key, so it wrote nothing.
            unsent |= was_unsent
            raise
        if isinstance(answer, Version):
            self._written[write.kind] += 1
        else:
            unsent.add(row.id)
        self._stream.advances += 1
        return answer

    def _note_sending(self, due: list[tuple[Task, Write]], epochs: set[int], sql: Sql) -> list[tuple[Task, Write]]:
        """Notes who is about to send each create. Returns the writes whose rows have not been erased meanwhile.

        It also adds the put-back to the history under each of these epochs, so that each incident's report has it.
        """
        stream, subject = self._stream, self._keyed().subject
        for epoch in sorted(epochs):
            scan = stream.progress.scan  # A reconcile that is still under way is not in the history yet.
            evidence = reconciles(sql, stream.id, None).get(epoch, scan and scan.evidence)
            detail = {"epoch": epoch, "reason": None, "subject": subject, "evidence": evidence}
            streams.add_history(sql, stream.id, "put_back", detail, stream.now_millis(), stream.progress.position)
        note = partial(kept.change, sql, stream.id, "sender = coalesce(?, sender)", "id = ?")
        return [(task, write) for task, write in due if note(None if write.record_id else subject, task.row.id)]

    def _note_answers(self, copies: list[tuple[Task, str]], unsent: set[int], sql: Sql) -> None:
        for task, copy in copies:
            kept.note_copy(sql, self._stream.id, task.row, task.family.ids[0], copy)
        kept.change(sql, self._stream.id, "sender = NULL", "id = ANY(?)", sorted(unsent))

    def _note_versions(self, results: list[tuple[Kept, Version | Why]], sql: Sql) -> None:
        """Stores the event that brought each row back. The worker closes the row when it applies that event."""
        for row, it in results:
            if isinstance(it, Version):
                kept.note_version(sql, self._stream.id, row, it.record_id, it.revision, it.digest)

    async def _close_applied(self) -> None:
        """Closes the rows whose events the mirror has already passed, which the worker will therefore never do.

        The mirror's position is taken before the feed is read once more. If that read succeeds, then the mirror
        passed those events in the same history in which we found them.
        """
        stream, applied = self._stream, Position.of(await self.require_reconciled()).applied.sequence
        await self._planner.read_feed()

        def close(ids: list[int], sql: Sql) -> None:
            row = streams.named(sql, stream.name, 0, hold=True)
            if row and not row.halted and row.progress.epoch == self._epoch:
                kept.close(sql, stream.id, "put_back", "id = ANY(?)", ids)

        for chunk in self._results.chunks(f"state = '{BACK}'"):
            if ids := [key for key, *_, it in chunk if msgspec.json.decode(it, type=Version).position <= applied]:
                await stream.destination.write(partial(close, ids))

    def _require_capabilities(self, kinds: Collection[Kind], *, every: bool = False) -> None:
        """Refuses a key that cannot make one of these kinds of write or, with `every`, that can make none of them."""
        lacks = self._writer.lacks if self._writer else {}
        if (barred := [kind for kind in kinds if kind in lacks]) and not (every and len(barred) < len(kinds)):
            raise Misconfigured(
                f"The key lacks {lacks[barred[0]]}, which the {barred[0]} need. "
                "Name a key that has it with --key-file or --key-env."
            )

    def _report(self, counts: Counter[Kind]) -> dict[str, Any]:
        return {**{kind: counts[kind] for kind in get_args(Kind)}, **self._results.as_json()}

    def _keyed(self) -> WriteClient:
        if self._writer is None:
            raise RuntimeError("Writing needs a writer's key.")
        return self._writer
