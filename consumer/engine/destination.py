"""Gives coroutines access to the destination, and holds what all streams share. Database calls run on other threads."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from consumer.base.runtime import Executor, Runtime, monotonic
from consumer.errors import ConsumerError
from consumer.ports import Source
from consumer.store import fencing
from consumer.store.database import Database, Sql
from consumer.store.fencing import Claim, Writer
from consumer.store.streams import Report

T = TypeVar("T")
ITEMS_MAX = 100


class Batches(Generic[T]):
    """Runs one job for all the items that are submitted at the same moment, so that they share a transaction."""

    def __init__(self, executor: Executor, job: Callable[[list[T]], None]) -> None:
        self._executor, self._job = executor, job
        self._waiting: list[tuple[T, asyncio.Future[None]]] = []

    def submit(self, item: T) -> "asyncio.Future[None]":
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)
        self._waiting.append((item, future := loop.create_future()))
        return future

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for start in range(0, len(waiting), ITEMS_MAX):
            self._start(waiting[start : start + ITEMS_MAX])

    def _start(self, batch: "list[tuple[T, asyncio.Future[None]]]") -> None:
        running = self._executor.submit(partial(self._job, [item for item, _ in batch]))
        running.add_done_callback(partial(self._finish, batch))

    def _finish(self, batch: "list[tuple[T, asyncio.Future[None]]]", done: "asyncio.Future[None]") -> None:
        """Reports a batch's outcome. After a failure, each item is tried alone, so that one cannot fail the others."""
        error = done.exception()
        for item, future in batch:
            if error is None:
                future.set_result(None)
            elif len(batch) > 1:
                self._start([(item, future)])
            else:
                future.set_exception(error)


RENEW_SECONDS = 600
RENEW_PATIENCE_SECONDS = 2
RETRY_SECONDS = 1
RATE = 0.999  # Our clock may run slightly fast, and must never take us ahead of the source.


class SourceClock:
    """Tells the time by one server's clock.

    It reads that clock now and then, and adds our own elapsed time, so it keeps working while the server is down.
    """

    def __init__(self) -> None:
        self._reading: tuple[int, float] | None = None  # The server's time, and when its answer came.
        self._next_at = -math.inf
        self._lock = asyncio.Lock()

    @property
    def known(self) -> bool:
        return self._reading is not None

    async def millis(self, source: Source) -> int:
        """Returns the server's time. The first reading must succeed, but a later one that fails is skipped."""
        async with self._lock:
            if self._reading is None:
                await asyncio.sleep(self._next_at - monotonic())
                self._next_at = monotonic() + RETRY_SECONDS
                self._reading = await source.now_millis(), monotonic()
                self._next_at = monotonic() + RENEW_SECONDS
            elif monotonic() >= self._next_at:
                self._next_at = monotonic() + RENEW_SECONDS
                with contextlib.suppress(ConsumerError, TimeoutError):
                    async with asyncio.timeout(RENEW_PATIENCE_SECONDS):
                        self._reading = await source.now_millis(), monotonic()
            millis, read_at = self._reading
            return millis + int((monotonic() - read_at) * RATE * 1000)


READERS = 3
SCAN_PAGES_HELD_MAX = 8


def in_transaction(begin: Callable[[], contextlib.AbstractContextManager[Sql]], work: Callable[[Sql], T]) -> T:
    with begin() as sql:
        return work(sql)


class Destination:
    """Runs reads and writes of the database for all the streams of a process."""

    def __init__(self, runtime: Runtime, database: Database) -> None:
        self.runtime, self.database = runtime, database
        self.writes = runtime.executor("destination writes", database.writers)
        # Each server has its own limit, so that one that hangs cannot stop the scans of the others.
        self.scan_slots = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(SCAN_PAGES_HELD_MAX))
        self.clocks = defaultdict[str, SourceClock](SourceClock)  # There is one for each server.
        self.on_written: Callable[[str], None] = lambda stream: None  # It is called after each write to a stream.
        self.written_at = self.heartbeat_at = -math.inf  # When each last succeeded, on the monotonic clock.
        self.claims, self.releases = Batches(self.writes, self._claim), Batches(self.writes, self._release)
        self._reads = runtime.executor("destination reads", READERS)

    def now_millis(self) -> int:
        return int(self.runtime.now() * 1000)

    async def read(self, work: Callable[[Sql], T]) -> T:
        """Runs `work` in a read transaction, and returns its result."""
        return await self._reads.submit(partial(in_transaction, self.database.read, work))

    async def write(self, work: Callable[[Sql], T]) -> T:
        """Runs `work` in a write transaction.

        It must not change a stream's records or progress: use `Stream.write` for that.
        """
        return await self.writes.submit(partial(in_transaction, self.database.write, work))

    def _claim(self, asked: list[tuple[Claim, Callable[[Writer | None], None]]]) -> None:
        """Makes several claims in one transaction, and calls back each with its writer, or with None if it failed."""
        writers = fencing.claim(self.database, [claim for claim, _ in asked], self.now_millis())
        for claim, tell in asked:
            tell(writers.get(claim.owner))

    def _release(self, leaving: list[tuple[Writer, Report]]) -> None:
        fencing.release(self.database, leaving, self.now_millis())
