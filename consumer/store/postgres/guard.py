"""Lends PostgreSQL's open transaction to a handler."""

import functools
import itertools
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from consumer.model import Db
from consumer.store import views
from consumer.store.guard import REFUSED, HandlerGuard
from consumer.store.postgres.errors import lost_race_to_create

QUOTED = r"""\b[eE]'(?:[^'\\]|\\.|'')*'|'[^']*'|--[^\n]*|/\*.*?\*/|(\$\w*\$).*?\1"""
PLACEHOLDER = re.compile(rf'{QUOTED}|"[^"]*"|\?', re.DOTALL)
FORBIDDEN = r"""^[\s;]*(?:
        begin|start|commit|end|abort|prepare\s+transaction|rollback(?!\s+(?:\w+\s+)?to\b)|set|reset|discard
        |(?:drop|alter)\s+(?:schema|owned)
        |(?:drop|alter|create\s+or\s+replace)\s+(?:view|table)\s+(?:if\s+exists\s+)?(?:[\w"]+\s*[.,]\s*)*"?
            (?:{views})
        |(?:drop|alter|create\s+(?:unique\s+|or\s+replace\s+|constraint\s+)*(?:index|trigger|rule))\b.*\bwitness_\w+
    )\b"""
OUTAGES = ("08", "25P03", "40", "53", "55P03", "57P", "58")
"""SQLSTATEs of the connection, deadlocks, a full disk or memory, lock timeouts, shutdowns and I/O."""
ABORTED = "The handler went on after a failed statement, which PostgreSQL cannot do. Use ON CONFLICT or a savepoint."
REFUSE_FUNCTION = f"""CREATE FUNCTION {{schema}}.witness_refuse() RETURNS trigger LANGUAGE plpgsql
    AS $body$ BEGIN RAISE $message${REFUSED}$message$; END $body$"""


def refuse_trigger(table: str) -> str:
    return f"""CREATE TRIGGER witness_refuse BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON {table}
        FOR EACH STATEMENT WHEN (current_setting('witness.guest', true) = 'on') EXECUTE FUNCTION witness_refuse()"""


@functools.lru_cache(512)
def numbered(statement: str) -> str:
    """Turns each `?` outside quotes and comments into `$1`, `$2` and so on."""
    numbers = itertools.count(1)
    return PLACEHOLDER.sub(lambda found: f"${next(numbers)}" if found[0] == "?" else found[0], statement)


@functools.lru_cache(512)
def forbidden(statement: str) -> bool:
    pattern, bare = FORBIDDEN.format(views="|".join(sorted(views.names()))), re.sub(QUOTED, " ", statement, flags=re.S)
    return bool(re.search(pattern, bare, re.IGNORECASE | re.VERBOSE | re.DOTALL))


class PostgresGuard(HandlerGuard):
    def __init__(self, connection: psycopg.Connection[tuple[Any, ...]]) -> None:
        super().__init__()
        self._connection = connection

    def _guard(self) -> None:
        self._connection.execute("SET LOCAL witness.guest = 'on'")

    def _unguard(self) -> None:
        """`_check` has done it, or else the transaction is about to be rolled back."""

    def _run(self, sql: str, params: Sequence[Any]) -> list[tuple[Any, ...]]:
        if forbidden(sql):
            raise RuntimeError(REFUSED)
        # The binary protocol takes one statement at a time, so none can ride in behind another.
        cursor = self._connection.execute(numbered(sql), params, binary=";" in sql.rstrip("; \t\r\n"))
        return cursor.fetchall() if cursor.description else []

    def _check(self) -> None:
        if self._connection.info.transaction_status == TransactionStatus.INERROR:
            raise RuntimeError(ABORTED)
        # A deferred constraint is tried now, while its failure is still known to be the handler's.
        self._connection.execute(
            """SAVEPOINT witness_check; SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK TO witness_check;
            RELEASE witness_check; SET LOCAL witness.guest = 'off'"""
        )

    def _is_outage(self, error: Exception) -> bool:
        if not isinstance(error, psycopg.Error):
            return False
        return self._connection.closed or (error.sqlstate or "").startswith(OUTAGES) or lost_race_to_create(error)


def handler_db(connection: psycopg.Connection[tuple[Any, ...]]) -> AbstractContextManager[Db]:
    return PostgresGuard(connection).handler_db()
