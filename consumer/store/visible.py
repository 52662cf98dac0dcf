"""Reading the records that the views show, by id or in id order."""

from collections import defaultdict
from typing import Any

from msgspec.json import decode

from consumer.model import Record
from consumer.store import schema
from consumer.store.columns import text_in
from consumer.store.database import Sql, storable

SHOWN = f"s.id = ? AND r.stream_id = s.id AND {schema.visible('?')}"
COLUMNS = """r.record_id, coalesce(r.revision, 0), r.record, r.kind, r.text, r.text_at, r.text_length, r.more_text,
    r.tags, r.metadata, r.created_at_millis, r.modified_at_millis, r.event_time_millis, r.valid_until_millis"""


def in_order(sql: Sql, stream_id: int, now_millis: int, comparison: str, record_id: str, limit: int) -> list[Record]:
    """`comparison` is "=" or ">"."""
    rows = sql.rows(
        f"""SELECT {COLUMNS} FROM witness_streams s CROSS JOIN witness_records r
        WHERE {SHOWN} AND r.stream_id = ? AND r.record_id {comparison} ? ORDER BY r.record_id LIMIT ?""",
        [stream_id, now_millis, stream_id, storable(record_id), limit],
    )
    return as_records(sql, stream_id, rows)


def records(sql: Sql, stream_id: int, keys: list[int]) -> list[Record]:
    """The rows with these keys, in that order."""
    rows = {
        row[0]: row[1:] for row in sql.rows(f"SELECT id, {COLUMNS} FROM witness_records r WHERE id = ANY(?)", [keys])
    }
    return as_records(sql, stream_id, [rows[key] for key in keys])


def as_records(sql: Sql, stream_id: int, rows: list[tuple[Any, ...]]) -> list[Record]:
    """The text is cut out of the JSON here, which is quicker than in SQL."""
    cited = defaultdict[str, list[tuple[str, int]]](list)
    links = "SELECT record_id, source_id, revision FROM witness_links WHERE stream_id = ? AND record_id = ANY(?)"
    for key, source_id, revision in sorted(sql.rows(links, [stream_id, [row[0] for row in rows]])):
        cited[key].append((source_id, int(revision)))
    found = []
    for key, revision, json, kind, text, at, length, more, tags, metadata, *times in rows:
        text = text_in(json, at, length) if text is None else text
        record = Record(key, int(revision), json, kind, text, more or "", decode(tags), *times)
        record.sources, record.metadata_json = cited[key], metadata or "{}"
        found.append(record)
    return found
