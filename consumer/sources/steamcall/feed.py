"""Follows SteamCall's events, by its stream or by replay, and holds them until they are applied."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence

import msgspec
from msgspec.structs import replace

from consumer import ports
from consumer.base.logs import log
from consumer.base.runtime import AdaptiveSize, Condition, forever, monotonic, race
from consumer.errors import ConsumerError, Retryable
from consumer.model import Gap, Step, Verdict
from consumer.ports import Bookkeeping, Confirmed, Follower
from consumer.sources import Freshness
from consumer.sources.steamcall import wire
from consumer.sources.steamcall.client import Client, CursorRefused, gaps_of
from consumer.sources.steamcall.settings import SteamCallStream
from consumer.sources.steamcall.sse import COMMENT, Parser, interpret
from consumer.sources.steamcall.wire import Position, step_of

STEP_EVENTS = (250, 4000)
HELD_EVENTS_MAX = 4000  # plus one read's worth

decode_event = msgspec.json.Decoder(wire.RefreshEvent).decode


class EventBuffer:
    """Holds events from their arrival until they are applied.

    Each transaction takes those that arrived while the last one was being written, so no event waits for a batch to
    fill.
    """

    def __init__(self, project_id: str, start: Position, follower: Follower) -> None:
        self.cursor = start.cursor  # of the last event to arrive; once `drained`, it is also the witness's
        self.notices_cursor = start.unasked or start.cursor  # All coverage notices up to here have arrived.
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
            # A busy stream never says that it is up to date, but each event shows that all earlier ones have arrived.
            occurred = wire.millis(items[-1].event.occurred_at)
            self._freshness.saw(self._arrived, min(occurred, self._follower.now_millis()))
            self._signal.notify()

    async def add_page(self, page: wire.Replay) -> None:
        """Adds a replayed page's notices and events, and waits if the buffer is then full."""
        await self.add_notices(page)
        if page.items and self.notices_cursor == self.cursor:
            self.notices_cursor = page.items[-1].cursor
        self.add(page.items)
        if not page.has_more:
            self._freshness.saw(self._arrived, self._follower.now_millis())
        self.diagnosed(quiet=not page.items)
        await self.wait_for_space()

    async def add_notices(self, page: wire.Coverage) -> None:
        """Adds the coverage notices that are not stored yet.

        A step that only repeated old ones would be mistaken for progress.
        """
        if (gaps := gaps_of(page)) and not self._noticed.issuperset(gaps):
            self._noticed.update(await self._follower.records(lambda mirror: mirror.gaps()))
            self._gaps += [gap for gap in gaps if gap not in self._noticed]
            self._noticed.update(gaps)
            self._signal.notify()

    async def look_for_deliveries(self) -> None:
        if await self._follower.records(lambda mirror: mirror.deliveries(1)):
            self._deliveries = True
            self._signal.notify()

    def diagnosed(self, *, quiet: bool) -> None:
        """Reports that the server accepts our cursor. `quiet` means that it has nothing more to send."""
        if idle := quiet and self._drained():
            self._follower.caught_up(self._follower.now_millis())
        self._follower.diagnosed(Verdict(idle=idle))

    def end(self) -> None:
        self._ended = True
        self._signal.notify()

    async def wait_for_space(self) -> None:
        await self._signal.until(lambda: len(self._items) < HELD_EVENTS_MAX)

    async def drained(self) -> None:
        """Waits until everything in the buffer has been committed."""
        await self._signal.until(self._drained)

    async def committed(self) -> None:
        self._step_size.took(monotonic() - (self._applying_since or 0))
        self._freshness.applied(self._arrived - len(self._items))
        if self._deliveries:
            self._deliveries = False
            await self.look_for_deliveries()
        self._applying_since = None
        self._signal.notify()

    async def take(self) -> Confirmed | None:
        """Waits for events, and hands the next ones to the writer. Returns None once the feed has ended."""
        await self._signal.until(lambda: self._ended or not self._drained())
        if self._drained():
            return None
        size, gaps, deliveries, asked = self._step_size.size, self._gaps, self._deliveries, self.notices_cursor
        items, self._items, self._gaps = self._items[:size], self._items[size:], []
        self._applying_since = monotonic()
        self._signal.notify()

        def step(mirror: Bookkeeping) -> Step:
            delivered = mirror.deliveries(size) if deliveries else {}
            pushed = [event for event in map(decode_event, delivered.values()) if event.project_id == self._project_id]
            witness = Position.after(items[-1], asked).witness if items else None  # Deliveries never move it.
            events = [item.event for item in items] + pushed
            mirror.use_deliveries(delivered)
            return replace(step_of(events, mirror), witness=witness, gaps=gaps)

        return step

    def _drained(self) -> bool:
        return not (self._items or self._gaps or self._deliveries) and self._applying_since is None


