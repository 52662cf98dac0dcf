"""Lends SQLite's open transaction to a handler."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from consumer.model import Db, Rows
from consumer.store.guest import ENDED, REFUSED, Fetched

OURS = ("witness_", "_sqlite_migrations")
VIEWS = {"memories", "refreshes", "coverage_gaps", "stream_status"}
READS = {sqlite3.SQLITE_READ, sqlite3.SQLITE_SELECT, sqlite3.SQLITE_FUNCTION}
NEVER = {sqlite3.SQLITE_TRANSACTION, sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_DETACH, sqlite3.SQLITE_PRAGMA}


def authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    if action in READS:
        return sqlite3.SQLITE_OK
    names = [name.lower() for name in (first, second) if name]
    if action == sqlite3.SQLITE_UPDATE:  # its second name is a column's
        names = names[:1]
    ours = any(name.startswith(OURS) or name in VIEWS for name in names)
    return sqlite3.SQLITE_DENY if ours or action in NEVER else sqlite3.SQLITE_OK


class Guest:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection: sqlite3.Connection | None = connection

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        # ON CONFLICT ROLLBACK ends the transaction, and the next statement would commit by itself.
        if self._connection is None or not self._connection.in_transaction:
            raise RuntimeError(ENDED)
        try:
            return Fetched(self._connection.execute(sql, params).fetchall())
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_AUTH:
                error.add_note(REFUSED)
            raise


@contextlib.contextmanager
def guest(connection: sqlite3.Connection) -> Iterator[Db]:
    lent = Guest(connection)
    connection.set_authorizer(authorize)
    try:
        yield lent
        lent.execute("SELECT 1")
    finally:
        lent._connection = None
        connection.set_authorizer(None)
