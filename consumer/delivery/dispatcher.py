"""Watches the outbox, and works on each queue that has something to send."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from consumer.base.runtime import Condition, monotonic
from consumer.config import Config
from consumer.delivery.attempt import attempt, report, seconds_until_due
from consumer.delivery.target import targets_of
from consumer.engine.handle import Destination
from consumer.engine.leases import StaleTimer
from consumer.errors import Retryable
from consumer.net.network import Network
from consumer.store import outbox
from consumer.store.database import Sql
from consumer.store.outbox import Backlog
from consumer.store.streams import every

POLL_SECONDS = 1  # for what other processes write; our own writes wake us
FROZEN_MARGIN_SECONDS = 5  # past a request's deadline

Route = tuple[str, str]  # a stream and a webhook


@dataclass(frozen=True)
class Queue:
    """What waits for one receiver from one stream."""

    stream: str
    webhook: str
    messages: int
    records: int
    oldest_millis: int | None
    failures: int  # by this process


class Dispatcher:
    def __init__(self, config: Config, streams: Collection[str], destination: Destination, network: Network) -> None:
        self._destination, self._streams = destination, set(streams)
        self._bindings = {name: config.stream(name).binding for name in streams}
        self._foreign: set[str] = set()  # streams that were stored for another binding
        self._targets = targets_of(config, streams, network)
        self._counts: Counter[Route | None] = network.shared(Dispatcher, Counter)  # they outlast a reload
        self._waiting: dict[Route, Backlog] = {}
        self._working: dict[Route, asyncio.Task[None]] = {}
        self._written: set[str] = set()
        self._strays: set[Route] = set()
        self._polls_begun = self._polls_done = 0
        self._poll_at = 0.0
        self._signal = Condition()

    @property
    def delivered(self) -> int:
        return self._counts[None]

    @property
    def queues(self) -> list[Queue]:
        """Any thread may ask. Until the outbox has been read, there are no figures."""
        return [self._queue(route) for route in self._targets] if self._polls_done else []

    async def run(self) -> NoReturn:
        self._destination.on_written = self._wake
        try:
            while True:
                await self._signal.until(self._has_news, self._poll_at - monotonic())
                with contextlib.suppress(Retryable):  # the roster reports a destination that is down
                    await self._survey()
        finally:
            self._destination.on_written = lambda stream: None
            for task in self._working.values():
                task.cancel()
            await asyncio.gather(*self._working.values(), return_exceptions=True)

    async def drained(self, *, or_failing: bool = False) -> None:
        """Waits for all that was queued before the call, except what a halt or a changed binding holds."""

        def done(route: Route, backlog: Backlog) -> bool:
            return route not in self._targets or self._held(backlog) or (or_failing and not self._ready(backlog))

        begun, self._poll_at = self._polls_begun, 0
        self._signal.notify()
        await self._signal.until(lambda: self._polls_done > begun and all(done(*it) for it in self._waiting.items()))

    def _queue(self, route: Route) -> Queue:
        if backlog := self._waiting.get(route):
            return Queue(*route, backlog.messages, backlog.records, backlog.oldest_millis, self._counts[route])
        return Queue(*route, 0, 0, None, self._counts[route])

    def _wake(self, stream: str) -> None:
        self._written.add(stream)
        self._signal.notify()

    def _finished(self, stream: str, task: "asyncio.Task[None]") -> None:
        self._wake(stream)

    def _has_news(self) -> bool:
        return bool(self._written) or self._poll_at == 0

    async def _survey(self) -> None:
        streams, self._written = self._written, set()
        if polling := not streams or monotonic() >= self._poll_at:
            streams, self._poll_at = self._streams, monotonic() + POLL_SECONDS
            self._polls_begun += 1
        found, foreign = await self._destination.read(partial(self._look, None if polling else streams))
        self._foreign = self._foreign - streams | foreign
        fresh = {(it.stream, it.webhook): it for it in found}
        self._waiting = {route: it for route, it in self._waiting.items() if route[0] not in streams} | fresh
        for route in [route for route, task in self._working.items() if task.done()]:
            self._working.pop(route).result()
        for route, backlog in fresh.items():
            if route not in self._targets:
                self._note_stray(route, backlog)
            elif self._ready(backlog) and route not in self._working:
                self._working[route] = task = asyncio.create_task(self._work(route, backlog))
                task.add_done_callback(partial(self._finished, backlog.stream))
        if polling:
            self._polls_done = self._polls_begun
        self._signal.notify()

    def _look(self, streams: Collection[str] | None, sql: Sql) -> tuple[list[Backlog], set[str]]:
        found = [it for it in outbox.backlogs(sql, streams) if it.stream in self._streams]
        rows = every(sql, 0, "WHERE name = ANY(?)", [sorted({it.stream for it in found})]) if found else {}
        return found, {name for name, row in rows.items() if not row.progress.fits(self._bindings[name])}

    def _held(self, backlog: Backlog) -> bool:
        return backlog.held or backlog.stream in self._foreign

    def _ready(self, backlog: Backlog) -> bool:
        return not self._held(backlog) and not seconds_until_due(backlog, self._destination.now_millis())

    async def _work(self, route: Route, backlog: Backlog | None) -> None:
        """Another process keeps the lock for one request, so one that keeps it past the deadline is frozen."""
        target, timer = self._targets[route], StaleTimer()
        patience = target.settings.timeout_seconds + FROZEN_MARGIN_SECONDS
        try:
            while backlog and self._ready(backlog):
                outcome, backlog = await attempt(self._destination, target, backlog)
                self._counts[None] += outcome == "delivered"
                self._counts[route] += outcome == "failed"
                if outcome == "taken" and backlog:
                    if timer.seconds(route, (backlog.lock, backlog.head)) > patience:
                        report(logging.WARNING, "delivery_taken_over", backlog, "Its courier seems to be frozen.")
                        await self._destination.write(partial(outbox.break_lock, backlog=backlog))
                    else:
                        await asyncio.sleep(POLL_SECONDS)
        except Retryable as trouble:
            if backlog:
                report(logging.WARNING, "delivery_interrupted", backlog, trouble.message)
            await asyncio.sleep(POLL_SECONDS)

    def _note_stray(self, route: Route, backlog: Backlog) -> None:
        if route not in self._strays:
            self._strays.add(route)
            said = "Messages wait for it, but the config no longer sends it this stream. See `consumer outbox`."
            report(logging.WARNING, "webhook_unconfigured", backlog, said)
