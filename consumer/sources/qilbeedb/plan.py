"""Decides which records need a read, and when to read for expiry again."""

from collections.abc import Mapping

from consumer.base.runtime import Condition
from consumer.ports import Due, Follower
from consumer.sources.qilbeedb.reads import Call, Page
from consumer.sources.qilbeedb.settle import REVISING
from consumer.sources.qilbeedb.unsettled import from_notes

CLOCK_SECONDS = 60  # the longest wait that rests on a wall clock, ours or the server's


async def ids_to_read(page: Page, latest: Mapping[str, Call], follower: Follower, signal: Condition) -> list[str]:
    """Those that no earlier read shows at or after their event. The page shares the earlier reads of the rest."""
    events = page.events
    shown: set[str] = set()
    if ids := [key for key, (_, change) in events.items() if change.kind in REVISING and key not in latest]:
        notes = await follower.look(lambda mirror: from_notes(mirror.notes(ids)))
        shown = {key for key, note in notes.items() if note.before >= events[key][0]}
    # Two reads of one record are never in flight together, so they are applied in the order made.
    stale = [latest[key] for key in events.keys() & latest.keys() if not latest[key].covers(events[key][0])]
    await signal.until(lambda: all(call.answer for call in stale))
    wanted = []
    for key, (at, change) in events.items():
        call = latest.get(key)
        if change.kind == "deleted" or (key in shown and not call):
            continue
        if call and call.covers(at):
            page.reads[key] = call
        else:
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
