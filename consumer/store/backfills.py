"""How far each backfill has come, and the records that it sends next."""

from typing import NamedTuple

from consumer.store import schema
from consumer.store.database import Sql
from consumer.store.records import RANGE_BYTES

ROWS = 100
ONE = "stream_id = ? AND target = ?"


class Mark(NamedTuple):
    last_id: str
    records: int


def mark_of(sql: Sql, stream_id: int, target: str) -> Mark | None:
    found = sql.rows(f"SELECT last_id, records FROM witness_backfills WHERE {ONE}", [stream_id, target])
    return Mark(*found[0]) if found else None


def set_mark(sql: Sql, stream_id: int, target: str, mark: Mark | None) -> None:
    sql.run(f"DELETE FROM witness_backfills WHERE {ONE}", [stream_id, target])
    if mark:
        sql.insert("witness_backfills", ("stream_id", "target", *Mark._fields), [(stream_id, target, *mark)])


def shown(sql: Sql, stream_id: int, after: str, limit: int, now_millis: int) -> dict[str, str]:
    """The next texts that the views show, in id order, bounded in number and in size."""
    texts: dict[str, str] = {}
    size = 0
    while len(texts) < limit and size < RANGE_BYTES:
        found = sql.rows(
            f"""SELECT r.record_id, r.record FROM witness_records r JOIN witness_streams s ON s.id = r.stream_id
            WHERE r.stream_id = ? AND r.record_id > ? AND {schema.visible("?")} ORDER BY r.record_id LIMIT ?""",
            [stream_id, after, now_millis, min(ROWS, limit - len(texts))],
        )
        if not found:
            break
        texts.update(found)
        after, size = found[-1][0], size + sum(len(text) for _, text in found)
    return texts
