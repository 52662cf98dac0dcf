"""Lets streams that ask at the same moment share a transaction, as thousands do at a failover or an exit."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from consumer.base.runtime import Executor

T = TypeVar("T")
ITEMS_MAX = 100


class Batches(Generic[T]):
    def __init__(self, executor: Executor, job: Callable[[list[T]], None]) -> None:
        self._executor, self._job = executor, job
        self._waiting: list[tuple[T, asyncio.Future[None]]] = []

    def submit(self, item: T) -> "asyncio.Future[None]":
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)
        self._waiting.append((item, future := loop.create_future()))
        return future

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for start in range(0, len(waiting), ITEMS_MAX):
            self._start(waiting[start : start + ITEMS_MAX])

    def _start(self, batch: "list[tuple[T, asyncio.Future[None]]]") -> None:
        running = self._executor.submit(partial(self._job, [item for item, _ in batch]))
        running.add_done_callback(partial(self._finish, batch))

    def _finish(self, batch: "list[tuple[T, asyncio.Future[None]]]", done: "asyncio.Future[None]") -> None:
        """After a failure each is tried alone, so that one stream's trouble does not stop the others."""
        error = done.exception()
        for item, future in batch:
            if error is None:
                future.set_result(None)
            elif len(batch) > 1:
                self._start([(item, future)])
            else:
                future.set_exception(error)
