"""Changes to the schema on SQLite."""

import time
from functools import cached_property
from typing import TYPE_CHECKING, Any

from consumer.store.database import Sql
from consumer.store.migrations.tables import Table
from consumer.store.sqlite.session import APPLICATION_ID, Session

if TYPE_CHECKING:
    import sqlite_utils

TYPES = {"serial": int, "int": int, "u64": bytes, "text": str, "name": str}  # bytes: stored as given


class SqliteEditor:
    def __init__(self, session: Session) -> None:
        self.sql: Sql = session
        self._session = session
        self._was_empty = False

    @cached_property
    def _db(self) -> "sqlite_utils.Database":
        """Imported late: it brings in pandas and numpy if they are installed, and most starts change no table."""
        import sqlite_utils

        return sqlite_utils.Database(self._session.db, execute_plugins=False, recursive_triggers=False)

    def names(self) -> set[str]:
        return {name for (name,) in self.sql.rows("SELECT lower(name) FROM sqlite_master")}

    def users_tables(self) -> list[str]:
        return sorted(
            name
            for name in self._db.table_names()
            if not name.startswith(("witness_", "sqlite_", "_sqlite_migrations"))
        )

    def columns(self, table: str) -> list[str]:
        return [column.name for column in self._db.table(table).columns]

    def exclude_writers(self) -> None:
        """A write transaction already holds the whole file."""

    def indexes(self, table: str) -> list[tuple[Any, ...]]:
        query = "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND tbl_name = ? AND sql IS NOT NULL"
        return self.sql.rows(query, [table])

    def refusing(self, query: str, message: str) -> str:
        """Only a trigger may RAISE, but the error for a bad JSON path quotes it."""
        return f"SELECT * FROM ({query}) WHERE json_extract('{{}}', {self._db.quote(message)})"

    def initialise(self) -> None:
        self._was_empty = True
        self.sql.run(f"PRAGMA application_id = {APPLICATION_ID}")

    def create_table(self, table: Table) -> None:
        columns = {name: TYPES[kind] for name, kind in table.typed_columns().items()}
        statement = self._db.create_table_sql(table.name, columns, pk=table.key).rstrip("; \n")
        self.sql.run(statement + (" WITHOUT ROWID" if table.clustered else ""))

    def add_column(self, table: str, column: str, kind: str) -> None:
        self._db.table(table).add_column(column, TYPES[kind])

    def rename_table(self, table: str, name: str) -> None:
        """The legacy way leaves users' views and triggers as they are written."""
        self.sql.run("PRAGMA legacy_alter_table = ON")
        self._db.rename_table(table, name)
        self.sql.run("PRAGMA legacy_alter_table = OFF")

    def create_search_index(self) -> None:
        owed, erased_at = (0, int(time.time() * 1000)) if self._was_empty else (1, 0)  # for any earlier index
        self.sql.run("CREATE TABLE witness_erasure (unerased, erased_at_millis, erase_at_millis)")
        self.sql.run("INSERT INTO witness_erasure VALUES (?, ?, NULL)", [owed, erased_at])
        self.sql.run("DROP TABLE IF EXISTS witness_search")
        self.sql.run("CREATE VIRTUAL TABLE witness_search USING fts5(words, content='', tokenize='ascii')")
        self.sql.run("INSERT INTO witness_search (witness_search, rank) VALUES ('automerge', 20), ('crisismerge', 40)")
        self._session.index_records(range(2**63 - 1))

    def put_view(self, name: str, query: str) -> None:
        self.sql.run(f"DROP VIEW IF EXISTS {name}")
        self.sql.run(f"CREATE VIEW {name} AS {query}")

    def copy_grants(self, name: str, models: list[str]) -> None:
        """Whoever may read the file reads all of it."""
