"""Implements the routes under /v2/projects/{project_id}."""

from collections.abc import Callable
from datetime import datetime, timedelta
from urllib.parse import parse_qsl

import msgspec

from ..service import Reply, Request
from .history import EPOCH, EVENTS, REFRESHES, recovery_required, refusal, timestamp
from .project import EventStream, Project

PROJECT = "/v2/projects/{project_id}"
LISTING_REACH_MILLIS = 7 * 86_400_000


def checkpoint(project: Project, _: Request) -> Reply:
    return json_reply({"cursor": project.cursor(), "as_of": timestamp(project.now_millis())})


def replay(project: Project, request: Request) -> Reply:
    query = dict(parse_qsl(request.query, keep_blank_values=True))
    limit = limit_of(query)
    if "after" not in query:
        raise refusal("invalid_request", "The parameter after is required.")
    start = position_of(project, query["after"])
    events = project.history.events[start : start + limit]
    end = start + len(events)
    items = [
        {"cursor": project.cursor(position), "event": msgspec.Raw(event.json)}
        for position, event in enumerate(events, start + 1)
    ]
    page = {
        "items": items,
        "next_cursor": project.cursor(end),
        "has_more": end < project.tip,
        "coverage": project.history.coverage,
    }
    return json_reply(page)


def stream(project: Project, request: Request) -> Reply:
    if "text/event-stream" not in request.headers.get("accept", ""):
        raise refusal("invalid_request", "This route answers only with text/event-stream.")
    cursor = request.headers.get("last-event-id")
    position = project.tip if cursor is None else position_of(project, cursor)
    headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-store"}
    return Reply(200, headers, b"", EventStream(project, request.headers["x-api-key"], position))


def listing(project: Project, request: Request) -> Reply:
    query = dict(parse_qsl(request.query, keep_blank_values=True))
    limit, now, history = limit_of(query), project.now_millis(), project.history
    since = updated_since_of(query, now)
    # The first page fixes which refreshes are listed; their states are read afresh on each page.
    index, fence, as_of = 0, len(history.refresh_ids), now
    if "cursor" in query:
        index, fence, as_of = map(int, project.cursors.read(query["cursor"], REFRESHES, str(since)).split("_"))
    items: list[dict[str, object]] = []
    while index < fence and len(items) < limit:
        refresh = history.refreshes[history.refresh_ids[index]]
        index += 1
        if refresh.updated_at >= since:
            items.append(refresh.describe())
    complete = project.listing_complete and all(item["history_available"] for item in items)
    next_cursor = project.cursors.issue(REFRESHES, f"{index}_{fence}_{as_of}", str(since))
    page = {
        "items": items,
        "next_cursor": next_cursor if index < fence else None,
        "as_of": timestamp(as_of),
        "complete": complete,
        "notice": None if complete else "history_unavailable",
    }
    return json_reply(page)


def one_refresh(project: Project, request: Request) -> Reply:
    refresh = project.history.refreshes.get(request.path.rpartition("/")[2])
    if refresh is None:
        raise refusal("not_found", "There is no such refresh.")
    return json_reply(refresh.describe())


ROUTES: dict[str, Callable[[Project, Request], Reply]] = {
    f"{PROJECT}/events/checkpoint": checkpoint,
    f"{PROJECT}/events": replay,
    f"{PROJECT}/events/stream": stream,
    f"{PROJECT}/refreshes": listing,
    f"{PROJECT}/refreshes/{{refresh_id}}": one_refresh,
}


def json_reply(document: object, status: int = 200) -> Reply:
    return Reply(status, {"content-type": "application/json"}, msgspec.json.encode(document))


def position_of(project: Project, cursor: str) -> int:
    position = int(project.cursors.read(cursor, EVENTS))
    if reason := project.why_unreachable(position):
        raise recovery_required(reason)
    return position


def limit_of(query: dict[str, str]) -> int:
    limit = query.get("limit", "50")
    if not (limit.isdecimal() and len(limit) <= 3 and 1 <= int(limit) <= 100):
        raise refusal("invalid_request", "The limit must be from 1 to 100.")
    return int(limit)


def updated_since_of(query: dict[str, str], now: int) -> float:
    try:
        since = (datetime.fromisoformat(query["updated_since"]) - EPOCH) / timedelta(milliseconds=1)
    except (KeyError, ValueError, TypeError):
        raise refusal("invalid_request", "updated_since must be a time with a zone.") from None
    if now - since > LISTING_REACH_MILLIS:
        raise refusal("invalid_request", "updated_since must be within the last seven days.")
    return since
