"""The routes of the change feed."""

from typing import Any

from msgspec import Raw

from .errors import require
from .journal import Journal
from .state import Call
from .wire import ChangesQuery, ChangesRequest, Scoped

INACTIVE = {"active": False, "complete": True, "baseline": None, "high_watermark": None}


def changes(call: Call, request: ChangesRequest) -> bytes:
    journal = checked_journal(call, request.query)
    if journal is None:
        return call.answer(2, page=INACTIVE | {"changes": [], "next_cursor": None})
    start, end, page = window(journal, request.query)
    page["changes"] = Raw(b"[%b]" % b",".join(journal.entries(start, end)))
    page["next_cursor"] = Raw(journal.cursor(end))
    return call.answer(2, page=page)


def audit(call: Call, request: ChangesRequest) -> bytes:
    journal = checked_journal(call, request.query)
    if journal is None:
        nothing = {"links_checked": 0, "checked_after": None, "checked_through": None}
        return call.answer(2, audit=INACTIVE | nothing)
    start, end, report = window(journal, request.query)
    report["links_checked"] = end - start
    report["checked_after"] = Raw(journal.cursor(start))
    report["checked_through"] = Raw(journal.cursor(end))
    return call.answer(2, audit=report)


def activate(call: Call, _: Scoped) -> bytes:
    return call.answer(2, baseline=Raw(call.store.activate().baseline_cursor))


def checked_journal(call: Call, query: ChangesQuery) -> Journal | None:
    journal = call.store.journal
    cursors = [cursor for cursor in (query.after, query.through) if cursor]
    require(1 <= query.limit <= 256)
    for cursor in cursors:
        cursor.check()
    require(all(journal and journal.holds(cursor) for cursor in cursors), "journal_history_conflict")
    return journal


def window(journal: Journal, query: ChangesQuery) -> tuple[int, int, dict[str, Any]]:
    """Where a page starts (exclusive) and ends, and the members that a page and an audit share."""
    start = query.after.sequence if query.after else journal.baseline
    fence = query.through.sequence if query.through else journal.tip
    require(start <= fence)
    end = min(start + query.limit, fence)
    shared = {
        "active": True,
        "complete": end == fence,
        "baseline": Raw(journal.baseline_cursor),
        "high_watermark": Raw(journal.cursor(fence)),
    }
    return start, end, shared
