"""A stream's one writer. The lock elects it, and the stream's version fences out any other."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from consumer.errors import Fenced
from consumer.store import streams
from consumer.store.database import Database, Lock, Sql
from consumer.store.streams import Report, StreamRow
from consumer.store.transaction import Effect, Transaction

T = TypeVar("T")


class Writer:
    def __init__(self, database: Database, row: StreamRow, owner: str, lock: Lock) -> None:
        self.database, self.owner, self.lock = database, owner, lock
        self.id, self.name, self.progress = row.id, row.name, row.progress
        self.version = row.version + 1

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
                if break_lock:
                    sql.evict(row.id)
                changed = sql.run(
                    """UPDATE witness_streams SET version = version + 1, owner = ?, lease = ?, wanted = 0,
                    heartbeat_millis = ?, state = 'starting', reason = NULL
                    WHERE id = ? AND name = ? AND version = ? AND coalesce(heartbeat_millis, 0) = ?""",
                    [owner, lock.lease, now_millis, row.id, row.name, row.version, row.heartbeat_millis or 0],
                )
            claimed = bool(changed)
        finally:
            if not claimed:
                database.unlock(lock)
        return cls(database, row, owner, lock) if claimed else None

    def write(self, work: Callable[[Transaction], T], effects: Sequence[Effect], report: Report, now_millis: int) -> T:
        with self.database.write() as sql:
            self._fence(sql)
            transaction = Transaction(sql, self.id, self.name, self.progress, effects, now_millis)
            result = work(transaction)
            now = transaction.progress
            source = now.binding and now.binding["source"]
            sql.run(
                """UPDATE witness_streams SET progress = ?, halted = ?, epoch = ?, loaded = ?,
                source = coalesce(?, source) WHERE id = ?""",
                [
                    streams.as_json(now),
                    now.halt and now.halt.reason,
                    now.epoch,
                    int(now.loaded),
                    source,
                    self.id,
                ],
            )
            streams.heartbeat(sql, self.id, self.owner, report, now_millis)
        self.version, self.progress = self.version + 1, now
        return result

    def reread(self, now_millis: int) -> None:
        """After any failure: a commit may have landed unseen, or the lock gone with its connection."""
        with self.database.write() as sql:
            row = streams.named(sql, self.name, now_millis, hold=True)
        if row is None or row.owner != self.owner or not self.database.try_lock(self.lock):
            raise self._fenced()
        self.version, self.progress = row.version, row.progress

    def release(self, report: Report, now_millis: int) -> None:
        try:
            with self.database.write() as sql:
                streams.named(sql, self.name, now_millis, hold=True)
                streams.heartbeat(sql, self.id, self.owner, report, now_millis)
                sql.run(
                    "UPDATE witness_streams SET owner = NULL, version = version + 1 WHERE id = ? AND owner = ?",
                    [self.id, self.owner],
                )
        finally:
            self.database.unlock(self.lock)

    def _fence(self, sql: Sql) -> None:
        if not sql.run(
            "UPDATE witness_streams SET version = version + 1 WHERE id = ? AND owner = ? AND version = ?",
            [self.id, self.owner, self.version],
        ):
            raise self._fenced()

    def _fenced(self) -> Fenced:
        return Fenced(f"Another writer has taken {self.name}. Check `consumer status`, then try again.")
