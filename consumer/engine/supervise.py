"""Runs one stream in a worker: waits to become its writer, follows it through errors, and halts it or lets it go."""

import asyncio
import contextlib
import logging
import math
from functools import partial

from consumer.base.logs import log
from consumer.base.runtime import Backoff, monotonic, race, retry
from consumer.engine.follow import commit_on_leaving, follow
from consumer.engine.leases import HEARTBEAT_SECONDS, Leases
from consumer.engine.stream import Stream, find_halt
from consumer.errors import Blocked, ConsumerError, Fenced, Halt, Misconfigured, Refetch, Retryable, Waiting
from consumer.reasons import Reason, State
from consumer.store import streams
from consumer.store.streams import Progress, StreamRow

LEAVING_SECONDS = 2
WAITING_SECONDS = 2
KEY_POLL_SECONDS = 0.5
CHECK_GAP_SECONDS = 3  # The time between the diagnoses of a stream that its handler has stopped.
CHECKS_PER_SECOND = 25  # This limit covers all streams, since one handler may stop a whole fleet.
CHECK_SECONDS = 15  # The longest that one such diagnose may take.


async def supervise(stream: Stream, leases: Leases, *, once: bool) -> None:
    """Runs the stream until it is cancelled. With `once`, it returns when caught up, or when only a person can help."""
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
        await leave(stream, State.STOPPED)  # This also releases a claim that was still under way.


async def become_writer(stream: Stream, leases: Leases, *, once: bool) -> bool:
    """Waits until this process is the stream's writer. With `once` it returns False if that needs a person."""
    check_at = 0.0
    while True:
        if (row := leases.rows.get(stream.name)) is None:
            stream.live.progress = Progress()
            gone = ConsumerError("It is gone from the destination.", advice="remove it from the config")
            stream.live.enter(State.STOPPED, gone)
        elif row.halted or not await has_handler(stream, row, leases):
            show_stored(stream, row)
            halt = stream.progress.halt
            by_handler = not halt or (halt.reason == Reason.HANDLER_FAILED and not halt.needs_reconcile)
            if by_handler and leases.timer.abandoned(row) and monotonic() >= check_at:
                await check_history(stream, row)
                check_at = monotonic() + max(CHECK_GAP_SECONDS, len(leases.streams) / CHECKS_PER_SECOND)
        else:
            with contextlib.suppress(Retryable):
                if await try_claim(stream, row, leases, once=once):
                    stream.live.enter(State.STARTING)
                    return True
            stream.live.enter(State.STANDBY)
        if once and stream.live.state != State.STANDBY:
            return False
        await leases.next_tick()


def show_stored(stream: Stream, row: StreamRow) -> None:
    """Takes up the stream's stored progress, and shows its halt if it has one."""
    stream.adopt(row)
    if row.halted and (obstacle := stream.progress.obstacle):
        error = obstacle.error()
        stream.live.enter(error.state, error)


async def check_history(stream: Stream, row: StreamRow) -> None:
    """Diagnoses a stream that its handler has stopped, and stores any change.

    Readers are still served from such a stream, so a restore or a revoked key must not go unseen. The claim succeeds
    only if the stream's row is still the one that was diagnosed.
    """
    with contextlib.suppress(Retryable, Waiting, Fenced, TimeoutError):
        found: Halt | Blocked | None
        try:
            async with asyncio.timeout(CHECK_SECONDS):
                found = await find_halt(stream)
        except Blocked as blocked:
            found = blocked
        block = row.progress.block
        changed = (found and found.reason) != (block and block.reason)
        if changed and await stream.claim(row, "daemon"):
            try:
                await store(stream, found)
            finally:
                await stream.release()


async def has_handler(stream: Stream, row: StreamRow, leases: Leases) -> bool:
    """Returns whether this worker has the stream's handler. If not, and the stream has no writer, it stores why."""
    stream.adopt(row)
    try:
        stream.require_handler()
        return True
    except Blocked as blocked:
        stream.live.enter(State.BLOCKED, blocked)
    with contextlib.suppress(Retryable):
        if row.owner is None:
            if (
                row.state != State.BLOCKED
                or leases.timer.seconds((row.id, "beat"), row.heartbeat_millis) > HEARTBEAT_SECONDS
            ):
                report, now_millis = stream.live.report(), stream.now_millis()
                await stream.destination.write(lambda sql: streams.report_unowned(sql, row, report, now_millis))
        elif row.lock not in leases.taken and await stream.claim(row, "daemon"):  # Its writer has died.
            await stream.release()
    return False


async def try_claim(stream: Stream, row: StreamRow, leases: Leases, *, once: bool) -> bool:
    """Tries once to become the writer, and returns whether that worked.

    `run --once` promises a mirror that has caught up, so it asks a daemon that has the stream to let go.
    """
    abandoned, requested = leases.timer.abandoned(row), leases.timer.requested(row)
    free = (abandoned or row.lock not in leases.taken) and (once or not requested)
    if free and await stream.claim(row, "once" if once else "daemon", break_lock=abandoned):
        return True
    if once and row.role == "daemon":
        await stream.destination.write(partial(streams.want, row=row))
    return False


