"""The destination and one stream's rows in it, for coroutines: each call runs in an executor's thread."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVar

from consumer.base.runtime import Condition, Runtime, monotonic
from consumer.engine.batches import Batches
from consumer.engine.clock import SourceClock
from consumer.engine.live import LiveStatus
from consumer.errors import ConsumerError, Fenced
from consumer.ports import Lookup
from consumer.store import claims, streams
from consumer.store.claims import Claim
from consumer.store.database import Database, Sql
from consumer.store.records import Records
from consumer.store.streams import Progress, Report, StreamRow
from consumer.store.transaction import Handler, Transaction
from consumer.store.writer import Writer

T = TypeVar("T")
READERS = 3
SCAN_PAGES_HELD_MAX = 8


class Destination:
    """The destination, shared by all the streams of a process."""

    def __init__(self, runtime: Runtime, database: Database) -> None:
        self.runtime, self.database = runtime, database
        self.writes = runtime.executor("destination writes", database.writers)
        # By server, so that one that hangs cannot take the room of the others.
        self.scan_rooms = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(SCAN_PAGES_HELD_MAX))
        self.clocks = defaultdict[str, SourceClock](SourceClock)  # by server
        self.on_written: Callable[[str], None] = lambda stream: None  # told after each write to a stream
        self.written_at = self.heartbeat_at = -math.inf  # the last of each to succeed, on the monotonic clock
        self.claims, self.releases = Batches(self.writes, self._claim), Batches(self.writes, self._release)
        self._reads = runtime.executor("destination reads", READERS)

    def now_millis(self) -> int:
        return int(self.runtime.now() * 1000)

    async def read(self, work: Callable[[Sql], T]) -> T:
        def job() -> T:
            with self.database.read() as sql:
                return work(sql)

        return await self._reads.submit(job)

    async def write(self, work: Callable[[Sql], T]) -> T:
        """For what is not a stream's mirror or progress. Those go through its `StreamHandle`."""

        def job() -> T:
            with self.database.write() as sql:
                return work(sql)

        return await self.writes.submit(job)

    def _claim(self, asked: list[tuple["StreamHandle", Claim]]) -> None:
        writers = claims.claim(self.database, [claim for _, claim in asked], self.now_millis())
        for handle, claim in asked:
            handle.writer = writers.get(claim.owner)

    def _release(self, leaving: list[tuple[Writer, Report]]) -> None:
        claims.release(self.database, leaving, self.now_millis())


class StreamHandle:
    def __init__(self, destination: Destination, name: str, handler: Handler | None = None) -> None:
        self.destination, self.name, self.handler = destination, name, handler
        self.live = LiveStatus(name)
        self.changed = Condition()
        self.id = 0
        self.writer: Writer | None = None
        self.queued_at: float | None = None  # since when a write has been unfinished
        self.running_since: float | None = None  # since when it has been in its transaction
        self._turn = asyncio.Lock()

    @property
    def progress(self) -> Progress:
        return self.live.progress

    def require_handler(self) -> None:
        self.progress.require_handler(self.name, self.handler.name if self.handler else None)

    def adopt(self, row: StreamRow) -> None:
        self.id, self.live.progress = row.id, row.progress
        self.live.verified_millis = row.report.verified_millis

    async def stored(self) -> StreamRow:
        row = await self.destination.read(lambda sql: streams.named(sql, self.name, self.destination.now_millis()))
        if row is None:
            raise ConsumerError(f"The destination holds nothing for {self.name} yet. Start it with `consumer run`.")
        self.adopt(row)
        return row

    async def look(self, question: Callable[[Lookup], T]) -> T:
        return await self.records(question)

    async def records(self, question: Callable[[Records], T]) -> T:
        return await self.destination.read(lambda sql: question(Records(sql, self.id)))

    async def claim(self, row: StreamRow, role: str, *, break_lock: bool = False) -> bool:
        owner = f"{role}:{self.destination.runtime.random.getrandbits(64):016x}"
        self.adopt(row)
        await self._in_turn(lambda: self.destination.claims.submit((self, Claim(row, owner, break_lock))))
        return self.writer is not None

    async def write(self, work: Callable[[Transaction], T]) -> T:
        writer, report = self._held(), self.live.report()
        clock = asyncio.get_running_loop().time

        def timed(transaction: Transaction) -> T:
            self.running_since = clock()
            return work(transaction)

        return await self._run(lambda: writer.write(timed, self.handler, report, self.destination.now_millis()))

    async def reread(self) -> None:
        writer = self._held()
        await self._run(lambda: writer.reread(self.destination.now_millis()))

    async def release(self) -> None:
        report = self.live.report()

        def submit() -> "asyncio.Future[None]":
            writer, self.writer = self.writer, None
            return (
                self.destination.releases.submit((writer, report))
                if writer
                else asyncio.ensure_future(asyncio.sleep(0))
            )

        if self.writer or self._turn.locked():  # a claim may be under way
            await self._in_turn(submit)

    def _held(self) -> Writer:
        if self.writer is None:
            raise Fenced(f"This process is not the writer of {self.name}.")
        return self.writer

    def _run(self, job: Callable[[], T]) -> Awaitable[T]:
        return self._in_turn(lambda: self.destination.writes.submit(job))

    async def _in_turn(self, submit: Callable[[], "asyncio.Future[T]"]) -> T:
        """A write outlives a cancelled caller, and the next one waits for it, so none is ever made twice."""
        await self._turn.acquire()
        self.queued_at = monotonic()
        future = submit()
        future.add_done_callback(self._written)
        return await asyncio.shield(future)

    def _written(self, future: "asyncio.Future[T]") -> None:
        if not future.exception() and self.running_since is not None:  # a cancelled caller will not ask for it
            self.destination.written_at = monotonic()
        self.queued_at = self.running_since = None
        if self.writer:
            self.live.changes_applied += self.writer.progress.changes - self.progress.changes
            self.live.progress = self.writer.progress
        self._turn.release()
        self.changed.notify()
        self.destination.on_written(self.name)
