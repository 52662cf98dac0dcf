"""What has happened to a stream: its earlier witnesses, its halts, and the rows that repairs displaced."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from consumer.model import Witness
from consumer.store.database import Sql
from consumer.store.streams import as_json

TRAIL_DENSITY = 64
EXPORT_ROWS = 200
PRUNE_ROWS = 2000


class Entry(NamedTuple):
    at_millis: int
    kind: str  # halted, resumed or reconciled
    detail: dict[str, Any]
    id: int
    position: int  # the log's last at that time


class Displaced(NamedTuple):
    record_id: str
    epoch: int
    at_millis: int
    action: str  # what reconciling did: added, changed or removed
    record: str | None  # the row as it was before


class Mark(NamedTuple):
    """How far the displaced rows go. An id alone would not do: SQLite gives a deleted row's to the next."""

    id: int
    epoch: int
    at_millis: int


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


def displace(
    sql: Sql, stream_id: int, epoch: int, at_millis: int, *, puts: Sequence[str], removals: Sequence[str]
) -> None:
    """Copies the rows that these ids have now, and notes each put that has none."""
    columns = ("stream_id", "record_id", "epoch", "at_millis", "action", "record", "evidence")
    held = "FROM witness_records WHERE stream_id = ? AND record_id = ANY(?)"
    for action, ids in (("changed", puts), ("removed", removals)):
        sql.run(
            f"""INSERT INTO witness_displaced ({", ".join(columns)})
            SELECT stream_id, record_id, ?, ?, ?, record, evidence {held}""",
            [epoch, at_millis, action, stream_id, list(ids)],
        )
    changed = {row[0] for row in sql.rows(f"SELECT record_id {held}", [stream_id, list(puts)])}
    marks = "SELECT record_id, evidence FROM witness_marks WHERE stream_id = ? AND record_id = ANY(?)"
    marked = dict(sql.rows(marks, [stream_id, list(puts)]))
    added = [(stream_id, key, epoch, at_millis, "added", None, marked.get(key)) for key in puts if key not in changed]
    sql.insert("witness_displaced", columns, added)


def displaced_counts(sql: Sql, stream_id: int) -> dict[str, int]:
    query = "SELECT action, count(*) FROM witness_displaced WHERE stream_id = ? GROUP BY action"
    return {"added": 0, "changed": 0, "removed": 0} | dict(sql.rows(query, [stream_id]))


def mark(sql: Sql, stream_id: int) -> Mark:
    query = "SELECT max(id), max(epoch), max(at_millis) FROM witness_displaced WHERE stream_id = ?"
    return Mark(*(latest or 0 for latest in sql.rows(query, [stream_id])[0]))


def displaced(sql: Sql, stream_id: int) -> Iterator[Displaced]:
    after = 0
    while found := sql.rows(
        f"""SELECT id, record_id, epoch, at_millis, action, record FROM witness_displaced
        WHERE stream_id = ? AND id > ? ORDER BY id LIMIT {EXPORT_ROWS}""",
        [stream_id, after],
    ):
        yield from (Displaced(*row[1:]) for row in found)
        after = found[-1][0]


def prune(sql: Sql, stream_id: int, through: Mark) -> int:
    """Deletes some of the rows that were there at the mark, and returns how many."""
    return sql.run(
        f"""DELETE FROM witness_displaced WHERE id IN (SELECT id FROM witness_displaced
        WHERE stream_id = ? AND id <= ? AND epoch <= ? AND at_millis <= ? LIMIT {PRUNE_ROWS})""",
        [stream_id, *through],
    )
