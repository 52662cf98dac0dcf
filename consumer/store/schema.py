"""The current format: its version, and the private tables that the migrations leave."""

import msgspec

from consumer.errors import Misconfigured, Retryable
from consumer.store.database import Sql
from consumer.store.moved import Move, Moved

VERSION = 2
HEARTBEAT_STALE_SECONDS = 20
OWNED_TABLES = (
    *("witness_records", "witness_marks", "witness_links", "witness_notes", "witness_trail", "witness_history"),
    *("witness_displaced", "witness_seen", "witness_inbox", "witness_gaps", "witness_cursors", "witness_refusals"),
    *("witness_lineage", "witness_skips"),
)
"""Each row of these belongs to the stream that its `stream_id` names."""
TABLES = ("witness_schema", "witness_views", "witness_streams", "witness_members", *OWNED_TABLES)


class NeedsMigration(Misconfigured):
    """The mirror is of an earlier format."""


def visible(now_millis: str) -> str:
    """What the views show of `witness_records r`, joined to `witness_streams s`."""
    return f"s.loaded = 1 AND {unexpired(now_millis)}"


def unexpired(now_millis: str) -> str:
    return f"(r.expires_at_millis IS NULL OR r.expires_at_millis > {now_millis})"


def state_of(now_millis: str) -> str:
    stale = f"abs({now_millis} - coalesce(heartbeat_millis, 0)) > {HEARTBEAT_STALE_SECONDS * 1000}"
    return f"CASE WHEN halted IS NOT NULL THEN 'halted' WHEN {stale} THEN 'stopped' ELSE state END"


def require_known(sql: Sql, *, writing: bool = False) -> int:
    """Returns the destination's version, which this build can use or migrate."""
    version, move = version_and_move(sql)
    if version > VERSION:
        raise Misconfigured(
            f"The destination has schema version {version}, and this build knows only version {VERSION}. "
            "Upgrade witness-consumer here."
        )
    if move and (writing or move.stage != "leaving"):
        raise Moved(move)
    return version


def require_current(sql: Sql, *, writing: bool = False) -> None:
    """Run in every write, since the destination may be migrated or moved under a running worker."""
    if (version := require_known(sql, writing=writing)) < VERSION:
        raise NeedsMigration(
            f"The destination has schema version {version}, and this build uses version {VERSION}. "
            "Start the worker, or run `consumer run --once`, to migrate it."
        )


def version_and_move(sql: Sql) -> tuple[int, Move | None]:
    """By the columns' places, since format 1 has only the first."""
    if not (rows := sql.rows("SELECT * FROM witness_schema")):
        raise Retryable("The mirror's tables have no data. A restore of it is under way, or left its data out.")
    [row] = rows
    return int(row[0]), msgspec.json.decode(row[2], type=Move) if row[0] == VERSION and row[2] else None


def move_of(sql: Sql) -> Move | None:
    return version_and_move(sql)[1]
