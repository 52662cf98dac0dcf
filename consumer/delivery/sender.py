"""Sends one stream's log to one webhook or sink: wait, lock the cursor, plan, store the plan, send, save.

Any number of processes may have a sender for the same cursor, but only the holder of the cursor's lock sends. Each save
compares the cursor's version, so a change by an operator's command or another worker is never overwritten.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from consumer import registry
from consumer.base.logs import LogOnce, log
from consumer.base.runtime import delay, monotonic
from consumer.delivery.plan import (
    PLAN_ENTRIES,
    RECORDS,
    Alert,
    Message,
    MessageRefused,
    OutOfStep,
    Target,
    accepts,
    has_records,
    hold_reason,
    is_due,
    plan,
    seconds_until_due,
)
from consumer.delivery.sinks import SinkStatus
from consumer.delivery.sinks.target import REFILLING, SinkTarget
from consumer.engine.destination import Destination
from consumer.engine.leases import StaleTimer
from consumer.engine.stream import Stream
from consumer.errors import ConsumerError, Retryable
from consumer.reasons import State as StreamState
from consumer.store import cursors, streams
from consumer.store.cursors import Cursor, CursorPosition, Retry, State
from consumer.store.database import Lock, Sql
from consumer.store.log import Entry
from consumer.store.streams import Report, StreamRow

POLL_SECONDS = 1  # How often we look for what other processes have written. Our own writes wake a sender at once.
LOCK_POLL_SECONDS = 0.1
CHECK_SECONDS = 8.0
RETRY_FIRST_SECONDS = 1
SEND_SECONDS_MAX = 1  # No message is sent later than this after its rows were read.
FROZEN_MARGIN_SECONDS = 5
ALERT_CLOCK_SECONDS = 2  # The longest that an alert waits for the source's time.
# A person must act on these states, so a worker that stops does not replace them with `stopped`.
LASTING_STATES = (StreamState.HALTED, StreamState.BLOCKED)


@dataclass
class Counts:
    """How many messages a target has accepted, and how many attempts have failed."""

    delivered: int = 0
    failures: int = 0


class Sender:
    """Sends one stream's messages to one target. `SinkSender` adds the checks that only a sink needs."""

    _cursor: Cursor  # As it was last read or saved.
    _state: State  # The cursor's state with the answers since, which are saved together with the next plan.

    def __init__(
        self, destination: Destination, name: str, stream: Stream | None, target: Target, counts: Counts
    ) -> None:
        """`name` is the stream's. `stream` is None in a command that drops it, since that needs no source."""
        self._destination, self._name, self._stream = destination, name, stream
        self._target, self._counts = target, counts
        self._refusal: tuple[Entry, str] | None = None
        self._one_at_a_time, self._lock_timer = asyncio.Lock(), StaleTimer()
        self._log_once = LogOnce()
        self._check_at = 0.0  # The time at which a sink is next checked.
        self.woken = asyncio.Event()

    async def run(self) -> NoReturn:
        """Sends whatever is due, each time that it is woken."""
        while True:
            await self.woken.wait()
            self.woken.clear()
            while await self._do_due_work():
                pass

    async def drain(self, *, or_failing: bool = False) -> Cursor | None:
        """Sends all that waits and is not held, and returns the cursor. With `or_failing`, a failure ends it too."""
        while True:
            while await self._do_due_work(check_now=True):
                pass
            seconds: float = POLL_SECONDS
            with contextlib.suppress(Retryable):
                if (cursor := await self._destination.read(self._find)) is None:
                    return None
                if self.has_work_due(cursor):  # Another process has the lock, or the source has yet to answer.
                    seconds = LOCK_POLL_SECONDS
                elif or_failing or not self._is_unfinished(cursor):
                    return cursor
            await asyncio.sleep(seconds)

    def has_work_due(self, cursor: Cursor | None) -> bool:
        """Returns whether there is something to do now. The cursor is None if nothing is known to wait for it."""
        return cursor is not None and self._can_send(cursor)

    def _is_unfinished(self, cursor: Cursor) -> bool:
        """Returns whether `drain` must keep waiting."""
        return self._has_work(cursor)

    def _has_work(self, cursor: Cursor) -> bool:
        """Returns whether a message waits that nothing holds back, apart from a backoff."""
        row, stream = cursor.stream, self._stream
        if row.dropped or (stream and not row.progress.fits(stream.source.binding)):
            return False
        if cursor.alerts_waiting:
            return True
        if hold_reason(row) or (stream and not may_send(stream)):
            return False
        return cursor.repairs_waiting or (self._target.takes(RECORDS) and has_records(cursor))

    def _can_send(self, cursor: Cursor) -> bool:
        """Returns whether a message waits, and its backoff has ended."""
        now = self._destination.now_millis()
        due = not seconds_until_due(cursor.state.alert_retry, now) if cursor.alerts_waiting else is_due(cursor, now)
        return due and self._has_work(cursor)

    def _find(self, sql: Sql) -> Cursor | None:
        return cursors.named(sql, self._name, self._target.name)

    async def _do_due_work(self, *, check_now: bool = False) -> bool:
        """Does what is due, under the cursor's lock. Returns whether it should be called again at once."""
        async with self._one_at_a_time:
            self._check_at = 0 if check_now else self._check_at
            try:
                cursor = await self._destination.read(self._find)
                if cursor is None or not self.has_work_due(cursor):
                    return False
                self._cursor, self._state = cursor, cursor.state
                source_millis = await self._source_millis() if (sending := self._can_send(cursor)) else None
                async with self._target.slots, locked(self._destination, cursor.lock) as has_lock:
                    if not has_lock:
                        return await self._take_over_if_frozen()
                    await self._send_for_a_while(source_millis, sending=sending)
                return self._cursor.version != cursor.version
            except Retryable as error:  # The destination has failed. A target's failure is stored in the cursor.
                self._log(logging.WARNING, "delivery_interrupted", error.message)
                await asyncio.sleep(POLL_SECONDS)
                return False

    async def _take_over_if_frozen(self) -> bool:
        """Breaks another process's lock if it has not saved the cursor for longer than any request can take."""
        unsaved_for = self._lock_timer.seconds("cursor", self._cursor.version)
        if frozen := unsaved_for > self._target.settings.timeout_seconds + SEND_SECONDS_MAX + FROZEN_MARGIN_SECONDS:
            self._log(logging.WARNING, "delivery_taken_over", "The sending worker seems frozen.")
            await self._destination.write(partial(cursors.break_lock, cursor=self._cursor))
        return frozen

    async def _source_millis(self) -> int | None:
        """Returns the source's time, which numbers the messages, or None if only an alert can be sent.

        A stored time would not do, since the destination may have been restored.
        """
        if self._stream is None:
            return 0
        if self._cursor.alerts_waiting and not self._cursor.repairs_waiting:
            return None
        with contextlib.suppress(ConsumerError, TimeoutError):
            async with asyncio.timeout(ALERT_CLOCK_SECONDS if self._cursor.alerts_waiting else None):
                return await self._stream.source_millis()
        self._log(logging.WARNING, "delivery_waiting", "Its records wait until the source has answered.", once=True)
        return None

    async def _send_for_a_while(self, source_millis: int | None, *, sending: bool) -> None:
        """Sends plan after plan for about a second, and then lets the target's other streams send."""
        self._lock_timer, deadline = StaleTimer(), monotonic() + SEND_SECONDS_MAX
        try:
            while sending and await self._send_plan(source_millis) and monotonic() < deadline:
                pass
            if await self._save():
                await self._check()
        except asyncio.CancelledError:
            with contextlib.suppress(ConsumerError):  # Otherwise the next worker would repeat what has arrived.
                await self._save()
            raise

    async def _send_plan(self, source_millis: int | None) -> bool:
        """Plans the next messages, stores the plan and sends them. Returns whether there may be more to send."""

        def read(sql: Sql) -> tuple[Cursor, State, State, Sequence[Message | Alert]] | None:
            cursor = self._find(sql)
            if cursor is None or cursor.lock != self._cursor.lock:
                return None
            state = self._state if cursor.version == self._cursor.version else cursor.state
            now_millis = self._destination.now_millis()
            return cursor, state, *plan(sql, cursor._replace(state=state), self._target, now_millis, source_millis)

        if (found := await self._destination.read(read)) is None:
            return False
        self._cursor, before, self._state, messages = found
        deadline = monotonic() + SEND_SECONDS_MAX
        if not await self._save():
            return False
        for message in messages:
            try:
                await self._target.send(message)
            except Retryable as error:
                self._failed(message, error)
                return await self._save()
            self._accepted(message)
            if monotonic() > deadline:
                break
        return self._state != before

    async def _check(self) -> None:
        """Does nothing, since a webhook cannot be asked what it holds."""

    async def _save(self) -> bool:
        """Stores the state if it has changed. Returns False if an operator or another worker got there first."""
        saved, state, refusal = self._cursor, self._state, self._refusal

        def write(sql: Sql) -> Cursor | None:
            if (cursor := cursors.save(sql, saved, state)) and refusal:
                cursors.note_refusal(sql, cursor, *refusal)
            return cursor

        if state != saved.state:
            cursor, self._refusal = await self._destination.write(write), None
            if cursor is None:
                self._state = saved.state
                return False
            self._cursor = cursor
        return True

    def _accepted(self, message: Message | Alert) -> None:
        """Moves the state past a message. After a refusal, the size of messages grows again by an eighth each time."""
        state = self._state
        self._counts.delivered += 1
        if (state.alert_retry if isinstance(message, Alert) else state.retry).attempts:
            self._log(logging.INFO, f"{self._target.kind}_recovered", "It accepts messages again.")
        if isinstance(message, Alert):
            self._state = replace(state, alerts=message.entry.id, alert_retry=Retry())
        else:
            raised = state.entries_max and state.entries_max + state.entries_max // 8 + 1
            entries_max = raised if (raised or 0) < PLAN_ENTRIES else None
            self._state = replace(arrived(state, message.end), entries_max=entries_max)

    def _failed(self, message: Message | Alert, error: Retryable) -> None:
        """Backs off. A refused message is first halved, until the one record that is refused has been found."""
        state = self._state
        if isinstance(message, Alert):
            self._state = replace(state, alert_retry=self._postponed(state.alert_retry, error))
        elif isinstance(error, OutOfStep) and not accepts(error.sequence, message):
            self._out_of_step(error)
        elif isinstance(error, MessageRefused) and len(message.entries) > 1:
            half = len(message.entries) // 2
            self._state = replace(state, entries_max=half, retry=replace(state.retry, refused=False))
        elif isinstance(error, MessageRefused) and message.entries:
            self._refusal = message.entries[0], error.answer
            retry = self._postponed(state.retry, error, f" It refuses record {message.entries[0].record_id}.")
            self._state = replace(state, entries_max=1, retry=replace(retry, refused=True))
        else:
            self._state = replace(state, retry=self._postponed(state.retry, error))

    def _out_of_step(self, error: OutOfStep) -> None:
        """Goes on from the message that the target names, if we sent that. Otherwise the target gets a full epoch."""
        state = replace(self._state, highest=max(self._state.highest, error.sequence))
        if sent := next((it for it in state.unconfirmed if it.end.sequence == error.sequence), None):
            self._state = arrived(state, sent.end)  # Only its answer was lost.
        elif not self._target.takes(RECORDS):
            self._state = replace(state, point=replace(state.point, sequence=error.sequence), unconfirmed=())
        else:
            said = f"It is empty or out of step (its last message is {error.sequence}), so it gets every record again."
            self._log(logging.WARNING, f"{self._target.kind}_out_of_step", said)
            again = state.point.full and state.point.full.reason == "out_of_step"  # It may be storing nothing.
            retry = self._postponed(state.retry, error) if again else Retry()
            self._state = replace(state, full_due="out_of_step", retry=retry)

    def _postponed(self, retry: Retry, error: Retryable, more: str = "") -> Retry:
        """Logs and counts a failure, and returns when to try again."""
        attempts, random = retry.attempts + 1, self._destination.runtime.random
        seconds = delay(attempts, random, error.retry_after, RETRY_FIRST_SECONDS, self._target.retry_seconds_max)
        said = f"{error.message}{more} That was attempt {attempts}; the next is in {seconds:.0f} s."
        self._log(logging.WARNING, f"{self._target.kind}_failed", said)
        self._counts.failures += 1
        return Retry(attempts, self._destination.now_millis() + round(seconds * 1000), error.message)

    def _log(self, level: int, event: str, said: str, *, once: bool = False) -> None:
        named: dict[str, Any] = {self._target.kind: self._target.name}
        write = self._log_once if once else log
        write(level, event, f"{self._target.kind} {self._target.name}: {said}", stream=self._name, **named)


