"""Lends PostgreSQL's open transaction to a handler."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import psycopg

from consumer.model import Db, Rows
from consumer.store.guest import ENDED, REFUSED, Fetched

QUOTED = r"""\b[eE]'(?:[^'\\]|\\.|'')*'|'[^']*'|--[^\n]*|/\*.*?\*/|(\$\w*\$).*?\1"""
PLACEHOLDER = re.compile(rf'{QUOTED}|"[^"]*"|\?', re.DOTALL)
FORBIDDEN = re.compile(
    r"""^[\s;]*(?:
        begin|start|commit|end|abort|prepare\s+transaction|rollback(?!\s+(?:\w+\s+)?to\b)|set|reset|discard
        |(?:drop|alter|create\s+or\s+replace)\s+(?:view|schema)\b.*\b(?:memories|refreshes|coverage_gaps|stream_status)
        |(?:drop|alter|create\s+(?:unique\s+)?(?:index|trigger|rule))\b.*\bwitness_\w+
    )\b""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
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


class Guest:
    def __init__(self, connection: psycopg.Connection[tuple[Any, ...]]) -> None:
        self._connection: psycopg.Connection[tuple[Any, ...]] | None = connection

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        if self._connection is None:
            raise RuntimeError(ENDED)
        if FORBIDDEN.search(re.sub(QUOTED, " ", sql, flags=re.DOTALL)):
            raise RuntimeError(REFUSED)
        # The binary protocol takes one statement at a time, so none can ride in behind another.
        cursor = self._connection.execute(numbered(sql), params, binary=True)
        return Fetched(cursor.fetchall() if cursor.description else [])


@contextlib.contextmanager
def guest(connection: psycopg.Connection[tuple[Any, ...]]) -> Iterator[Db]:
    lent = Guest(connection)
    connection.execute("SET LOCAL witness.guest = 'on'")
    try:
        yield lent
    finally:
        lent._connection = None
    connection.execute("SET LOCAL witness.guest = 'off'")
