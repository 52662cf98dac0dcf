"""One attempt at following, by the stream or by replay."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from consumer.base.logs import log
from consumer.base.runtime import forever, monotonic, race
from consumer.errors import ConsumerError, Retryable
from consumer.ports import Confirmed, Follower
from consumer.sources.steamcall import wire
from consumer.sources.steamcall.buffer import EventBuffer
from consumer.sources.steamcall.client import Client, Refused
from consumer.sources.steamcall.frames import CheckpointFrame, meaning
from consumer.sources.steamcall.position import Position
from consumer.sources.steamcall.settings import SteamCallStream
from consumer.sources.steamcall.sse import COMMENT, Parser

STEADY_SECONDS = 1
POLLS_PER_COVERAGE_CHECK = 30


class Feed:
    def __init__(
        self, settings: SteamCallStream, client: Client, follower: Follower, start: Position, *, once: bool
    ) -> None:
        self._settings, self._client, self._once = settings, client, once
        self._buffer = EventBuffer(settings.project_id, start, follower)

    async def run(self) -> None:
        await self._buffer.look_for_deliveries()
        try:
            if self._buffer.asked != self._buffer.cursor:
                await self._ask_for_notices()
            if self._once:
                await self._catch_up()
                self._buffer.end()
                await forever()
            ways = [self._listen(), self._watch_coverage()] if self._settings.follow == "sse" else [self._poll()]
            await race(*ways, self._watch_inbox())
        except ConsumerError:
            # Each event that came before the failure is whole by itself, and after a restore ours is the only copy.
            await self._buffer.drained()
            raise

    async def confirmed(self) -> Confirmed | None:
        return await self._buffer.take()

    async def _catch_up(self) -> None:
        async for page in self._client.replay_to_present(self._buffer.cursor):
            await self._buffer.add_page(page)

    async def _poll(self) -> None:
        while True:
            page = await self._client.replay(self._buffer.cursor)
            await self._buffer.add_page(page)
            if not page.has_more:
                await asyncio.sleep(self._settings.poll_seconds)

    async def _listen(self) -> None:
        while True:
            cursor, opened_at = self._buffer.cursor, monotonic()
            async with self._client.stream(cursor) as chunks:
                self._buffer.diagnosed(quiet=False)
                closing = await race(self._read(chunks), self._await_steadiness())
            await self._buffer.drained()  # so that the next stream opens at the last applied cursor
            if closing is None:
                raise Retryable("SteamCall's stream ended with no closing frame.")
            fruitless_seconds = opened_at + STEADY_SECONDS - monotonic() if cursor == self._buffer.cursor else 0
            await asyncio.sleep(max(closing.retry_after_ms / 1000, fruitless_seconds))

    async def _read(self, chunks: AsyncIterator[bytes]) -> wire.Closing | None:
        parser, buffer, opening = Parser(), self._buffer, True
        async for chunk in chunks:
            items, last = [], None
            try:
                for last in parser.feed(chunk):
                    if last is COMMENT:
                        continue
                    found = meaning(last, self._settings.project_id)
                    if isinstance(found, wire.Item):
                        items.append(found)
                    elif not isinstance(found, CheckpointFrame):
                        return found
                    elif opening and found.cursor != buffer.cursor:
                        # It may have joined at the present, as when a proxy drops Last-Event-ID.
                        await self._catch_up()
                    opening = False
            finally:
                buffer.add(items)
            if last:
                buffer.diagnosed(quiet=last is COMMENT)
            await buffer.room()
        return None

    async def _await_steadiness(self) -> None:
        """Merely opening is no progress, or a stream that fails at its first event would never be given up."""
        await asyncio.sleep(STEADY_SECONDS)
        self._buffer.diagnosed(quiet=True)
        await forever()

    async def _watch_coverage(self) -> None:
        """The stream has no frame for coverage notices, so the same stretch is replayed behind it."""
        with contextlib.suppress(ConsumerError):  # standing notices need not wait for the first round
            await self._buffer.add_notices(await self._client.coverage(self._buffer.cursor))
        while True:
            await asyncio.sleep(self._settings.poll_seconds * POLLS_PER_COVERAGE_CHECK)
            await self._ask_for_notices()

    async def _ask_for_notices(self) -> None:
        buffer = self._buffer
        try:
            async for page in self._client.replay_to_present(buffer.asked):
                await buffer.add_notices(page)
                buffer.asked = page.items[-1].cursor if page.items else buffer.asked
        except ConsumerError as problem:  # whether events can go on is for the stream to say
            log(logging.WARNING, "coverage_unchecked", f"Could not ask for coverage notices. {problem.message}")
            if isinstance(problem, Refused):
                buffer.asked = buffer.cursor

    async def _watch_inbox(self) -> None:
        """Another process may be the one that receives."""
        while self._settings.webhook_keys_file:
            await asyncio.sleep(self._settings.poll_seconds)
            await self._buffer.look_for_deliveries()
        await forever()
