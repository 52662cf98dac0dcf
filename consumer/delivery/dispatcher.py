"""Watches the cursors of a process's streams, and takes a turn at each that has something to send."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import NoReturn

from consumer.base.runtime import Condition, forever, monotonic, race
from consumer.delivery.comparison import Comparison
from consumer.delivery.plan import has_records, held, is_due, seconds_until_due
from consumer.delivery.sinks.target import SinkTarget
from consumer.delivery.target import RECORDS, Route, Target
from consumer.delivery.turn import TURN_SECONDS, Counts, Turn, report
from consumer.delivery.waiting import Queue, queue_of
from consumer.engine.handle import Destination
from consumer.engine.leases import StaleTimer
from consumer.engine.stream import Stream
from consumer.errors import ConsumerError, Retryable
from consumer.reasons import State
from consumer.store import cursors
from consumer.store.cursors import Cursor, Wanted
from consumer.store.database import Sql

POLL_SECONDS = 1  # for what other processes write; our own writes wake us
IDLE_SECONDS = 60  # with no target, it only warns of webhooks that have left the config
REGISTER_SECONDS = 3
FROZEN_MARGIN_SECONDS = 5  # past a request's deadline
ALERT_CLOCK_SECONDS = 2  # the longest that an alert waits for the source's time
REST_PER_COUNT = 50  # counting a long queue takes a while


def may_send(stream: Stream) -> bool:
    """A first diagnose may be about to halt the stream. And a blocked one cannot ask for the source's time."""
    return stream.live.state != State.STARTING and (stream.clock.known or stream.live.state != State.BLOCKED)


