"""Watches every stream's row with one read a second, and keeps this process's heartbeats with one write."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from consumer.engine.live import Live
from consumer.engine.seat import Seat, Site
from consumer.errors import Trouble
from consumer.logs import log
from consumer.runtime import Signal, monotonic, race
from consumer.store import schema, streams
from consumer.store.database import Lock
from consumer.store.streams import StreamRow
from consumer.store.writer import Writer

TICK_SECONDS = 1
HEARTBEAT_SECONDS = 5
REPORT_GAP_SECONDS = 0.5
UNANSWERED_SECONDS = 10
REQUEST_SECONDS = 5  # how long a request for a stream stands unless it is renewed


class Stillness:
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


class Roster:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.seats: dict[str, Seat] = {}
        self.rows: dict[str, StreamRow] = {}
        self.taken: set[Lock] = set()
        self.displaced: set[Writer] = set()
        self.stillness, self.ticked = Stillness(), Signal()
        self.reachable = True
        self._lane = site.runtime.lane("roster", 2)  # of its own, so that it never queues behind the streams
        self._reading = asyncio.Lock()
        self._ticks_begun = self._ticks_done = 0
        self._changed: set[str] = set()
        self._change = Signal()

    async def register(self, seats: Sequence[Seat]) -> None:
        await self.site.write(lambda sql: streams.register(sql, {seat.name: seat.live.source for seat in seats}))
        await self._tick()

    def watch(self, seats: Sequence[Seat]) -> None:
        self.seats = {seat.name: seat for seat in seats}
        for seat in seats:
            seat.live.on_change = self._note_change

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
                UNANSWERED_SECONDS, self._lose_touch, f"{self.site.database.label} does not answer."
            )
            try:
                await self._tick()
            except Trouble as trouble:
                self._lose_touch(trouble.message)
            finally:
                overdue.cancel()

    def _lose_touch(self, cause: str) -> None:
        if self.reachable:
            log(logging.WARNING, "destination_unreachable", cause)
        # While the destination is away no writer can beat, so that silence counts against none.
        self.reachable, self.stillness = False, Stillness()

    async def _tick(self) -> None:
        def read() -> tuple[dict[str, StreamRow], set[Lock], set[Writer]]:
            writers = {name: seat.writer for name, seat in self.seats.items()}
            versions = {writer: writer.version for writer in writers.values() if writer}
            with self.site.database.read() as sql:
                schema.require_current(sql)
                rows = streams.every(sql, self.site.now_millis())
                awaited = [rows[name].lock for name, writer in writers.items() if name in rows and not writer]
                taken = sql.taken(awaited) if awaited else set()
            return rows, taken, {w for w, version in versions.items() if lost(rows.get(w.name), w.owner, version)}

        async with self._reading:
            self._ticks_begun += 1
            self.rows, self.taken, self.displaced = await self._lane.submit(read)
            self._ticks_done = self._ticks_begun
        if not self.reachable:
            log(logging.INFO, "destination_reachable", f"{self.site.database.label} answers again.")
        self.reachable = True
        self.ticked.notify()

    async def _beat(self) -> None:
        due = monotonic() + HEARTBEAT_SECONDS
        while True:
            await self._change.until(lambda: self._changed, due - monotonic())
            names, self._changed = self._changed, set()
            if not names or monotonic() >= due:
                names, due = set(self.seats), monotonic() + HEARTBEAT_SECONDS
            with contextlib.suppress(Trouble):  # the streams' own writes report it
                await self._report([seat for name, seat in self.seats.items() if name in names])
            await asyncio.sleep(REPORT_GAP_SECONDS)

    async def _report(self, seats: list[Seat]) -> None:
        def write() -> None:
            with self.site.database.write() as sql:
                reports = {(writer.id, writer.owner): seat.live.report() for seat in seats if (writer := seat.writer)}
                streams.heartbeats(sql, reports, self.site.now_millis())

        if any(seat.writer for seat in seats):
            await self._lane.submit(write)

    def _note_change(self, live: Live) -> None:
        self._changed.add(live.name)
        self._change.notify()


def lost(row: StreamRow | None, owner: str, version: int) -> bool:
    """A version that went back means that the destination was restored, or failed over to a replica that lagged."""
    return row is None or row.owner != owner or row.version < version
