"""Spaces out batch reads, so that several are on the network while about one is on the server."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from statistics import median_low

from consumer.base.runtime import Condition, monotonic
from consumer.net.busy import BUSY
from consumer.net.network import Response

READS_IN_FLIGHT_MAX = 4
ROUND_TRIP_SECONDS_MIN = 0.005  # below it, jitter would bunch the reads
SPACING = 1.5  # times the server's work on a read
SAMPLES = 9
BUSY_SECONDS = 10

Send = Callable[[], Awaitable[Response]]


class ReadPacer:
    """One for each server. It starts with one read at a time, and returns to that when the server is busy."""

    def __init__(self, round_trip: Callable[[], float]) -> None:
        self._round_trip = round_trip
        self._read_seconds: deque[float] = deque(maxlen=SAMPLES)
        self.width = 1  # how many reads may be in flight
        self._interval = self._next_at = self._busy_until = 0.0
        self._in_flight = {False: 0, True: 0}  # by whether they are paced
        self._queue, self._changed = asyncio.Lock(), Condition()

    async def send(self, single: Send, paced: Send) -> Response:
        """`single` must keep its own reads one at a time: there, the next starts with no turn of the event loop."""
        is_paced = await self._turn()
        self._in_flight[is_paced] += 1
        try:
            response = await (paced if is_paced else single)()
            self._learn(response)
            return response
        finally:
            self._in_flight[is_paced] -= 1
            self._changed.notify()

    async def _turn(self) -> bool:
        async with self._queue:
            while True:
                await self._changed.until(self._has_room)
                if self.width == 1 or monotonic() >= self._next_at:
                    self._next_at = monotonic() + self._interval
                    return self.width > 1
                await asyncio.sleep(self._next_at - monotonic())
                self._next_at = 0

    def _has_room(self) -> bool:
        if self.width == 1:
            return not self._in_flight[True]
        return not self._in_flight[False] and self._in_flight[True] < self.width

    def _learn(self, response: Response) -> None:
        if response.status == 200 and not response.new_connection:
            self._read_seconds.append(response.seconds)
        elif response.status in BUSY:
            self._busy_until = monotonic() + BUSY_SECONDS
        round_trip = self._round_trip()
        if round_trip < ROUND_TRIP_SECONDS_MIN or monotonic() < self._busy_until or not self._read_seconds:
            self.width = 1
            return
        read = max(median_low(self._read_seconds), round_trip)
        self._interval = max((read - round_trip) * SPACING, read / READS_IN_FLIGHT_MAX)
        self.width = min(math.ceil(read / self._interval), READS_IN_FLIGHT_MAX)
