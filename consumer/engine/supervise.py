"""A stream's life in the daemon: wait to be its writer, follow through errors, halt or let go."""

import asyncio
import contextlib
import logging
import math
from functools import partial

from consumer.base.backoff import Backoff, persist
from consumer.base.logs import log
from consumer.base.runtime import monotonic, race
from consumer.engine.follow import commit_on_leaving, follow
from consumer.engine.leases import HEARTBEAT_SECONDS, Leases
from consumer.engine.stream import Stream
from consumer.errors import Blocked, ConsumerError, Fenced, Halt, Misconfigured, Refetch, Retryable, Waiting
from consumer.reasons import ACTIVATE, State, explain
from consumer.store import streams
from consumer.store.streams import Progress, StreamRow

LEAVING_SECONDS = 2
WAITING_SECONDS = 2
KEY_POLL_SECONDS = 0.5


async def supervise(stream: Stream, leases: Leases, *, once: bool) -> None:
    """Runs until cancelled. With `once` it returns when caught up, or when only a person can help."""
    try:
        while await become_writer(stream, leases, once=once):
            try:
                await race(keep_following(stream, once=once), until_displaced(stream, leases))
                return
            except Fenced:
                await leave(stream, State.STANDBY)
            if once and stream.live.state == State.HALTED:
                return
            await leases.next_tick()
    finally:
        await leave(stream, State.STOPPED)  # a claim that was under way may have landed, too


async def become_writer(stream: Stream, leases: Leases, *, once: bool) -> bool:
    while True:
        row = leases.rows.get(stream.name)
        if row is None:
            stream.live.progress = Progress()
            stream.live.enter(State.STOPPED, None, "It is gone from the destination. Remove it from the config.")
        elif row.halted:
            show_stored(stream, row)
        elif await has_handler(stream, row, leases):
            with contextlib.suppress(Retryable):
                if await try_claim(stream, row, leases, once=once):
                    stream.live.enter(State.STARTING)
                    return True
            stream.adopt(row)
            stream.live.enter(State.STANDBY)
        if once and stream.live.state != State.STANDBY:
            return False
        await leases.next_tick()


def show_stored(stream: Stream, row: StreamRow) -> None:
    stream.adopt(row)
    if halt := stream.progress.halt:
        stream.live.enter(State.HALTED, halt.reason, halt.message)


async def has_handler(stream: Stream, row: StreamRow, leases: Leases) -> bool:
    """A worker that lacks the stream's handler never asks for it. It says why only if no one else is its writer."""
    stream.adopt(row)
    try:
        stream.require_handler()
        return True
    except Blocked as blocked:
        stream.live.enter(State.BLOCKED, blocked.reason, explain(stream.name, blocked.reason, blocked.message))
    with contextlib.suppress(Retryable):
        if row.owner is None:
            if (
                row.state != State.BLOCKED
                or leases.timer.seconds((row.id, "beat"), row.heartbeat_millis) > HEARTBEAT_SECONDS
            ):
                report, now_millis = stream.live.report(), stream.now_millis()
                await stream.destination.write(lambda sql: streams.report_unowned(sql, row, report, now_millis))
        elif row.lock not in leases.taken and await stream.claim(row, "daemon"):  # its writer has died
            await stream.release()
    return False


async def try_claim(stream: Stream, row: StreamRow, leases: Leases, *, once: bool) -> bool:
    """`run --once` promises a mirror that has caught up, so it borrows the stream from a daemon that has it."""
    abandoned, requested = leases.timer.abandoned(row), leases.timer.requested(row)
    free = (abandoned or row.lock not in leases.taken) and (once or not requested)
    if free and await stream.claim(row, "once" if once else "daemon", break_lock=abandoned):
        return True
    if once and row.role == "daemon":
        await stream.destination.write(partial(streams.want, row=row))
    return False


async def until_displaced(stream: Stream, leases: Leases) -> None:
    def displaced() -> bool:
        row, writer = leases.rows.get(stream.name), stream.writer
        if row is None or writer is None or writer in leases.displaced:
            return True
        return leases.timer.requested(row) and row.owner == writer.owner

    await leases.ticked.until(displaced)
    raise Fenced("Another process has asked for the stream, or taken it.")


async def keep_following(stream: Stream, *, once: bool) -> None:
    backoff = stream.backoff()
    overdue: Halt | None = None
    first = True
    while True:
        try:
            await prepare(stream, first=first, overdue=overdue)
            await follow(stream, once=once)
            await commit_on_leaving(stream)
            stream.live.enter(State.STOPPED, None, "It has caught up.")
            return
        except Halt as halt:
            await store_halt(stream, halt, backoff)
            raise Fenced("A halted stream has no writer, so that `reconcile` can be one.") from None
        except Retryable as error:
            seconds = backoff.after(error)
            if error.halt_as and backoff.exhausted(error):
                overdue = Halt(error.halt_as, error.message)
            await back_off(stream, error, seconds)
        except Waiting as waiting:
            stream.live.enter(State.WAITING, None, f"{waiting.message} {ACTIVATE.format(stream=stream.name)}")
            if once:
                return
            await asyncio.sleep(WAITING_SECONDS)
        except Blocked as blocked:
            stream.live.enter(State.BLOCKED, blocked.reason, explain(stream.name, blocked.reason, blocked.message))
            if once and not await stream.key_changed():
                return
            await until_unblocked(stream, blocked)
        first = False


async def prepare(stream: Stream, *, first: bool, overdue: Halt | None) -> None:
    if not first:
        await stream.reread()
    if overdue:
        await stream.diagnose()  # lost history would explain the error, and takes precedence
        raise overdue


async def store_halt(stream: Stream, halt: Halt, backoff: Backoff) -> None:
    async def store() -> None:
        await stream.reread()
        if not stream.progress.halt:
            await stream.halt(halt)

    await persist(store, backoff, math.inf)


async def back_off(stream: Stream, error: Retryable, seconds: float) -> None:
    if isinstance(error, Refetch) and not seconds:
        log(logging.INFO, "discarded", f"{error.message} Fetching again.", stream=stream.name)
    else:
        stream.live.enter(State.RETRYING, None, error.message)
    await asyncio.sleep(seconds)


async def until_unblocked(stream: Stream, blocked: Blocked) -> None:
    deadline = monotonic() + (math.inf if blocked.retry_after is None else blocked.retry_after)
    while monotonic() < deadline and not await stream.key_changed():
        await asyncio.sleep(KEY_POLL_SECONDS)


async def leave(stream: Stream, state: State) -> None:
    try:
        if stream.live.state == State.FOLLOWING and (stream.uncommitted() or stream.queued_at is not None):
            with contextlib.suppress(ConsumerError, TimeoutError):  # the next writer commits it instead
                async with asyncio.timeout(LEAVING_SECONDS):
                    await commit_on_leaving(stream)
    finally:
        if stream.live.state not in (State.HALTED, State.BLOCKED, State.WAITING, State.STOPPED):
            stream.live.enter(state)
        with contextlib.suppress(Retryable, Misconfigured):
            await stream.release()
