"""How a table is described, and what a migration may do to a database."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from consumer.store.database import Sql


class Table(NamedTuple):
    """Column types: serial (the key), int, u64, text, and name (text that sorts by its bytes)."""

    name: str
    columns: str
    key: tuple[str, ...] = ("id",)
    indexes: tuple[str, ...] = ()  # each "[UNIQUE ]name (columns)[ WHERE ...]"
    clustered: bool = False  # short rows, best kept in their key's own tree

    def typed_columns(self) -> dict[str, str]:
        return dict(column.split() for column in self.columns.split(","))

    def index_statements(self) -> list[str]:
        statements = []
        for index in self.indexes:
            unique = "UNIQUE " if index.startswith("UNIQUE ") else ""
            name, rest = index.removeprefix(unique).split(" ", 1)
            statements.append(f"CREATE {unique}INDEX {self.name}_{name} ON {self.name} {rest}")
        return statements


class Editor(Protocol):
    """Changes the schema, inside one write transaction."""

    sql: Sql

    def names(self) -> set[str]:
        """Every table, view and index that exists."""

    def users_tables(self) -> list[str]:
        """Those beside the mirror that are not ours."""

    def columns(self, table: str) -> list[str]: ...

    def exclude_writers(self) -> None:
        """Waits for each write that is under way, and makes later ones wait for this transaction."""

    def indexes(self, table: str) -> list[tuple[Any, ...]]:
        """The name of each ordinary index, and the statement that makes it."""

    def refusing(self, query: str, message: str) -> str:
        """A query with the same columns that always fails with this message."""

    def initialise(self) -> None:
        """Prepares an empty database."""

    def create_table(self, table: Table) -> None:
        """Without its indexes, which are quicker to build once it is filled."""

    def add_column(self, table: str, column: str, kind: str) -> None: ...

    def rename_table(self, table: str, name: str) -> None: ...

    def create_search_index(self) -> None:
        """Indexes every row of `witness_records`, in place of any earlier index."""

    def put_view(self, name: str, query: str) -> None:
        """Creates or replaces it, and keeps its grants and the views that depend on it."""

    def copy_grants(self, name: str, models: list[str]) -> None:
        """Grants on `name` what a role has on every one of `models`."""


def create(editor: Editor, table: Table) -> None:
    editor.create_table(table)
    for statement in table.index_statements():
        editor.sql.run(statement)


@contextlib.contextmanager
def indexes_deferred(editor: Editor, table: str) -> Iterator[None]:
    """For filling a table: its ordinary indexes are built at the end."""
    indexes = editor.indexes(table)
    for name, _ in indexes:
        editor.sql.run(f"DROP INDEX {name}")
    yield
    for _, statement in indexes:
        editor.sql.run(statement)
