"""Runs blocking work on threads, waits for conditions, and retries after trouble.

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
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from random import Random
from typing import Any, Protocol, TypeVar

from consumer.errors import Diverged, Refetch, Retryable

T = TypeVar("T")
M_ARENA_MAX = -8
LINGER_POLL_SECONDS = 0.005
long_jobs: list[threading.Thread] = []  # The threads that are inside `long_job`.


class Executor(Protocol):
    """Runs blocking jobs on a fixed number of threads."""

    def submit(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        """Queues a job. Jobs start in order, and cancelling the future drops a job only if it has not started."""

    def linger(self, ready: Callable[[], object], seconds: float) -> bool:
        """Blocks a running job until `ready`, for `seconds` at most. Returns False once another job waits to run."""


class Runtime(Protocol):
    """Provides time, randomness and threads. The simulation has its own, so that one seed replays a whole run."""

    random: random.Random

    def now(self) -> float:
        """Returns wall-clock seconds, which may step either way. Use `monotonic` for durations."""

    def executor(self, name: str, width: int, *, watched: bool = True) -> Executor:
        """Returns the executor of that name, which runs at most `width` jobs at a time.

        Unless it is `watched`, a job that hangs does not make the process count as stuck.
        """


async def off_loop(runtime: Runtime, job: Callable[[], T], place: object = None) -> T:
    """Runs a job on files in a thread, so that a slow disk cannot stall the event loop.

    A user's file may be on a mount that hangs. Give its `place`, and only the jobs for that place wait for it.
    """
    executor = runtime.executor(f"files {place}", 1, watched=False) if place else runtime.executor("files", 2)
    return await executor.submit(job)


@contextlib.contextmanager
def long_job() -> Iterator[None]:
    """Marks work that may take long, such as a migration. Meanwhile this thread's worker does not count as stuck."""
    long_jobs.append(threading.current_thread())
    try:
        yield
    finally:
        long_jobs.remove(threading.current_thread())


def tune_interpreter() -> None:
    """Tunes the whole interpreter for the worker, so only a command may call it, once its imports are done."""
    sys.setswitchinterval(0.001)  # By default, a thread whose socket has answered may wait 5 ms to run.
    gc.freeze()
    gc.set_threshold(10_000)  # A page makes thousands of short-lived tuples, and no cycles.


def share_one_heap() -> None:
    """Has glibc use one heap for all threads. A heap for each would waste 8 MB, or 20 MB in a large fleet."""
    with contextlib.suppress(ImportError, AttributeError):  # The C library is not glibc.
        import ctypes

        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def monotonic() -> float:
    """Returns the event loop's time in seconds, which never goes back."""
    return asyncio.get_running_loop().time()


