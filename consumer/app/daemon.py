"""The process behind `consumer run`: start-up, signals, reloads and the exit code."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from consumer.app import assembly
from consumer.app.discovery import check_group, groups_among
from consumer.app.erasure import erase_if_due, keep_erasing
from consumer.app.fleet import Fleet, selected
from consumer.app.restart import RestartWatch
from consumer.base.backoff import Backoff, persist
from consumer.base.logs import log
from consumer.base.runtime import Threads, long_job, long_jobs, monotonic, off_loop, race
from consumer.base.text import listed
from consumer.config import load
from consumer.delivery.handler import handler_of
from consumer.delivery.targets import targets_of
from consumer.delivery.waiting import Queue
from consumer.engine.handle import Destination
from consumer.engine.live import LiveStatus
from consumer.errors import ConsumerError, Retryable, exit_code_of
from consumer.reasons import State
from consumer.store import database_of

EXIT_SECONDS = 3
ONCE_PATIENCE_SECONDS = 60
ONCE_PATIENCE_ANSWERS = 20  # on top, since a page takes several requests however slow they are
PULSE_SECONDS = 1


class Daemon:
    """Its public attributes and the methods without `async` may be used from any thread."""

    def __init__(self, path: Path, patterns: Sequence[str], *, once: bool) -> None:
        self._path, self._patterns, self._once = path, patterns, once
        self._stopped_code = 1 if once else 0  # 0 from `--once` would say that the mirror has caught up
        self._config = load(path)
        self._runtime = Threads()
        self._network = assembly.network_on(self._runtime)
        self._fleet: Fleet | None = None
        self._start_error: str | None = None
        self._attempted = asyncio.Event()
        self._pulse = time.monotonic()
        self.reload_failures = 0

    def live_statuses(self) -> list[LiveStatus]:
        return [stream.live for stream in self._fleet.streams.values()] if self._fleet else []

    def queues(self) -> list[Queue]:
        return self._fleet.dispatcher.queues if self._fleet else []

    def sizes(self) -> dict[str, int]:
        return self._fleet.destination.database.sizes() if self._fleet else {}

    def ready(self) -> bool:
        return bool(self._fleet and self._fleet.config and not self._fleet.leases.error)

    def destination_error(self) -> str | None:
        """Why the destination cannot be opened or reached, while that is so."""
        return self._start_error or (self._fleet.leases.error if self._fleet else None)

    def responsive(self) -> bool:
        stuck_for = max(time.monotonic() - self._pulse - PULSE_SECONDS, self._runtime.longest_job_seconds())
        return stuck_for < self._config.ops.stuck_seconds

    async def run(self) -> int:
        """Returns the exit code."""
        loop, stopping, reloading = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, stopping.set)
        loop.add_signal_handler(signal.SIGINT, stopping.set)
        loop.add_signal_handler(signal.SIGHUP, reloading.set)
        self._check_config()
        self._restart_watch = RestartWatch(self._config)
        code = 1
        try:
            await race(self._work(reloading), self._serve(), self._keep_pulse(), self._signalled(stopping))
            code = self._stopped_code if stopping.is_set() else self._outcome()
        finally:
            exit_within(EXIT_SECONDS, code)
            if self._fleet:
                await self._fleet.stop()
                self._fleet.destination.database.close()
        return code

    def _check_config(self) -> None:
        """Shows a mistake in the config before anything is created."""
        names = selected(self._config, self._patterns)
        for name in names:
            assembly.source_of(self._config.streams[name], self._network)
            handler_of(self._config, name)
        targets_of(self._config, names, self._network)
        for name in groups_among(self._config, self._patterns):
            check_group(self._config, name, self._network)

    async def _work(self, reloading: asyncio.Event) -> None:
        fleet = await persist(self._start, Backoff(self._runtime.random), math.inf)
        await race(
            fleet.run(),
            keep_erasing(fleet.destination),
            fleet.caught_up() if self._once else self._reload(fleet, reloading),
        )
        with long_job():
            await erase_if_due(fleet.destination)

    async def _start(self) -> Fleet:
        """One try at opening the destination and starting the streams."""
        try:
            if self._fleet is None:
                database = await self._runtime.executor("start", 1).submit(lambda: database_of(self._config, "create"))
                destination = Destination(self._runtime, database)
                self._fleet = Fleet(destination, self._network, self._patterns, once=self._once)
            await self._fleet.configure(self._config)
            self._start_error = None
            return self._fleet
        except Retryable as error:
            self._start_error = error.message
            log(logging.WARNING, "destination_unreachable", error.message)
            raise
        finally:
            self._attempted.set()

    async def _serve(self) -> None:
        if self._once:
            return await self._until_stalled()
        from consumer.ops.service import Ops

        with contextlib.closing(Ops(self._config, self, self._network)) as ops:
            # So that the first scrape already shows a stored halt. But probes must be answered during a migration.
            while not (self._attempted.is_set() or long_jobs):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PULSE_SECONDS):
                        await self._attempted.wait()
            await ops.run()

    async def _reload(self, fleet: Fleet, reloading: asyncio.Event) -> None:
        while await reloading.wait():
            reloading.clear()
            try:
                config = await off_loop(self._runtime, partial(load, self._path))
                changed = await off_loop(self._runtime, partial(self._restart_watch.changes, config))
                await fleet.configure(config)
                await off_loop(self._runtime, partial(self._restart_watch.changed_modules, config))  # notes new ones
            except ConsumerError as error:
                self.reload_failures += 1
                log(logging.ERROR, "reload_failed", f"Still running the old config. {error.message}")
                continue
            log(logging.INFO, "reloaded", f"reloaded the config: {len(fleet.streams)} streams")
            if changed:
                log(logging.WARNING, "restart_needed", f"The changes to {listed(changed)} need a restart.")

    async def _keep_pulse(self) -> None:
        while True:
            self._pulse = time.monotonic()
            await asyncio.sleep(PULSE_SECONDS)

    async def _signalled(self, stopping: asyncio.Event) -> None:
        await stopping.wait()
        if self._once:
            log(logging.WARNING, "interrupted", "Stopped before it had caught up. Nothing is lost: run it again.")
        exit_within(EXIT_SECONDS, self._stopped_code)

    async def _until_stalled(self) -> None:
        seen, since = 0, monotonic()
        while (
            monotonic() - since < ONCE_PATIENCE_SECONDS + ONCE_PATIENCE_ANSWERS * self._network.slowest_answer_seconds
        ):
            await asyncio.sleep(PULSE_SECONDS)
            if long_jobs:
                since = monotonic()
            elif self._fleet and self._fleet.advances() != seen:
                seen, since = self._fleet.advances(), monotonic()
        if exit_code_of({live.state for live in self.live_statuses()}):
            return
        stuck = [f"{live.name} is {live.state}. " for live in self.live_statuses() if live.state != State.STOPPED]
        raise ConsumerError(
            f"Nothing has moved for a minute. {''.join(stuck)}See the log above, or run `consumer doctor`."
        )

    def _outcome(self) -> int:
        states = {live.state for live in self.live_statuses()}
        undiscovered = self._fleet and self._fleet.discovery_error
        return exit_code_of(states) or (undiscovered.exit_code if undiscovered else int(State.WAITING in states))


def exit_within(seconds: float, code: int) -> None:
    """A handler or a disk may hang. Cutting it off is safe: a transaction lands whole or not at all."""
    timer = threading.Timer(seconds, os._exit, [code])
    timer.daemon = True
    timer.start()
