"""Keeps this process's claims on its streams, and lets a command take a stream from a worker."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from consumer.base.logs import log
from consumer.base.runtime import Condition, monotonic, race
from consumer.engine.destination import Destination
from consumer.engine.stream import WORKING, LiveStatus, Stream
from consumer.errors import ConsumerError, Retryable
from consumer.reasons import State
from consumer.store import schema
from consumer.store import streams as stored
from consumer.store.database import Lock
from consumer.store.fencing import Writer
from consumer.store.streams import Report, StreamRow

TICK_SECONDS = 1
HEARTBEAT_SECONDS = 5
REPORT_GAP_SECONDS = 0.5
UNANSWERED_SECONDS = 10
REQUEST_SECONDS = 5  # A request for a stream lapses after this long, unless it is renewed.


class StaleTimer:
    """Measures how long stored values have stayed the same.

    It uses our own clock, since another machine's may be wrong.
    """

    def __init__(self) -> None:
        self._since: dict[object, tuple[object, float]] = {}

    def seconds(self, key: object, value: object) -> float:
        """Returns how long `key` has had this value."""
        if key not in self._since or self._since[key][0] != value:
            self._since[key] = value, monotonic()
        return monotonic() - self._since[key][1]

    def abandoned(self, row: StreamRow) -> bool:
        """Returns whether the stream's lock may be broken, because it has no writer or its writer is silent.

        A pooler or a cut connection can leave a lock with no writer. A command on a halted stream is repairing it, so
        it keeps its lock however silent it is.
        """
        silent = self.seconds(row.id, (row.version, row.heartbeat_millis))
        repairing = row.halted and row.role == "command"
        return row.owner is None or (silent > schema.HEARTBEAT_STALE_SECONDS and not repairing)

    def requested(self, row: StreamRow) -> bool:
        """Returns whether another process has recently asked for the stream."""
        return self.seconds((row.id, "wanted"), row.wanted) < REQUEST_SECONDS and row.wanted > 0


class Leases:
    """Reads every stream's row once a second, which is called a tick, and writes this process's heartbeats."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self.streams: dict[str, Stream] = {}
        self.rows: dict[str, StreamRow] = {}
        self.taken: set[Lock] = set()
        self.displaced: set[Writer] = set()
        self.timer, self.ticked = StaleTimer(), Condition()
        self.error: str | None = None  # Why the destination cannot be reached.
        self._executor = destination.runtime.executor("leases", 2)  # It must never queue behind the streams' writes.
        self._reading = asyncio.Lock()
        self._ticks_begun = self._ticks_done = 0
        self._changed: set[str] = set()
        self._change = Condition()

    async def register(self, streams: Sequence[Stream]) -> None:
        """Gives each new stream its row in the destination."""
        await self.destination.write(
            lambda sql: stored.register(sql, {stream.name: stream.live.source for stream in streams})
        )
        await self._tick()

    def watch(self, streams: Sequence[Stream]) -> None:
        """Sets the streams that this process runs."""
        self.streams = {stream.name: stream for stream in streams}
        for stream in streams:
            stream.live.on_change = self._note_change

    async def run(self) -> None:
        await race(self._watch(), self._beat())

    async def next_tick(self) -> None:
        """Waits for a fresh read. Afterwards, `rows` shows every write that was made before this call."""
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
        # No writer can send heartbeats while the destination is down, so the timer starts again.
        self.error, self.timer = cause, StaleTimer()

    async def _tick(self) -> None:
        def read() -> tuple[dict[str, StreamRow], set[Lock], set[Writer]]:
            writers = {name: stream.writer for name, stream in self.streams.items()}
            versions = {writer: writer.version for writer in writers.values() if writer}
            with self.destination.database.read() as sql:
                schema.require_current(sql)
                rows = stored.every(sql, self.destination.now_millis())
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
        """Writes a heartbeat for all streams at a fixed interval, and sooner for those whose state has changed."""
        due = monotonic() + HEARTBEAT_SECONDS
        while True:
            await self._change.until(lambda: self._changed, due - monotonic())
            names, self._changed = self._changed, set()
            if not names or monotonic() >= due:
                names, due = set(self.streams), monotonic() + HEARTBEAT_SECONDS
            with contextlib.suppress(Retryable):  # The streams' own writes report the error.
                await self._report([stream for name, stream in self.streams.items() if name in names])
            await asyncio.sleep(REPORT_GAP_SECONDS)

    async def report_stopped(self) -> None:
        """Marks all working streams as stopped in one write, since the process may exit before each has let go."""
        with contextlib.suppress(ConsumerError):
            await self._report([it for it in self.streams.values() if it.live.state in WORKING], State.STOPPED)

    async def _report(self, streams: list[Stream], state: State | None = None) -> None:
        def report(live: LiveStatus) -> Report:
            return Report(state, verified_millis=live.verified_millis) if state else live.report()

        def write() -> None:
            with self.destination.database.write() as sql:
                reports = {
                    (writer.id, writer.owner): report(stream.live) for stream in streams if (writer := stream.writer)
                }
                stored.heartbeats(sql, reports, self.destination.now_millis())

        if any(stream.writer for stream in streams):
            await self._executor.submit(write)
        self.destination.heartbeat_at = monotonic()

    def _note_change(self, live: LiveStatus) -> None:
        self._changed.add(live.name)
        self._change.notify()


def lost(row: StreamRow | None, owner: str, version: int) -> bool:
    """Returns whether a writer has lost its stream.

    A version that went back means that the destination was restored, or failed over to a replica that lagged.
    """
    return row is None or row.owner != owner or row.version < version
