"""Watches every stream's row with one read a second, and keeps this process's heartbeats with one write."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from consumer.base.logs import log
from consumer.base.runtime import Condition, monotonic, race
from consumer.engine.handle import Destination, StreamHandle
from consumer.engine.live import WORKING, LiveStatus
from consumer.errors import ConsumerError, Retryable
from consumer.reasons import State
from consumer.store import schema, streams
from consumer.store.database import Lock
from consumer.store.streams import Report, StreamRow
from consumer.store.writer import Writer

TICK_SECONDS = 1
HEARTBEAT_SECONDS = 5
REPORT_GAP_SECONDS = 0.5
UNANSWERED_SECONDS = 10
REQUEST_SECONDS = 5  # how long a request for a stream stands unless it is renewed


class StaleTimer:
    """How long values have stayed the same, by our own clock: another machine's may be anywhere."""

    def __init__(self) -> None:
        self._since: dict[object, tuple[object, float]] = {}

    def seconds(self, key: object, value: object) -> float:
        if key not in self._since or self._since[key][0] != value:
            self._since[key] = value, monotonic()
        return monotonic() - self._since[key][1]

    def abandoned(self, row: StreamRow) -> bool:
        """Whether the lock may be broken. A command on a halted stream is repairing it, and keeps it.

        A lock with no writer behind it is one that a pooler, or a connection that was cut, has left behind.
        """
        silent = self.seconds(row.id, (row.version, row.heartbeat_millis))
        repairing = row.halted and row.role == "command"
        return row.owner is None or (silent > schema.HEARTBEAT_STALE_SECONDS and not repairing)

    def requested(self, row: StreamRow) -> bool:
        return self.seconds((row.id, "wanted"), row.wanted) < REQUEST_SECONDS and row.wanted > 0


class Leases:
    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self.handles: dict[str, StreamHandle] = {}
        self.rows: dict[str, StreamRow] = {}
        self.taken: set[Lock] = set()
        self.displaced: set[Writer] = set()
        self.timer, self.ticked = StaleTimer(), Condition()
        self.error: str | None = None  # why the destination cannot be reached
        self._executor = destination.runtime.executor("leases", 2)  # so that it never queues behind the streams
        self._reading = asyncio.Lock()
        self._ticks_begun = self._ticks_done = 0
        self._changed: set[str] = set()
        self._change = Condition()

    async def register(self, handles: Sequence[StreamHandle]) -> None:
        await self.destination.write(
            lambda sql: streams.register(sql, {handle.name: handle.live.source for handle in handles})
        )
        await self._tick()

    def watch(self, handles: Sequence[StreamHandle]) -> None:
        self.handles = {handle.name: handle for handle in handles}
        for handle in handles:
            handle.live.on_change = self._note_change

    async def run(self) -> None:
        await race(self._watch(), self._beat())

    async def next_tick(self) -> None:
        """Afterwards `rows` shows every write that was made before this call."""
        begun = self._ticks_begun
        await self.ticked.until(lambda: self._ticks_done > begun)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            overdue = asyncio.get_running_loop().call_later(
                UNANSWERED_SECONDS, self._mark_unreachable, f"{self.destination.database.label} does not answer."
            )
            try:
                await self._tick()
            except Retryable as error:
                self._mark_unreachable(error.message)
            finally:
                overdue.cancel()

    def _mark_unreachable(self, cause: str) -> None:
        if not self.error:
            log(logging.WARNING, "destination_unreachable", cause)
        # While the destination is away no writer can beat, so that silence counts against none.
        self.error, self.timer = cause, StaleTimer()

    async def _tick(self) -> None:
        def read() -> tuple[dict[str, StreamRow], set[Lock], set[Writer]]:
            writers = {name: handle.writer for name, handle in self.handles.items()}
            versions = {writer: writer.version for writer in writers.values() if writer}
            with self.destination.database.read() as sql:
                schema.require_current(sql)
                rows = streams.every(sql, self.destination.now_millis())
                awaited = [rows[name].lock for name, writer in writers.items() if name in rows and not writer]
                taken = sql.taken(awaited) if awaited else set()
            return rows, taken, {w for w, version in versions.items() if lost(rows.get(w.name), w.owner, version)}

        async with self._reading:
            self._ticks_begun += 1
            self.rows, self.taken, self.displaced = await self._executor.submit(read)
            self._ticks_done = self._ticks_begun
        if self.error:
            log(logging.INFO, "destination_reachable", f"{self.destination.database.label} answers again.")
        self.error = None
        self.ticked.notify()

    async def _beat(self) -> None:
        due = monotonic() + HEARTBEAT_SECONDS
        while True:
            await self._change.until(lambda: self._changed, due - monotonic())
            names, self._changed = self._changed, set()
            if not names or monotonic() >= due:
                names, due = set(self.handles), monotonic() + HEARTBEAT_SECONDS
            with contextlib.suppress(Retryable):  # the streams' own writes report it
                await self._report([handle for name, handle in self.handles.items() if name in names])
            await asyncio.sleep(REPORT_GAP_SECONDS)

    async def report_stopped(self) -> None:
        """One write for all, since the process may have to exit before each stream has let go."""
        with contextlib.suppress(ConsumerError):
            await self._report([it for it in self.handles.values() if it.live.state in WORKING], State.STOPPED)

    async def _report(self, handles: list[StreamHandle], state: State | None = None) -> None:
        def report(live: LiveStatus) -> Report:
            return Report(state, verified_millis=live.verified_millis) if state else live.report()

        def write() -> None:
            with self.destination.database.write() as sql:
                reports = {
                    (writer.id, writer.owner): report(handle.live) for handle in handles if (writer := handle.writer)
                }
                streams.heartbeats(sql, reports, self.destination.now_millis())

        if any(handle.writer for handle in handles):
            await self._executor.submit(write)
        self.destination.heartbeat_at = monotonic()

    def _note_change(self, live: LiveStatus) -> None:
        self._changed.add(live.name)
        self._change.notify()


def lost(row: StreamRow | None, owner: str, version: int) -> bool:
    """A version that went back means that the destination was restored, or failed over to a replica that lagged."""
    return row is None or row.owner != owner or row.version < version
