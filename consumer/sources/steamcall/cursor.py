"""Checks a cursor on the route that the stream follows by."""

import asyncio
import contextlib

from consumer.errors import ConsumerError
from consumer.model import Gap
from consumer.sources.steamcall.client import Client, gaps_of
from consumer.sources.steamcall.frames import meaning
from consumer.sources.steamcall.sse import COMMENT, Parser

OPENING_SECONDS = 1  # a stream need not begin with a frame, so silence is no refusal


async def check_cursor(client: Client, cursor: str) -> None:
    """Raises `Refused` unless events can go on from it."""
    if client.settings.follow == "replay":
        await client.coverage(cursor)
        return
    parser = Parser()
    async with client.stream(cursor) as chunks:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(OPENING_SECONDS):
                async for chunk in chunks:
                    if frame := next((frame for frame in parser.feed(chunk) if frame is not COMMENT), None):
                        meaning(frame, client.settings.project_id)
                        return


async def checked_gaps(client: Client, cursor: str) -> list[Gap]:
    """Also returns the coverage notices. Only replay has them, and a stream does not depend on that route."""
    if client.settings.follow == "replay":
        return gaps_of(await client.coverage(cursor))
    await check_cursor(client, cursor)
    try:
        return gaps_of(await client.coverage(cursor))
    except ConsumerError:  # the feed asks again, and logs a failure
        return []
