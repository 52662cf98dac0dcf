"""For a source with finite history: the periods that it does not cover, and the events already seen."""

from collections.abc import Sequence

from consumer.model import Gap
from consumer.store.database import Sql

SEEN_MILLIS = 40 * 24 * 3600 * 1000


def gaps(sql: Sql, stream_id: int) -> list[Gap]:
    query = "SELECT kind, starts_at, ends_at FROM witness_gaps WHERE stream_id = ? ORDER BY id"
    return [Gap(*row) for row in sql.rows(query, [stream_id])]


def add_gaps(sql: Sql, stream_id: int, noticed: Sequence[Gap], now_millis: int) -> int:
    """A source repeats its notices, so this stores only the new ones, and returns how many."""
    known = set(gaps(sql, stream_id))
    rows = [(stream_id, g.kind, g.start, g.end, now_millis) for g in dict.fromkeys(noticed) if g not in known]
    sql.insert("witness_gaps", ("stream_id", "kind", "starts_at", "ends_at", "noted_at_millis"), rows)
    return len(rows)


def add_seen(sql: Sql, stream_id: int, event_ids: Sequence[str], now_millis: int) -> None:
    sql.run(
        "DELETE FROM witness_seen WHERE stream_id = ? AND at_millis < ?",
        [stream_id, now_millis - SEEN_MILLIS],
    )
    rows = [(stream_id, event_id, now_millis) for event_id in sorted(event_ids)]
    sql.insert("witness_seen", ("stream_id", "event_id", "at_millis"), rows)
