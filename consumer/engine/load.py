"""Makes the mirror equal to the source's listing: for a first load, and for a reconcile."""

import logging
from functools import partial

from consumer.base.logs import log
from consumer.base.runtime import monotonic
from consumer.engine.scan import Part, scan
from consumer.engine.stream import Stream
from consumer.model import Removal, Step
from consumer.store import derived
from consumer.store.streams import Scanning
from consumer.store.transaction import Transaction

LOG_SECONDS = 3


async def load(stream: Stream) -> None:
    await apply_listing(stream)
    await stream.write(partial(end_scan, stream))
    log(logging.INFO, "loaded", f"loaded {stream.progress.records:,} records", stream=stream.name)
    stream.advanced()


async def apply_listing(stream: Stream) -> None:
    """Takes up a stored scan where it stopped."""
    logged_at = monotonic()

    async def apply(part: Part) -> None:
        nonlocal logged_at
        await commit_before_sending(stream)
        await stream.write(partial(apply_part, stream, part))
        stream.live.load_fraction = part.page.fraction
        found = part.difference
        # After an error, a page's earlier parts are merged again. That must not reset the backoff.
        if part.ends_page or found.added or found.changed or found.removed:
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


async def commit_before_sending(stream: Stream) -> None:
    """Should the destination be lost in its first load, only a checkpoint could show that receivers hold records."""
    now = stream.progress
    if now.scan and now.scan.purpose == "load" and not now.receipt and any(it.sends_records for it in stream.effects):
        await stream.commit()


def apply_part(stream: Stream, part: Part, transaction: Transaction) -> None:
    page, difference = part.page, part.difference
    scanning = transaction.progress.scan or Scanning("load", transaction.progress.epoch)
    transaction.update(scan=scanning, binding=stream.source.binding)
    removals = [Removal(key, "hidden" if scanning.purpose == "load" else "reconciled") for key in difference.removed]
    transaction.apply(Step(page.witness, difference.added + difference.changed, removals, gaps=page.gaps))
    if scanning.full:
        transaction.restate(difference.same)
    if part.ends_page:
        transaction.update_scan(resume=page.resume, listed=page.resume is None)


def end_scan(stream: Stream, transaction: Transaction) -> None:
    """No event vouches for a scan's rows, so one verify follows it."""
    verify_due = stream.verifier is not None and stream.verifier.scan_needs_verify
    transaction.update(scan=None, loaded=True, verify_due=verify_due, verify_resume=None)
    transaction.extend_trail()
