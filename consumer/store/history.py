"""What has happened to a stream: its earlier witnesses, its halts and its repairs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from consumer.model import Witness
from consumer.store.database import Sql
from consumer.store.streams import as_json

TRAIL_DENSITY = 64


class Entry(NamedTuple):
    at_millis: int
    kind: str  # halted, resumed or reconciled
    detail: dict[str, Any]
    id: int
    position: int  # the log's last at that time


def extend_trail(sql: Sql, stream_id: int, step: int, witness: Witness, at_millis: int) -> None:
    """Keeps the last 64 steps, every second one of the 64 before, every fourth of 128 more, and so on."""
    sql.run("INSERT INTO witness_trail VALUES (?, ?, ?, ?)", [stream_id, step, at_millis, witness])
    thinned = step - TRAIL_DENSITY * (step & -step)
    if thinned > 1:
        sql.run("DELETE FROM witness_trail WHERE stream_id = ? AND step = ?", [stream_id, thinned])


def trail(sql: Sql, stream_id: int) -> list[tuple[int, Witness]]:
    """Earlier witnesses with their times, the oldest first."""
    found = sql.rows("SELECT at_millis, witness FROM witness_trail WHERE stream_id = ? ORDER BY step", [stream_id])
    return [(at_millis, witness) for at_millis, witness in found]


def record(sql: Sql, stream_id: int, kind: str, detail: Mapping[str, Any], at_millis: int, position: int) -> None:
    columns = ("stream_id", "at_millis", "kind", "detail", "position")
    sql.insert("witness_history", columns, [(stream_id, at_millis, kind, as_json(detail), position)])


def entries(sql: Sql, stream_id: int, after: int = 0) -> list[Entry]:
    query = "SELECT at_millis, kind, detail, id, position FROM witness_history WHERE stream_id = ? AND id > ?"
    found = sql.rows(f"{query} ORDER BY id", [stream_id, after])
    return [Entry(at_millis, kind, msgspec.json.decode(detail), *rest) for at_millis, kind, detail, *rest in found]
