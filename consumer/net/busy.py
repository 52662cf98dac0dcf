"""Sends a request again when its server says that it is busy."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from consumer.base.backoff import delay
from consumer.base.runtime import Runtime, monotonic
from consumer.net.network import Response

BUSY = (429, 503)
PATIENCE_SECONDS = 3
FIRST_SECONDS, LONGEST_SECONDS = 0.01, 0.5


async def retry_while_busy(send: Callable[[], Awaitable[Response]], runtime: Runtime, seconds_max: float) -> Response:
    """Returns the first answer that is not busy, or the last busy one, so that an outage still shows.

    It tries for `PATIENCE_SECONDS`, and at least twice unless that would mean waiting past `seconds_max`.
    """
    started, tries = monotonic(), itertools.count(1)
    while (response := await send()).status in BUSY:
        failures, spent = next(tries), monotonic() - started
        wait = delay(failures, runtime.random, response.retry_after(runtime.now()), FIRST_SECONDS, LONGEST_SECONDS)
        if spent + wait > (seconds_max if failures == 1 else PATIENCE_SECONDS):
            break
        await asyncio.sleep(wait)
    return response
