"""Clears a halt, but only when its cause is gone."""

from functools import partial

from consumer.base.backoff import Backoff, persist
from consumer.base.runtime import race
from consumer.engine.scan import listing
from consumer.engine.stream import Stream
from consumer.engine.takeover import takeover
from consumer.errors import Halt, Retryable
from consumer.ports import ResumePoint
from consumer.store.transaction import Transaction

SEEN_PAST_DIAGNOSE = ("protocol_violation", "storage_inconsistency")


async def resume(stream: Stream) -> str | None:
    """Returns the reason that it cleared. Taking the stream also makes a blocked daemon try again."""
    async with takeover(stream):
        halt, scan = stream.progress.halt, stream.progress.scan
        if scan and scan.purpose == "reconcile":
            raise Halt("reconciling", "A reconcile has begun, so the mirror is half repaired.")
        if halt and halt.needs_reconcile:
            raise Halt(halt.reason, "A diagnose cannot see this halt's cause, so `resume` cannot clear it.")
        try:
            point = await persist(partial(check, stream), Backoff(stream.destination.runtime.random))
        except Retryable as trouble:
            if halt and trouble.halt_as:
                raise Halt(halt.reason, trouble.message) from None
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


async def check(stream: Stream) -> ResumePoint:
    stream.require_binding()
    source, point, halt = stream.source, stream.progress.point, stream.progress.halt
    if halt and halt.reason == "checkpoint_rewound":
        point = await source.accept_rewind(point)
    await source.check(point)
    if halt and halt.reason in SEEN_PAST_DIAGNOSE:
        return await rehearse(stream, point)
    return point


async def rehearse(stream: Stream, point: ResumePoint) -> ResumePoint:
    """Makes the worker's next requests, and applies nothing."""
    progress, source = stream.progress, stream.source
    if not progress.loaded or progress.verify_due:
        async for page in listing(stream, progress.scan.resume if progress.scan else progress.verify_resume):
            if page.complete or page.records:
                break
    if not progress.loaded:
        return point
    feed = source.feed(point, stream, once=True)
    await race(feed.run(), feed.confirmed())
    return ResumePoint(point.witness, await source.commit(point))
