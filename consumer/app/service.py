"""Runs a worker: opens the destination, runs a `Fleet` on it, erases deleted text, and closes everything at the end.

`consumer run` and `Worker` are both thin layers over this. It changes nothing that belongs to the whole process, so an
application can run several.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from consumer import app
from consumer.app.fleet import Fleet, selected
from consumer.base.logs import log
from consumer.base.runtime import Backoff, Threads, monotonic, off_loop, race, retry
from consumer.config import Config
from consumer.engine.destination import Destination
from consumer.engine.stream import LiveStatus
from consumer.errors import Retryable
from consumer.net import Network
from consumer.net.http import Connections
from consumer.store import open_database
from consumer.store.database import Database

if TYPE_CHECKING:  # A worker loads these only if its config or its mirror needs them.
    from prometheus_client import CollectorRegistry

    from consumer.delivery.plan import Route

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
        """Opens the destination in at most `tries` attempts, and then follows the streams until `until` returns."""
        hours = self.config.destination.erase_hours

        async def work() -> None:
            fleet = await retry(self._start, Backoff(self.runtime.random), tries)
            await race(fleet.run(), keep_erasing(fleet.destination, hours), until(fleet))
            await erase_if_due(fleet.destination, hours)

        await race(work(), self._keep_pulse())

    async def publish(self, *, listen: bool, registry: "CollectorRegistry | None" = None) -> None:
        """Until it is cancelled, keeps the metrics, shows them in `registry`, and with `listen` serves the ops port."""
        from consumer.ops.metrics import Metrics
        from consumer.ops.monitor import Monitor, Ops

        metrics = Metrics(monitor := Monitor(self, self.runtime))
        self.network.observe = metrics.observe
        with contextlib.ExitStack() as stack:
            if registry:
                stack.enter_context(metrics.added_to(registry))
            if listen:
                listener = Ops(self.config.ops.listen, monitor, metrics.text).listener
                stack.callback(listener.close)
                await self.until_attempted()
                listener.start()
            await monitor.run()

    async def until_attempted(self) -> None:
        """Waits for the first try at starting, so that the first answer to a probe already shows a stored halt.

        It does not wait for a migration, since probes must be answered during one.
        """
        while not (self._attempted.is_set() or self.runtime.in_long_job()):
            await race(self._attempted.wait(), asyncio.sleep(PULSE_SECONDS))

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