class SinkSender(Sender):
    """Also checks that the sink holds what the cursor says, and gives the sink's readers its status.

    A check is due at the start, at intervals, and whenever the status would change.
    """

    _target: SinkTarget

    def __init__(self, destination: Destination, name: str, stream: Stream, target: Any, counts: Counts) -> None:
        super().__init__(destination, name, stream, target, counts)
        self._live, self._verified = stream.live, VerifiedTime()
        self._checked_stream: object = None
        self._checked_cursor: object = None
        self._check_failed = False
        self._reported: SinkStatus | None = None
        self._last_report: Report | None = None  # Set once this process is stopping.

    def has_work_due(self, cursor: Cursor | None) -> bool:
        return super().has_work_due(cursor) or self._check_is_due()

    async def say_stopped(self) -> None:
        """Tells the sink's readers that this process, which is the stream's writer, is stopping."""
        report = self._live.report()
        if report.state not in LASTING_STATES:
            report = replace(report, state=StreamState.STOPPED)
            if (
                (last := self._reported)
                and last.state == StreamState.FOLLOWING
                and last.position == self._state.highest
            ):
                # Nothing was sent since the last check, so this one call does. A large fleet has little time to stop.
                return await self._target.report(replace(last, state=str(report.state)))
        self._last_report = report
        await self._do_due_work(check_now=True)

    def _can_send(self, cursor: Cursor) -> bool:
        return not self._last_report and super()._can_send(cursor)

    def _is_unfinished(self, cursor: Cursor) -> bool:
        return self._has_work(cursor) or self._check_failed or bool(cursor.state.evicted)

    def _stream_condition(self) -> object:
        """Returns a value that changes when the sink's readers must be told something new about the stream."""
        return self._live.state, self._live.reason, self._live.verified_millis is None

    def _check_is_due(self) -> bool:
        if self._live.state == StreamState.STARTING:  # The first diagnose may be about to halt the stream.
            return False
        return self._stream_condition() != self._checked_stream or monotonic() >= self._check_at

    async def _check(self) -> None:
        """Finds a sink that has lost or missed a write, and tells its readers what it holds."""
        if not (self._check_is_due() or self._checked_cursor not in (None, refill_stage(self._state))):
            return
        # Our own report is taken before the read, so that the position which is read bears out its verified time.
        condition, own = self._stream_condition(), self._own_report()
        cursor, row = await self._destination.read(self._find_with_row)
        if cursor and (cursor.version, cursor.lock) != (self._cursor.version, self._cursor.lock):
            return
        self._check_failed = False
        if cursor and row and not row.progress.drop_everywhere and (own or not self._another_worker_checks(row)):
            try:
                if not await self._compare(row, own):
                    return
            except Retryable as error:
                self._check_failed = True
                if is_due(cursor, self._destination.now_millis()):  # If not, a write has just failed too.
                    self._state = replace(self._state, retry=self._postponed(self._state.retry, error))
            else:
                if self._state.retry.attempts and (
                    hold_reason(row) or not has_records(cursor._replace(state=self._state))
                ):
                    self._log(logging.INFO, "sink_recovered", "It answers again.")
                    self._state = replace(self._state, retry=Retry())
            await self._save()
        self._checked_stream, self._checked_cursor = condition, refill_stage(self._state)
        seconds = min(CHECK_SECONDS, 1 + self._state.retry.attempts) if self._check_failed else CHECK_SECONDS
        self._check_at = monotonic() + seconds

    def _own_report(self) -> Report | None:
        """Returns what this process knows of the stream, if that is newer than what is stored."""
        is_writer = self._stream is not None and self._stream.writer is not None
        return self._last_report or (self._live.report() if is_writer else None)

    def _find_with_row(self, sql: Sql) -> tuple[Cursor | None, StreamRow | None]:
        return self._find(sql), streams.named(sql, self._name, self._destination.now_millis())

    def _another_worker_checks(self, row: StreamRow) -> bool:
        return bool(row.owner) and row.state != StreamState.STOPPED and self._target.name in row.report.targets

    async def _compare(self, row: StreamRow, own: Report | None) -> bool:
        """Compares the sink with the cursor, and reports to it. Returns False if someone has changed the cursor."""
        position = await self._target.position(self._name)
        if not self._state.full_due and self._state.point.sequence not in (None, position):
            self._out_of_step(OutOfStep(f"It holds position {position}, which is not ours.", position))
        if not self._state.in_full:
            eviction = await self._target.eviction(self._name)
            if eviction and not self._state.evicted:
                self._log(logging.WARNING, "sink_evicted", eviction.message)
            if eviction and eviction.has_room:
                self._state = replace(self._state, full_due="evicted", evicted=None)
            else:
                self._state = replace(self._state, evicted=eviction.message if eviction else None)
        if not await self._save():
            return False
        self._reported = self._status(row, own, position)
        await self._target.report(self._reported)
        return True

    def _status(self, row: StreamRow, own: Report | None, position: int) -> SinkStatus:
        """Returns the status for the sink's readers. `own` is this process's report, if it writes the stream."""
        state, progress, report = self._state, row.progress, own or row.report
        shown = row.state if progress.obstacle or own is None else own.state
        reason = None
        if shown in LASTING_STATES:
            reason = progress.obstacle.reason if progress.obstacle else report.reason
        elif state.in_full and progress.loaded:
            shown = REFILLING
        elif state.evicted:
            reason = "evicted"
        complete = progress.loaded and not (state.in_full or state.discarded or state.evicted)
        verified = self._verified.advance(state.point if complete else None, progress.position, report.verified_millis)
        readable = complete and not report.refusal(progress)
        scope = registry.descriptor(row.source).scope_of(progress.binding)
        return SinkStatus(
            self._name, position, str(shown), reason and str(reason), verified, readable, row.source, scope
        )


