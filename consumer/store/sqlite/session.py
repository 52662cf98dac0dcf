"""SQLite's schema, and an open transaction on it."""

import contextlib
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import msgspec
import sqlite_utils

from consumer.model import Db
from consumer.store import schema
from consumer.store.database import Dialect, Lock, Match
from consumer.store.sqlite.guard import handler_db
from consumer.store.words import search_text

APPLICATION_ID = int.from_bytes(b"WtnC")
ROWS_PER_INSERT = (256, 64, 16, 4, 1)  # few sizes, so that the prepared statements are reused
INDEXED = "coalesce(search_text, text || coalesce(' ' || more_text, ''))"
DIALECT = Dialect(
    now_millis="round((julianday('now') - 2440587.5) * 86400000)",
    timestamp="strftime('%Y-%m-%dT%H:%M:%fZ', {millis} / 1000.0, 'unixepoch')",
    json_text="json_extract({column}, '$.{field}')",
    json_flag="json_extract({column}, '$.{field}')",
    has_tag="EXISTS (SELECT 1 FROM json_each(r.tags) WHERE value = ?)",
    contains="instr({column}, ?) > 0",
    skip_locked="",
    # The driver gives up the interpreter for each row that it fetches, and must wait to get it back.
    all_rows="json_group_array(json_array({columns}))",
)

migrations = sqlite_utils.Migrations("witness-consumer")


def storage(table: schema.Table) -> str:
    """Short rows live in their key's tree, which saves a page for each that is read or written."""
    return " WITHOUT ROWID" if table.name in ("witness_unsettled", "witness_links", "witness_seen") else ""


@migrations()
def initial(db: sqlite_utils.Database) -> None:
    types = {"serial": int, "int": int, "u64": bytes, "text": str, "name": str}  # bytes: stored as given
    for table in schema.TABLES:
        columns = {name: types[kind] for name, kind in table.typed_columns().items()}
        db.execute(db.create_table_sql(table.name, columns, pk=table.key).rstrip("; \n") + storage(table))
        for statement in table.index_statements():
            db.execute(statement)
    db.execute("CREATE VIRTUAL TABLE witness_search USING fts5(words, content='', tokenize='ascii')")
    db.execute("INSERT INTO witness_search (witness_search, rank) VALUES ('automerge', 12), ('crisismerge', 32)")
    for name, query in schema.views(DIALECT).items():
        db.create_view(name, query)
    db.table("witness_schema").insert({"version": 1})
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")


def statement_parts(rows: Iterable[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    """It takes only a statement's worth at a time, so each row is bound while the processor still caches it."""
    rows = iter(rows)
    while waiting := list(islice(rows, ROWS_PER_INSERT[0])):
        for size in ROWS_PER_INSERT:
            while len(waiting) >= size:
                yield waiting[:size]
                del waiting[:size]


class Session:
    dialect = DIALECT

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.db = sqlite_utils.Database(connection, execute_plugins=False, recursive_triggers=False)
        self.dropped_records = False  # since the WAL was last emptied

    def run(self, statement: str, params: Sequence[Any] = ()) -> int:
        return self._execute(statement, params).rowcount

    def rows(self, statement: str, params: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self._execute(statement, params).fetchall()

    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """OR FAIL, or SQLite would copy each page that it changes, to be able to undo this one statement."""
        for part in statement_parts(rows):
            names, values = list(columns), list(chain.from_iterable(part))
            for at in reversed(range(len(names))):  # the driver is slow to bind None
                if values[at] is None and values[at :: len(names)].count(None) == len(part):
                    del values[at :: len(names)], names[at]
            places = ",".join([f"({','.join('?' * len(names))})"] * len(part))
            self.db.execute(f"INSERT OR FAIL INTO {table} ({', '.join(names)}) VALUES {places}", values)

    def add_records(self, columns: Sequence[str], rows: Iterable[tuple[Any, ...]]) -> None:
        [(last,)] = self.rows("SELECT coalesce(max(id), 0) FROM witness_records")
        self.insert("witness_records", [*columns, "search_text"], ((*r, search_text(r[-2], r[-1])) for r in rows))
        self.run(
            f"INSERT INTO witness_search (rowid, words) SELECT id, {INDEXED} FROM witness_records WHERE id > ?",
            [last],
        )

    def drop_records(self, keys: list[int]) -> None:
        self.dropped_records = True
        self.run(
            f"""INSERT INTO witness_search (witness_search, rowid, words)
            SELECT 'delete', id, {INDEXED} FROM witness_records WHERE id = ANY(?) ORDER BY id""",
            [keys],
        )
        self.run("DELETE FROM witness_records WHERE id = ANY(?)", [keys])

    def match(self, phrases: Sequence[str]) -> Match:
        return Match(
            tables="witness_search CROSS JOIN witness_records r",
            condition="witness_search MATCH ? AND r.id = witness_search.rowid",
            score="-bm25(witness_search)",
            params=[" ".join(f'"{phrase}"' for phrase in phrases)],
        )

    def handler_db(self) -> contextlib.AbstractContextManager[Db]:
        return handler_db(self.db.conn)

    def taken(self, locks: Collection[Lock]) -> set[Lock]:
        return set()

    def hold(self, stream_id: int) -> None:
        """A write transaction already holds the whole file."""

    def evict(self, stream_id: int) -> None:
        """Being in a write transaction, we know that no one else is."""

    def _execute(self, statement: str, params: Sequence[Any]) -> sqlite3.Cursor:
        if "= ANY(?)" in statement:
            statement = statement.replace("= ANY(?)", "IN (SELECT value FROM json_each(?))")
            params = [msgspec.json.encode(p).decode() if isinstance(p, list) else p for p in params]
        return self.db.execute(statement, params)
