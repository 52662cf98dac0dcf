"""The streams that one process runs, and the helpers that serve them, kept in line with a config."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from fnmatch import fnmatchcase
from typing import Any

from consumer.app import assembly
from consumer.app.stalls import watch_stalls
from consumer.base.runtime import race
from consumer.base.secrets import Key
from consumer.config import Config
from consumer.delivery.dispatcher import Dispatcher
from consumer.delivery.webhook import targets_of
from consumer.engine.handle import Destination
from consumer.engine.leases import Leases
from consumer.engine.stream import Stream
from consumer.engine.supervise import show_stored, supervise
from consumer.errors import Misconfigured
from consumer.net.network import Network


def selected(config: Config, patterns: Sequence[str]) -> list[str]:
    names = [name for name in config.streams if any(fnmatchcase(name, glob) for glob in patterns or ["*"])]
    if not config.streams:
        raise Misconfigured("There is no stream to run. Add one to the config, or see `consumer init --help`.")
    if not names:
        raise Misconfigured(f"No stream matches --streams {' '.join(patterns)}. `consumer status --all` lists them.")
    return names


class Fleet:
    def __init__(self, destination: Destination, network: Network, patterns: Sequence[str], *, once: bool) -> None:
        self.destination, self.leases = destination, Leases(destination)
        self.streams: dict[str, Stream] = {}  # replaced, never changed, since other threads read it
        self.dispatcher = Dispatcher(destination, {}, {})
        self._network, self._patterns, self._once = network, patterns, once
        self._settings: dict[str, object] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}  # with those of removed streams that are still leaving
        self._helpers: list[asyncio.Task[None]] = []
        self._helped: object = None
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def configure(self, config: Config) -> None:
        """Restarts only the streams whose settings differ. If it raises, what was running still is."""
        names = selected(config, self._patterns)
        settings = {name: settings_of(config, name) for name in names}
        fresh = {
            name: assembly.stream_of(config, name, self.destination, self._network)
            for name in names
            if settings[name] != self._settings.get(name)
        }
        streams = {name: fresh.get(name) or self.streams[name] for name in names}
        used = {hook: it for name in names for hook, it in config.webhooks_of(name).items()}
        helped = (settings, used, [it.endpoint() for it in used.values()], config.receiver)
        if helped == self._helped:
            return
        targets = targets_of(config, names, self._network)
        dispatcher = Dispatcher(self.destination, streams, targets, self.dispatcher.counts)
        helpers: list[Callable[[], Coroutine[Any, Any, None]]] = [dispatcher.run]
        if config.receiver and not self._once:
            from consumer.app.inbox import Inbox

            helpers.append(Inbox(config, streams, self.destination).run)
        await self.leases.register(list(fresh.values()))
        await dispatcher.register()
        await stop(self._helpers)
        for name, stream in streams.items():
            stream.live.targets = tuple(config.webhooks_of(name))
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
        )

    async def _until_failure(self) -> None:
        await asyncio.shield(self._failure)

    async def caught_up(self) -> None:
        await asyncio.wait(self._tasks.values())
        if self._failure.done():
            await self._failure
        await self.dispatcher.drained()

    def advances(self) -> int:
        return sum(stream.moves for stream in self.streams.values()) + self.dispatcher.delivered

    async def stop(self) -> None:
        await stop([*self._tasks.values(), *self._helpers])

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


def settings_of(config: Config, name: str) -> object:
    """With what its key, certificate and header files now hold, so that a reload notices a change there."""
    stream = config.streams[name]
    return stream, Key(stream.api_key_file, stream.api_key_env).value, stream.endpoint()


async def stop(tasks: "list[asyncio.Task[None]]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
