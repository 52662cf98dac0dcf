"""Holds what commands do to a stream: take it over from a worker, diagnose it, resume it and verify it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from consumer.base.runtime import Backoff, monotonic, race, retry
from consumer.engine.leases import StaleTimer
from consumer.engine.scan import listing
from consumer.engine.stream import Stream, find_halt, require_healthy
from consumer.engine.verify import Findings, Verification
from consumer.errors import Blocked, ConsumerError, Diverged, Halt, Obstacle, Retryable, Waiting
from consumer.ports import OpenFeed, ResumePoint
from consumer.reasons import PREVIEW, RESUME, Reason, State, advice_for
from consumer.store import streams
from consumer.store.records import Records
from consumer.store.streams import StreamRow
from consumer.store.transaction import Transaction

SOUND = "The server's history holds everything that the mirror has seen."
NEEDS_RECONCILE = "The mirror's content may be wrong even if its positions agree, so only `reconcile` clears this halt."


POLL_SECONDS = 0.2
PATIENCE_SECONDS = 30


@contextlib.asynccontextmanager
async def takeover(stream: Stream) -> AsyncIterator[None]:
    """Makes a command the stream's writer for the length of the block."""
    try:
        await take(stream)
        yield
    finally:
        stream.live.state, stream.live.trouble = State.STOPPED, None
        with contextlib.suppress(Retryable):  # The lock ends with this process anyway.
            await stream.release()


async def take(stream: Stream) -> None:
    """Claims the stream for a command. If a worker has it, this asks the worker to let go, and waits."""
    timer, started = StaleTimer(), monotonic()
    while not await stream.claim(row := await stream.stored(), "command", break_lock=timer.abandoned(row)):
        waited = monotonic() - started
        if row.role == "command" and waited > POLL_SECONDS * 3:
            raise ConsumerError(f"Another command is at work on {stream.name}. Wait for it to finish, or stop it.")
        if waited > PATIENCE_SECONDS:
            raise ConsumerError(f"The worker on {stream.name} did not let go of it. Stop that worker, and try again.")
        if row.role != "command":
            await stream.destination.write(partial(streams.want, row=row))
        await asyncio.sleep(POLL_SECONDS)


async def diagnosis(stream: Stream) -> dict[str, Any]:
    """Returns both sides' positions, the verdict in plain words, and the next command."""
    row, name = await stream.stored(), stream.name
    stored = stream.progress.halt
    found = await find_obstacle(stream)
    reachable = not isinstance(found, Blocked)
    verdict = conclude(stream, row, found).about(name)
    trail, gaps = await stream.destination.read(lambda sql: (streams.trail(sql, row.id), Records(sql, row.id).gaps()))
    state = State.HALTED if stored else verdict.state if isinstance(verdict, Obstacle) else row.state
    repairable = verdict.advice == advice_for(name, Reason.HISTORY_INCOMPATIBLE)  # That starts with a diagnose.
    return {
        "stream": name,
        "source": stream.source.kind,
        "state": state,
        "reason": verdict.reason,
        "verdict": verdict.seen,
        "halt": stored and stored.seen,
        "next": PREVIEW.format(stream=name) if repairable else verdict.advice,
        **(await stream.source.describe(stream.progress.point, trail) if reachable else {}),
        "coverage_gaps": [gap.as_json() for gap in gaps],
        "limits": list(stream.descriptor.limits),
    }


async def find_obstacle(stream: Stream) -> Halt | Blocked | Waiting | None:
    """Returns what a diagnose would stop a worker with now, if anything."""
    try:
        return await find_halt(stream)
    except (Blocked, Waiting) as obstacle:
        return obstacle


