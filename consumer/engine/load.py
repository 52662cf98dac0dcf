"""Brings a stream up to date before it follows the feed: its first load, its search index and a new handler."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from consumer.base.logs import log
from consumer.base.runtime import AdaptiveSize, monotonic
from consumer.engine.scan import Part, scan
from consumer.engine.stream import Stream
from consumer.model import Removal, Step
from consumer.store import derived
from consumer.store.streams import Scanning
from consumer.store.transaction import Transaction

if TYPE_CHECKING:  # Only a reconcile keeps rows, so a worker need not load the rules for them.
    from consumer.losses import Kept

LOG_SECONDS = 3
BACKFILL_RECORDS = (100, 4000)


class Classified(NamedTuple):
    """Holds what a reconcile has decided about some differences: the rows to keep, and the new provenance."""

    kept: list["Kept"]
    provenance: dict[str, str]  # By record id, the provenance for the row or the mark that replaces ours.


def handler_is_behind(stream: Stream) -> bool:
    """Returns whether the stream has a handler that has yet to be given all of the mirror."""
    return stream.handler is not None and (stream.progress.handler is None or stream.progress.backfill is not None)


async def continue_backfill(stream: Stream) -> None:
    """Gives the whole mirror to a handler that is new to the stream, before any further change is applied."""
    size = AdaptiveSize(*BACKFILL_RECORDS)
    while handler_is_behind(stream):
        started = monotonic()
        await stream.write(lambda transaction: transaction.continue_backfill(stream.source.parse, size.size))
        size.took(monotonic() - started)
        stream.advances, stream.moves = stream.advances + 1, stream.moves + 1
        if backfill := stream.progress.backfill:
            stream.on_scan(min(1, backfill.records / max(1, stream.progress.records)))


async def load(stream: Stream) -> None:
    """Runs the stream's first load, unless that is done."""
    if stream.progress.loaded:
        return
    await apply_listing(stream)
    await stream.write(partial(end_scan, stream))
    log(logging.INFO, "loaded", f"loaded {stream.progress.records:,} records", stream=stream.name)
    stream.advanced()


async def apply_listing(stream: Stream, classify: Callable[[Part], Awaitable[Classified]] | None = None) -> None:
    """Makes the mirror equal to the source's listing. An interrupted scan continues where it stopped.

    A reconcile passes `classify`, which decides what to keep of the rows that are replaced.
    """
    logged_at = monotonic()

    async def apply(part: Part) -> None:
        nonlocal logged_at
        found = part.difference
        differs = found.added or found.changed or found.removed
        classified = await classify(part) if classify else Classified([], {})
        source_millis = await stream.source_millis() if differs or not stream.progress.scan else 0
        await stream.write(partial(apply_part, stream, part, classified, source_millis))
        stream.live.load_fraction = part.page.fraction
        # After an error, a page's earlier parts are merged again. That must not reset the backoff.
        if part.ends_page or differs:
            stream.advanced()
        if monotonic() - logged_at > LOG_SECONDS:
            logged_at, share = monotonic(), f", about {part.page.fraction:.0%}" if part.page.fraction else ""
            log(logging.INFO, "load_progress", f"{stream.progress.records:,} records{share}", stream=stream.name)

    stored, began_millis = stream.progress.scan, stream.now_millis()
    if not (stored and stored.listed):
        await scan(stream, stored.resume if stored else None, apply)
    after = ""
    while ids := await stream.records(partial(derived.after, record_id=after)):
        before = stream.progress.records
        await stream.write(partial(Transaction.enforce_derived, ids=ids))
        if stream.progress.records != before:  # Each retry starts again, so only a removal counts as progress.
            stream.advanced()
        stream.moves += 1
        after = ids[-1]
    stream.live.load_fraction = None
    if not (stored and (stored.resume or stored.listed)):  # A resumed scan has pages older than this call.
        stream.caught_up(began_millis)


def apply_part(
    stream: Stream, part: Part, classified: Classified, source_millis: int, transaction: Transaction
) -> None:
    """Writes one part of a scan's differences. After a page's last part, it stores where to resume."""
    page, difference = part.page, part.difference
    if not transaction.progress.scan:
        transaction.skip_to(source_millis)
    scanning = transaction.progress.scan or Scanning("load", transaction.progress.epoch)
    transaction.update(scan=scanning, binding=stream.source.binding)
    removals = [Removal(key, "hidden" if scanning.purpose == "load" else "reconciled") for key in difference.removed]
    puts = difference.added + difference.changed
    ids = [*(put.record_id for put in puts), *difference.removed]
    provenance = dict.fromkeys(ids, page.provenance) if page.provenance else {}
    provenance |= classified.provenance
    transaction.records.absent(record.record_id for record in difference.added)
    transaction.keep(classified.kept)
    transaction.apply(Step(page.witness, puts, removals, (), page.gaps, provenance, source_millis))
    if part.ends_page:
        transaction.update_scan(resume=page.resume, listed=page.resume is None)


def end_scan(stream: Stream, transaction: Transaction) -> None:
    """Marks the stream as loaded, and schedules a verify, because no event confirms the rows that a scan wrote."""
    transaction.update(scan=None, loaded=True, verify_due=stream.source.scan_needs_verify, verify_resume=None)
    transaction.extend_trail()


def index_is_behind(stream: Stream) -> bool:
    return stream.progress.indexing != stream.indexing or stream.progress.reindexed is not None


async def reindex(stream: Stream) -> None:
    """Rebuilds the search index, if the stream's settings ask for another kind or a rebuild is unfinished."""
    if index_is_behind(stream) and (records := stream.progress.records):
        log(logging.INFO, "reindexing", f"rebuilding the search index of {records:,} records", stream=stream.name)
    while index_is_behind(stream):
        await stream.write(lambda transaction: transaction.reindex(stream.indexing))
        stream.advances, stream.moves = stream.advances + 1, stream.moves + 1
