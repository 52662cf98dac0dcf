"""The messages that wait for each webhook, in a queue for each stream.

Whoever holds the stream's row appends messages and keeps the queue's running totals. The courier only
changes messages, so neither waits for the other, and a depth is the totals less those at the first message.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from consumer.store.database import Lock, Sql

RECORDS = "records.changed"
ONE_QUEUE = "stream_id = ? AND webhook = ?"
ONE_MESSAGE = f"{ONE_QUEUE} AND urgent = ? AND sequence = ?"
COLUMNS = (
    *("stream_id", "webhook", "urgent", "sequence", "type", "epoch", "at_millis", "messages_before"),
    *("records_before", "size", "attempts", "due_millis", "put_ids", "body"),
)


class Draft(NamedTuple):
    """A message. `put_ids` lists its puts as JSON, so that merging need not parse the records."""

    sequence: int
    type: str
    epoch: int
    body: str
    records: int = 0
    put_ids: str = "[]"


class Head(NamedTuple):
    """The first urgent message of a queue, or the first of its others."""

    urgent: int
    sequence: int
    type: str
    at_millis: int
    attempts: int
    due_millis: int
    error: str | None


class Backlog(NamedTuple):
    """A queue that is not empty."""

    stream: str
    stream_id: int
    webhook: str
    lock: Lock
    halted: str | None
    messages: int
    records: int
    oldest_millis: int
    head: Head  # the next to go

    @property
    def key(self) -> tuple[int, str]:
        return self.stream_id, self.webhook

    @property
    def head_key(self) -> tuple[int, str, int, int]:
        return *self.key, self.head.urgent, self.head.sequence

    @property
    def held(self) -> bool:
        """A halt holds records, and so whatever must follow them, but no notice by itself."""
        return bool(self.halted) and self.head.type == RECORDS


class Tail:
    """The end of a queue, in a transaction that holds its stream's row."""

    def __init__(self, sql: Sql, stream_id: int, webhook: str, now_millis: int) -> None:
        self._sql, self._key, self._now_millis = sql, (stream_id, webhook), now_millis
        query = f"SELECT sequence, messages, records FROM witness_queues WHERE {ONE_QUEUE}"
        if not (found := sql.rows(query, self._key)):
            columns = ("stream_id", "webhook", "lease", "sequence", "messages", "records")
            sql.insert("witness_queues", columns, [(*self._key, 0, 0, 0, 0)])
        self._sequence: int
        self._sequence, self._messages, self._records = found[0] if found else (0, 0, 0)

    def next_sequence(self) -> int:
        """A destination that was restored or lost has forgotten its numbers, but the clock has moved on."""
        self._sequence = max(self._sequence + 1, self._now_millis * 1000)
        return self._sequence

    def append(self, drafts: Iterable[Draft], *, urgent: bool = False) -> None:
        for draft in drafts:
            place = (*self._key, int(urgent), draft.sequence, draft.type, draft.epoch, self._now_millis)
            row = (*place, self._messages, self._records, byte_size(draft.body), 0, 0, draft.put_ids, draft.body)
            self._sql.insert("witness_outbox", COLUMNS, [row])
            self._messages += not urgent
            self._records += draft.records
        self._sql.run(
            f"UPDATE witness_queues SET sequence = ?, messages = ?, records = ? WHERE {ONE_QUEUE}",
            [self._sequence, self._messages, self._records, *self._key],
        )


def byte_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def records_waiting(sql: Sql, stream_id: int, webhook: str) -> int:
    found = sql.rows(
        f"""SELECT records - (SELECT records_before FROM witness_outbox WHERE {ONE_QUEUE} AND urgent = 0
        ORDER BY sequence LIMIT 1) FROM witness_queues WHERE {ONE_QUEUE}""",
        [stream_id, webhook] * 2,
    )
    return int(found[0][0] or 0) if found else 0


def backlogs(sql: Sql, streams: Collection[str] | None = None) -> list[Backlog]:
    """Of these streams, or of all. It costs a few index probes for each queue, however long that is."""
    if sql.rows("SELECT min(stream_id) FROM witness_outbox") == [(None,)]:
        return []
    chosen = "" if streams is None else "AND s.name = ANY(?)"
    heads = f"{heads_query(urgent=0)} {chosen} UNION ALL {heads_query(urgent=1)} {chosen}"
    found: dict[tuple[str, str], Backlog] = {}
    for row in sql.rows(heads, [] if streams is None else [sorted(streams)] * 2):
        stream, stream_id, webhook, number, lease, halted, messages, records = row[:8]
        head = Head(*row[8:])
        part = Backlog(
            stream, stream_id, webhook, Lock(-number, lease), halted, messages, records, head.at_millis, head
        )
        other = found.get((stream, webhook))
        found[stream, webhook] = together(part, other) if other else part
    return [found[key] for key in sorted(found)]


