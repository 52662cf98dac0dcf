"""Clock, randomness and threads: all that a simulation replaces to run the worker from one seed.

Decisions are made in coroutines on one event loop. Whatever blocks runs in an executor.
"""

import asyncio
import contextlib
import contextvars
import gc
import queue
import random
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
M_ARENA_MAX = -8
long_jobs: list[None] = []


class Executor(Protocol):
    def submit(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        """Jobs start in order. Cancelling the future drops a job only if it has not started."""


class Runtime(Protocol):
    random: random.Random

    def now(self) -> float:
        """Wall-clock seconds, which may step either way. Durations use `monotonic`."""

    def executor(self, name: str, width: int, *, watched: bool = True) -> Executor:
        """The one executor of that name. It runs at most `width` jobs at a time.

        Unless it is `watched`, a job that hangs does not make the process count as stuck.
        """


async def off_loop(runtime: Runtime, job: Callable[[], T]) -> T:
    """For work on local files, which a slow disk must not turn into a stalled event loop."""
    return await runtime.executor("files", 2).submit(job)


@contextlib.contextmanager
def long_job() -> Iterator[None]:
    """While one runs, such as a migration, the process does not count as stuck."""
    long_jobs.append(None)
    try:
        yield
    finally:
        long_jobs.pop()


def tune_interpreter() -> None:
    """For a process that is ours, once its imports are done."""
    sys.setswitchinterval(0.001)  # by default a thread back from its socket may wait 5 ms for its turn
    gc.freeze()
    gc.set_threshold(10_000)  # a page makes thousands of short-lived tuples, and no cycles


def share_one_heap() -> None:
    """glibc gives each new thread a heap of its own, and their free space comes to 8 MB, or 20 in a large fleet."""
    with contextlib.suppress(ImportError, AttributeError):  # another C library
        import ctypes

        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def monotonic() -> float:
    return asyncio.get_running_loop().time()


class ThreadExecutor:
    """Starts threads as it needs them. They are daemons, so a stuck request cannot delay an exit."""

    def __init__(self, name: str, width: int, watched: bool = True) -> None:
        self.name, self.width, self.watched = name, width, watched
        self.busy_since: list[float | None] = []
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = queue.SimpleQueue()
        self._unfinished = 0

    def submit(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._unfinished += 1
        self._jobs.put((job, future))
        if len(self.busy_since) < min(self._unfinished, self.width):
            self.busy_since.append(None)
            threading.Thread(target=self._work, args=[len(self.busy_since) - 1], daemon=True).start()
        return future

    def close(self) -> None:
        for _ in self.busy_since:
            self._jobs.put(None)

    def _work(self, slot: int) -> None:
        while self._work_once(slot):
            pass

    def _work_once(self, slot: int) -> bool:
        if (item := self._jobs.get()) is None:
            return False
        job, future = item
        self.busy_since[slot] = time.monotonic()
        result = None
        error: BaseException | None = None
        try:
            result = None if future.cancelled() else job()
        except (StopIteration, SystemExit) as raised:  # a future refuses the one, and the other would exit 0
            error = RuntimeError(repr(raised)).with_traceback(raised.__traceback__)
        except BaseException as raised:
            error = raised
        self.busy_since[slot] = None
        with contextlib.suppress(RuntimeError):  # the loop has closed
            future.get_loop().call_soon_threadsafe(self._finish, future, result, error)
        return True

    def _finish(self, future: "asyncio.Future[Any]", result: object, error: BaseException | None) -> None:
        self._unfinished -= 1
        if future.cancelled():
            return
        if error:
            future.set_exception(error)
        else:
            future.set_result(result)


class Threads:
    """The real runtime."""

    def __init__(self) -> None:
        self.random = random.Random()
        self._executors: dict[str, ThreadExecutor] = {}

    def now(self) -> float:
        return time.time()

    def executor(self, name: str, width: int, *, watched: bool = True) -> Executor:
        return self._executors.setdefault(name, ThreadExecutor(name, width, watched))

    def longest_job_seconds(self) -> float:
        """How long the oldest running job has run. Any thread may ask."""
        starts = [since for it in list(self._executors.values()) if it.watched for since in it.busy_since if since]
        return time.monotonic() - min(starts) if starts and not long_jobs else 0

    def close(self) -> None:
        for executor in self._executors.values():
            executor.close()


class Condition:
    """Lets coroutines wait for a condition on state that others change and then `notify`."""

    def __init__(self) -> None:
        self._waiters: list[tuple[Callable[[], object], asyncio.Future[None]]] = []

    def notify(self) -> None:
        for condition, future in self._waiters:
            if not future.done() and condition():
                future.set_result(None)

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Returns once the condition holds, or after `seconds`."""
        if seconds is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.until(condition)
            return
        while not condition():
            waiter = (condition, asyncio.get_running_loop().create_future())
            self._waiters.append(waiter)
            try:
                await waiter[1]
            finally:
                self._waiters.remove(waiter)


async def race(*jobs: Coroutine[Any, Any, T]) -> T:
    """Runs the jobs until one returns or raises, then stops the others in a fixed order."""
    tasks, ended = [asyncio.ensure_future(job) for job in jobs], asyncio.get_running_loop().create_future()
    end, context = partial(settle, ended), contextvars.copy_context()
    for task in tasks:  # `asyncio.wait` would cost each idle stream several KB
        task.add_done_callback(end, context=context)
    try:
        await ended
        done = [task for task in tasks if task.done()]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return max(done, key=lambda task: task.exception() is not None).result()


def settle(future: "asyncio.Future[None]", _: object) -> None:
    if not future.done():
        future.set_result(None)


async def forever() -> None:
    await asyncio.Event().wait()


class AdaptiveSize:
    """An amount of work that doubles while it is done quickly and halves when it is not."""

    QUICK_SECONDS = 0.5

    def __init__(self, least: int, most: int) -> None:
        self.size = self._least = least
        self._most = most

    def took(self, seconds: float) -> None:
        wanted = self.size * 2 if seconds < self.QUICK_SECONDS else self.size // 2
        self.size = max(self._least, min(self._most, wanted))
