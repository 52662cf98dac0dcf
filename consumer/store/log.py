"""Reads a stream's rows and removal marks as a log, which holds only the latest entry of each record.

Marks are never pruned, because nothing tells us how far behind a reader of the log is.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from consumer.model import RemovalReason
from consumer.store.database import POSITION, POSITION_BITS, Sql
from consumer.store.streams import StreamRow
from consumer.store.views import CURRENT_MARK
from consumer.text import timestamp

END = 2**POSITION_BITS - 1
MARK_BYTES = 48  # the size of a removal in a message, not counting its id
POSITIONS_FROM_MILLIS = 1_735_689_600_000  # 2025
POSITIONS_PER_MILLI = 100
FLOOR_MAX = END - 2**42


class Entry(NamedTuple):
    """Describes one put or removal, without the record itself."""

    position: int
    record_id: str
    size: int  # in bytes, in a message
    applied_at_millis: int
    expires_at_millis: int | None
    reason: RemovalReason | None  # None for a put


class Totals(NamedTuple):
    """Sums up the entries that a reader of the log has yet to read."""

    entries: int
    size: int  # estimated from the first ones
    oldest_millis: int | None


def key_of(stream_id: int, position: int) -> int:
    """Returns the id of the row or mark at this position."""
    return (stream_id << POSITION_BITS) + position


def floor_at(source_millis: int) -> int:
    """Returns the lowest position for a write at this time, so that a restored or rebuilt mirror reuses none."""
    return min(FLOOR_MAX, (source_millis - POSITIONS_FROM_MILLIS) * POSITIONS_PER_MILLI)


def removal_times(sql: Sql, stream_id: int, ids: list[str]) -> dict[str, int]:
    """Returns the source's time at which each of these records was last removed, which its mark's position gives."""
    query = "SELECT record_id, id FROM witness_marks WHERE stream_id = ? AND record_id = ANY(?)"
    found = sql.rows(query, [stream_id, ids])
    return {record_id: POSITIONS_FROM_MILLIS + (key & END) // POSITIONS_PER_MILLI for record_id, key in found}


def entries(
    sql: Sql, stream_id: int, after: int, count_max: int, bytes_max: int, marks_after: int = 0, first: int = 16
) -> tuple[list[Entry], bool]:
    """Returns the next entries, up to the one that reaches either bound, and whether they are all that there are.

    It reads `first` entries, and judges from their size how many more to read.
    """
    found: list[Entry] = []
    size, wanted = 0, min(count_max, first)
    while True:
        more = page(sql, stream_id, found[-1].position if found else after, wanted, marks_after)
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


def page(sql: Sql, stream_id: int, after: int, limit: int, marks_after: int = 0) -> list[Entry]:
    """Returns the entries after a position, leaving out the removals up to the position `marks_after`."""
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
        [key_of(stream_id, max(after, marks_after)), bounds[1], limit],
    )
    return sorted(puts + marks)[:limit] if marks else puts


def many_rows(sql: Sql, query: str, params: Sequence[Any]) -> list[Entry]:
    """Runs a query for entries. SQLite sends them as one JSON value, which is quicker than row by row."""
    if not sql.dialect.all_rows:
        return [Entry(*row) for row in sql.rows(query, params)]
    [(found,)] = sql.rows(f"SELECT {sql.dialect.all_rows.format(columns='a, b, c, d, e, f')} FROM ({query})", params)
    return msgspec.json.decode(found, type=list[Entry])


def texts(sql: Sql, stream_id: int, found: Sequence[Entry]) -> list[str]:
    """Returns the JSON of the puts among these consecutive entries, in order."""
    if not found:
        return []
    bounds = [key_of(stream_id, found[0].position), key_of(stream_id, found[-1].position)]
    rows = sql.rows("SELECT record FROM witness_records WHERE id >= ? AND id <= ? ORDER BY id", bounds)
    return [text for (text,) in rows]


def count(sql: Sql, stream_id: int, after: int, *, marks: bool = True, marks_after: int = 0) -> int:
    """Returns the number of entries after a position, leaving out the removals up to the position `marks_after`."""
    later = f"m WHERE stream_id = ? AND {POSITION.format(id='id')} > ?"
    starts = {f"witness_records {later}": after}
    if marks:
        starts[f"witness_marks {later} AND {CURRENT_MARK}"] = max(after, marks_after)
    return sum(sql.rows(f"SELECT count(*) FROM {table}", [stream_id, start])[0][0] for table, start in starts.items())


def totals(sql: Sql, stream_id: int, after: int, marks_after: int = 0) -> Totals:
    if not (first := page(sql, stream_id, after, 50, marks_after)):
        return Totals(0, 0, None)
    total = count(sql, stream_id, after, marks_after=marks_after)
    return Totals(total, total * sum(entry.size for entry in first) // len(first), first[0].applied_at_millis)


class Applied(Struct, frozen=True):
    """Describes a record's latest put or removal. Only a removal has a `reason`."""

    stream: str
    position: int
    record_id: str
    action: Literal["put", "removal"]
    applied_at: str
    reason: RemovalReason | None


def after(sql: Sql, stream: StreamRow, position: int, limit: int) -> list[Applied]:
    """Returns the next entries after a position, in the form that users get."""
    return [
        Applied(
            stream.name,
            it.position,
            it.record_id,
            "removal" if it.reason else "put",
            timestamp(it.applied_at_millis),
            it.reason,
        )
        for it in page(sql, stream.id, max(0, min(position, END)), limit)
    ]


def is_known(sql: Sql, stream_id: int, end: int, position: int) -> bool:
    """Returns True if a position comes from the stream's present log, which has reached `end`.

    A position from before the mirror was restored, rebuilt or dropped does not. Removals since then may have no mark.
    """
    query = "SELECT 1 FROM witness_skips WHERE stream_id = ? AND lowest <= ? AND highest >= ?"
    return position <= 0 or (position <= end and not sql.rows(query, [stream_id, position, position]))