class ThreadExecutor:
    """Runs jobs on threads that it starts as it needs them.

    They are daemons, unlike those of `ThreadPoolExecutor`, so a stuck request cannot delay an exit.
    """

    def __init__(self, name: str, width: int, watched: bool = True) -> None:
        self.name, self.width, self.watched = name, width, watched
        self.busy_since: dict[threading.Thread, float | None] = {}  # When each thread's job began.
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = queue.SimpleQueue()
        self._unfinished = 0

    def submit(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._unfinished += 1
        self._jobs.put((job, future))
        if len(self.busy_since) < min(self._unfinished, self.width):
            thread = threading.Thread(target=self._work, name=f"consumer {self.name}", daemon=True)
            self.busy_since[thread] = None
            thread.start()
        return future

    def linger(self, ready: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._unfinished <= self.width and not ready() and time.monotonic() < deadline:
            time.sleep(LINGER_POLL_SECONDS)
        return self._unfinished <= self.width

    def close(self) -> None:
        for _ in self.busy_since:
            self._jobs.put(None)

    def _work(self) -> None:
        while item := self._jobs.get():
            self._run(*item)
            del item  # An idle thread must not keep its last job's data in memory.

    def _run(self, job: Callable[[], Any], future: "asyncio.Future[Any]") -> None:
        """Runs a job on this thread, and hands its result or its error to the event loop."""
        thread = threading.current_thread()
        self.busy_since[thread] = time.monotonic()
        try:
            resolve = partial(future.set_result, None if future.cancelled() else job())
        except (StopIteration, SystemExit) as error:  # A future refuses the first. The second would exit 0.
            resolve = partial(future.set_exception, RuntimeError(repr(error)).with_traceback(error.__traceback__))
        except BaseException as error:
            resolve = partial(future.set_exception, error)
        self.busy_since[thread] = None
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(self._finish, future, resolve)

    def _finish(self, future: "asyncio.Future[Any]", resolve: Callable[[], None]) -> None:
        self._unfinished -= 1
        if not future.cancelled():
            resolve()


class Threads:
    """Implements `Runtime` with real threads and the real clock."""

    def __init__(self) -> None:
        self.random = random.Random()
        self._executors: dict[str, ThreadExecutor] = {}

    def now(self) -> float:
        return time.time()

    def executor(self, name: str, width: int, *, watched: bool = True) -> Executor:
        return self._executors.setdefault(name, ThreadExecutor(name, width, watched))

    def in_long_job(self) -> bool:
        """Returns whether one of this runtime's own threads is in a `long_job`. Any thread may ask."""
        return any(thread in it.busy_since for thread in list(long_jobs) for it in list(self._executors.values()))

    def longest_job_seconds(self) -> float:
        """Returns how long the oldest running job has run. Any thread may ask."""
        watched = [it for it in list(self._executors.values()) if it.watched]
        starts = [since for it in watched for since in list(it.busy_since.values()) if since]
        return time.monotonic() - min(starts) if starts and not self.in_long_job() else 0

    def close(self, seconds: float = 0) -> None:
        """Has each thread end once the jobs that were submitted are done, and waits that long for them all."""
        deadline = time.monotonic() + seconds
        for executor in self._executors.values():
            executor.close()
        for thread in [thread for it in self._executors.values() for thread in it.busy_since]:
            thread.join(max(0, deadline - time.monotonic()))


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


async def race(*jobs: Awaitable[T]) -> T:
    """Runs the jobs until one returns or raises, then stops the others in a fixed order."""
    tasks, ended = [asyncio.ensure_future(job) for job in jobs], asyncio.get_running_loop().create_future()
    end, context = partial(settle, ended), contextvars.copy_context()
    for task in tasks:  # `asyncio.wait` would cost each idle stream several KB.
        task.add_done_callback(end, context=context)
    try:
        await ended
        done = [task for task in tasks if task.done()]
    finally:
        await stop(tasks)
    return max(done, key=lambda task: task.exception() is not None).result()


async def stop(tasks: "Sequence[asyncio.Future[Any]]") -> None:
    """Cancels the tasks, and waits until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def settle(future: "asyncio.Future[None]", _: object) -> None:
    if not future.done():
        future.set_result(None)


async def forever() -> None:
    await asyncio.Event().wait()


class AdaptiveSize:
    """Sizes a unit of work. The size doubles while the work is done quickly, and halves when it is not."""

    QUICK_SECONDS = 0.5

    def __init__(self, least: int, most: int) -> None:
        self.size = self._least = least
        self._most = most

    def took(self, seconds: float) -> None:
        wanted = self.size * 2 if seconds < self.QUICK_SECONDS else self.size // 2
        self.size = max(self._least, min(self._most, wanted))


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
    """Returns the seconds to wait after so many failures.

    It doubles each time, with jitter, and honours `retry_after`.
    """
    growing = min(longest, first * 2.0 ** min(failures - 1, 30)) * random.uniform(0.5, 1)
    return max(growing, min(retry_after, RETRY_AFTER_SECONDS_MAX))


class Backoff:
    """Counts the failures since `progress` last changed."""

    def __init__(self, random: Random, progress: Callable[[], object] = lambda: None) -> None:
        self._random, self._progress = random, progress
        self._seen = progress()
        self._counts: Counter[str | None] = Counter()

    @property
    def failures(self) -> int:
        return self._counts.total()

    def after(self, trouble: Retryable) -> float:
        """Counts a failure, and returns the seconds to wait before the next attempt."""
        if (now := self._progress()) != self._seen:
            self._seen, self._counts = now, Counter()
        self._counts[trouble.halt_as] += 1
        if isinstance(trouble, Refetch) and self.failures == 1:
            return 0
        return delay(self.failures, self._random, trouble.retry_after)

    def exhausted(self, trouble: Retryable) -> bool:
        """Returns whether this kind of error has come so often that the stream should halt."""
        return trouble.halt_as is not None and self._counts[trouble.halt_as] >= trouble.patience


async def retry(job: Callable[[], Awaitable[T]], backoff: Backoff, tries: float = COMMAND_TRIES) -> T:
    """Runs a job, and runs it again after each `Retryable`, until `tries` attempts in a row have made no progress.

    `Diverged` is raised at once, since only the caller can start over after lost history.
    """
    while True:
        try:
            return await job()
        except Retryable as trouble:
            seconds = backoff.after(trouble)
            if isinstance(trouble, Diverged) or backoff.exhausted(trouble) or backoff.failures >= tries:
                raise
        await asyncio.sleep(seconds)
