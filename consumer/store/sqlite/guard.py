"""Keeps a handler on SQLite from ending the transaction or writing our tables."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from consumer.store import views
from consumer.store.guard import REFUSED, HandlerGuard
from consumer.store.sqlite.session import code_of

READS = {sqlite3.SQLITE_READ, sqlite3.SQLITE_SELECT, sqlite3.SQLITE_FUNCTION}
NEVER = {sqlite3.SQLITE_TRANSACTION, sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_DETACH}
# These change nothing. Full-text and R*Tree tables ask for the last two by themselves.
PRAGMAS = {"table_info", "table_xinfo", "table_list", "index_list", "index_info", "data_version", "page_size"}
OUTAGES = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CORRUPT}
ROLLED_BACK = "A statement of the handler's has rolled the page's transaction back. Do not use OR ROLLBACK."


def authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    """Tells SQLite whether a handler may take this action. It may read anything, and write only its own tables."""
    if action in READS:
        return sqlite3.SQLITE_OK
    names = [name.lower() for name in (first, second) if name]
    if action == sqlite3.SQLITE_PRAGMA:
        return sqlite3.SQLITE_OK if names[0] in PRAGMAS else sqlite3.SQLITE_DENY
    if action == sqlite3.SQLITE_UPDATE:  # its second name is a column's
        names = names[:1]
    ours = any(name.startswith("witness_") or name in views.names() for name in names)
    return sqlite3.SQLITE_DENY if ours or action in NEVER else sqlite3.SQLITE_OK


class SqliteGuard(HandlerGuard[sqlite3.Connection]):
    """Sets an authorizer, with which SQLite refuses a forbidden statement before it runs."""

    def _guard(self) -> None:
        # A savepoint flushes the search index. Left to a statement of the handler's, that write would be denied.
        self._connection.execute("SAVEPOINT witness_flush")
        self._connection.execute("RELEASE witness_flush")
        # The views read this flag. It is cleared again before the commit.
        self._connection.execute("UPDATE witness_schema SET in_handler = 1")
        self._connection.set_authorizer(authorize)

    def _unguard(self) -> None:
        self._connection.set_authorizer(None)
        if self._connection.in_transaction:
            self._connection.execute("UPDATE witness_schema SET in_handler = 0")

    def _run(self, sql: str, params: Sequence[Any]) -> list[tuple[Any, ...]]:
        self._check()  # outside a transaction, the statement would commit by itself
        try:
            return self._connection.execute(sql, params).fetchall()
        except sqlite3.DatabaseError as error:
            if code_of(error) == sqlite3.SQLITE_AUTH:
                error.add_note(REFUSED)
            raise

    def _check(self) -> None:
        if not self._connection.in_transaction:
            raise RuntimeError(ROLLED_BACK)

    def _is_outage(self, error: Exception) -> bool:
        return code_of(error) in OUTAGES
