"""One turn at a cursor: under its lock, plan some messages, store the plan, send them, and note the answers."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from consumer.base.backoff import delay
from consumer.base.logs import log
from consumer.base.runtime import monotonic
from consumer.delivery.comparison import Comparison
from consumer.delivery.plan import PLAN_ENTRIES, has_records, held, is_due, plan
from consumer.delivery.target import RECORDS, Alert, Message, OutOfStep, Refused, Target, accepts
from consumer.engine.handle import Destination
from consumer.errors import ConsumerError, Retryable
from consumer.store import cursors
from consumer.store.cursors import Cursor, Point, Retry, State
from consumer.store.database import Lock, Sql
from consumer.store.log import Entry

RETRY_FIRST_SECONDS = 1
TURN_SECONDS = 1  # no message is sent later than this after its rows were read


@dataclass
class Counts:
    delivered: int = 0
    failures: int = 0


class Turn:
    """Answers are saved with the next plan, so many messages share one write."""

    def __init__(self, destination: Destination, target: Target, cursor: Cursor, counts: Counts) -> None:
        self._destination, self._target, self._counts = destination, target, counts
        self._saved, self._state = cursor, cursor.state
        self._refusal: tuple[Entry, str] | None = None

    async def take(self, source_millis: int | None, comparison: Comparison | None) -> bool | None:
        """Returns whether it did anything, or None if another process has the cursor's lock."""
        version, compared = self._saved.version, False
        async with self._target.slots, locked(self._destination, self._saved.lock) as ours:
            if not ours:
                return None
            try:
                deadline = monotonic() + TURN_SECONDS
                while await self._advance(source_millis) and monotonic() < deadline:
                    pass
                if comparison and comparison.due(refilling=self._state.in_full) and await self._save():
                    compared = await self._compare(comparison)
            except asyncio.CancelledError:
                with contextlib.suppress(ConsumerError):  # or the next worker would repeat what has arrived
                    await self._save()
                raise
            await self._save()
        return compared or self._saved.version != version

    async def _advance(self, source_millis: int | None) -> bool:
        def read(sql: Sql) -> tuple[Cursor, State, State, Sequence[Message | Alert]] | None:
            cursor = cursors.named(sql, self._saved.stream.name, self._saved.name)
            if cursor is None or cursor.lock != self._saved.lock:
                return None
            state = self._state if cursor.version == self._saved.version else cursor.state
            now_millis = self._destination.now_millis()
            return cursor, state, *plan(sql, cursor._replace(state=state), self._target, now_millis, source_millis)

        if (found := await self._destination.read(read)) is None:
            return False
        self._saved, before, self._state, messages = found
        deadline = monotonic() + TURN_SECONDS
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

    async def _compare(self, comparison: Comparison) -> bool:
        """Finds a sink that has lost or missed a write, and tells its readers what it holds. False if overtaken."""
        mirror = await comparison.read(self._destination)
        if not (mirror and mirror.cursor.version == self._saved.version and mirror.cursor.lock == self._saved.lock):
            return False
        try:
            position = await comparison.sink.position(mirror.cursor.stream.name)
            if not self._state.full_due and self._state.point.sequence not in (None, position):
                self._out_of_step(OutOfStep(f"It holds position {position}, which is not ours.", position))
            if not await self._save():
                return False
            await comparison.sink.report(comparison.status(mirror, self._state, position))
        except Retryable as error:
            if is_due(self._saved, self._destination.now_millis()):  # or a write has just failed too
                self._state = replace(self._state, retry=self._postponed(self._state.retry, error))
            comparison.ended(self._state, failed=True)
            return True
        cursor = mirror.cursor._replace(state=self._state)
        if self._state.retry.attempts and (held(cursor.stream) or not has_records(cursor)):
            self._report(logging.INFO, "recovered", "It answers again.")
            self._state = replace(self._state, retry=Retry())
        comparison.ended(self._state)
        return True

    def _report(self, level: int, event: str, said: str) -> None:
        report(level, f"{self._target.kind}_{event}", self._saved, said, self._target.kind)

    async def _save(self) -> bool:
        """False if an operator or another worker has changed the cursor meanwhile."""
        saved, state, refusal = self._saved, self._state, self._refusal

        def write(sql: Sql) -> Cursor | None:
            if (cursor := cursors.save(sql, saved, state)) and refusal:
                cursors.note_refusal(sql, cursor, *refusal)
            return cursor

        if state != saved.state:
            if (cursor := await self._destination.write(write)) is None:
                self._state = saved.state
                return False
            self._saved, self._refusal = cursor, None
        return True

    def _accepted(self, message: Message | Alert) -> None:
        state = self._state
        self._counts.delivered += 1
        if (state.alert_retry if isinstance(message, Alert) else state.retry).attempts:
            self._report(logging.INFO, "recovered", "It accepts messages again.")
        if isinstance(message, Alert):
            self._state = replace(state, alerts=message.entry_id, alert_retry=Retry())
        else:
            raised = state.entries_max and state.entries_max + state.entries_max // 8 + 1
            self._state = replace(
                arrived(state, message.end), entries_max=raised if (raised or 0) < PLAN_ENTRIES else None
            )

    def _failed(self, message: Message | Alert, error: Retryable) -> None:
        state = self._state
        entries = message.changes.entries if isinstance(message, Message) and message.changes else ()
        if isinstance(message, Alert):
            self._state = replace(state, alert_retry=self._postponed(state.alert_retry, error))
        elif isinstance(error, OutOfStep) and not accepts(error.sequence, message):
            self._out_of_step(error)
        elif isinstance(error, Refused) and len(entries) > 1:
            self._state = replace(state, entries_max=len(entries) // 2, retry=replace(state.retry, refused=False))
        elif isinstance(error, Refused) and entries:
            self._refusal = entries[0], error.answer
            retry = self._postponed(state.retry, error, f" It refuses record {entries[0].record_id}.")
            self._state = replace(state, entries_max=1, retry=replace(retry, refused=True))
        else:
            self._state = replace(state, retry=self._postponed(state.retry, error))

    def _out_of_step(self, error: OutOfStep) -> None:
        state = replace(self._state, highest=max(self._state.highest, error.sequence))
        if sent := next((it for it in state.unconfirmed if it.end.sequence == error.sequence), None):
            self._state = arrived(state, sent.end)  # only its answer was lost
        elif not self._target.takes(RECORDS):
            self._state = replace(state, point=replace(state.point, sequence=error.sequence), unconfirmed=())
        else:
            said = f"Its last message, {error.sequence}, is not the one that we last sent. It gets a full epoch."
            self._report(logging.WARNING, "out_of_step", said)
            again = state.point.full and state.point.full.reason == "out_of_step"  # it may be keeping nothing
            retry = self._postponed(state.retry, error) if again else Retry()
            self._state = replace(state, full_due="out_of_step", retry=retry)

    def _postponed(self, retry: Retry, error: Retryable, more: str = "") -> Retry:
        attempts, random = retry.attempts + 1, self._destination.runtime.random
        seconds = delay(attempts, random, error.retry_after, RETRY_FIRST_SECONDS, self._target.retry_seconds_max)
        said = f"{error.message}{more} That was attempt {attempts}; the next is in {seconds:.0f} s."
        self._report(logging.WARNING, "failed", said)
        self._counts.failures += 1
        return Retry(attempts, self._destination.now_millis() + round(seconds * 1000), error.message)


def arrived(state: State, end: Point) -> State:
    later = tuple(it for it in state.unconfirmed if (it.end.sequence or 0) > (end.sequence or 0))
    return replace(state, point=end, unconfirmed=later, retry=Retry())


@contextlib.asynccontextmanager
async def locked(destination: Destination, lock: Lock) -> AsyncIterator[bool]:
    """One executor keeps the calls in order, so even a caller that is cancelled leaves nothing locked."""
    executor = destination.runtime.executor("delivery locks", 1)
    try:
        yield await executor.submit(lambda: destination.database.try_lock(lock))
    finally:
        await asyncio.shield(executor.submit(lambda: destination.database.unlock(lock)))


def report(level: int, event: str, cursor: Cursor, said: str, kind: str = "webhook") -> None:
    named: dict[str, Any] = {kind: cursor.name}
    log(level, event, f"{kind} {cursor.name}: {said}", stream=cursor.stream.name, **named)
