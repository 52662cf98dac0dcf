"""A private database for what may be too large for memory. Put no record's text in it."""

import json
import weakref
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from consumer.errors import ConsumerError

if TYPE_CHECKING:
    import sqlite3


class Scratch:
    """Costs nothing until it is used. Its file has no name, and goes with the process."""

    def __init__(self, schema: str) -> None:
        self._schema = schema

    @cached_property
    def _db(self) -> "sqlite3.Connection":
        import sqlite3  # a worker on PostgreSQL may never need its 1 MB

        db = sqlite3.connect("", check_same_thread=False)
        db.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -512; {self._schema}")
        weakref.finalize(self, db.close)
        return db

    def rows(self, statement: str, *params: object) -> list[Any]:
        try:
            return self._db.execute(statement, params).fetchall()
        except self._db.OperationalError as error:
            raise no_room(error) from None

    def put(self, table: str, rows: Iterable[Sequence[object]]) -> None:
        """Each row replaces any that has its key."""
        if found := list(rows):
            try:
                self._db.executemany(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(found[0]))})", found)
            except self._db.OperationalError as error:
                raise no_room(error) from None


class IdSet:
    def __init__(self) -> None:
        self._scratch = Scratch("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, ids: list[str]) -> None:
        if ids:
            self._scratch.rows("INSERT OR IGNORE INTO ids SELECT value FROM json_each(?)", json.dumps(ids))

    def has_any(self, ids: Collection[str]) -> bool:
        query = "SELECT 1 FROM ids WHERE id IN (SELECT value FROM json_each(?)) LIMIT 1"
        return bool(self._scratch.rows(query, json.dumps(list(ids))))


def no_room(error: Exception) -> ConsumerError:
    return ConsumerError(f"Cannot write a temporary file: {error}. Point TMPDIR at a directory that has room.")
