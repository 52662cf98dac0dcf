"""Buffers the events and coverage notices that are not yet applied, and notes whether the inbox holds deliveries."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from consumer.base.runtime import AdaptiveSize, Condition, monotonic
from consumer.model import Gap, Step, Verdict
from consumer.ports import Bookkeeping, Confirmed, Follower
from consumer.sources.freshness import Freshness
from consumer.sources.steamcall import wire
from consumer.sources.steamcall.client import gaps_of
from consumer.sources.steamcall.position import Position
from consumer.sources.steamcall.refreshes import step_of

STEP_EVENTS = (250, 4000)
HELD_EVENTS_MAX = 4000  # plus one read's worth

decode_event = msgspec.json.Decoder(wire.Event).decode


class EventBuffer:
    """Each transaction takes what arrived while the last one was being written, so no event waits for a batch."""

    def __init__(self, project_id: str, start: Position, follower: Follower) -> None:
        self.cursor = start.cursor  # of the last event to arrive, which is the witness's once `drained`
        self.asked = start.unasked or start.cursor  # every coverage notice up to here has arrived
        self._project_id, self._follower = project_id, follower
        self._items: list[wire.Item] = []
        self._gaps: list[Gap] = []
        self._noticed: set[Gap] = set()
        self._arrived = 0  # a count of events, since cursors have no order
        self._freshness = Freshness(follower, 0)
        self._deliveries = self._ended = False
        self._applying_since: float | None = None
        self._signal, self._step_size = Condition(), AdaptiveSize(*STEP_EVENTS)

    def add(self, items: Sequence[wire.Item]) -> None:
        if items:
            self._items += items
            self.cursor, self._arrived = items[-1].cursor, self._arrived + len(items)
            # A busy stream never says that it is at the present, but an event follows all that came before it.
            occurred = wire.millis(items[-1].event.occurred_at)
            self._freshness.saw(self._arrived, min(occurred, self._follower.now_millis()))
            self._signal.notify()

    async def add_page(self, page: wire.Replay) -> None:
        await self.add_notices(page)
        if page.items and self.asked == self.cursor:
            self.asked = page.items[-1].cursor
        self.add(page.items)
        if not page.has_more:
            self._freshness.saw(self._arrived, self._follower.now_millis())
        self.diagnosed(quiet=not page.items)
        await self.room()

    async def add_notices(self, page: wire.Coverage) -> None:
        """Only those that are not stored, since a step that repeats them would pass for progress."""
        if (gaps := gaps_of(page)) and not self._noticed.issuperset(gaps):
            self._noticed.update(await self._follower.look(lambda mirror: mirror.gaps()))
            self._gaps += [gap for gap in gaps if gap not in self._noticed]
            self._noticed.update(gaps)
            self._signal.notify()

    async def look_for_deliveries(self) -> None:
        if await self._follower.look(lambda mirror: mirror.deliveries(1)):
            self._deliveries = True
            self._signal.notify()

    def diagnosed(self, *, quiet: bool) -> None:
        """`quiet`: the server has nothing more to send."""
        if idle := quiet and self._drained():
            self._follower.caught_up(self._follower.now_millis())
        self._follower.diagnosed(Verdict(idle=idle))

    def end(self) -> None:
        self._ended = True
        self._signal.notify()

    async def room(self) -> None:
        await self._signal.until(lambda: len(self._items) < HELD_EVENTS_MAX)

    async def drained(self) -> None:
        await self._signal.until(self._drained)

    async def take(self) -> Confirmed | None:
        if self._applying_since is not None:
            self._step_size.took(monotonic() - self._applying_since)
            self._freshness.applied(self._arrived - len(self._items))
            if self._deliveries:
                self._deliveries = False
                await self.look_for_deliveries()
            self._applying_since = None
            self._signal.notify()
        await self._signal.until(lambda: self._ended or not self._drained())
        if self._drained():
            return None
        size, gaps, deliveries, asked = self._step_size.size, self._gaps, self._deliveries, self.asked
        items, self._items, self._gaps = self._items[:size], self._items[size:], []
        self._applying_since = monotonic()
        self._signal.notify()

        def step(mirror: Bookkeeping) -> Step:
            delivered = mirror.deliveries(size) if deliveries else {}
            pushed = [event for event in map(decode_event, delivered.values()) if event.project_id == self._project_id]
            witness = Position.after(items[-1], asked).witness if items else None  # a delivery never moves it
            events = [item.event for item in items] + pushed
            mirror.use_deliveries(delivered)
            return replace(step_of(events, mirror), witness=witness, gaps=gaps)

        return step

    def _drained(self) -> bool:
        return not (self._items or self._gaps or self._deliveries) and self._applying_since is None
