"""Clears a halt, but only when its cause is gone."""

from functools import partial

from consumer.base.backoff import Backoff, persist
from consumer.base.runtime import race
from consumer.engine.jobs.diagnose import NEEDS_RECONCILE
from consumer.engine.scan import listing
from consumer.engine.stream import Stream
from consumer.engine.takeover import takeover
from consumer.errors import Halt, Retryable
from consumer.ports import OpenFeed, ResumePoint
from consumer.reasons import Reason
from consumer.store.transaction import Transaction


async def resume(stream: Stream) -> str | None:
    """Returns the reason that it cleared. Taking the stream also makes a blocked daemon try again."""
    await stream.stored()
    stream.require_handler()
    async with takeover(stream):
        halt, scan = stream.progress.halt, stream.progress.scan
        if scan and scan.purpose == "reconcile":
            raise Halt(Reason.RECONCILING, "A reconcile has begun, so the mirror is half repaired.")
        if halt and halt.needs_reconcile:
            raise Halt(halt.reason, NEEDS_RECONCILE)
        try:
            point = await persist(partial(require_cause_gone, stream), Backoff(stream.destination.runtime.random))
        except Retryable as error:
            if halt and error.halt_as:
                raise Halt(halt.reason, error.message) from None
            raise
        except Halt as found:
            if not halt or halt.reason != found.reason:
                await stream.halt(found)
            raise

        def clear(transaction: Transaction) -> None:
            transaction.update(halt=None, receipt=point.receipt)
            transaction.announce("resumed", reason=halt and halt.reason)

        if halt:
            await stream.write(clear)
        return halt.reason if halt else None


async def require_cause_gone(stream: Stream) -> ResumePoint:
    """Returns the point to go on from."""
    stream.require_binding()
    point, reason = stream.progress.point, stream.progress.halt and stream.progress.halt.reason
    if stream.checkpoint and reason == Reason.CHECKPOINT_REWOUND:
        point = await stream.checkpoint.accept_rewind(point)
    diagnosis = await stream.source.diagnose(point)
    if reason in stream.descriptor.halts_needing_dry_run:
        return await dry_run(stream, point, diagnosis.open_feed)
    return point


async def dry_run(stream: Stream, point: ResumePoint, open_feed: OpenFeed) -> ResumePoint:
    """Makes the worker's next requests, and applies nothing."""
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
