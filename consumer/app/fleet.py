"""The streams that one process runs, and the helpers that serve them, kept in line with a config."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any

from consumer.app import assembly
from consumer.app.discovery import Discovery, check_group, groups_among
from consumer.app.stalls import watch_stalls
from consumer.base import globs
from consumer.base.backoff import Backoff, persist
from consumer.base.logs import log
from consumer.base.runtime import Condition, race
from consumer.base.secrets import Key
from consumer.config import Config
from consumer.delivery.dispatcher import Dispatcher
from consumer.delivery.targets import targets_of
from consumer.engine.handle import Destination
from consumer.engine.leases import Leases
from consumer.engine.stream import Stream
from consumer.engine.supervise import show_stored, supervise
from consumer.errors import ConsumerError, Misconfigured, Retryable
from consumer.net.network import Network
from consumer.store import members

GRANTS_SECONDS = 60
GRANTS_RETRY_SECONDS = 5

Settings = tuple[object, ...]


def selected(config: Config, patterns: Sequence[str]) -> list[str]:
    names = globs.matching(config.streams, *patterns or ["*"])
    if not (config.streams or config.groups):
        raise Misconfigured("There is no stream to run. Add one to the config, or see `consumer init --help`.")
    if not (names or groups_among(config, patterns)):
        raise Misconfigured(f"No stream matches --streams {' '.join(patterns)}. `consumer status --all` lists them.")
    return names


class Fleet:
    def __init__(self, destination: Destination, network: Network, patterns: Sequence[str], *, once: bool) -> None:
        self.destination, self.leases = destination, Leases(destination)
        self.streams: dict[str, Stream] = {}  # replaced, never changed, since other threads read it
        self.dispatcher = Dispatcher(destination, {}, {})
        self.config: Config | None = None  # the one in force, with its members
        self.discovery_error: ConsumerError | None = None  # of `run --once`
        self._discovery, self._reloaded = Discovery(destination, network), Condition()
        self._configuring, self._reloads = asyncio.Lock(), 0
        self._members_version: object = None
        self._network, self._patterns, self._once = network, patterns, once
        self._settings: dict[str, Settings] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}  # with those of removed streams that are still leaving
        self._helpers: list[asyncio.Task[None]] = []
        self._helped: object = None
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def configure(self, config: Config) -> None:
        """Restarts only the streams whose settings differ. If it raises, what was running still is."""
        for name in groups_among(config, self._patterns):
            check_group(config, name, self._network)
        async with self._configuring:
            await self._apply(config, {})
        self._reloads += 1
        self._reloaded.notify()

    async def _take_up_members(self) -> None:
        """Starts the members that any process has recorded, and stops those dropped. It is no reload of the rest."""
        async with self._configuring:
            config = self.config
            if config and config.groups and await self.destination.read(members.version) != self._members_version:
                await self._apply(config, self._settings)

    async def _apply(self, config: Config, known: Mapping[str, Settings]) -> None:
        """The files of the streams in `known` are not read again."""
        version = None
        if config.groups:
            version, recorded = await self.destination.read(lambda sql: (members.version(sql), members.every(sql)))
            config = config.with_members(recorded)
        await self._run_streams(config, known)
        self.config, self._members_version = config, version

    async def _run_streams(self, config: Config, known: Mapping[str, Settings]) -> None:
        names = selected(config, self._patterns)
        kept = {name: it for name, it in known.items() if it[0] is config.streams.get(name)}
        settings = {name: kept.get(name) or settings_of(config, name) for name in names}
        fresh = {
            name: assembly.stream_of(config, name, self.destination, self._network)
            for name in names
            if settings[name] != self._settings.get(name)
        }
        streams = {name: fresh.get(name) or self.streams[name] for name in names}
        used = {key: it for name in names for key, it in config.targets_of(name).items()}
        helped = (settings, used, [it.endpoint() for it in used.values()], config.receiver)
        if helped == self._helped:
            self._settings = settings
            return
        targets = targets_of(config, names, self._network, self.dispatcher.targets.values())
        dispatcher = Dispatcher(self.destination, streams, targets, self.dispatcher.counts)
        helpers: list[Callable[[], Coroutine[Any, Any, None]]] = [dispatcher.run]
        if config.receiver and not self._once:
            from consumer.app.inbox import Inbox

            helpers.append(Inbox(config, streams, self.destination).run)
        for name in fresh.keys() & config.members.keys() & self.streams.keys() - self.leases.rows.keys():
            self._tasks[name].cancel()  # dropped and brought back: its old consumer id must not claim the new row
        await self.leases.register(list(fresh.values()))
        await dispatcher.register()
        await stop(self._helpers)
        for name, stream in streams.items():
            stream.live.targets = tuple(config.targets_of(name))
        for name in self.streams:
            if name in fresh or name not in streams:
                self._tasks[name].cancel()
        self._tasks = {name: task for name, task in self._tasks.items() if name in streams or not task.done()}
        self.streams, self._settings, self._helped, self.dispatcher = streams, dict(settings), helped, dispatcher
        self.leases.watch(list(streams.values()))
        for name, stream in fresh.items():
            self._tasks[name] = self._start(self._supervise(stream, self._tasks.get(name)))
        self._helpers = [self._start(helper()) for helper in helpers]
        await asyncio.sleep(0)  # each stream now shows a stored halt

    async def run(self) -> None:
        """Raises what no stream could handle, so that the process does not outlive a dead worker."""
        await race(
            self.leases.run(),
            watch_stalls(lambda: self.streams.values(), self.leases, self._network),
            self._until_failure(),
            *(() if self._once else (self._watch_members(), self._watch_grants())),
        )

    async def _watch_members(self) -> None:
        said = None
        while True:
            await self.leases.next_tick()
            try:
                with contextlib.suppress(Retryable):  # the leases report a destination that is down
                    await self._take_up_members()
                said = None
            except ConsumerError as error:
                if said != (said := f"New members cannot start. {error.message}"):
                    log(logging.ERROR, "members_failed", said)

    async def _watch_grants(self) -> None:
        while True:
            reloads, errors = self._reloads, await self._look_for_members()
            seconds = GRANTS_RETRY_SECONDS if any(isinstance(it, Retryable) for it in errors) else GRANTS_SECONDS
            await self._reloaded.until(partial(lambda seen: self._reloads != seen, reloads), seconds)

    async def _look_for_members(self) -> list[ConsumerError]:
        if not (config := self.config):
            return []
        errors = [await self._discovery.look(config, name) for name in groups_among(config, self._patterns)]
        return [error for error in errors if error]

    async def _until_failure(self) -> None:
        await asyncio.shield(self._failure)

    async def caught_up(self) -> None:
        async def find_members() -> None:
            errors = await self._look_for_members()
            await self._take_up_members()
            self.discovery_error = next(iter(errors), None)
            if isinstance(self.discovery_error, Retryable):
                raise self.discovery_error

        if self.config and self.config.groups:
            await persist(find_members, Backoff(self.destination.runtime.random), math.inf)
        if self._tasks:
            await asyncio.wait(self._tasks.values())
        if self._failure.done():
            await self._failure
        await self.dispatcher.drained()

    def advances(self) -> int:
        return sum(stream.moves for stream in self.streams.values()) + self.dispatcher.delivered

    async def stop(self) -> None:
        await asyncio.gather(self.leases.report_stopped(), stop([*self._tasks.values(), *self._helpers]))

    async def _supervise(self, stream: Stream, predecessor: "asyncio.Task[None] | None") -> None:
        """Only a changed stream itself waits for its old settings to let go, which a slow handler can delay."""
        if predecessor:
            if row := self.leases.rows.get(stream.name):
                show_stored(stream, row)
            try:
                await asyncio.wait([predecessor])
            finally:  # its own successor must wait for both
                await asyncio.wait([predecessor])
            await self.leases.next_tick()
        await supervise(stream, self.leases, once=self._once)

    def _start(self, job: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def ended(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()) and not self._failure.done():
                self._failure.set_exception(error)

        task = asyncio.create_task(job)
        task.add_done_callback(ended)
        return task


def settings_of(config: Config, name: str) -> Settings:
    """With what its key, certificate and header files now hold, so that a reload notices a change there."""
    stream = config.streams[name]
    return stream, Key(stream.api_key_file, stream.api_key_env).value, stream.endpoint()


async def stop(tasks: "list[asyncio.Task[None]]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
