"""Runs a worker. `Service` opens the destination, and its `Fleet` keeps the running streams in line with the config.

`consumer run` and `Worker` are both thin layers over this. It changes nothing that belongs to the whole process, so an
application can run several.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from consumer import app
from consumer.app import groups_among
from consumer.base import selection
from consumer.base.files import Key
from consumer.base.logs import log
from consumer.base.runtime import (
    Backoff,
    Condition,
    Threads,
    forever,
    long_jobs,
    monotonic,
    off_loop,
    race,
    retry,
    stop,
)
from consumer.config import Config
from consumer.engine.destination import Destination, LiveStatus
from consumer.engine.leases import Leases, StaleTimer
from consumer.engine.stream import Stream
from consumer.engine.supervise import show_stored, supervise
from consumer.errors import ConsumerError, Misconfigured, Retryable
from consumer.net.http import Connections
from consumer.net.network import OVERDUE_SECONDS, Network
from consumer.store import members, open_database, schema
from consumer.store.database import Database
from consumer.store.sqlite.locks import LateReports
from consumer.text import listed

if TYPE_CHECKING:  # A worker loads these only if its config or its mirror needs them.
    from prometheus_client import CollectorRegistry

    from consumer.app.discovery import Discovery
    from consumer.delivery.dispatcher import Dispatcher
    from consumer.delivery.plan import Route

CHECK_SECONDS = 1
WRITE_SECONDS = 10  # This is twice the time between heartbeats.
LOCKED = "look for a program that holds a lock on the mirror, check its disk, and run `consumer doctor`"


async def watch_stalls(streams: Callable[[], Collection[Stream]], leases: Leases, network: Network) -> None:
    """Marks each stuck stream as retrying until it moves again. It runs until it is cancelled."""
    destination, timer, started = leases.destination, StaleTimer(), monotonic()
    runtime, database = destination.runtime, destination.database
    silent_at: dict[str, float] = {}  # When each server was last seen to be silent.

    def overdue(since: float | None) -> bool:
        return since is not None and monotonic() - max(since, started) > WRITE_SECONDS

    def server_stall(stream: Stream) -> ConsumerError | None:
        """Returns an error if the stream has got nothing done since its server fell silent."""
        server, quiet = stream.source.server, timer.seconds(stream.name, (stream.writer, stream.advances))
        if quiet < max(OVERDUE_SECONDS - CHECK_SECONDS, monotonic() - silent_at.get(server, -math.inf)):
            return None
        return ConsumerError(f"{server} has stopped answering.", advice="check the server, and run `consumer doctor`")

    was_late = True  # A worker that was killed may have left its reports behind.
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        if long_jobs:  # An erasure pauses writes on purpose.
            started = monotonic()
        silent_at |= dict.fromkeys(network.silent_servers(), monotonic())
        writers = [stream for stream in streams() if stream.writer]
        stuck = [stream for stream in writers if overdue(stream.running_since)]
        none_written, late = overdue(destination.written_at), overdue(destination.heartbeat_at)
        cause = ConsumerError(leases.error) if leases.error else write_stall(database.label, stuck)
        for stream in writers:
            waits = stream in stuck or (none_written and (late or overdue(stream.queued_at)))
            stream.set_stall(server_stall(stream) or (cause if waits else None))
        if late:
            reports = {writer.owner: stream.live.report() for stream in writers if (writer := stream.writer)}
            await off_loop(runtime, partial(LateReports(database).save, reports, destination.now_millis()))
        elif was_late:
            await off_loop(runtime, LateReports(database).clear)
        was_late = late


def write_stall(label: str, stuck: list[Stream]) -> ConsumerError:
    """Returns the error to show for a write that has not finished, with its likeliest cause."""
    said = f"A write to {label} has not finished in {WRITE_SECONDS} s."
    if handled := [stream.name for stream in stuck if stream.handler]:
        return ConsumerError(
            f"{said} The handler of {listed(handled)} probably hangs, or waits for a lock.",
            advice="give whatever it waits for a timeout, and restart the worker",
        )
    return ConsumerError(said, advice=LOCKED)


CONFIG_FILES = "of the config"  # The `place` that `off_loop` is given for them.

Settings = tuple[object, ...]


def selected(config: Config, patterns: Sequence[str]) -> list[str]:
    """Returns the streams that the patterns select, and raises if there is nothing to run."""
    names = selection.matching(config.streams, *patterns or ["*"])
    if not (config.streams or config.groups):
        raise Misconfigured("There is no stream to run. Add one to the config, or see `consumer init --help`.")
    if not (names or groups_among(config, patterns)):
        raise Misconfigured(f"No stream matches --streams {' '.join(patterns)}. `consumer status --all` lists them.")
    return names


class Fleet:
    """Runs a task for each stream, and the helpers that serve them: the dispatcher and the receiver."""

    def __init__(self, destination: Destination, network: Network, patterns: Sequence[str], *, once: bool) -> None:
        self.destination, self.leases = destination, Leases(destination)
        self.streams: dict[str, Stream] = {}  # It is replaced and never changed, since other threads read it.
        self.dispatcher: Dispatcher | None = None  # It is made once there is a webhook or a sink.
        self.discovery: Discovery | None = None  # It is made once there is a group.
        self.config: Config | None = None  # The config in force, with its groups' members.
        self.reloads, self.reloaded = 0, Condition()
        self._configuring = asyncio.Lock()
        self._members_version: object = None
        self._network, self._patterns, self._once = network, patterns, once
        self._settings: dict[str, Settings] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}  # It includes removed streams that are still stopping.
        self._helpers: list[asyncio.Task[None]] = []
        self._helper_settings: object = None
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def configure(self, config: Config) -> None:
        """Applies a config, and restarts only the streams whose settings differ.

        If it raises, nothing has been stopped.
        """
        if config.groups:
            from consumer.app.discovery import Discovery, check_groups

            await off_loop(
                self._network.runtime, partial(check_groups, config, self._patterns, self._network), CONFIG_FILES
            )
            self.discovery = self.discovery or Discovery(self, self._network)
        async with self._configuring:
            await self._apply(config, {})
        self.reloads += 1
        self.reloaded.notify()

    async def start_members(self) -> None:
        """Starts the members that any process has recorded, and stops the dropped ones.

        Other streams are left alone.
        """
        async with self._configuring:
            config = self.config
            if config and config.groups and await self.destination.read(members.version) != self._members_version:
                await self._apply(config, self._settings)

    async def _apply(self, config: Config, known: Mapping[str, Settings]) -> None:
        """Runs the config's streams and its groups' members. The files of the streams in `known` are not read again."""
        version = None
        if config.groups:
            version, recorded = await self.destination.read(lambda sql: (members.version(sql), members.every(sql)))
            config = config.with_members(recorded)
        await self._run_streams(config, known)
        for warning in config.idle_patterns():
            log(logging.WARNING, "selects_nothing", warning)
        self.config, self._members_version = config, version

    async def _run_streams(self, config: Config, known: Mapping[str, Settings]) -> None:
        """Starts, restarts and stops streams to match the config.

        All that can fail is done before anything is stopped.
        """
        names = selected(config, self._patterns)
        kept = {name: it for name, it in known.items() if it[0] is config.streams.get(name)}
        used = {key: it for name in names for key, it in config.targets_of(name).items()}

        def read_files() -> tuple[dict[str, Settings], dict[str, Stream], object]:
            settings = {name: kept.get(name) or settings_of(config, name) for name in names}
            changed = [name for name in names if settings[name] != self._settings.get(name)]
            fresh = {name: app.stream_of(config, name, self.destination, self._network) for name in changed}
            return settings, fresh, (settings, used, [it.endpoint() for it in used.values()], config.receiver)

        settings, fresh, helper_settings = await off_loop(self._network.runtime, read_files, CONFIG_FILES)
        streams = {name: fresh.get(name) or self.streams[name] for name in names}
        if helper_settings == self._helper_settings:
            self._settings = settings
            return
        dispatcher = await self._new_dispatcher(config, streams)
        helpers: list[Callable[[], Coroutine[Any, Any, None]]] = [dispatcher.run] if dispatcher else []
        if config.receiver and not self._once:
            from consumer.app.inbox import Inbox

            make_inbox = partial(Inbox, config, streams, self.destination, asyncio.get_running_loop())
            helpers.append((await off_loop(self._network.runtime, make_inbox, CONFIG_FILES)).run)
        for name in fresh.keys() & config.members.keys() & self.streams.keys() - self.leases.rows.keys():
            self._tasks[name].cancel()  # A returning member must not claim its new row under its old id.
        await self.leases.register(list(fresh.values()))
        if dispatcher:
            await dispatcher.register()
        await stop(self._helpers)
        for name, stream in streams.items():
            stream.live.targets = tuple(config.targets_of(name))
        for name in self.streams:
            if name in fresh or name not in streams:
                self._tasks[name].cancel()
        self._tasks = {name: task for name, task in self._tasks.items() if name in streams or not task.done()}
        self.streams, self._settings, self.dispatcher = streams, dict(settings), dispatcher
        self._helper_settings = helper_settings
        self.leases.watch(list(streams.values()))
        for name, stream in fresh.items():
            self._tasks[name] = self._start(self._supervise(stream, self._tasks.get(name)))
        self._helpers = [self._start(helper()) for helper in helpers]
        await asyncio.sleep(0)  # Each stream now starts, and shows any stored halt.

    async def _new_dispatcher(self, config: Config, streams: Mapping[str, Stream]) -> "Dispatcher | None":
        """Builds the dispatcher for these streams, or returns None if there is no webhook or sink to care for.

        One that has left the config still has its cursor in the mirror, and the dispatcher warns of that.
        """
        has_cursors = await self.destination.read(lambda sql: schema.has_rows(sql, "witness_cursors"))
        if not ((old := self.dispatcher) or config.targets or has_cursors):
            return None
        from consumer.delivery.dispatcher import Dispatcher, targets_of

        build = partial(targets_of, config, streams, self._network, old.targets.values() if old else ())
        targets = await off_loop(self._network.runtime, build, CONFIG_FILES)
        return Dispatcher(self.destination, streams, targets, old.counts if old else None)

    async def run(self) -> None:
        """Keeps the leases and watches the streams.

        It raises any error that ends a task, so that the process ends too.
        """
        await race(
            self.leases.run(),
            watch_stalls(lambda: self.streams.values(), self.leases, self._network),
            asyncio.shield(self._failure),
            forever() if self._once else self._watch_groups(),
        )

    async def _watch_groups(self) -> None:
        """Keeps the groups' members up to date. The first group may only come with a reload."""
        await self.reloaded.until(lambda: self.discovery)
        if self.discovery:
            await self.discovery.run(self._patterns)

    async def caught_up(self) -> None:
        """Waits until every stream of a `--once` has ended, and all that can be delivered has been."""
        if self.discovery:
            await self.discovery.find_members(self._patterns)
        if self._tasks:
            await asyncio.wait(self._tasks.values())
        if self._failure.done():
            await self._failure
        if self.dispatcher:
            await self.dispatcher.drain()

    def advances(self) -> int:
        """Returns a count that grows whenever work gets done."""
        return sum(stream.moves for stream in self.streams.values()) + (
            self.dispatcher.delivered if self.dispatcher else 0
        )

    async def stop(self) -> None:
        """Stops every stream and helper, and tells the destination and the sinks so."""

        async def stop_delivery(written: list[str]) -> None:
            await stop(self._helpers)
            if self.dispatcher:
                await self.dispatcher.stop(written)

        await stop(list(self.discovery.starting if self.discovery else ()))
        written = [name for name, stream in self.streams.items() if stream.writer]
        await asyncio.gather(self.leases.report_stopped(), stop([*self._tasks.values()]), stop_delivery(written))

    async def _supervise(self, stream: Stream, predecessor: "asyncio.Task[None] | None") -> None:
        """Runs a stream once the task with its old settings has ended. A slow handler delays only that one stream."""
        if predecessor:
            if row := self.leases.rows.get(stream.name):
                show_stored(stream, row)
            try:
                await asyncio.wait([predecessor])
            finally:  # Even if this task is cancelled, its successor must wait for both.
                await asyncio.wait([predecessor])
            await self.leases.next_tick()
        await supervise(stream, self.leases, once=self._once)

    def _start(self, job: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Starts a task, and has `run` raise its error if it fails."""

        def ended(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()) and not self._failure.done():
                self._failure.set_exception(error)

        task = asyncio.create_task(job)
        task.add_done_callback(ended)
        return task


def settings_of(config: Config, name: str) -> Settings:
    """Returns a stream's settings with what its key, certificate and header files hold, for a reload."""
    stream = config.streams[name]
    return stream, Key(stream.api_key_file, stream.api_key_env).value, stream.endpoint()


POLL_SECONDS = 1
DUE_SHARE = 0.9  # An erasure starts after this share of `erase_hours`, to leave time for retries.
RETRY_SECONDS_MAX = 60  # Each attempt may hold up writes for a second, while it waits for a reader.


async def keep_erasing(destination: Destination, hours: float) -> None:
    """Erases the remains of deleted text whenever that is due. It runs until it is cancelled."""
    while True:
        await asyncio.sleep(POLL_SECONDS)
        if not await erase_if_due(destination, hours):
            await asyncio.sleep(min(RETRY_SECONDS_MAX, hours * 3600 / 50))


async def erase_if_due(destination: Destination, hours: float) -> bool:
    """Erases if the time is nearly up, or if the clock has stepped back. Returns False if that failed."""
    database = destination.database
    try:
        remains = await off_loop(destination.runtime, database.unerased_text)
        if remains and not 0 <= destination.now_millis() - remains.since_millis < DUE_SHARE * hours * 3_600_000:
            started = monotonic()
            await destination.writes.submit(partial(database.erase, remains.since_millis))
            log(logging.INFO, "erased", f"Erased the remains of deleted text in {monotonic() - started:.1f} s.")
    except Retryable as error:
        log(logging.WARNING, "erasure_delayed", f"The remains of deleted text cannot be erased yet. {error.message}")
        return False
    return True


PULSE_SECONDS = 1
THREADS_SECONDS = 1  # `close` waits this long for a call that nothing can interrupt, such as a connect.


class Service:
    """Opens the destination and runs a fleet on it.

    Any thread may call the methods that are not `async`. The others run on its event loop.
    """

    def __init__(self, config: Config, patterns: Sequence[str] = (), *, once: bool = False) -> None:
        self.config, self._patterns, self._once = config, patterns, once
        self.runtime, self._connections = Threads(), Connections()
        self.network = Network(self.runtime, self._connections)
        self.fleet: Fleet | None = None
        self.reload_failures = 0
        self._start_error: str | None = None
        self._attempted = asyncio.Event()
        self._pulse = time.monotonic()

    def check_config(self) -> None:
        """Reads every file that the config names, so that a mistake shows before anything is created."""
        config, patterns = self.config, self._patterns
        names = selected(config, patterns)
        for name in names:
            app.source_of(config.streams[name], self.network)
            app.handler_of(config, name)
        if config.targets:
            from consumer.delivery.dispatcher import targets_of

            targets_of(config, names, self.network)
        if config.groups:
            from consumer.app.discovery import check_groups

            check_groups(config, patterns, self.network)

    def live_statuses(self) -> list[LiveStatus]:
        """Returns the status of each stream. There are none until the destination has been reached once."""
        return [stream.live for stream in self.fleet.streams.values()] if self.fleet else []

    def in_force(self) -> tuple[Config, Database] | None:
        """Returns the running config, with its groups' members, and the destination. It is None until the start."""
        fleet = self.fleet
        return (fleet.config, fleet.destination.database) if fleet and fleet.config else None

    def delivery_failures(self) -> "dict[Route, int]":
        """Counts this process's failed deliveries, for each stream and each webhook or sink that it sends to."""
        if not (self.fleet and (dispatcher := self.fleet.dispatcher)):
            return {}
        counts = dispatcher.counts
        return {route: counts[route].failures if route in counts else 0 for route in dispatcher.targets}

    def ready(self) -> bool:
        """Returns whether the worker has started and can reach its destination."""
        return bool(self.fleet and self.fleet.config and not self.fleet.leases.error)

    def destination_error(self) -> str | None:
        """Returns why the destination cannot be opened or reached, while that is so."""
        return self._start_error or (self.fleet.leases.error if self.fleet else None)

    def responsive(self) -> bool:
        """Returns False if the event loop or a job on a thread has been stuck for `ops.stuck_seconds`."""
        stuck_for = max(time.monotonic() - self._pulse - PULSE_SECONDS, self.runtime.longest_job_seconds())
        return stuck_for < self.config.ops.stuck_seconds

    async def run(self, until: Callable[[Fleet], Awaitable[None]], tries: float = math.inf) -> None:
        """Opens the destination in at most so many tries, and then follows the streams until that coroutine ends."""
        hours = self.config.destination.erase_hours

        async def work() -> None:
            fleet = await retry(self._start, Backoff(self.runtime.random), tries)
            await race(fleet.run(), keep_erasing(fleet.destination, hours), until(fleet))
            await erase_if_due(fleet.destination, hours)

        await race(work(), self._keep_pulse())

    async def publish(self, *, listen: bool, registry: "CollectorRegistry | None" = None) -> None:
        """Until it is cancelled, keeps the metrics, shows them in `registry`, and with `listen` serves the ops port."""
        from consumer.ops.monitor import Metrics, Monitor, Ops

        metrics = Metrics(monitor := Monitor(self, self.runtime))
        self.network.observe = metrics.observe
        with contextlib.ExitStack() as stack:
            if registry:
                stack.enter_context(metrics.added_to(registry))
            if listen:
                listener = Ops(self.config.ops.listen, monitor, metrics).listener
                stack.callback(listener.close)
                await self.until_attempted()
                listener.start()
            await monitor.run()

    async def until_attempted(self) -> None:
        """Waits for the first try at starting, so that the first answer to a probe already shows a stored halt.

        It does not wait for a migration, since probes must be answered during one.
        """
        while not (self._attempted.is_set() or self.runtime.in_long_job()):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PULSE_SECONDS):
                    await self._attempted.wait()

    async def close(self) -> None:
        """Stops the streams, and lets go of every thread, connection and lock. It waits for a handler to return."""
        with contextlib.ExitStack() as stack:  # These run in reverse order, even if one fails.
            if self.fleet:
                stack.callback(self.fleet.destination.database.close)
            stack.callback(self._connections.close)  # A thread may have connected once more.
            stack.callback(self.runtime.close, THREADS_SECONDS)
            stack.callback(self._connections.close)
            if self.fleet:
                await self.fleet.stop()

    async def _start(self) -> Fleet:
        """Makes one try at opening the destination and starting the streams."""
        try:
            if self.fleet is None:
                destination = Destination(self.runtime, await self.runtime.executor("start", 1).submit(self._open))
                self.fleet = Fleet(destination, self.network, self._patterns, once=self._once)
            await self.fleet.configure(self.config)
            self._start_error = None
            return self.fleet
        except Retryable as error:
            self._start_error = error.message
            log(logging.WARNING, "destination_unreachable", error.message)
            raise
        finally:
            self._attempted.set()

    def _open(self) -> Database:
        return open_database(self.config.destination_url(), "create", self.config.destination.schema_name)

    async def _keep_pulse(self) -> None:
        while True:
            self._pulse = time.monotonic()
            await asyncio.sleep(PULSE_SECONDS)
