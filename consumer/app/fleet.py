"""Keeps a worker's running streams in line with its config, and notices those that are stuck."""

import asyncio
import logging
import math
from collections.abc import Coroutine, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from consumer import app
from consumer.base import selection
from consumer.base.files import Key
from consumer.base.logs import log
from consumer.base.runtime import (
    Condition,
    forever,
    long_jobs,
    monotonic,
    off_loop,
    race,
    stop,
)
from consumer.config import Config
from consumer.engine.destination import Destination
from consumer.engine.leases import Leases, StaleTimer
from consumer.engine.stream import Stream
from consumer.engine.supervise import show_stored, supervise
from consumer.errors import ConsumerError, Misconfigured
from consumer.net import OVERDUE_SECONDS, Network
from consumer.store import members, schema
from consumer.store.sqlite.locks import LateReports
from consumer.text import listed

if TYPE_CHECKING:  # A worker loads these only if its config or its mirror needs them.
    from consumer.app.discovery import Discovery
    from consumer.app.inbox import Inbox
    from consumer.delivery.dispatcher import Dispatcher

CHECK_SECONDS = 1
WRITE_SECONDS = 10  # This is twice the time between heartbeats.
LOCKED = "look for a program that holds a lock on the mirror, check its disk, and run `consumer doctor`"


async def watch_stalls(leases: Leases, network: Network) -> None:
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
        writers = [stream for stream in leases.streams.values() if stream.writer]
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


CONFIG_FILES = "of the config"  # With this `place`, `off_loop` reads the config's files on a thread of their own.

Settings = tuple[object, ...]


def selected(config: Config, patterns: Sequence[str]) -> list[str]:
    """Returns the streams that the patterns select, and raises if there is nothing to run."""
    names = selection.matching(config.streams, *patterns or ["*"])
    if not (config.streams or config.groups):
        raise Misconfigured("There is no stream to run. Add one to the config, or see `consumer init --help`.")
    if not (names or app.groups_among(config, patterns)):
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
        self._inbox: Inbox | None = None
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
        inbox = None
        if config.receiver and not self._once:
            from consumer.app.inbox import Inbox

            make_inbox = partial(Inbox, config, streams, self.destination, asyncio.get_running_loop(), self._inbox)
            inbox = await off_loop(self._network.runtime, make_inbox, CONFIG_FILES)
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
        self.streams, self._settings = streams, settings
        self.dispatcher, self._inbox, self._helper_settings = dispatcher, inbox, helper_settings
        self.leases.watch(list(streams.values()))
        for name, stream in fresh.items():
            self._tasks[name] = self._start(self._supervise(stream, self._tasks.get(name)))
        self._helpers = [self._start(helper.run()) for helper in (dispatcher, inbox) if helper]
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
            watch_stalls(self.leases, self._network),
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

    def moves(self) -> int:
        """Returns a count that grows whenever work gets done."""
        delivered = self.dispatcher.delivered if self.dispatcher else 0
        return delivered + sum(stream.moves for stream in self.streams.values())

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
