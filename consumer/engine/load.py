"""Makes the mirror equal to the source's listing: for a first load, and for a reconcile."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from consumer.base.logs import log
from consumer.base.runtime import AdaptiveSize, monotonic
from consumer.engine.scan import Part, scan
from consumer.engine.stream import Stream
from consumer.losses import Loss
from consumer.model import Removal, Step
from consumer.store import changes, derived
from consumer.store.streams import Scanning
from consumer.store.transaction import Transaction

LOG_SECONDS = 3
FILL_RECORDS = (100, 4000)


class Judged(NamedTuple):
    """What a reconcile makes of some differences."""

    kept: list[tuple[str, str, Loss]]  # a record's id, what happens to its row, and why that is kept
    evidence: dict[str, str]  # for what replaces each


def handler_is_behind(stream: Stream) -> bool:
    return stream.handler is not None and (stream.progress.handler is None or stream.progress.fill is not None)


async def fill_handler(stream: Stream) -> None:
    """A handler that is new to the stream gets the whole mirror, before any further change is applied."""
    size = AdaptiveSize(*FILL_RECORDS)
    while handler_is_behind(stream):
        started = monotonic()
        await stream.write(lambda transaction: transaction.fill_handler(stream.source.parse, size.size))
        size.took(monotonic() - started)
        stream.advances, stream.moves = stream.advances + 1, stream.moves + 1
        if fill := stream.progress.fill:
            stream.on_scan(min(1, fill.records / max(1, stream.progress.records)))


async def load(stream: Stream) -> None:
    """The first load, unless it is done."""
    if stream.progress.loaded:
        return
    await apply_listing(stream)
    await stream.write(partial(end_scan, stream))
    log(logging.INFO, "loaded", f"loaded {stream.progress.records:,} records", stream=stream.name)
    stream.advanced()


async def apply_listing(stream: Stream, judge: Callable[[Part], Awaitable[Judged]] | None = None) -> None:
    """Takes up a stored scan where it stopped."""
    logged_at = monotonic()

    async def apply(part: Part) -> None:
        nonlocal logged_at
        found = part.difference
        differs = found.added or found.changed or found.removed
        judged = await judge(part) if judge else Judged([], {})
        source_millis = await stream.source_millis() if differs or not stream.progress.scan else 0
        await stream.write(partial(apply_part, stream, part, judged, source_millis))
        stream.live.load_fraction = part.page.fraction
        # After an error, a page's earlier parts are merged again. That must not reset the backoff.
        if part.ends_page or differs:
            stream.advanced()
        if monotonic() - logged_at > LOG_SECONDS:
            logged_at, share = monotonic(), f", about {part.page.fraction:.0%}" if part.page.fraction else ""
            log(
                logging.INFO,
                "load_progress",
                f"{stream.progress.records:,} records{share}",
                stream=stream.name,
            )

    stored, began_millis = stream.progress.scan, stream.now_millis()
    if not (stored and stored.listed):
        await scan(stream, stored.resume if stored else None, apply)
    after = ""
    while ids := await stream.records(partial(derived.after, record_id=after)):
        before = stream.progress.records
        await stream.write(partial(Transaction.enforce_derived, ids=ids))
        if stream.progress.records != before:  # likewise, since each try sweeps from the start
            stream.advanced()
        stream.moves += 1
        after = ids[-1]
    stream.live.load_fraction = None
    if not (stored and (stored.resume or stored.listed)):  # or some of its pages are older than this call
        stream.caught_up(began_millis)


def apply_part(stream: Stream, part: Part, judged: Judged, source_millis: int, transaction: Transaction) -> None:
    page, difference = part.page, part.difference
    if not transaction.progress.scan:
        changes.skip_to(source_millis, transaction)
    scanning = transaction.progress.scan or Scanning("load", transaction.progress.epoch)
    transaction.update(scan=scanning, binding=stream.source.binding)
    removals = [Removal(key, "hidden" if scanning.purpose == "load" else "reconciled") for key in difference.removed]
    puts = difference.added + difference.changed
    ids = [*(put.record_id for put in puts), *difference.removed]
    evidence = dict.fromkeys(ids, page.evidence) if page.evidence else {}
    transaction.records.absent(record.record_id for record in difference.added)
    transaction.keep(judged.kept)
    transaction.apply(Step(page.witness, puts, removals, (), page.gaps, evidence | judged.evidence, source_millis))
    if part.ends_page:
        transaction.update_scan(resume=page.resume, listed=page.resume is None)


def end_scan(stream: Stream, transaction: Transaction) -> None:
    """No event vouches for a scan's rows, so one verify follows it."""
    verify_due = stream.verifier is not None and stream.verifier.scan_needs_verify
    transaction.update(scan=None, loaded=True, verify_due=verify_due, verify_resume=None)
    transaction.extend_trail()
