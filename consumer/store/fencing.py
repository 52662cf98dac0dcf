"""Makes sure that each stream has one writer, and lets a process claim and release that role."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from consumer.errors import Fenced
from consumer.reasons import State
from consumer.store import streams
from consumer.store.database import Database, Lock, Sql
from consumer.store.streams import Report, StreamRow, as_json
from consumer.store.transaction import Handler, Transaction

T = TypeVar("T")


class Writer:
    """Writes one stream. Each write raises the stream's version, and fails if another process has raised it."""

    def __init__(self, database: Database, row: StreamRow, owner: str, lock: Lock) -> None:
        self.database, self.owner, self.lock = database, owner, lock
        self.id, self.name, self.progress = row.id, row.name, row.progress
        self.version = row.version + 1
        self._unfinished = False  # The server may still have a failed write's transaction open.

    def write(self, work: Callable[[Transaction], T], handler: Handler | None, report: Report, now_millis: int) -> T:
        """Runs `work` in one transaction, and stores the stream's new progress with it.

        The stream's row is written last, so that heartbeats go on while a slow handler runs.
        """
        self._unfinished = True
        with self.database.write() as sql:
            self._fence(sql)
            transaction = Transaction(sql, self.id, self.name, self.progress, handler, now_millis)
            result = work(transaction)
            now = transaction.progress
            columns = {
                "progress": as_json(now),
                "halted": now.halt and now.halt.reason,
                "blocked": now.block and now.block.reason,
                "refusal": now.refusal,
                "epoch": now.epoch,
                "loaded": int(now.loaded),
                "position": now.position,
                "binding": as_json(now.binding),
            }
            sql.run(
                f"""UPDATE witness_streams SET version = version + 1, {" = ?, ".join(columns)} = ?,
                source = coalesce(?, source) WHERE id = ?""",
                [*columns.values(), now.binding and now.binding["source"], self.id],
            )
            sql.run(
                f"UPDATE witness_streams SET {streams.SET_REPORTED} WHERE id = ? AND heartbeat_millis <= ?",
                [*streams.reported(report, now_millis), self.id, now_millis],
            )
        self.version, self.progress, self._unfinished = self.version + 1, now, False
        return result

    def reread(self, now_millis: int) -> None:
        """Reads the stream's progress again after a failure, and raises `Fenced` if it is no longer ours.

        A commit may have succeeded without our hearing of it, or the lock may have gone with its connection.
        """
        with self.database.write() as sql:
            row = self._own(streams.named(sql, self.name, now_millis))
            if self._unfinished:
                sql.evict(self.id)
                row = self._own(streams.named(sql, self.name, now_millis, hold=True))
        if not self.database.try_lock(self.lock):
            raise self._fenced()
        self.version, self.progress, self._unfinished = row.version, row.progress, False

    def end_unfinished(self, sql: Sql) -> None:
        """Ends the transaction of a failed write, in case the server still has it open."""
        if self._unfinished and self._is_current(sql):
            sql.evict(self.id)

    def _fence(self, sql: Sql) -> None:
        sql.hold(self.id)
        if not self._is_current(sql):
            raise self._fenced()

    def _is_current(self, sql: Sql) -> bool:
        query = "SELECT 1 FROM witness_streams WHERE id = ? AND owner = ? AND version = ?"
        return bool(sql.rows(query, [self.id, self.owner, self.version]))

    def _own(self, row: StreamRow | None) -> StreamRow:
        if row is None or row.owner != self.owner:
            raise self._fenced()
        return row

    def _fenced(self) -> Fenced:
        return Fenced(f"Another writer has taken {self.name}. Check `consumer status`, then try again.")


class Claim(NamedTuple):
    """Asks for a stream. With `break_lock`, it takes a new lock if a silent writer holds the present one."""

    row: StreamRow
    owner: str
    break_lock: bool = False


def claim(database: Database, claims: Sequence[Claim], now_millis: int) -> dict[str, Writer]:
    """Takes each stream whose lock is free and whose row is still current. Returns the writers by owner."""
    locked: list[tuple[StreamRow, Writer]] = []
    claimed: dict[str, Writer] = {}
    try:
        for row, owner, break_lock in sorted(claims, key=lambda it: it.row.id):  # One order prevents deadlocks.
            locks = [row.lock, Lock(row.id, row.lease + 1)] if break_lock else [row.lock]
            if lock := next(filter(database.try_lock, locks), None):
                locked.append((row, Writer(database, row, owner, lock)))
        if locked:
            with database.write() as sql:
                taken = take(sql, locked, now_millis)
            claimed = taken  # They count only now, since the commit may fail.
    finally:
        for _, writer in locked:
            if writer.owner not in claimed:
                database.unlock(writer.lock)
    return claimed


def take(sql: Sql, locked: list[tuple[StreamRow, Writer]], now_millis: int) -> dict[str, Writer]:
    """Stores the new owner of each locked stream whose row has not changed, and returns those writers by owner."""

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
    # A writer is silent during an erasure through no fault of its own, so its lock may not be broken then.
    update = f"""UPDATE witness_streams SET version = version + 1, owner = ?, lease = ?, wanted = 0,
        heartbeat_millis = ?, state = 'starting', reason = NULL, paused_until_millis = NULL
        WHERE ({columns}) = (?, ?, ?, ?) AND (lease = ? OR coalesce(paused_until_millis, 0) < ?)"""
    return {
        it.owner: it
        for row, it in locked
        if sql.run(update, [it.owner, it.lock.lease, now_millis, *seen(row), it.lock.lease, now_millis])
    }


def release(database: Database, leaving: Sequence[tuple[Writer, Report]], now_millis: int) -> None:
    """Stores each writer's last report, and gives up its stream. The locks are released even if that fails."""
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
            # This locks the rows first, since `heartbeats` skips a row that someone else has locked.
            sql.run(f"UPDATE witness_streams SET version = version + 1 {ours}", keys)
            streams.heartbeats(sql, reports, now_millis)
            sql.run(f"UPDATE witness_streams SET owner = NULL {ours}", keys)
    finally:
        for writer, _ in leaving:
            database.unlock(writer.lock)