class VerifiedTime:
    """Tracks a sink's `verified_at`.

    The sink is given the mirror's time only once it has everything that the mirror had at that time.
    """

    def __init__(self) -> None:
        self._epoch: int | None = None
        self._millis: int | None = None
        self._awaited: tuple[int, int | None] | None = None  # A position, and the time that holds once it is reached.

    def advance(self, reached: CursorPosition | None, mirror_position: int, mirror_millis: int | None) -> int | None:
        """Returns the sink's time, given how far it has come. `reached` is None while the sink lacks records."""
        if reached is None or reached.epoch != self._epoch:
            self._epoch, self._millis, self._awaited = reached.epoch if reached else None, None, None
        if reached:
            now = mirror_position, mirror_millis
            for needed, millis in filter(None, (self._awaited, now)):
                if (reached.position or 0) >= needed:
                    self._millis, self._awaited = millis, None
            self._awaited = self._awaited or now
        return self._millis


def may_send(stream: Stream) -> bool:
    """Returns whether the stream's state allows records to be sent.

    They wait for the first diagnose, which may halt the stream. They also wait while the stream is blocked and the
    source's time is unknown.
    """
    state = stream.live.state
    return state != StreamState.STARTING and (stream.clock.known or state != StreamState.BLOCKED)


def refill_stage(state: State) -> tuple[int, bool]:
    """Returns a value that changes when a refill begins or ends."""
    return state.point.epoch, state.in_full


def arrived(state: State, end: CursorPosition) -> State:
    """Returns the state once the message with this end is known to have arrived."""
    later = tuple(it for it in state.unconfirmed if (it.end.sequence or 0) > (end.sequence or 0))
    return replace(state, point=end, unconfirmed=later, retry=Retry())


@contextlib.asynccontextmanager
async def locked(destination: Destination, lock: Lock) -> AsyncIterator[bool]:
    """Tries to hold a lock. One thread makes the calls in order, so a cancelled caller leaves nothing locked."""
    executor = destination.runtime.executor("delivery locks", 1)
    try:
        yield await executor.submit(lambda: destination.database.try_lock(lock))
    finally:
        await asyncio.shield(executor.submit(lambda: destination.database.unlock(lock)))
