"""Clears deleted text from the destination's files, whatever state the streams are in."""

import asyncio
import contextlib
from functools import partial

from consumer.engine.handle import Destination
from consumer.errors import Retryable

POLL_SECONDS = 1
PAUSE_SECONDS = 0.02  # between steps, for writers in other processes


async def keep_erasing(destination: Destination) -> None:
    while True:
        await asyncio.sleep(POLL_SECONDS)
        await erase_if_due(destination)


async def erase_if_due(destination: Destination) -> None:
    """Each step takes its turn among the streams' writes."""
    with contextlib.suppress(Retryable):  # the duty is stored, and the streams' own writes report the trouble
        steps = destination.database.erase()
        while await destination.writes.submit(partial(next, steps, None)) is False:
            await asyncio.sleep(PAUSE_SECONDS)
