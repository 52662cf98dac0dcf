"""A stream's one writer. The lock elects it, and the stream's version fences out any other."""

from collections.abc import Callable
from typing import TypeVar

from consumer.errors import Fenced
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

    def end_unfinished(self, sql: Sql) -> None:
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