def conclude(stream: Stream, row: StreamRow, found: Halt | Blocked | Waiting | None) -> ConsumerError:
    """Weighs what is stored against what a check has just found. The first case that applies is the verdict."""
    stored, scan = stream.progress.obstacle, stream.progress.scan
    if scan and scan.purpose == "reconcile":
        return Halt(Reason.RECONCILING, "A reconcile has begun and not finished.")
    if stored and stored.reason == Reason.DROPPING:
        return stored.error()
    if isinstance(found, Obstacle):
        return found
    if row.state == State.BLOCKED and row.report.reason == Reason.HANDLER_MISSING:
        lacks = f"The worker lacks the handler {stream.progress.handler}."
        return Blocked(Reason.HANDLER_MISSING, lacks, advice=row.report.advice)
    if stored and stored.needs_reconcile:
        return Halt(stored.reason, NEEDS_RECONCILE)
    if stored and not (found and stream.progress.block):
        kind = type(stored.error())
        advice = RESUME.format(stream=stream.name)
        return kind(stored.reason, f"{SOUND} The stream is still {kind.state}.", advice=advice)
    return found or ConsumerError(SOUND)


async def resume(stream: Stream) -> str | None:
    """Clears the stream's halt and its block, and returns the halt's reason. A blocked worker then tries again."""
    await stream.stored()
    stream.require_handler()
    async with takeover(stream):
        halt, scan = stream.progress.halt, stream.progress.scan
        if scan and scan.purpose == "reconcile":
            raise Halt(Reason.RECONCILING, "A reconcile has begun, so the mirror is half repaired.")
        if halt and halt.reason == Reason.DROPPING:
            raise halt.error()
        if halt and halt.needs_reconcile:
            raise Halt(halt.reason, NEEDS_RECONCILE)
        try:
            point = await retry(partial(require_cause_gone, stream), Backoff(stream.destination.runtime.random))
        except Retryable as error:
            if halt and error.halt_as:
                raise Halt(halt.reason, error.seen) from None
            raise
        except Halt as found:
            if not halt or halt.reason != found.reason:
                await stream.halt(found)
            raise

        def clear(transaction: Transaction) -> None:
            transaction.update(block=None)
            if halt:
                transaction.update(halt=None, receipt=point.receipt)
                transaction.announce("resumed", reason=halt.reason)

        if stream.progress.obstacle:
            await stream.write(clear)
        return halt.reason if halt else None


async def require_cause_gone(stream: Stream) -> ResumePoint:
    """Raises if the cause of the stream's halt is still there. Otherwise it returns the point to continue from."""
    stream.require_binding()
    point, reason = stream.progress.point, stream.progress.halt and stream.progress.halt.reason
    if stream.checkpoint and reason == Reason.CHECKPOINT_REWOUND:
        point = await stream.checkpoint.accept_rewind(point)
    diagnosis = await stream.source.diagnose(point)
    if reason in stream.descriptor.halts_needing_dry_run:
        return await dry_run(stream, point, diagnosis.open_feed)
    return point


async def dry_run(stream: Stream, point: ResumePoint, open_feed: OpenFeed) -> ResumePoint:
    """Makes the worker's next requests but applies nothing, to show whether they would fail again."""
    progress = stream.progress
    if not progress.loaded or progress.verify_due:
        async for page in listing(stream, progress.scan.resume if progress.scan else progress.verify_resume):
            if page.complete or page.records:
                break
    if not progress.loaded:
        return point
    feed = open_feed(stream, once=True)
    await race(feed.run(), feed.confirmed())
    return ResumePoint(point.witness, await stream.checkpoint.commit(point) if stream.checkpoint else None)


async def verify(stream: Stream) -> Findings:
    """Compares the mirror with the source for `consumer verify`, and returns the differences. It writes nothing."""
    backoff = stream.backoff()
    await retry(partial(require_healthy, stream), backoff)
    if not stream.progress.loaded:
        raise ConsumerError(f"{stream.name} has not finished its first load. Verify it once it is following.")
    verification, epoch = Verification(stream, None), stream.progress.epoch
    try:
        await retry(verification.run, backoff)
    except Diverged:
        await require_healthy(stream)
        raise ConsumerError("The server's history changed during the verify. Run it again.") from None
    await retry(partial(require_healthy, stream), backoff)  # A restore during the verify would explain differences.
    # A reconcile moves the witness before it repairs the rows, so differences found during one prove nothing.
    if verification.findings.saved.total and stream.progress.epoch != epoch:
        raise ConsumerError(f"{stream.name} was reconciled during the verify. Run it again.")
    return verification.findings.saved
