"""Figures that are taken in the background, so that no request waits for one."""

import asyncio
from collections.abc import Mapping

from consumer.errors import Problem
from consumer.ops.worker import Worker
from consumer.runtime import Lane, race

SAMPLE_SECONDS = 5
BACKLOGS_KEPT = 60

Backlogs = tuple[int | None, ...]
"""A stream's recent backlog, oldest first. None where it was unknown."""


class Samples:
    """Its attributes are replaced, never changed, since other threads read them."""

    def __init__(self, worker: Worker, lane: Lane) -> None:
        self._worker, self._lane = worker, lane
        self.sizes: Mapping[str, int] = {}
        self.backlogs: Mapping[str, Backlogs] = {}

    async def run(self) -> None:
        await race(self._take_sizes(), self._take_backlogs())

    async def _take_sizes(self) -> None:
        while True:
            try:
                self.sizes = await self._lane.submit(self._worker.sizes)
            except Problem:  # the streams report it
                self.sizes = {}
            await asyncio.sleep(SAMPLE_SECONDS)

    async def _take_backlogs(self) -> None:
        while True:
            self.backlogs = {
                live.name: (*self.backlogs.get(live.name, ()), live.report().pending)[-BACKLOGS_KEPT:]
                for live in self._worker.lives()
            }
            await asyncio.sleep(SAMPLE_SECONDS)
