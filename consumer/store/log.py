"""A stream's rows and removal marks, read as a log. Only a record's latest entry exists.

Marks are never pruned: nothing tells us how far behind a reader of the log is.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from consumer.model import RemovalReason
from consumer.store.database import POSITION, POSITION_BITS, Sql
from consumer.store.views import CURRENT_MARK

END = 2**POSITION_BITS - 1
MARK_BYTES = 48  # a removal in a message, besides its id
POSITIONS_FROM_MILLIS = 1_735_689_600_000  # 2025
POSITIONS_PER_MILLI = 100
FLOOR_MAX = END - 2**42


class Entry(NamedTuple):
    position: int
    record_id: str
    size: int  # in bytes, in a message
    applied_at_millis: int
    expires_at_millis: int | None
    reason: RemovalReason | None  # None for a put


class Totals(NamedTuple):
    entries: int
    size: int  # estimated from the first ones
    oldest_millis: int | None


def key_of(stream_id: int, position: int) -> int:
    return (stream_id << POSITION_BITS) + position


def floor_at(source_millis: int) -> int:
    """The least position for a write at this time. A mirror that was restored or rebuilt thus reuses none."""
    return min(FLOOR_MAX, (source_millis - POSITIONS_FROM_MILLIS) * POSITIONS_PER_MILLI)


def entries(sql: Sql, stream_id: int, after: int, count_max: int, bytes_max: int) -> tuple[list[Entry], bool]:
    """The next entries, up to the one that reaches either bound, and whether they are all that there are."""
    found: list[Entry] = []
    size, wanted = 0, min(count_max, 16)
    while True:
        more = page(sql, stream_id, found[-1].position if found else after, wanted)
        for entry in more:
            if size >= bytes_max:
                return found, False
            found.append(entry)
            size += entry.size
        if len(more) < wanted:
            return found, True
        if size >= bytes_max or len(found) >= count_max:
            return found, False
        wanted = min(count_max - len(found), 16 * len(found), (bytes_max - size) * len(found) // size + 1)


def page(sql: Sql, stream_id: int, after: int, limit: int) -> list[Entry]:
    position, size = POSITION.format(id="id"), sql.dialect.byte_size.format(text="record")
    rest = "m WHERE id > ? AND id <= ? {} ORDER BY id LIMIT ?"
    bounds = [key_of(stream_id, after), key_of(stream_id, END)]
    columns = f"{position} AS a, record_id AS b, {{}} AS c, applied_at_millis AS d, {{}} AS e, {{}} AS f"
    puts = many_rows(
        sql,
        f"SELECT {columns.format(f'{size} + 1', 'expires_at_millis', 'NULL')} FROM witness_records {rest.format('')}",
        [*bounds, limit],
    )
    if len(puts) == limit:
        bounds[1] = key_of(stream_id, puts[-1].position)
    marks = many_rows(
        sql,
        f"""SELECT {columns.format(f"length(record_id) + {MARK_BYTES}", "NULL", "reason")}
        FROM witness_marks {rest.format(f"AND {CURRENT_MARK}")}""",
        [*bounds, limit],
    )
    return sorted(puts + marks)[:limit] if marks else puts


def many_rows(sql: Sql, query: str, params: Sequence[Any]) -> list[Entry]:
    if not sql.dialect.all_rows:
        return [Entry(*row) for row in sql.rows(query, params)]
    [(found,)] = sql.rows(f"SELECT {sql.dialect.all_rows.format(columns='a, b, c, d, e, f')} FROM ({query})", params)
    return msgspec.json.decode(found, type=list[Entry])


def texts(sql: Sql, stream_id: int, found: Sequence[Entry]) -> list[str]:
    """The JSON of the puts among these consecutive entries, in order."""
    if not found:
        return []
    bounds = [key_of(stream_id, found[0].position), key_of(stream_id, found[-1].position)]
    return sql.texts("SELECT record FROM witness_records WHERE id >= ? AND id <= ? ORDER BY id", bounds)


def count(sql: Sql, stream_id: int, after: int, *, marks: bool = True) -> int:
    later = f"m WHERE stream_id = ? AND {POSITION.format(id='id')} > ?"
    tables = [f"witness_records {later}", *([f"witness_marks {later} AND {CURRENT_MARK}"] if marks else [])]
    return sum(sql.rows(f"SELECT count(*) FROM {table}", [stream_id, after])[0][0] for table in tables)


def totals(sql: Sql, stream_id: int, after: int) -> Totals:
    if not (first := page(sql, stream_id, after, 50)):
        return Totals(0, 0, None)
    total = count(sql, stream_id, after)
    return Totals(total, total * sum(entry.size for entry in first) // len(first), first[0].applied_at_millis)
