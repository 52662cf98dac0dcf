"""The one scan behind load, verify and reconcile. It fetches ahead, and holds a bounded amount."""

import logging
from bisect import bisect_right
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from consumer.base.logs import log
from consumer.base.runtime import AdaptiveSize, Condition, forever, monotonic, off_loop, race
from consumer.base.scratch import IdSet
from consumer.engine.merge import Difference, merge, portions
from consumer.engine.stream import Stream
from consumer.model import Record, ScanPage
from consumer.ports import Verifiable
from consumer.store.records import Records

PAGES_AHEAD = 6
PAGES_AHEAD_WHEN_BUSY = 2  # while rows are being displaced or the feed is running, which need the memory
PART_RECORDS = (250, 4000)


class Part(NamedTuple):
    page: ScanPage
    difference: Difference
    ends_page: bool  # only then may the page's `resume` be stored


async def scan(stream: Stream, resume: str | None, take: Callable[[Part], Awaitable[None]]) -> None:
    """Hands `take` the differences between source and mirror, in order."""
    room, signal, part_size = (
        stream.destination.scan_rooms[stream.source.server],
        Condition(),
        AdaptiveSize(*PART_RECORDS),
    )
    fetched: list[ScanPage] = []
    held, ahead = 0, PAGES_AHEAD_WHEN_BUSY

    async def fetch() -> None:
        nonlocal held
        pages = listing(stream, resume)
        while not fetched or fetched[-1].resume:
            await signal.until(lambda: len(fetched) < ahead)
            await room.acquire()
            held += 1
            fetched.append(await anext(pages))
            signal.notify()
        await forever()

    async def compare() -> None:
        nonlocal held, ahead
        while True:
            await signal.until(lambda: fetched)
            page, count = joined(fetched[: ahead // 2])
            displaced = await compare_page(stream, page, part_size, take)
            if page.records or displaced:
                beside_feed = stream.writer and not stream.progress.scan
                ahead = PAGES_AHEAD_WHEN_BUSY if beside_feed or displaced * 10 > len(page.records) else PAGES_AHEAD
            log(logging.DEBUG, "page", f"scanned {len(page.records):,} records", stream=stream.name)
            stream.on_scan(page.fraction)
            if not stream.writer:  # for a writer, only what it stores is progress
                stream.advances += 1
            if not page.resume:
                return
            del fetched[:count]
            held -= count
            for _ in range(count):
                room.release()
            signal.notify()

    try:
        await race(fetch(), compare())
    finally:
        for _ in range(held):
            room.release()


async def listing(stream: Stream, resume: str | None) -> AsyncIterator[ScanPage]:
    """The source's pages. An incomplete listing may leave out our unfinished records, so those are read by id."""
    before_last, listed = resume, IdSet()
    async for page in stream.source.scan(resume):
        if stream.verifier and not page.complete:
            await off_loop(stream.destination.runtime, partial(listed.add, [it.record_id for it in page.records]))
            if not page.resume:
                async for records in unlisted_records(stream, stream.verifier, listed):
                    yield ScanPage(page.witness, before_last, records)
        before_last = page.resume
        yield page


async def unlisted_records(stream: Stream, verifier: Verifiable, listed: IdSet) -> AsyncIterator[list[Record]]:
    after, done = "", False

    def next_ids(mirror: Records) -> list[str]:
        nonlocal after, done
        texts, done = mirror.between(after, None)
        after = max(texts, default="")
        unlisted = (key for key in texts if not listed.has_any([key]))
        return [key for key in unlisted if not verifier.comparable(stream.source.parse(texts[key]))]

    while not done:
        if ids := await stream.records(next_ids):
            yield [record for record in (await verifier.read(ids)).records.values() if record]


def joined(pages: list[ScanPage]) -> tuple[ScanPage, int]:
    """Complete pages are adjacent, so several can share a transaction."""
    if not all(page.complete for page in pages):
        return pages[0], 1
    records = [record for page in pages for record in page.records]
    return replace(pages[-1], after=pages[0].after, records=records), len(pages)


async def compare_page(
    stream: Stream, page: ScanPage, part_size: AdaptiveSize, take: Callable[[Part], Awaitable[None]]
) -> int:
    """In parts, since the mirror may hold far more of a page's range than the source does. Counts displaced rows."""
    after, left, done, displaced = page.after, page.records, False, 0

    def next_part(mirror: Records) -> list[Difference]:
        nonlocal after, left, done
        listed, done = left[: part_size.size], len(left) <= part_size.size
        if page.complete:
            stored, whole = mirror.between(after, page.through if done else listed[-1].record_id)
            if not whole:
                listed, done = listed[: bisect_right(listed, max(stored), key=attrgetter("record_id"))], False
            after = max([after, *stored, *(record.record_id for record in listed[-1:])])
        else:
            stored = mirror.texts([record.record_id for record in listed])
        left = left[len(listed) :]
        return list(portions(merge(listed, stored, stream.source.revise), stored))

    while not done:
        differences = await stream.records(next_part)
        for difference in differences:
            started = monotonic()
            await take(Part(page, difference, done and difference is differences[-1]))
            part_size.took(monotonic() - started)
            displaced += len(difference.changed) + len(difference.removed)
    return displaced