async def until_displaced(stream: Stream, leases: Leases) -> None:
    """Waits until another process asks for the stream or takes it, and then raises `Fenced`."""

    def displaced() -> bool:
        row, writer = leases.rows.get(stream.name), stream.writer
        if row is None or writer is None or writer in leases.displaced:
            return True
        return leases.timer.requested(row) and row.owner == writer.owner

    await leases.ticked.until(displaced)
    raise Fenced("Another process has asked for the stream, or taken it.")


async def keep_following(stream: Stream, *, once: bool) -> None:
    """Follows the stream, and starts again after each error. The error's class decides what happens in between."""
    backoff = stream.backoff()
    overdue: Halt | None = None
    first = True
    while True:
        try:
            await prepare(stream, first=first, overdue=overdue)
            await follow_or_wait(stream, once=once)
            await commit_on_leaving(stream)
            stream.live.enter(State.STOPPED, ConsumerError("It has caught up."))
            return
        except Halt as halt:
            await store_patiently(stream, halt, backoff)
            raise Fenced("A halted stream has no writer, so that `reconcile` can be one.") from None
        except Retryable as error:
            seconds = backoff.after(error)
            if error.halt_as and backoff.exhausted(error):
                overdue = Halt(error.halt_as, error.seen)
            await back_off(stream, error, seconds)
        except Waiting as waiting:
            stream.live.enter(State.WAITING, waiting)
            if once:
                return
            await stream.rest(WAITING_SECONDS)
        except Blocked as blocked:
            await store_patiently(stream, blocked, backoff)
            if once and not await stream.key_changed():
                return
            await until_unblocked(stream, blocked)
        first = False


async def prepare(stream: Stream, *, first: bool, overdue: Halt | None) -> None:
    """Reads the stored progress again after an error.

    If an error has lasted too long, it raises that `overdue` halt.
    """
    if not first:
        await stream.reread()
    if overdue:
        await stream.diagnose()  # Lost history would explain the error, so that halt comes first.
        raise overdue


async def follow_or_wait(stream: Stream, *, once: bool) -> None:
    """Follows the stream. If its scope has no journal, it notes whether there are records that readers would miss."""
    try:
        await follow(stream, once=once)
    except Waiting:
        now, asked_before = stream.progress, stream.live.state == State.WAITING
        worth_asking = not (now.loaded or (await stream.stored()).member) and (now.empty or not asked_before)
        empty = worth_asking and await stream.source.is_empty()
        if now.block or empty != now.empty:
            await stream.write(lambda transaction: transaction.update(block=None, empty=empty))
        raise


async def store_patiently(stream: Stream, found: Halt | Blocked, backoff: Backoff) -> None:
    """Shows a halt or a block at once, and keeps trying to store it for as long as the destination is failing."""

    async def attempt() -> None:
        await stream.reread()
        if not stream.progress.halt:
            await store(stream, found)

    stream.live.enter(found.state, found)
    await retry(attempt, backoff, math.inf)


async def store(stream: Stream, found: Halt | Blocked | None) -> None:
    """Stores what a check of the stream has found. A clean check ends a block."""
    block = stream.progress.block
    if isinstance(found, Halt):
        await stream.halt(found)
    elif found is None:
        await stream.write(lambda transaction: transaction.update(block=None))
    elif found.reason != Reason.HANDLER_MISSING and not (block and block.seen == found.seen):
        stream.live.enter(State.BLOCKED, found)
        await stream.write(lambda transaction: transaction.block(found))


async def back_off(stream: Stream, error: Retryable, seconds: float) -> None:
    """Shows the error, unless it is a routine refetch, and waits."""
    if isinstance(error, Refetch) and not seconds:
        log(logging.INFO, "discarded", f"{error.message} Fetching again.", stream=stream.name)
    else:
        stream.live.enter(State.RETRYING, error)
    await asyncio.sleep(seconds)


async def until_unblocked(stream: Stream, blocked: Blocked) -> None:
    """Waits until the key changes, or until it is time to try again."""
    deadline = monotonic() + (math.inf if blocked.retry_after is None else blocked.retry_after)
    while monotonic() < deadline and not await stream.key_changed():
        await asyncio.sleep(KEY_POLL_SECONDS)


async def leave(stream: Stream, state: State) -> None:
    """Commits what is applied if that is quick, and releases the stream.

    The stream enters `state`, unless it is in trouble.
    """
    try:
        if stream.live.state == State.FOLLOWING and (stream.uncommitted() or stream.queued_at is not None):
            with contextlib.suppress(ConsumerError, TimeoutError):  # The next writer commits it instead.
                async with asyncio.timeout(LEAVING_SECONDS):
                    await commit_on_leaving(stream)
    finally:
        if stream.live.state not in (State.HALTED, State.BLOCKED, State.WAITING, State.STOPPED):
            stream.live.enter(state)
        with contextlib.suppress(Retryable, Misconfigured):
            await stream.release()
