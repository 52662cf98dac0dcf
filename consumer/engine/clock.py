"""The source's time, on which sequences, epochs and positions rest. No worker's own clock can be trusted with them."""

import asyncio
import contextlib
import math

from consumer.base.runtime import monotonic
from consumer.errors import ConsumerError
from consumer.ports import Source

RENEW_SECONDS = 600
RENEW_PATIENCE_SECONDS = 2
RETRY_SECONDS = 1
RATE = 0.999  # so that a monotonic clock that runs fast cannot take us ahead of the source


class SourceClock:
    """One server's. It is read once, and then runs on, so it outlasts an outage of that server."""

    def __init__(self) -> None:
        self._reading: tuple[int, float] | None = None
        self._next_at = -math.inf
        self._turn = asyncio.Lock()

    @property
    def known(self) -> bool:
        return self._reading is not None

    async def millis(self, source: Source) -> int:
        async with self._turn:
            if self._reading is None:
                await asyncio.sleep(self._next_at - monotonic())
                self._next_at = monotonic() + RETRY_SECONDS
                self._reading = await self._read(source)
            elif monotonic() >= self._next_at:
                self._next_at = monotonic() + RENEW_SECONDS
                with contextlib.suppress(ConsumerError, TimeoutError):
                    async with asyncio.timeout(RENEW_PATIENCE_SECONDS):
                        self._reading = await self._read(source)
            millis, read_at = self._reading
            return millis + int((monotonic() - read_at) * RATE * 1000)

    async def _read(self, source: Source) -> tuple[int, float]:
        millis = await source.now_millis()
        self._next_at = monotonic() + RENEW_SECONDS
        return millis, monotonic()