STEADY_SECONDS = 1
POLLS_PER_COVERAGE_CHECK = 30


class Feed(ports.Feed):
    def __init__(
        self, settings: SteamCallStream, client: Client, follower: Follower, start: Position, *, once: bool
    ) -> None:
        self._settings, self._client, self._follower, self._once = settings, client, follower, once
        self._buffer = EventBuffer(settings.project_id, start, follower)

    async def run(self) -> None:
        await self._buffer.look_for_deliveries()
        try:
            if self._buffer.notices_cursor != self._buffer.cursor:
                await self._ask_for_notices()
            if self._once:
                await self._catch_up()
                self._buffer.end()
                await forever()
            ways = [self._listen(), self._watch_coverage()] if self._settings.follow == "sse" else [self._poll()]
            await race(*ways, self._watch_inbox())
        except ConsumerError:
            # Apply the events that came before the failure. Each is complete, and after a restore only we have it.
            await self._buffer.drained()
            raise

    async def confirmed(self) -> Confirmed | None:
        return await self._buffer.take()

    async def committed(self) -> None:
        await self._buffer.committed()

    async def _catch_up(self) -> None:
        async for page in self._client.replay_to_present(self._buffer.cursor):
            await self._buffer.add_page(page)

    async def _poll(self) -> None:
        while True:
            page = await self._client.replay(self._buffer.cursor)
            await self._buffer.add_page(page)
            if not page.has_more:
                await self._follower.rest(self._settings.poll_seconds)

    async def _listen(self) -> None:
        """Follows the event stream, and opens it again each time the server closes it in good order."""
        while True:
            cursor, opened_at = self._buffer.cursor, monotonic()
            async with self._client.stream(cursor) as chunks:
                self._buffer.diagnosed(quiet=False)
                closing = await race(self._read(chunks), self._report_when_steady())
            await self._buffer.drained()  # The next stream then opens at the last applied cursor.
            if closing is None:
                raise Retryable("SteamCall's stream ended with no closing frame.")
            fruitless_seconds = opened_at + STEADY_SECONDS - monotonic() if cursor == self._buffer.cursor else 0
            await asyncio.sleep(max(closing.retry_after_ms / 1000, fruitless_seconds))

    async def _read(self, chunks: AsyncIterator[bytes]) -> wire.Closing | None:
        """Adds one connection's events to the buffer. Returns its closing frame, or None if it ended without one."""
        parser, buffer, opening = Parser(), self._buffer, True
        async for chunk in chunks:
            items, last = [], None
            try:
                for last in parser.feed(chunk):
                    if last is COMMENT:
                        continue
                    found = interpret(last, self._settings.project_id)
                    if isinstance(found, wire.Item):
                        items.append(found)
                    elif isinstance(found, wire.Closing):
                        return found
                    elif opening and found.cursor != buffer.cursor:
                        # It may have joined at the present, as when a proxy drops Last-Event-ID.
                        await self._catch_up()
                    opening = False
            finally:
                buffer.add(items)
            if last:
                buffer.diagnosed(quiet=last is COMMENT)
            await buffer.wait_for_space()
        return None

    async def _report_when_steady(self) -> None:
        """Reports progress once the stream has stayed open for a moment.

        If opening alone counted, a stream that always fails at its first event would be retried for ever.
        """
        await asyncio.sleep(STEADY_SECONDS)
        self._buffer.diagnosed(quiet=True)
        await forever()

    async def _watch_coverage(self) -> None:
        """Asks for coverage notices now and then.

        The stream has no frame for them, so the same events are replayed behind it.
        """
        with contextlib.suppress(ConsumerError):  # Fetch the notices that already apply at once.
            await self._buffer.add_notices(await self._client.coverage(self._buffer.cursor))
        while True:
            await asyncio.sleep(self._settings.poll_seconds * POLLS_PER_COVERAGE_CHECK)
            await self._ask_for_notices()

    async def _ask_for_notices(self) -> None:
        """Replays from `notices_cursor` to the present, and keeps only the notices. A failure is only logged."""
        buffer = self._buffer
        try:
            async for page in self._client.replay_to_present(buffer.notices_cursor):
                await buffer.add_notices(page)
                buffer.notices_cursor = page.items[-1].cursor if page.items else buffer.notices_cursor
        except ConsumerError as problem:  # Only the stream decides whether events can continue.
            log(logging.WARNING, "coverage_unchecked", f"Could not ask for coverage notices. {problem.message}")
            if isinstance(problem, CursorRefused):
                buffer.notices_cursor = buffer.cursor

    async def _watch_inbox(self) -> None:
        """Polls the inbox for webhook deliveries, since another process may be the one that receives them."""
        while self._settings.webhook_keys_file:
            await asyncio.sleep(self._settings.poll_seconds)
            await self._buffer.look_for_deliveries()
        await forever()
