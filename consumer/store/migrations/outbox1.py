"""Turns format 1's streams and queued messages into positions, marks and cursors. No message is lost."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.json import decode

from consumer.store.database import POSITION_BITS, Sql
from consumer.store.streams import as_json

QUEUE = "FROM witness_outbox WHERE stream_id = ? AND webhook = ?"


class Removals(msgspec.Struct):
    removals: list[dict[str, str]] = []


class Body(msgspec.Struct):
    data: Removals


def convert(sql: Sql, records: str, last_id: int) -> None:
    """`records` is the old table, whose ids up to `last_id` become positions. Marks come after them."""
    for stream_id, progress_json, report_json in sql.rows("SELECT id, progress, report FROM witness_streams"):
        progress, head = decode(progress_json), last_id
        queues = sql.rows("SELECT webhook, sequence FROM witness_queues WHERE stream_id = ?", [stream_id])
        resent = {name for (name,) in sql.rows("SELECT target FROM witness_backfills WHERE stream_id = ?", [stream_id])}
        for name, sequence in queues:
            head = add_marks(sql, stream_id, name, head)
            add_cursor(sql, records, stream_id, name, sequence, progress.get("epoch", 1), last_id, name in resent)
        # Only a handler's name has a colon.
        handler = next((name for name in decode(report_json).get("effects", ()) if ":" in name), None)
        fill = {"position": 0, "marks_after": head} if handler in resent else None
        sql.run(
            "UPDATE witness_streams SET progress = ?, position = ?, dropped = 0, binding = ? WHERE id = ?",
            [
                as_json(progress | {"position": head, "handler": handler, "fill": fill}),
                head,
                as_json(progress.get("binding") or {}),
                stream_id,
            ],
        )
        sql.run("UPDATE witness_history SET position = ? WHERE stream_id = ?", [head, stream_id])


def messages(sql: Sql, stream_id: int, name: str, column: str) -> Iterator[tuple[int, Any]]:
    query, after = f"SELECT sequence, at_millis, {column} {QUEUE} AND urgent = 0 AND sequence > ?", 0
    while found := sql.rows(f"{query} ORDER BY sequence LIMIT 20", [stream_id, name, after]):
        yield from (row[1:] for row in found)
        after = found[-1][0]


def add_marks(sql: Sql, stream_id: int, name: str, head: int) -> int:
    """Returns the last position taken. A webhook that has had these removals gets them again, which is harmless."""
    for at_millis, body in messages(sql, stream_id, name, "body"):
        for removal in decode(body, type=Body).data.removals:
            head += sql.run(
                """INSERT INTO witness_marks (id, stream_id, record_id, reason, applied_at_millis)
                VALUES (?, ?, ?, ?, ?) ON CONFLICT (stream_id, record_id) DO NOTHING""",
                [
                    (stream_id << POSITION_BITS) + head + 1,
                    stream_id,
                    removal["record_id"],
                    removal["reason"],
                    at_millis,
                ],
            )
    return head


def add_cursor(
    sql: Sql, records: str, stream_id: int, name: str, sequence: int, epoch: int, position: int, resend: bool
) -> None:
    """It stands before the oldest row that a waiting message names, and before each notice that waits."""
    first_put = f"SELECT min(id + 0) FROM {records} WHERE stream_id = ? AND record_id = ANY(?)"
    for _, ids in messages(sql, stream_id, name, "put_ids"):
        [(oldest,)] = sql.rows(first_put, [stream_id, decode(ids)])
        position = position if oldest is None else min(position, oldest - 1)

    def delivered(comparison: str) -> int:
        [(entry,)] = sql.rows(
            f"""SELECT coalesce(max(id), 0) FROM witness_history WHERE stream_id = ? AND at_millis < coalesce(
            (SELECT min(at_millis) {QUEUE} AND type LIKE 'stream.%' AND type {comparison} 'stream.reconciled'), ?)""",
            [stream_id, stream_id, name, 2**62],
        )
        return int(entry)

    alerts, repairs = delivered("<>"), delivered("=")
    point = {"position": position, "sequence": sequence, "epoch": epoch, "repairs": repairs}
    state = {"point": point, "highest": sequence, "alerts": alerts, "full_due": "backfill" if resend else None}
    sql.insert(
        "witness_cursors",
        ("stream_id", "name", "lease", "version", "position", "alerts", "repairs", "in_full", "state"),
        [(stream_id, name, 0, 0, position, alerts, repairs, int(resend), as_json(state))],
    )
