"""Reading the records that the views show, by id or in id order."""

from collections import defaultdict
from typing import Any

from msgspec.json import decode

from consumer.model import Record
from consumer.store import schema
from consumer.store.database import Sql, storable
from consumer.store.records import RANGE_BYTES

TEXTS_AT_ONCE = 100
SHOWN = f"s.id = ? AND r.stream_id = s.id AND {schema.visible('?')}"


def in_order(sql: Sql, stream_id: int, now_millis: int, comparison: str, record_id: str, limit: int) -> list[Record]:
    """`comparison` is "=" or ">"."""
    found = _rows(sql, "r.id", stream_id, now_millis, comparison, record_id, limit)
    return records(sql, stream_id, [key for (key,) in found])


def texts(sql: Sql, stream_id: int, after: str, limit: int, now_millis: int) -> dict[str, str]:
    """The next records' JSON by id, bounded in number and in size."""
    texts: dict[str, str] = {}
    size = 0
    while (wanted := min(TEXTS_AT_ONCE, limit - len(texts))) and size < RANGE_BYTES:
        if not (found := _rows(sql, "r.record_id, r.record", stream_id, now_millis, ">", after, wanted)):
            break
        texts.update(found)
        after, size = found[-1][0], size + sum(len(text) for _, text in found)
    return texts


def records(sql: Sql, stream_id: int, keys: list[int]) -> list[Record]:
    """The rows with these keys, in that order."""
    rows = sql.rows(
        """SELECT id, record_id, coalesce(revision, 0), record, kind, text, more_text, tags, created_at_millis,
        modified_at_millis, event_time_millis, valid_until_millis FROM witness_records WHERE id = ANY(?)""",
        [keys],
    )
    cited = defaultdict[str, list[tuple[str, int]]](list)
    links = "SELECT record_id, source_id, revision FROM witness_links WHERE stream_id = ? AND record_id = ANY(?)"
    for record_id, source_id, revision in sql.rows(links, [stream_id, [row[1] for row in rows]]):
        cited[record_id].append((source_id, int(revision)))
    found = {}
    for key, name, revision, json, kind, text, more, tags, *times in rows:
        found[key] = Record(name, int(revision), json, kind, text, more or "", decode(tags), *times)
        found[key].sources = sorted(cited[name])
    return [found[key] for key in keys]


def _rows(
    sql: Sql, columns: str, stream_id: int, now_millis: int, comparison: str, record_id: str, limit: int
) -> list[tuple[Any, ...]]:
    return sql.rows(
        f"""SELECT {columns} FROM witness_streams s CROSS JOIN witness_records r
        WHERE {SHOWN} AND r.stream_id = ? AND r.record_id {comparison} ? ORDER BY r.record_id LIMIT ?""",
        [stream_id, now_millis, stream_id, storable(record_id), limit],
    )
