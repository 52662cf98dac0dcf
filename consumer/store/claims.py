"""Becoming the writer of streams, and letting them go. Any number share one transaction."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from consumer.reasons import State
from consumer.store import streams
from consumer.store.database import Database, Lock, Sql
from consumer.store.streams import Report, StreamRow
from consumer.store.writer import Writer


class Claim(NamedTuple):
    row: StreamRow
    owner: str
    break_lock: bool = False


def claim(database: Database, claims: Sequence[Claim], now_millis: int) -> dict[str, Writer]:
    """Takes each stream whose lock is free and whose row is still current. Returns the writers by owner."""
    locked: list[tuple[StreamRow, Writer]] = []
    claimed: dict[str, Writer] = {}
    try:
        for row, owner, break_lock in sorted(claims, key=lambda it: it.row.id):  # in one order, against deadlocks
            locks = [row.lock, Lock(row.id, row.lease + 1)] if break_lock else [row.lock]
            if lock := next(filter(database.try_lock, locks), None):
                locked.append((row, Writer(database, row, owner, lock)))
        if locked:
            with database.write() as sql:
                taken = take(sql, locked, now_millis)
            claimed = taken  # only now, since the commit may fail
    finally:
        for _, writer in locked:
            if writer.owner not in claimed:
                database.unlock(writer.lock)
    return claimed


def take(sql: Sql, locked: list[tuple[StreamRow, Writer]], now_millis: int) -> dict[str, Writer]:
    def seen(row: StreamRow) -> tuple[object, ...]:
        return row.id, row.name, row.version, row.heartbeat_millis or 0

    columns = "id, name, version, coalesce(heartbeat_millis, 0)"
    current = set(sql.rows(f"SELECT {columns} FROM witness_streams WHERE id = ANY(?)", [[it.id for it, _ in locked]]))
    locked = [(row, writer) for row, writer in locked if seen(row) in current]
    # An owner that never let go may be frozen, cut off or dead in the middle of a write.
    for row, _ in locked:
        if row.owner:
            sql.evict(row.id)
        sql.hold(row.id)
    update = f"""UPDATE witness_streams SET version = version + 1, owner = ?, lease = ?, wanted = 0,
        heartbeat_millis = ?, state = 'starting', reason = NULL WHERE ({columns}) = (?, ?, ?, ?)"""
    return {it.owner: it for row, it in locked if sql.run(update, [it.owner, it.lock.lease, now_millis, *seen(row)])}


def release(database: Database, leaving: Sequence[tuple[Writer, Report]], now_millis: int) -> None:
    """Stores each writer's last report. The locks go even if that fails."""
    reports = {
        # Standby is true of this process, but the stream has no writer now.
        (writer.id, writer.owner): replace(report, state=State.STOPPED) if report.state == State.STANDBY else report
        for writer, report in leaving
    }
    ours = "WHERE id = ANY(?) AND owner = ANY(?)"
    keys = [list(column) for column in zip(*reports, strict=True)]
    try:
        with database.write() as sql:
            for writer, _ in leaving:
                writer.end_unfinished(sql)
            # First, since a heartbeat passes over a row that it has not locked.
            sql.run(f"UPDATE witness_streams SET version = version + 1 {ours}", keys)
            streams.heartbeats(sql, reports, now_millis)
            sql.run(f"UPDATE witness_streams SET owner = NULL {ours}", keys)
    finally:
        for writer, _ in leaving:
            database.unlock(writer.lock)
