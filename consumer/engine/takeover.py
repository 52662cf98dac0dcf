"""Makes a command the writer of a stream, asking a daemon that has it to let go."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from consumer.base.runtime import monotonic
from consumer.engine.handle import StreamHandle
from consumer.engine.leases import StaleTimer
from consumer.errors import ConsumerError, Retryable
from consumer.reasons import State
from consumer.store import streams

POLL_SECONDS = 0.2
PATIENCE_SECONDS = 30


@contextlib.asynccontextmanager
async def takeover(handle: StreamHandle) -> AsyncIterator[None]:
    try:
        await take(handle)
        yield
    finally:
        handle.live.state, handle.live.reason, handle.live.message = State.STOPPED, None, None
        with contextlib.suppress(Retryable):  # the lock dies with this process anyway
            await handle.release()


async def take(handle: StreamHandle) -> None:
    timer, started = StaleTimer(), monotonic()
    while not await handle.claim(row := await handle.stored(), "command", break_lock=timer.abandoned(row)):
        waited = monotonic() - started
        if row.role == "command" and waited > POLL_SECONDS * 3:
            raise ConsumerError(f"Another command is at work on {handle.name}. Wait for it to finish, or stop it.")
        if waited > PATIENCE_SECONDS:
            raise ConsumerError(f"The worker on {handle.name} did not let go of it. Stop that worker, and try again.")
        if row.role != "command":
            await handle.destination.write(partial(streams.want, row=row))
        await asyncio.sleep(POLL_SECONDS)