def heads_query(urgent: int) -> str:
    """A subquery for each column. Given a join, PostgreSQL may walk the whole of a queue that has grown quickly."""
    mine = f"FROM witness_outbox WHERE stream_id = q.stream_id AND webhook = q.webhook AND urgent = {urgent}"

    def first(column: str) -> str:
        return f"(SELECT {column} {mine} ORDER BY sequence LIMIT 1)"

    messages = f"(SELECT count(*) {mine})" if urgent else f"q.messages - {first('messages_before')}"
    records = "0" if urgent else f"q.records - {first('records_before')}"
    return f"""SELECT s.name, q.stream_id, q.webhook, q.id, q.lease, s.halted, {messages}, {records},
        {", ".join(map(first, Head._fields))} FROM witness_streams s JOIN witness_queues q ON q.stream_id = s.id
        WHERE {first("sequence")} IS NOT NULL"""


def together(one: Backlog, other: Backlog) -> Backlog:
    """An urgent notice overtakes records, but not an earlier notice that has no records before it."""
    return one._replace(
        messages=one.messages + other.messages,
        records=one.records + other.records,
        oldest_millis=min(one.oldest_millis, other.oldest_millis),
        head=min(one.head, other.head, key=lambda head: (head.type == RECORDS, head.sequence)),
    )


def backlog_of(sql: Sql, stream: str, webhook: str) -> Backlog | None:
    return next((backlog for backlog in backlogs(sql, [stream]) if backlog.webhook == webhook), None)


def body_of(sql: Sql, backlog: Backlog) -> str:
    [(body,)] = sql.rows(f"SELECT body FROM witness_outbox WHERE {ONE_MESSAGE}", backlog.head_key)
    return str(body)


def remove_head(sql: Sql, backlog: Backlog) -> bool:
    return bool(sql.run(f"DELETE FROM witness_outbox WHERE {ONE_MESSAGE}", backlog.head_key))


def postpone_head(sql: Sql, backlog: Backlog, error: str, due_millis: int) -> None:
    sql.run(
        f"UPDATE witness_outbox SET attempts = attempts + 1, error = ?, due_millis = ? WHERE {ONE_MESSAGE}",
        [error, due_millis, *backlog.head_key],
    )


def make_due(sql: Sql, backlog: Backlog) -> None:
    sql.run(f"UPDATE witness_outbox SET due_millis = 0 WHERE {ONE_MESSAGE}", backlog.head_key)


def discard(sql: Sql, backlog: Backlog) -> None:
    sql.run(f"DELETE FROM witness_outbox WHERE {ONE_QUEUE}", backlog.key)


def break_lock(sql: Sql, backlog: Backlog) -> None:
    """A frozen holder keeps the old lock, and finds the new lease when it next reads the queue."""
    sql.run(
        f"UPDATE witness_queues SET lease = lease + 1 WHERE {ONE_QUEUE} AND lease = ?",
        [*backlog.key, backlog.lock.lease],
    )


def small_run(sql: Sql, backlog: Backlog, bytes_max: int, messages_max: int) -> list[Draft]:
    """The next record messages after the head, if several of one epoch fit into one."""
    later = f"FROM witness_outbox WHERE {ONE_QUEUE} AND urgent = 0 AND sequence > ?"
    start = [*backlog.key, backlog.head.sequence]
    found = sql.rows(f"SELECT type, epoch, size {later} ORDER BY sequence LIMIT 2", start)
    if fitting(found, bytes_max) < 2:
        return []
    found = sql.rows(f"SELECT type, epoch, size {later} ORDER BY sequence LIMIT ?", [*start, messages_max])
    query = f"SELECT sequence, type, epoch, body, 0, put_ids {later} ORDER BY sequence LIMIT ?"
    return [Draft(*row) for row in sql.rows(query, [*start, fitting(found, bytes_max)])]


def fitting(messages: Sequence[tuple[str, int, int]], room: int) -> int:
    for count, (kind, epoch, size) in enumerate(messages):
        room -= size
        if room < 0 or kind != RECORDS or epoch != messages[0][1]:
            return count
    return len(messages)


def replace_run(sql: Sql, backlog: Backlog, run: Sequence[Draft], merged: Draft) -> None:
    """The last row takes the merged message, with the first one's age and place in the count of records."""
    first, last = (*backlog.key, 0, run[0].sequence), (*backlog.key, 0, run[-1].sequence)
    sql.run(
        f"""UPDATE witness_outbox SET size = ?, put_ids = ?, body = ?,
        (at_millis, records_before) = (SELECT at_millis, records_before FROM witness_outbox WHERE {ONE_MESSAGE})
        WHERE {ONE_MESSAGE}""",
        [byte_size(merged.body), merged.put_ids, merged.body, *first, *last],
    )
    sql.run(f"DELETE FROM witness_outbox WHERE {ONE_QUEUE} AND urgent = ? AND sequence < ?", last)
