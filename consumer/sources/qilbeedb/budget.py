"""Limits on the load that all of a process's streams together put on one server."""

import asyncio
import math

from consumer.base.runtime import monotonic
from consumer.net.network import Response
from consumer.sources.qilbeedb.pacer import ReadPacer, Send

IDLE_POLLS_PER_SECOND = 50
ANSWER_BYTES = 2**20
USUAL_RECORD_BYTES = 1024
FAILED_SCAN_PAUSE_SECONDS_MAX = 5


class ServerBudget:
    def __init__(self) -> None:
        self.pages_held = 0  # fetched and not yet applied
        self.bytes_held = 0  # read and not yet applied
        self.pacer = ReadPacer(lambda: self.round_trip)
        self._fastest_seconds = math.inf
        self._next_idle_poll = self._next_scan_page = 0.0
        self._scanning = asyncio.Lock()

    @property
    def round_trip(self) -> float:
        """The quickest answer so far, in seconds. Whatever a request takes beyond it counts as the server's work."""
        return 0 if math.isinf(self._fastest_seconds) else self._fastest_seconds

    def answered(self, response: Response) -> None:
        if response.status == 200:
            self._fastest_seconds = min(self._fastest_seconds, response.seconds)

    async def scan_page(self, send: Send) -> Response:
        """A scan page holds the server's write lock, so the lock is then left free for as long again."""
        async with self._scanning:
            if (wait := self._next_scan_page - monotonic()) > 0:
                await asyncio.sleep(wait)
            asked = monotonic()
            try:
                response = await send()
            except BaseException:  # the server may still be at work on it
                self._next_scan_page = monotonic() + min(monotonic() - asked, FAILED_SCAN_PAUSE_SECONDS_MAX)
                raise
            self._next_scan_page = response.answered_at + response.seconds - self.round_trip
            return response

    async def idle_turn(self) -> None:
        now = monotonic()
        turn = max(now, self._next_idle_poll)
        self._next_idle_poll = turn + 1 / IDLE_POLLS_PER_SECOND
        if turn > now:
            await asyncio.sleep(turn - now)


class RequestSize:
    """How much to ask for at once: within the server's work budget, and about `ANSWER_BYTES` of answer."""

    def __init__(self, most: int) -> None:
        self.work = self._most = most
        self.record_bytes = ANSWER_BYTES / 32  # a guess, until an answer says
        self._guessing = True

    def records(self, bytes_max: int = ANSWER_BYTES) -> int:
        return max(1, int(bytes_max / self.record_bytes))

    def answered(self, records: int, size: int) -> None:
        self.work = min(self._most, self.work + self.work // 16 + 1)
        if records:
            self.record_bytes = max(size / records, self.record_bytes / 32)
            self._guessing = False
        elif self._guessing:  # or a mass expiry would go on in tiny steps
            self.record_bytes = max(USUAL_RECORD_BYTES, self.record_bytes * 0.85)

    def refused(self, asked: int) -> None:
        self.work = max(1, min(self.work, asked // 2))
