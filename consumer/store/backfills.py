"""How far each backfill has come."""

from typing import NamedTuple

from consumer.store.database import Sql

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
