"""Reading the records that the views show, by id or in id order."""

from collections import defaultdict

from msgspec.json import decode

from consumer.model import Record
from consumer.store import schema
from consumer.store.database import Sql, storable

SHOWN = f"s.id = ? AND r.stream_id = s.id AND {schema.visible('?')}"


def in_order(sql: Sql, stream_id: int, now_millis: int, comparison: str, record_id: str, limit: int) -> list[Record]:
    """`comparison` is "=" or ">"."""
    found = sql.rows(
        f"""SELECT r.id FROM witness_streams s CROSS JOIN witness_records r
        WHERE {SHOWN} AND r.stream_id = ? AND r.record_id {comparison} ? ORDER BY r.record_id LIMIT ?""",
        [stream_id, now_millis, stream_id, storable(record_id), limit],
    )
    return records(sql, stream_id, [key for (key,) in found])


def records(sql: Sql, stream_id: int, keys: list[int]) -> list[Record]:
    """The rows with these keys, in that order."""
    rows = sql.rows(
        f"""SELECT id, record_id, coalesce(revision, 0), record, kind, {sql.dialect.record_text}, more_text, tags,
        coalesce(metadata, '{{}}'), created_at_millis, modified_at_millis, event_time_millis, valid_until_millis
        FROM witness_records r WHERE id = ANY(?)""",
        [keys],
    )
    cited = defaultdict[str, list[tuple[str, int]]](list)
    links = "SELECT record_id, source_id, revision FROM witness_links WHERE stream_id = ? AND record_id = ANY(?)"
    for record_id, source_id, revision in sql.rows(links, [stream_id, [row[1] for row in rows]]):
        cited[record_id].append((source_id, int(revision)))
    found = {}
    for key, name, revision, json, kind, text, more, tags, metadata, *times in rows:
        found[key] = Record(name, int(revision), json, kind, text, more or "", decode(tags), *times)
        found[key].sources, found[key].metadata_json = sorted(cited[name]), metadata
    return [found[key] for key in keys]
