"""Compares the source's listing with the mirror's rows. A load, a verify and a reconcile all use this one scan."""

import logging
from bisect import bisect_right
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from consumer.base.files import IdSet
from consumer.base.logs import log
from consumer.base.runtime import AdaptiveSize, Condition, forever, monotonic, off_loop, race
from consumer.engine.stream import Stream
from consumer.model import Record, ScanPage, same_content
from consumer.store.records import Records

DISPLACED_CHARACTERS_MAX = 2**19


class Difference(NamedTuple):
    """Lists what the mirror must add, change and remove to equal the source, and what is already the same."""

    added: list[Record]
    changed: list[Record]
    removed: list[str]
    same: list[Record]


def merge(
    listed: Sequence[Record], stored: Mapping[str, str], revise: Callable[[Record, str | None], Record]
) -> Difference:
    """Compares listed records with stored rows by content, since after a restore one revision can name two bodies.

    Every `stored` row that is not listed counts as removed, so pass only those for which the listing is complete.
    """
    found = Difference([], [], [], [])
    for record in listed:
        text = stored.get(record.record_id)
        wanted = revise(record, text)
        kind = found.added if text is None else found.same if same_content(text, wanted.json) else found.changed
        kind.append(wanted)
    if len(stored) > len(found.changed) + len(found.same):
        found.removed.extend(sorted(stored.keys() - {record.record_id for record in listed}))
    return found


def portions(found: Difference, stored: Mapping[str, str]) -> Iterator[Difference]:
    """Splits a difference into portions that each replace a bounded amount of text.

    That bounds the memory of a reconcile, which copies the text several times.
    """
    portion, size = Difference(found.added, [], [], found.same), 0
    changed = {record.record_id: record for record in found.changed}
    for key in [*changed, *found.removed]:
        if size >= DISPLACED_CHARACTERS_MAX:
            yield portion
            portion, size = Difference([], [], [], []), 0
        if key in changed:
            portion.changed.append(changed[key])
        else:
            portion.removed.append(key)
        size += len(stored[key])
    yield portion


PAGES_AHEAD = 6
PAGES_AHEAD_WHEN_BUSY = 2  # This leaves memory for replacing many rows, or for a feed that is running.
PART_RECORDS = (250, 4000)


class Part(NamedTuple):
    """Holds the differences in one part of a page."""

    page: ScanPage
    difference: Difference
    ends_page: bool  # Only then may the page's `resume` be stored.


async def scan(stream: Stream, resume: str | None, take: Callable[[Part], Awaitable[None]]) -> None:
    """Calls `take` with the differences between source and mirror, in order, while it fetches the next pages."""
    slots = stream.destination.scan_slots[stream.source.server]
    signal, part_size = Condition(), AdaptiveSize(*PART_RECORDS)
    fetched: list[ScanPage] = []
    held, ahead = 0, PAGES_AHEAD_WHEN_BUSY

    async def fetch() -> None:
        nonlocal held
        pages = listing(stream, resume)
        while not fetched or fetched[-1].resume:
            await signal.until(lambda: len(fetched) < ahead)
            await slots.acquire()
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
            if not stream.writer:  # For a writer, only what it stores counts as progress.
                stream.advances += 1
            if not page.resume:
                return
            del fetched[:count]
            held -= count
            for _ in range(count):
                slots.release()
            signal.notify()

    try:
        await race(fetch(), compare())
    finally:
        for _ in range(held):
            slots.release()


async def listing(stream: Stream, resume: str | None) -> AsyncIterator[ScanPage]:
    """Yields the source's pages.

    An incomplete listing may leave out our unfinished records, so those are read by id.
    """
    before_last, listed = resume, IdSet()
    async for page in stream.source.scan(resume):
        if not page.complete:
            await off_loop(stream.destination.runtime, partial(listed.add, [it.record_id for it in page.records]))
            if not page.resume:
                async for records in unlisted_records(stream, listed):
                    yield ScanPage(page.witness, before_last, records)
        before_last = page.resume
        yield page


async def unlisted_records(stream: Stream, listed: IdSet) -> AsyncIterator[list[Record]]:
    """Reads by id the mirror's unfinished records that the listing did not have, and yields them in chunks."""
    after, done = "", False

    def next_ids(mirror: Records) -> list[str]:
        nonlocal after, done
        texts, done = mirror.between(after, None)
        after = max(texts, default="")
        unlisted = (key for key in texts if not listed.has_any([key]))
        return [key for key in unlisted if not stream.source.comparable(stream.source.parse(texts[key]))]

    while not done:
        if ids := await stream.records(next_ids):
            yield [record for record in (await stream.source.read(ids)).records.values() if record]


def joined(pages: list[ScanPage]) -> tuple[ScanPage, int]:
    """Joins adjacent complete pages, so that they can share a transaction. Returns the page and how many it covers."""
    if not all(page.complete for page in pages):
        return pages[0], 1
    records = [record for page in pages for record in page.records]
    return replace(pages[-1], after=pages[0].after, records=records), len(pages)


async def compare_page(
    stream: Stream, page: ScanPage, part_size: AdaptiveSize, take: Callable[[Part], Awaitable[None]]
) -> int:
    """Compares one page with the mirror, and returns how many rows it changes or removes.

    It works in parts, since the mirror may hold far more of the page's range than the source does.
    """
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
