"""Reports what waits for each webhook and sink, and why, for `status` and `outbox`."""

import math
import shlex
from typing import Any, NamedTuple

from consumer.config import Config
from consumer.delivery.plan import RECONCILED, RECORDS, hold_reason, unsent_notices
from consumer.store import cursors, log
from consumer.store.cursors import Cursor, Retry
from consumer.store.database import Sql
from consumer.text import timestamp

MESSAGE_BYTES = 2**18  # The size of a message that we assume for a webhook that has left the config.


class Queue(NamedTuple):
    """What waits for one webhook or sink from one stream.

    `messages` is an estimate, because messages are made only as they are sent.
    """

    stream: str
    webhook: str  # the name of the webhook or of the sink
    kind: str  # webhook or sink
    state: str  # ready, held, retrying or unconfigured
    reason: str  # why it is in that state
    advice: str | None = None  # what to do about that, if it is not the usual
    messages: int = 0
    records: int = 0
    oldest_millis: int | None = None
    next_type: str | None = None
    retry: Retry = Retry()
    refusal: cursors.Refusal | None = None
    skipped: tuple[str, ...] = ()  # the records that it is sent as removals

    @property
    def failing(self) -> bool:
        return self.state in ("retrying", "unconfigured")

    def waited(self, now: float) -> float:
        """Returns how many seconds its oldest message has waited."""
        return max(0, now - self.oldest_millis / 1000) if self.oldest_millis else 0

    def as_json(self) -> dict[str, Any]:
        retry, refusal = self.retry, self.refusal
        return {
            **{key: getattr(self, key) for key in ("stream", "webhook", "kind", "state", "reason")},
            "next": self.advice,
            "messages": self.messages,
            "records": self.records,
            "oldest_at": self.oldest_millis and timestamp(self.oldest_millis),
            "next_type": self.next_type,
            "attempts": retry.attempts,
            "last_error": retry.error,
            "next_attempt_at": timestamp(retry.due_millis) if self.state == "retrying" and retry.due_millis else None,
            "refused_record": refusal and refusal.record_id,
            "answer": (refusal and refusal.answer) or None,
            "skipped": list(self.skipped),
        }


def queues_of(sql: Sql, config: Config) -> list[Queue]:
    """Returns the queues of this config's streams that hold something, or that fail."""
    found = (queue_of(sql, config, cursor) for cursor in cursors.find(sql, config.streams, behind=True))
    return [queue for queue in found if queue]


def queue_of(sql: Sql, config: Config, cursor: Cursor) -> Queue | None:
    """Returns what waits for a cursor, or None if nothing waits or fails.

    For a webhook that has left the config, every type of message is counted.
    """
    stream = cursor.stream.name
    target = config.targets_of(stream).get(cursor.name) if stream in config.streams else None
    state, point = cursor.state, cursor.state.point
    unsent = unsent_notices(sql, cursor)
    notices = [it for it in unsent if target is None or target.takes(f"stream.{it.kind}")]
    totals, full = log.Totals(0, 0, None), False
    if point.position is not None and (target is None or target.takes(RECORDS)):
        restart = bool(state.full_due) or any(it.detail.get("full") for it in unsent)
        full = restart or bool(point.full)
        marks_after = log.END if restart else point.full.marks_after if point.full else 0
        totals = log.totals(sql, cursor.stream.id, 0 if restart else point.position, marks_after)
    messages = min(totals.entries, math.ceil(totals.size / (target.bytes_max if target else MESSAGE_BYTES)))
    alert = next((f"stream.{it.kind}" for it in notices if it.kind != "reconciled"), None)
    # A full epoch sends old records too, which have waited only since it was asked for.
    since = totals.oldest_millis and max(totals.oldest_millis, state.full_asked_millis)
    times = [it.at_millis for it in notices] + ([since or state.full_asked_millis] if since or full else [])
    messages = messages + len(notices) or int(full)
    if not (messages or failure_of(cursor) or state.skipped):
        return None
    return Queue(
        stream,
        cursor.name,
        cursor.kind,
        *condition_of(config, cursor),
        messages,
        totals.entries,
        min(times, default=None),
        alert or (RECORDS if totals.entries else RECONCILED),
        retry_of(cursor),
        cursor.refusal,
        tuple(state.skipped),
    )


def retry_of(cursor: Cursor) -> Retry:
    """Returns the backoff to report. That of an alert comes first, since alerts are sent first."""
    return cursor.state.alert_retry if cursor.state.alert_retry.attempts else cursor.state.retry


def failure_of(cursor: Cursor) -> str | None:
    """Returns why the target is failing, or None if it is not."""
    error = retry_of(cursor).error or cursor.state.evicted
    return f"{error} It refuses record {cursor.refusal.record_id}." if error and cursor.refusal else error


def condition_of(config: Config, cursor: Cursor) -> tuple[str, str, str | None]:
    """Returns a queue's state, the reason for it, and any advice of its own."""
    stream, detach = cursor.stream.name, f"`consumer detach {cursor.stream.name} {cursor.name}`"
    if cursor.stream.dropped:
        return "held", f"{stream} was dropped, and its removals wait for a new load.", f"to give them up, run {detach}"
    if stream not in config.streams or cursor.name not in config.targets_of(stream):
        return "unconfigured", f"This config does not send it {stream}.", f"put that back, or run {detach}"
    if not cursor.stream.progress.fits(config.stream(stream).binding):
        return "held", f"The mirror of {stream} was made for other settings.", "run `consumer status`"
    if not cursor.state.alert_retry.attempts and (reason := hold_reason(cursor.stream)):
        return "held", reason, None
    if failure := failure_of(cursor):
        return "retrying", failure, advice_for_failure(cursor)
    return "ready", "Nothing is in the way: a running worker that has reached the source delivers these.", None


def advice_for_failure(cursor: Cursor) -> str | None:
    """Returns the next step for a refused record or an eviction, or None for any other failure."""
    stream, name = cursor.stream.name, cursor.name
    if cursor.refusal:
        skip = f"consumer outbox skip {name} --stream {stream} --record {shlex.quote(cursor.refusal.record_id)}"
        return f"mend it, or change that record at the source. To go on without the record, run `{skip}`"
    if not retry_of(cursor).error:  # Redis has evicted records.
        return (
            "raise its maxmemory, or set its maxmemory-policy to noeviction, and it is refilled. To refill it with no "
            f"more room, run `consumer backfill {stream} --to {name}`"
        )
    return None
