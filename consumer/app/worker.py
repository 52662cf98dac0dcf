"""Runs the worker inside an application, on a thread and an event loop of its own.

A wait for the mirror compares positions and not times, so it is right on a standby too, whatever the writer's clock
says.
"""

import asyncio
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

from consumer.app.fleet import Fleet
from consumer.app.service import Service
from consumer.base.logs import log
from consumer.base.runtime import forever, race, stop
from consumer.base.selection import matching
from consumer.config import from_dict, load
from consumer.delivery.handler import pass_handlers
from consumer.engine.stream import Stream
from consumer.errors import ConsumerError, Misconfigured, NoStream, Stale, TimedOut
from consumer.model import Batch, Db, Witness
from consumer.reasons import NOT_LOADED, State
from consumer.store import streams
from consumer.store.streams import StreamRow
from consumer.text import listed

LOOKS_PER_SECOND = 200  # A wait polls the stored rows, since another process may write them. This limits it.
LOOK_SECONDS_MIN = 0.05
RETRY_SECONDS = 0.5


async def catch_up(fleet: Fleet, patterns: Sequence[str], timeout: float | None) -> None:
    """Waits until all the streams that match have caught up. It raises as soon as one is halted or blocked."""
    waits: dict[asyncio.Task[None], Stream] = {}
    try:
        async with asyncio.timeout(timeout):
            chosen = await streams_matching(fleet, patterns)
            seconds = max(LOOK_SECONDS_MIN, len(chosen) / LOOKS_PER_SECOND)
            waits = {asyncio.create_task(Wait(stream).until_caught_up(seconds)): stream for stream in chosen}
            await asyncio.gather(*waits)
    except TimeoutError:
        behind = [f"{stream.name} is {stream.live.state}" for task, stream in waits.items() if task.cancelled()]
        said = f"The mirror has not caught up in {timeout:g} s: {listed(behind or ['its group has not answered'], 5)}."
        raise TimedOut(said, advice="see the worker's log, or run `consumer status`") from None
    finally:
        await stop(list(waits))


async def streams_matching(fleet: Fleet, patterns: Sequence[str]) -> list[Stream]:
    """Returns the worker's streams that match. A group first looks for new members, since an agent may be new."""
    open_ended = [it for it in patterns if it not in fleet.streams]
    if fleet.discovery and open_ended and (error := await fleet.discovery.find_members(open_ended)):
        raise Stale(f"A group cannot look for members. {error.message}", error.reason or NOT_LOADED, error.exit_code)
    if unmatched := [it for it in patterns if not matching(fleet.streams, it)]:
        advice = "check the name. If a group's key has a policy, run `consumer discover --key-file admin.key`"
        raise NoStream(f"No stream matches {unmatched[0]!r}. The worker runs: {listed(fleet.streams)}.", advice=advice)
    return [fleet.streams[name] for name in matching(fleet.streams, *patterns)]


