"""Watches every stream's row with one read a second, and keeps this process's heartbeats with one write."""

import asyncio
import contextlib
import logging

from consumer.engine.live import Live
from consumer.engine.seat import Seat, Site
from consumer.errors import Trouble
from consumer.logs import log
from consumer.runtime import Signal, monotonic, race
from consumer.store import schema, streams
from consumer.store.database import Lock, Sql
from consumer.store.streams import StreamRow

TICK_SECONDS = 1
HEARTBEAT_SECONDS = 5
REPORT_GAP_SECONDS = 0.5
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
        """Whether the lock may be broken. Whoever holds a halted stream is repairing it, and keeps it."""
        silent = self.seconds(row.id, (row.version, row.heartbeat_millis))
        return silent > schema.HEARTBEAT_STALE_SECONDS and not row.halted

    def requested(self, row: StreamRow) -> bool:
        return self.seconds((row.id, "wanted"), row.wanted) < REQUEST_SECONDS and row.wanted > 0


class Roster:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.seats: dict[str, Seat] = {}
        self.rows: dict[str, StreamRow] = {}
        self.taken: set[Lock] = set()
        self.stillness, self.ticked = Stillness(), Signal()
        self.reachable = True
        self._ticks = 0
        self._changed: set[str] = set()
        self._change = Signal()

    async def register(self, seats: list[Seat]) -> None:
        await self.site.write(lambda sql: streams.register(sql, {seat.name: seat.live.source for seat in seats}))
        await self._tick()

    def watch(self, seats: list[Seat]) -> None:
        self.seats = {seat.name: seat for seat in seats}
        for seat in seats:
            seat.live.on_change = self._note_change

    async def run(self) -> None:
        await race(self._watch(), self._beat())

    async def next_tick(self) -> None:
        ticks = self._ticks
        await self.ticked.until(lambda: self._ticks > ticks)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                await self._tick()
            except Trouble as trouble:
                if self.reachable:
                    log(logging.WARNING, "destination_unreachable", trouble.message)
                self.reachable = False

    async def _tick(self) -> None:
        def read(sql: Sql) -> tuple[dict[str, StreamRow], set[Lock]]:
            schema.require_current(sql)
            rows = streams.every(sql, self.site.now_millis())
            awaited = [rows[name].lock for name, seat in self.seats.items() if name in rows and not seat.writer]
            return rows, sql.taken(awaited) if awaited else set()

        (self.rows, self.taken), self.reachable = await self.site.read(read), True
        self._ticks += 1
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
        held = [(writer, seat.live) for seat in seats if (writer := seat.writer)]

        def write(sql: Sql) -> None:
            for writer, live in held:
                streams.heartbeat(sql, writer.id, writer.owner, live.report(), self.site.now_millis())

        if held:
            await self.site.write(write)

    def _note_change(self, live: Live) -> None:
        self._changed.add(live.name)
        self._change.notify()
