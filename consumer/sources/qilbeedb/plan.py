"""Decides which records need a read, and when to read for expiry again."""

from collections.abc import Mapping, Sequence

from consumer.base.runtime import Condition
from consumer.ports import Due, Follower
from consumer.sources.qilbeedb.reads import Call, Page
from consumer.sources.qilbeedb.settle import REVISING
from consumer.sources.qilbeedb.unsettled import Unsettled, from_notes

CLOCK_SECONDS = 60  # the longest wait that rests on a wall clock, ours or the server's


async def noted_reads(pages: Sequence[Page], latest: Mapping[str, Call], follower: Follower) -> dict[str, Unsettled]:
    """The stored reads that may already show what these pages revise."""
    ids = {key for page in pages for key in page.revised if key not in latest and page.events[key][1].kind in REVISING}
    return await follower.look(lambda mirror: from_notes(mirror.notes(ids))) if ids else {}


async def ids_to_read(
    page: Page, latest: Mapping[str, Call], noted: Mapping[str, Unsettled], signal: Condition
) -> list[str]:
    """Those that no earlier read shows at or after their event. The page shares the earlier reads of the rest."""
    events = page.events
    # Two reads of one record are never in flight together, so they are applied in the order made.
    stale = [latest[key] for key in events.keys() & latest.keys() if not latest[key].covers(events[key][0])]
    await signal.until(lambda: all(call.answer for call in stale))
    wanted = []
    for key, (at, change) in events.items():
        if change.kind == "deleted":
            continue
        if key in latest:
            if latest[key].covers(at):
                page.reads[key] = latest[key]
                continue
        elif key in noted and noted[key].before >= at and change.kind in REVISING:
            continue
        wanted.append(key)
    return wanted


def early_by_seconds(page: Page, due: Due) -> float:
    """If our clock runs ahead of the server's, how long to wait before asking about expiry again."""
    for key, expiry in due.expired.items():
        answer = page.reads[key].answer if key in page.reads else None
        record = answer.records[key] if answer else None
        if answer and record and (record.sources or record.valid_until_millis == expiry):
            return min(max(1, (expiry - answer.evaluated_at_millis) / 1000), CLOCK_SECONDS)
    return 0
