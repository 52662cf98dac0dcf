"""Deliveries that a source has pushed to us. Any process stores them, and the stream's writer applies them."""

from collections.abc import Collection

from consumer.store.coverage import SEEN_MILLIS
from consumer.store.database import Sql


def receive(sql: Sql, stream_id: int, event_id: str, digest: str, event: str | None, now_millis: int) -> bool:
    """False if this id came before with another digest. With no `event`, there is nothing to apply."""
    sql.run(
        "DELETE FROM witness_inbox WHERE stream_id = ? AND at_millis < ? AND event IS NULL",
        [stream_id, now_millis - SEEN_MILLIS],
    )
    sql.run(
        """INSERT INTO witness_inbox (stream_id, event_id, at_millis, digest, event) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (stream_id, event_id) DO NOTHING""",
        [stream_id, event_id, now_millis, digest, event],
    )
    query = "SELECT digest FROM witness_inbox WHERE stream_id = ? AND event_id = ?"
    return sql.rows(query, [stream_id, event_id]) == [(digest,)]


def waiting(sql: Sql, stream_id: int, limit: int) -> dict[str, str]:
    """Events by id, the oldest first."""
    query = "SELECT event_id, event FROM witness_inbox WHERE stream_id = ? AND event IS NOT NULL"
    return dict(sql.rows(f"{query} ORDER BY at_millis LIMIT ?", [stream_id, limit]))


def settle(sql: Sql, stream_id: int, event_ids: Collection[str]) -> None:
    """Their digests stay, so that the same id with another body is still refused."""
    if event_ids:
        query = "UPDATE witness_inbox SET event = NULL WHERE stream_id = ? AND event_id = ANY(?)"
        sql.run(query, [stream_id, list(event_ids)])
