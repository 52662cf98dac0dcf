"""The limits that all of a process's streams share on one server, which has users of its own."""

import asyncio

from consumer.base.runtime import monotonic

IDLE_POLLS_PER_SECOND = 50
ANSWER_BYTES = 2**20


class ServerBudget:
    def __init__(self) -> None:
        self.pages_held = 0  # fetched and not yet applied
        self.bytes_held = 0  # read and not yet applied
        self._next_idle_poll = 0.0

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

    def records(self, bytes_max: int = ANSWER_BYTES) -> int:
        return max(1, int(bytes_max / self.record_bytes))

    def answered(self, records: int, size: int) -> None:
        self.work = min(self._most, self.work + self.work // 16 + 1)
        if records:
            self.record_bytes = max(size / records, self.record_bytes / 32)

    def refused(self, asked: int) -> None:
        self.work = max(1, min(self.work, asked // 2))