class Dispatcher:
    def __init__(
        self,
        destination: Destination,
        streams: Mapping[str, Stream | None],
        targets: Mapping[Route, Target],
        counts: "defaultdict[Route, Counts] | None" = None,
    ) -> None:
        """A stream that is being dropped has no source, and so is None. `counts` outlast a reload."""
        self._destination, self._streams, self.targets = destination, streams, targets
        self.counts = defaultdict(Counts) if counts is None else counts
        self._comparisons = {
            route: Comparison(it, route[0], streams[route[0]])
            for route, it in targets.items()
            if isinstance(it, SinkTarget)
        }
        self._behind: dict[Route, Cursor] = {}
        self._queues: dict[Route, Queue] | None = None
        self._working: dict[Route, asyncio.Task[bool]] = {}
        self._written: set[str] = set()
        self._warned: set[tuple[Route, str]] = set()
        self._lock_timer = StaleTimer()
        self._polls_begun = self._polls_done = 0
        self._poll_at = 0.0
        self._changed = Condition()

    @property
    def delivered(self) -> int:
        return sum(counts.delivered for counts in self.counts.values())

    @property
    def queues(self) -> list[Queue]:
        """Any thread may ask. Until the cursors have been counted, there are no figures."""
        if (counted := self._queues) is None:
            return []
        found = {route: counted.get(route) if route in self._behind else None for route in self.targets}
        failures = {route: counts.failures for route, counts in self.counts.copy().items()}
        return [
            (it or Queue(*route))._replace(failures=failures.get(route, 0), kind=self.targets[route].kind)
            for route, it in found.items()
        ]

    async def register(self) -> None:
        """Gives each new target its cursor. Call it before the streams start, or it may miss their first notice."""
        wanted = [Wanted(*route, it.takes(RECORDS), it.from_now, it.kind) for route, it in self.targets.items()]
        if wanted:
            await self._destination.write(lambda sql: cursors.register(sql, wanted, self._destination.now_millis()))

    async def run(self) -> None:
        self._destination.on_written = self._wake if self.targets else lambda stream: None
        try:
            await race(self._watch(), self._count(), self._keep_registered())
        finally:
            self._destination.on_written = lambda stream: None
            for task in self._working.values():
                task.cancel()
            await asyncio.gather(*self._working.values(), return_exceptions=True)

    async def drained(self, *, or_failing: bool = False) -> None:
        """Waits for all that was written before the call, except what is held. Then each sink is compared."""

        def done(route: Route, cursor: Cursor) -> bool:
            return not (self._ready(route, cursor) if or_failing else self._has_work(route, cursor))

        def compared() -> bool:
            failing = not or_failing and any(it.failed for it in self._comparisons.values())
            return not (failing or any(self._owed(it) or it in self._working for it in self._comparisons))

        async def settled() -> None:
            begun, self._poll_at = self._polls_begun, 0
            self._changed.notify()
            await self._changed.until(
                lambda: self._polls_done > begun and all(done(*it) for it in self._behind.items()) and compared()
            )

        await settled()
        if self._comparisons:
            for comparison in self._comparisons.values():
                comparison.hasten()
            await settled()

    async def _watch(self) -> NoReturn:
        while True:
            await self._changed.until(lambda: self._written or not self._poll_at, self._poll_at - monotonic())
            with contextlib.suppress(Retryable):  # the streams report a destination that is down
                await self._survey()

    async def _keep_registered(self) -> None:
        """A restore of the destination, or a command, can take a cursor away from under a running worker."""
        while self.targets:
            await asyncio.sleep(REGISTER_SECONDS)
            with contextlib.suppress(Retryable):
                if await self._destination.read(partial(cursors.missing, routes=self.targets)):
                    await self.register()
        await forever()

    async def _count(self) -> NoReturn:
        def count(behind: Mapping[Route, Cursor], sql: Sql) -> dict[Route, Queue]:
            return {route: queue_of(sql, it, self.targets[route]) for route, it in behind.items()}

        await self._changed.until(lambda: self._polls_done)
        while True:
            started, behind = monotonic(), {route: it for route, it in self._behind.items() if route in self.targets}
            with contextlib.suppress(Retryable):
                self._queues = await self._destination.read(partial(count, behind)) if behind else {}
            await asyncio.sleep(min(60, max(POLL_SECONDS, (monotonic() - started) * REST_PER_COUNT)))

    def _wake(self, stream: str) -> None:
        self._written.add(stream)
        self._changed.notify()

    async def _survey(self) -> None:
        streams: Collection[str] = self._written
        self._written = set()
        if polling := not streams or monotonic() >= self._poll_at:
            streams, self._poll_at = self._streams, monotonic() + (POLL_SECONDS if self.targets else IDLE_SECONDS)
            self._polls_begun += 1
        found = await self._destination.read(partial(cursors.find, streams=streams, behind=True))
        fresh = {(it.stream.name, it.name): it for it in found}
        self._behind = {route: it for route, it in self._behind.items() if route[0] not in streams} | fresh
        for route in [route for route, task in self._working.items() if task.done()]:
            self._working.pop(route).result()
        for route, cursor in ((await self._to_compare() if polling else {}) | fresh).items():
            if route not in self.targets:
                said = "This config does not send it the stream, so its changes wait. See `consumer outbox`."
                self._warn_once("webhook_unconfigured", cursor, said)
            elif route not in self._working and (self._ready(route, cursor) or self._owed(route)):
                self._working[route] = asyncio.create_task(self._work(route, cursor))
                self._working[route].add_done_callback(partial(self._finished, route))
        if polling:
            self._polls_done = self._polls_begun
        self._changed.notify()

    async def _to_compare(self) -> dict[Route, Cursor]:
        """The cursors of the idle sinks whose comparison is due."""
        idle = (it for it in self._comparisons if it not in self._behind and it not in self._working)
        if not (owed := [route for route in idle if self._owed(route)]):
            return {}
        found = await self._destination.read(partial(cursors.find, streams={stream for stream, _ in owed}))
        known = {(it.stream.name, it.name): it for it in found}
        for route in owed:
            if route not in known:  # detached, or dropped
                self._comparisons[route].skip()
        return {route: known[route] for route in owed if route in known}

    def _owed(self, route: Route) -> bool:
        comparison, cursor = self._comparisons.get(route), self._behind.get(route)
        return comparison is not None and comparison.due(refilling=cursor is not None and cursor.state.in_full)

    def _finished(self, route: Route, task: "asyncio.Task[bool]") -> None:
        """After a turn that did nothing, the next poll is soon enough."""
        if not task.cancelled() and (task.exception() or task.result()):
            self._wake(route[0])

    def _has_work(self, route: Route, cursor: Cursor) -> bool:
        target, stream = self.targets.get(route), self._streams[route[0]]
        if (
            target is None
            or cursor.stream.dropped
            or (stream and not cursor.stream.progress.fits(stream.source.binding))
        ):
            return False
        if cursor.alerts_waiting:
            return True
        if held(cursor.stream) or (stream and not may_send(stream)):
            return False
        return cursor.repairs_waiting or (target.takes(RECORDS) and has_records(cursor))

    def _ready(self, route: Route, cursor: Cursor) -> bool:
        now = self._destination.now_millis()
        due = not seconds_until_due(cursor.state.alert_retry, now) if cursor.alerts_waiting else is_due(cursor, now)
        return due and self._has_work(route, cursor)

    async def _work(self, route: Route, cursor: Cursor) -> bool:
        """Another process saves the cursor in each turn, so one that keeps its lock past a request's time is frozen."""
        target = self.targets[route]
        try:
            source_millis = await self._source_millis(cursor) if self._ready(route, cursor) else None
            comparison = self._comparisons.get(route)
            changed = await Turn(self._destination, target, cursor, self.counts[route]).take(source_millis, comparison)
            locked_for = self._lock_timer.seconds(route, cursor.version if changed is None else monotonic())
            if locked_for > target.timeout_seconds + TURN_SECONDS + FROZEN_MARGIN_SECONDS:
                report(logging.WARNING, "delivery_taken_over", cursor, "The sending worker seems frozen.", target.kind)
                await self._destination.write(partial(cursors.break_lock, cursor=cursor))
                return True
        except Retryable as error:
            report(logging.WARNING, "delivery_interrupted", cursor, error.message, target.kind)
            await asyncio.sleep(POLL_SECONDS)
            return False
        return bool(changed)

    async def _source_millis(self, cursor: Cursor) -> int | None:
        """Sequences rest on it. A stored time would not do, since the destination may have been restored."""
        if (stream := self._streams[cursor.stream.name]) is None:
            return 0
        if cursor.alerts_waiting and not cursor.repairs_waiting:
            return None
        try:
            async with asyncio.timeout(ALERT_CLOCK_SECONDS if cursor.alerts_waiting else None):
                return await stream.source_millis()
        except (ConsumerError, TimeoutError):
            self._warn_once("delivery_waiting", cursor, "Its records wait until the source has answered once.")
            return None

    def _warn_once(self, event: str, cursor: Cursor, said: str) -> None:
        if (route := (cursor.stream.name, cursor.name), event) not in self._warned:
            self._warned.add((route, event))
            report(logging.WARNING, event, cursor, said, "sink" if route in self._comparisons else "webhook")
