"""Clears a halt, but only when its cause is gone."""

from functools import partial

from consumer.engine.backoff import Backoff, persist
from consumer.engine.scan import listing
from consumer.engine.stream import Stream
from consumer.engine.takeover import takeover
from consumer.errors import Halt, Trouble
from consumer.ports import Place
from consumer.runtime import race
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
            place = await persist(partial(check, stream), Backoff(stream.site.runtime.random))
        except Trouble as trouble:
            if halt and trouble.halt_as:
                raise Halt(halt.reason, trouble.message) from None
            raise
        except Halt as found:
            if not halt or halt.reason != found.reason:
                await stream.halt(found)
            raise

        def clear(transaction: Transaction) -> None:
            transaction.update(halt=None, receipt=place.receipt)
            transaction.announce("resumed", reason=halt and halt.reason)

        if halt:
            await stream.write(clear)
        return halt.reason if halt else None


async def check(stream: Stream) -> Place:
    stream.require_binding()
    source, place, halt = stream.source, stream.progress.place, stream.progress.halt
    if halt and halt.reason == "checkpoint_rewound":
        place = await source.accept_rewind(place)
    await source.check(place)
    if halt and halt.reason in SEEN_PAST_DIAGNOSE:
        return await rehearse(stream, place)
    return place


async def rehearse(stream: Stream, place: Place) -> Place:
    """Makes the worker's next requests, and applies nothing."""
    progress, source = stream.progress, stream.source
    if not progress.loaded or progress.verify_due:
        async for page in listing(stream, progress.scan.resume if progress.scan else progress.verify_resume):
            if page.complete or page.records:
                break
    if not progress.loaded:
        return place
    feed = source.feed(place, stream, once=True)
    await race(feed.run(), feed.confirmed())
    return Place(place.witness, await source.commit(place))
