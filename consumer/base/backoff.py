"""How long to wait after trouble, and when to stop trying."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from random import Random
from typing import TypeVar

from consumer.errors import Diverged, Refetch, Retryable

T = TypeVar("T")
FIRST_SECONDS = 0.1
LONGEST_SECONDS = 30
RETRY_AFTER_SECONDS_MAX = 300
COMMAND_TRIES = 6


def delay(
    failures: int,
    random: Random,
    retry_after: float = 0,
    first: float = FIRST_SECONDS,
    longest: float = LONGEST_SECONDS,
) -> float:
    growing = min(longest, first * 2.0 ** min(failures - 1, 30)) * random.uniform(0.5, 1)
    return max(growing, min(retry_after, RETRY_AFTER_SECONDS_MAX))


class Backoff:
    """Counts the failures since `progress` last changed."""

    def __init__(self, random: Random, progress: Callable[[], object] = lambda: None) -> None:
        self._random, self._progress = random, progress
        self._seen = progress()
        self._strikes: Counter[str | None] = Counter()

    @property
    def failures(self) -> int:
        return self._strikes.total()

    def after(self, trouble: Retryable) -> float:
        if (now := self._progress()) != self._seen:
            self._seen, self._strikes = now, Counter()
        self._strikes[trouble.halt_as] += 1
        if isinstance(trouble, Refetch) and self.failures == 1:
            return 0
        return delay(self.failures, self._random, trouble.retry_after)

    def exhausted(self, trouble: Retryable) -> bool:
        return trouble.halt_as is not None and self._strikes[trouble.halt_as] >= trouble.patience


async def persist(job: Callable[[], Awaitable[T]], backoff: Backoff, tries: float = COMMAND_TRIES) -> T:
    """Runs a job again after trouble. Lost history is passed on, since only the caller can start over."""
    while True:
        try:
            return await job()
        except Retryable as trouble:
            seconds = backoff.after(trouble)
            if isinstance(trouble, Diverged) or backoff.exhausted(trouble) or backoff.failures >= tries:
                raise
        await asyncio.sleep(seconds)
