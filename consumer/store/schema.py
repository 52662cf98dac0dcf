"""States the current format, and checks that a mirror has it and has not been moved."""

from typing import Literal

import msgspec
from msgspec import Struct

from consumer.errors import Misconfigured, Retryable
from consumer.store.database import Sql


class Move(Struct, frozen=True):
    """Notes in a mirror that it is part of a move.

    The old mirror is `leaving`, and then `retired`. Only after that does the new one stop `arriving`.
    """

    stage: Literal["leaving", "retired", "arriving"]
    id: str  # of one copy
    other: str  # where the other mirror is, with no secret

    @property
    def message(self) -> str:
        if self.stage == "retired":
            return f"This mirror has moved to {self.other}. Point [destination] and every reader there."
        if self.stage == "leaving":
            return (
                f"This mirror is being moved to {self.other}, and takes no writes. If that was interrupted, "
                "run the same command again, or `consumer move --cancel`."
            )
        return (
            f"This is an unfinished copy of the mirror at {self.other}. To finish it, run the same move again, "
            "with that mirror as [destination]."
        )


class Moved(Misconfigured):
    """A move keeps this mirror from being used."""

    def __init__(self, move: Move) -> None:
        super().__init__(move.message)
        self.move = move


VERSION = 3
HEARTBEAT_STALE_SECONDS = 20
OWNED_TABLES = (
    *("witness_records", "witness_marks", "witness_links", "witness_notes", "witness_trail", "witness_history"),
    *("witness_displaced", "witness_seen", "witness_inbox", "witness_gaps", "witness_cursors", "witness_refusals"),
    *("witness_lineage", "witness_copies", "witness_skips"),
)
"""Each row of these belongs to the stream that its `stream_id` names."""
TABLES = ("witness_schema", "witness_views", "witness_streams", "witness_members", "witness_groups", *OWNED_TABLES)
LEFT_OUT = "(member = 1 AND loaded = 0 AND refusal NOT IN ('witness_missing', 'dropping'))"
"""True for a group's member that has never loaded. A read of many streams passes over it and is not refused, so that
a new agent never breaks a query over the fleet."""


class NeedsMigration(Misconfigured):
    """The mirror is of an earlier format."""


def visible(now_millis: str) -> str:
    """Returns the condition on `witness_records r` and `witness_streams s` for a row that the views show."""
    return f"s.loaded = 1 AND {unexpired(now_millis)}"


def unexpired(now_millis: str) -> str:
    return f"(r.expires_at_millis IS NULL OR r.expires_at_millis > {now_millis})"


def state_of(now_millis: str) -> str:
    """Returns the SQL for a stream's state.

    A stream with no recent heartbeat is `stopped`, unless an erasure is keeping heartbeats out.
    """
    first, last = (f"coalesce(heartbeat_millis, 0) {sign} {HEARTBEAT_STALE_SECONDS * 1000}" for sign in "-+")
    fresh_until = f"CASE WHEN paused_until_millis > {last} THEN paused_until_millis ELSE {last} END"
    stale = f"{now_millis} NOT BETWEEN {first} AND {fresh_until}"
    return f"""CASE WHEN blocked IS NOT NULL THEN 'blocked' WHEN halted IS NOT NULL THEN 'halted'
        WHEN {stale} THEN 'stopped' ELSE state END"""


def require_known(sql: Sql, *, writing: bool = False) -> int:
    """Returns the mirror's format. It raises if that is too new, or if a move forbids this use."""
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
    """Raises unless the mirror has the current format.

    Every write calls it, since the mirror may be migrated or moved under a running worker.
    """
    if (version := require_known(sql, writing=writing)) < VERSION:
        raise NeedsMigration(
            f"The destination has schema version {version}, and this build uses version {VERSION}. "
            "Start the worker, or run `consumer run --once`, to migrate it."
        )


def version_and_move(sql: Sql) -> tuple[int, Move | None]:
    """Returns the format and the note of any move. It reads the columns by place, since format 1 has only one."""
    if not (rows := sql.rows("SELECT * FROM witness_schema")):
        raise Retryable("The mirror's tables have no data. A restore of it is under way, or left its data out.")
    [row] = rows
    return int(row[0]), msgspec.json.decode(row[2], type=Move) if 1 < row[0] <= VERSION and row[2] else None


def move_of(sql: Sql) -> Move | None:
    return version_and_move(sql)[1]


def has_rows(sql: Sql, table: str) -> bool:
    """Returns whether one of our tables has any row. A worker loads the code of some features only if theirs does."""
    return bool(sql.rows(f"SELECT 1 FROM {table} LIMIT 1"))
