"""What waits for each webhook or sink, and why: for the metrics, the status page and `consumer outbox`."""

import math
from typing import Any, NamedTuple, Protocol

from consumer.base.text import timestamp
from consumer.config import Config
from consumer.delivery.plan import held
from consumer.delivery.target import RECONCILED, RECORDS
from consumer.store import cursors, history, log
from consumer.store.cursors import Cursor, Retry
from consumer.store.database import Sql


class Queue(NamedTuple):
    """What waits for one receiver from one stream. Messages are made when they are sent, so theirs is an estimate."""

    stream: str
    webhook: str
    messages: int = 0
    records: int = 0
    oldest_millis: int | None = None
    next_type: str | None = None
    error: str | None = None
    failures: int = 0  # by this process
    kind: str = "webhook"


class Filter(Protocol):
    @property
    def bytes_max(self) -> int: ...

    def takes(self, message_type: str) -> bool: ...


def queue_of(sql: Sql, cursor: Cursor, target: Filter | None) -> Queue:
    """With no target, as for a webhook that has left the config, everything counts."""
    state, point = cursor.state, cursor.state.point
    entries = history.entries(sql, cursor.stream.id, min(state.alerts, point.repairs)) if cursor.notices else []
    unsent = [it for it in entries if it.id > (point.repairs if it.kind == "reconciled" else state.alerts)]
    notices = [it for it in unsent if target is None or target.takes(f"stream.{it.kind}")]
    totals, full = log.Totals(0, 0, None), False
    if point.position is not None and (target is None or target.takes(RECORDS)):
        restart = bool(state.full_due) or any(it.detail.get("full") for it in unsent)
        totals, full = log.totals(sql, cursor.stream.id, 0 if restart else point.position), restart or bool(point.full)
    messages = min(totals.entries, math.ceil(totals.size / (target.bytes_max if target else 2**18)))
    alert = next((f"stream.{it.kind}" for it in notices if it.kind != "reconciled"), None)
    # A full epoch sends old records too, which have waited only since it was asked for.
    since = totals.oldest_millis and max(totals.oldest_millis, state.full_asked_millis)
    times = [it.at_millis for it in notices] + ([since or state.full_asked_millis] if since or full else [])
    return Queue(
        cursor.stream.name,
        cursor.name,
        messages + len(notices) or int(full),
        totals.entries,
        min(times, default=None),
        alert or (RECORDS if totals.entries else RECONCILED),
        failure_of(cursor),
    )


def retry_of(cursor: Cursor) -> Retry:
    return cursor.state.alert_retry if cursor.state.alert_retry.attempts else cursor.state.retry


def failure_of(cursor: Cursor) -> str | None:
    error = retry_of(cursor).error
    return f"{error} It refuses record {cursor.refusal.record_id}." if error and cursor.refusal else error


def described(sql: Sql, config: Config, cursor: Cursor) -> dict[str, Any] | None:
    """None if nothing waits or fails."""
    stream = cursor.stream.name
    settings = config.targets_of(stream).get(cursor.name) if stream in config.streams else None
    queue, retry, (state, reason) = queue_of(sql, cursor, settings), retry_of(cursor), why(config, cursor)
    if not (queue.messages or retry.attempts):
        return None
    return {
        "stream": stream,
        "webhook": cursor.name,
        "state": state,
        "reason": reason,
        "messages": queue.messages,
        "records": queue.records,
        "oldest_at": queue.oldest_millis and timestamp(queue.oldest_millis),
        "next_type": queue.next_type,
        "attempts": retry.attempts,
        "last_error": retry.error,
        "next_attempt_at": timestamp(retry.due_millis) if state == "retrying" and retry.due_millis else None,
        "refused_record": cursor.refusal and cursor.refusal.record_id,
        "answer": (cursor.refusal and cursor.refusal.answer) or None,
    }


def why(config: Config, cursor: Cursor) -> tuple[str, str]:
    stream, detach = cursor.stream.name, f"`consumer detach {cursor.stream.name} {cursor.name}`"
    if cursor.stream.dropped:
        return "held", f"{stream} was dropped, and its removals wait for a new load. To give them up, run {detach}."
    if stream not in config.streams or cursor.name not in config.targets_of(stream):
        return "unconfigured", f"This config does not send it {stream}. Put that back, or run {detach}."
    if not cursor.stream.progress.fits(config.stream(stream).binding):
        return "held", f"The mirror of {stream} was made for other settings. See `consumer status`."
    if not cursor.state.alert_retry.attempts and (reason := held(cursor.stream)):
        return "held", reason
    if failure := failure_of(cursor):
        return "retrying", failure
    return "ready", "Nothing is in the way: a running worker that has reached the source delivers these."


def obstacles(sql: Sql, config: Config) -> list[dict[str, Any]]:
    """The webhooks and sinks of this config's streams that need a person. It counts nothing, so it is quick."""
    found = [(it, *why(config, it)) for it in cursors.find(sql, config.streams, behind=True)]
    return [
        {
            "stream": it.stream.name,
            "webhook": it.name,
            "kind": it.kind,
            "state": state,
            "reason": reason,
        }
        for it, state, reason in found
        if state in ("retrying", "unconfigured")
    ]
