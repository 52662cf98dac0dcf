"""A stream's one writer. The lock elects it, and the stream's version fences out any other."""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from consumer.errors import Fenced
from consumer.reasons import State
from consumer.store import streams
from consumer.store.database import Database, Lock, Sql
from consumer.store.streams import Report, StreamRow, as_json
from consumer.store.transaction import Handler, Transaction

T = TypeVar("T")


class Writer:
    def __init__(self, database: Database, row: StreamRow, owner: str, lock: Lock) -> None:
        self.database, self.owner, self.lock = database, owner, lock
        self.id, self.name, self.progress = row.id, row.name, row.progress
        self.version = row.version + 1
        self._unfinished = False  # the server may still have a failed write's transaction open

    @classmethod
    def claim(
        cls, database: Database, row: StreamRow, owner: str, now_millis: int, *, break_lock: bool = False
    ) -> "Writer | None":
        """Takes the stream if its lock is free and `row` is still current."""
        locks = [row.lock, Lock(row.id, row.lease + 1)] if break_lock else [row.lock]
        lock = next((lock for lock in locks if database.try_lock(lock)), None)
        if lock is None:
            return None
        claimed = False
        try:
            with database.write() as sql:
                taken = take(sql, row, owner, lock, now_millis)
            claimed = taken  # only now, since the commit may fail
        finally:
            if not claimed:
                database.unlock(lock)
        return cls(database, row, owner, lock) if claimed else None

    def write(self, work: Callable[[Transaction], T], handler: Handler | None, report: Report, now_millis: int) -> T:
        """The stream's row is written last, so that heartbeats go on while a slow handler runs."""
        self._unfinished = True
        with self.database.write() as sql:
            self._fence(sql)
            transaction = Transaction(sql, self.id, self.name, self.progress, handler, now_millis)
            result = work(transaction)
            now = transaction.progress
            halted, source = now.halt and now.halt.reason, now.binding and now.binding["source"]
            sql.run(
                """UPDATE witness_streams SET version = version + 1, progress = ?, halted = ?, epoch = ?, loaded = ?,
                position = ?, binding = ?, source = coalesce(?, source) WHERE id = ?""",
                [as_json(now), halted, now.epoch, int(now.loaded), now.position, as_json(now.binding), source, self.id],
            )
            sql.run(
                f"UPDATE witness_streams SET {streams.SET_REPORTED} WHERE id = ? AND heartbeat_millis <= ?",
                [*streams.reported(report, now_millis), self.id, now_millis],
            )
        self.version, self.progress, self._unfinished = self.version + 1, now, False
        return result

    def reread(self, now_millis: int) -> None:
        """After any failure: a commit may have landed unseen, or the lock gone with its connection."""
        with self.database.write() as sql:
            row = self._own(streams.named(sql, self.name, now_millis))
            if self._unfinished:
                sql.evict(self.id)
                row = self._own(streams.named(sql, self.name, now_millis, hold=True))
        if not self.database.try_lock(self.lock):
            raise self._fenced()
        self.version, self.progress, self._unfinished = row.version, row.progress, False

    def release(self, report: Report, now_millis: int) -> None:
        if report.state == State.STANDBY:  # true of this process, but the stream has no writer now
            report = replace(report, state=State.STOPPED)
        try:
            with self.database.write() as sql:
                if self._unfinished and self._is_current(sql):
                    sql.evict(self.id)
                sql.run(
                    f"""UPDATE witness_streams SET owner = NULL, version = version + 1, {streams.SET_REPORTED}
                    WHERE id = ? AND owner = ?""",
                    [*streams.reported(report, now_millis), self.id, self.owner],
                )
        finally:
            self.database.unlock(self.lock)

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


def take(sql: Sql, row: StreamRow, owner: str, lock: Lock, now_millis: int) -> bool:
    unchanged = "id = ? AND name = ? AND version = ? AND coalesce(heartbeat_millis, 0) = ?"
    seen = [row.id, row.name, row.version, row.heartbeat_millis or 0]
    if not sql.rows(f"SELECT 1 FROM witness_streams WHERE {unchanged}", seen):
        return False
    if row.owner:  # it never let go, so it may be frozen, cut off or dead in the middle of a write
        sql.evict(row.id)
    sql.hold(row.id)
    changed = sql.run(
        f"""UPDATE witness_streams SET version = version + 1, owner = ?, lease = ?, wanted = 0,
        heartbeat_millis = ?, state = 'starting', reason = NULL WHERE {unchanged}""",
        [owner, lock.lease, now_millis, *seen],
    )
    return bool(changed)