class Wait:
    """Keeps the state of one caller's wait for one stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._goal: Witness | None = None  # Where the source stood at some moment after the call.
        self._behind_at: object = None  # The stream's progress when the source was last asked about it.

    async def until_caught_up(self, look_seconds: float) -> None:
        stream = self._stream
        while True:
            seen = stream.progress.witness
            try:
                row = await stream.destination.read(lambda sql: streams.named(sql, stream.name, stream.now_millis()))
                if row is None:
                    raise NoStream(f"{stream.name} has been dropped from the mirror.")
                # A block that an earlier run stored may be about to end, at the stream's first diagnose.
                if stream.live.state != State.STARTING and await self._is_over(row):
                    return
            except (Stale, NoStream):
                raise
            except ConsumerError:  # The stream meets the same trouble, and then retries, halts or is blocked.
                stream.hurry()
                await asyncio.sleep(RETRY_SECONDS)
            await stream.changed.until(partial(self._has_left, seen), look_seconds)

    def _has_left(self, witness: Witness | None) -> bool:
        return self._stream.progress.witness != witness

    async def _is_over(self, row: StreamRow) -> bool:
        """Returns whether the stored row has all that is awaited.

        It asks the source again only once the row has moved.
        """
        stream, source, progress = self._stream, self._stream.source, row.progress
        if row.state in (State.HALTED, State.BLOCKED):
            reason = progress.obstacle.reason if progress.obstacle else row.report.reason
            raise row.stale(reason or row.state, "it cannot catch up until you do what `consumer status` says")
        if stream.live.state in (State.HALTED, State.BLOCKED) and not row.owner:  # The two are about to agree.
            return False
        if self._behind_at == (place := (progress.witness, progress.loaded)):
            return False
        if not (progress.loaded and progress.witness):
            if row.state != State.WAITING:
                return False
            over = await source.is_empty()  # The scope has no journal, and perhaps nothing to wait for.
        else:
            self._goal = self._goal or (await source.read([])).witness
            over = await source.includes(progress.witness, self._goal)
        if not over:
            self._behind_at = place
            stream.hurry()
        return over


if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

LEAVE_SECONDS = 10
importing = threading.Lock()  # Without it, one worker could take a folder off `sys.path` while another needs it.


class Worker:
    """Follows a config's streams from entering it, by `with` or `async with`, until leaving it.

    `config` is the path of a config file, or a dict with the same contents. `handlers` gives a function to the streams
    that match each glob. The metrics join `registry` for as long as the worker runs.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        *,
        handlers: Mapping[str, Callable[[Batch, Db], object]] | None = None,
        registry: "CollectorRegistry | None" = None,
    ) -> None:
        self._config = config if isinstance(config, Mapping) else Path(config)
        self._handlers, self._registry = dict(handlers or {}), registry
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._running: tuple[asyncio.AbstractEventLoop, Fleet, asyncio.Event] | None = None
        self._waits = WeakSet[Future[None]]()
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        """Returns once the mirror exists and the streams have started, or raises what prevented that."""
        with contextlib.ExitStack() as undo:
            started = self._start()
            undo.callback(self._stop)
            started.result()
            undo.pop_all()
        return self

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as undo:
            started = self._start()
            undo.push_async_callback(asyncio.to_thread, self._stop)
            await asyncio.shield(asyncio.wrap_future(started))
            undo.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Stops the worker. If it had failed in the background, that error is raised here unless another one is."""
        self._stop()
        if self._failure and not kind:
            raise self._failure

    async def __aexit__(self, *raised: Any) -> None:
        await asyncio.to_thread(self.__exit__, *raised)

    def wait_until_caught_up(self, streams: str | Sequence[str] = "*", timeout: float | None = None) -> None:
        """Returns once the mirror has all that the source held for these streams at the call. Any thread may call it.

        It raises `Stale` if one of them is halted or blocked, `NoStream` if none matches, and `TimedOut`, which is a
        `TimeoutError`, after `timeout` seconds. It does not wait for webhooks or sinks.
        """
        self._catch_up(streams, timeout).result()

    async def await_until_caught_up(self, streams: str | Sequence[str] = "*", timeout: float | None = None) -> None:
        """Does what `wait_until_caught_up` does, without blocking the caller's event loop."""
        await asyncio.wrap_future(self._catch_up(streams, timeout))

    def _catch_up(self, streams: str | Sequence[str], timeout: float | None) -> Future[None]:
        async def stopped(stopping: asyncio.Event) -> None:
            await stopping.wait()
            raise self._not_running()

        with self._lock:  # The loop cannot end between this check and taking the job.
            if self._running is None:
                raise self._not_running()
            loop, fleet, stopping = self._running
            patterns = [streams] if isinstance(streams, str) else list(streams)
            wait = asyncio.run_coroutine_threadsafe(race(catch_up(fleet, patterns, timeout), stopped(stopping)), loop)
            self._waits.add(wait)
        return wait

    def _not_running(self) -> BaseException:
        return self._failure or Misconfigured("The worker is not running. Use it inside `with` or `async with`.")

    def _start(self) -> Future[None]:
        """Starts the thread, and returns a future that says when the streams have started."""
        with self._lock:
            if self._thread and self._thread.is_alive():
                raise Misconfigured("This worker is still running. Leave its `with` first, or make another one.")
            started, self._leaving, self._failure = Future[None](), Future[None](), None
            self._thread = threading.Thread(target=self._main, args=[started], name="consumer worker", daemon=True)
            self._thread.start()
        return started

    def _stop(self) -> None:
        with contextlib.suppress(InvalidStateError):  # It has stopped by itself.
            self._leaving.set_result(None)
        if thread := self._thread:
            thread.join(LEAVE_SECONDS)
            if thread.is_alive():
                said = "A handler, a sink or a write has not returned. The worker finishes stopping when it does."
                log(logging.WARNING, "still_stopping", said)

    def _main(self, started: Future[None]) -> None:
        try:
            asyncio.run(self._serve(started), debug=False)  # Its debug messages quote tasks' results.
        except BaseException as error:
            self._failure = error
            if started.done():
                log(logging.CRITICAL, "worker_failed", "The worker has stopped, and follows nothing.", trace=True)
            else:
                started.set_exception(error)

    async def _serve(self, started: Future[None]) -> None:
        async def running(fleet: Fleet) -> None:
            self._running = asyncio.get_running_loop(), fleet, stopping
            started.set_result(None)
            await forever()

        config = load(self._config) if isinstance(self._config, Path) else from_dict(self._config)
        pass_handlers(config, self._handlers)
        service, stopping, listen = Service(config), asyncio.Event(), "ops" in config.model_fields_set
        try:
            with importing, sys_path_kept(config.folder):
                service.check_config()
            publishing = [service.publish(listen=listen, registry=self._registry)] if listen or self._registry else []
            await race(service.run(running, tries=1), asyncio.wrap_future(self._leaving), *publishing)
        except Exception as error:
            self._failure = error  # The waits need it now, before the service has closed.
            raise
        finally:
            with self._lock:
                self._running = None
            stopping.set()
            await asyncio.gather(*map(asyncio.wrap_future, self._waits), return_exceptions=True)
            await service.close()


@contextlib.contextmanager
def sys_path_kept(folder: Path) -> Iterator[None]:
    """Takes the config's folder out of `sys.path` again, if importing a handler or a sink has added it."""
    was_there = str(folder) in sys.path
    try:
        yield
    finally:
        if not was_there and str(folder) in sys.path:
            sys.path.remove(str(folder))
