"""Figures that are taken in the background, so that no request waits for one."""

import asyncio
from collections.abc import Mapping

from consumer.base.runtime import Executor, race
from consumer.errors import ConsumerError
from consumer.ops.worker import Worker

SAMPLE_SECONDS = 5
BACKLOGS_KEPT = 60

Backlogs = tuple[int | None, ...]
"""A stream's recent backlog, oldest first. None where it was unknown."""


class Samples:
    """Its attributes are replaced, never changed, since other threads read them."""

    def __init__(self, worker: Worker, executor: Executor) -> None:
        self._worker, self._executor = worker, executor
        self.sizes: Mapping[str, int] = {}
        self.backlogs: Mapping[str, Backlogs] = {}

    async def run(self) -> None:
        await race(self._take_sizes(), self._take_backlogs())

    async def _take_sizes(self) -> None:
        while True:
            try:
                self.sizes = await self._executor.submit(self._worker.sizes)
            except ConsumerError:  # the streams report it
                self.sizes = {}
            await asyncio.sleep(SAMPLE_SECONDS)

    async def _take_backlogs(self) -> None:
        while True:
            self.backlogs = {
                live.name: (*self.backlogs.get(live.name, ()), live.report().pending)[-BACKLOGS_KEPT:]
                for live in self._worker.live_statuses()
            }
            await asyncio.sleep(SAMPLE_SECONDS)
