"""Changes the schema on SQLite."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from consumer.store.database import Sql
from consumer.store.migrations.tables import Table
from consumer.store.sqlite.session import APPLICATION_ID, NOTE_DELETE, NOW_MILLIS, Session

if TYPE_CHECKING:
    import sqlite_utils

TYPES = {"serial": int, "int": int, "u64": bytes, "text": str, "name": str}  # A BLOB column converts nothing.


class SqliteEditor:
    def __init__(self, session: Session) -> None:
        self.sql: Sql = session
        self._session = session

    @cached_property
    def _db(self) -> "sqlite_utils.Database":
        """Imports sqlite-utils late, since that brings in pandas and numpy if they are installed."""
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
        """Does nothing, since a write transaction already holds the whole file."""

    def indexes(self, table: str) -> list[tuple[Any, ...]]:
        query = "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND tbl_name = ? AND sql IS NOT NULL"
        return self.sql.rows(query, [table])

    def refusing(self, query: str, message: str) -> str:
        """Passes the message as a bad JSON path, which SQLite quotes in its error. A view cannot RAISE."""
        return f"SELECT * FROM ({query}) WHERE json_extract('{{}}', {self._db.quote(message)})"

    def initialise(self) -> None:
        self.sql.run(f"PRAGMA application_id = {APPLICATION_ID}")

    def create_table(self, table: Table) -> None:
        columns = {name: TYPES[kind] for name, kind in table.typed_columns().items()}
        statement = self._db.create_table_sql(table.name, columns, pk=table.key).rstrip("; \n")
        self.sql.run(statement + (" WITHOUT ROWID" if table.clustered else ""))

    def add_column(self, table: str, column: str, kind: str) -> None:
        self._db.table(table).add_column(column, TYPES[kind])

    def rename_table(self, table: str, name: str) -> None:
        """Renames a table in the legacy way, which leaves users' views and triggers as they are written."""
        self.sql.run("PRAGMA legacy_alter_table = ON")
        self._db.rename_table(table, name)
        self.sql.run("PRAGMA legacy_alter_table = OFF")

    def create_search_index(self) -> None:
        self.sql.run("DROP TABLE IF EXISTS witness_search")
        self.sql.run("CREATE VIRTUAL TABLE witness_search USING fts5(words, content='', tokenize='ascii')")
        self.sql.run("INSERT INTO witness_search (witness_search, rank) VALUES ('automerge', 20), ('crisismerge', 40)")
        self._session.index_all_records()

    def track_deleted_text(self) -> None:
        """Creates or extends `witness_erasure`, whose columns `erasure` explains.

        No column of format 2 is dropped, since its workers may still read them.
        """
        # Format 1 had no such table, and never erased.
        self.sql.run(
            """CREATE TABLE IF NOT EXISTS witness_erasure AS SELECT EXISTS (SELECT 1 FROM witness_streams) AS unerased,
            0 AS erased_at_millis, NULL AS erase_at_millis"""
        )
        for column in ("unflushed DEFAULT 0", "obstacle"):
            self.sql.run(f"ALTER TABLE witness_erasure ADD {column}")
        self.sql.run(f"UPDATE witness_erasure SET unerased = {NOW_MILLIS} WHERE unerased <> 0")
        for name, change in (("deleted", "DELETE"), ("cleared", "UPDATE OF record")):
            self.sql.run(
                f"""CREATE TRIGGER witness_displaced_{name} AFTER {change} ON witness_displaced
                WHEN old.record IS NOT NULL BEGIN {NOTE_DELETE}; END"""
            )

    def put_view(self, name: str, query: str) -> None:
        """Creates or replaces a view. Dropping it takes a user's triggers on it too, so they are made again."""
        triggers = self.sql.rows("SELECT sql FROM sqlite_master WHERE type = 'trigger' AND lower(tbl_name) = ?", [name])
        self.sql.run(f"DROP VIEW IF EXISTS {name}")
        self.sql.run(f"CREATE VIEW {name} AS {query}")
        for (trigger,) in triggers:
            self._session.db.execute(trigger)

    def copy_grants(self, name: str, models: list[str]) -> None:
        """Does nothing, since whoever may read the file can read all of it."""
