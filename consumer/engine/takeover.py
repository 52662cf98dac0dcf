"""Makes a command the writer of a stream, asking a daemon that has it to let go."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from consumer.engine.roster import Stillness
from consumer.engine.seat import Seat
from consumer.errors import Problem, Trouble
from consumer.runtime import monotonic
from consumer.store import streams

POLL_SECONDS = 0.2
PATIENCE_SECONDS = 30


@contextlib.asynccontextmanager
async def takeover(seat: Seat) -> AsyncIterator[None]:
    try:
        await take(seat)
        yield
    finally:
        seat.live.state, seat.live.reason, seat.live.message = "stopped", None, None
        with contextlib.suppress(Trouble):  # the lock dies with this process anyway
            await seat.release()


async def take(seat: Seat) -> None:
    stillness, started = Stillness(), monotonic()
    while not await seat.claim(row := await seat.stored(), "command", break_lock=stillness.abandoned(row)):
        waited = monotonic() - started
        if row.role == "command" and waited > POLL_SECONDS * 3:
            raise Problem(f"Another command is at work on {seat.name}. Wait for it to finish, or stop it.")
        if waited > PATIENCE_SECONDS:
            raise Problem(f"The worker on {seat.name} did not let go of it. Stop that worker, and try again.")
        if row.role != "command":
            await seat.site.write(partial(streams.want, row=row))
        await asyncio.sleep(POLL_SECONDS)
