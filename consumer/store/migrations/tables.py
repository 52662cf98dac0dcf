"""Describes the tables of the current format, and what a migration may do to a database.

To add a table, an index or a column, describe it here. A column goes last, and is NULL in existing rows. An older
mirror gets whatever it lacks. If a table's rows belong to a stream, also list it in `schema.OWNED_TABLES`.

Some stored names differ from the code's. The column `evidence` holds the provenance of a row, a mark or a note. In
`witness_displaced`, which has the kept rows, `evidence` holds the fork, and `last_event` holds the provenance.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from consumer.store.database import POSITION, Sql


class Table(NamedTuple):
    """Describes a table for both databases. The types are serial (the key), int, u64, text and name (byte order)."""

    name: str
    columns: str
    key: tuple[str, ...] = ("id",)
    indexes: tuple[str, ...] = ()  # each "[UNIQUE ]name (columns)[ WHERE ...]"
    clustered: bool = False  # short rows, best kept in their key's own tree
    since: int = 1  # the first format that had it

    def typed_columns(self) -> dict[str, str]:
        return dict(column.split() for column in self.columns.split(","))


BY_POSITION = f"by_position (stream_id, ({POSITION.format(id='id')}))"
TABLES = (
    Table("witness_schema", "version int, in_handler int, moved text", key=("version",)),
    Table("witness_views", "name name, definition text", key=("name",), since=2),
    Table(
        "witness_streams",
        """id serial, name name, source text, version int, owner text, lease int, wanted int, heartbeat_millis int,
        state text, reason text, verified_millis int, halted text, epoch int, loaded int, report text, progress text,
        position int, dropped int, binding text, paused_until_millis int, blocked text, refusal text, member int""",
        indexes=("UNIQUE by_name (name)",),
    ),
    Table("witness_members", "name name, scope text, dropped int, returns int", key=("name",), since=2),
    Table("witness_groups", "name name, looked_millis int, error text, looker text", key=("name",), since=3),
    Table(
        "witness_records",  # The long columns come last, so that reading the others skips them.
        """id serial, stream_id int, record_id name, revision u64, expires_at_millis int, valid_until_millis int,
        created_at_millis int, modified_at_millis int, event_time_millis int, applied_at_millis int, evidence text,
        kind text, text_at int, text_length int, tags text, metadata text, record text, text text, more_text text,
        search_text text""",
        indexes=(
            "UNIQUE by_record (stream_id, record_id)",
            BY_POSITION,
            "by_expires (stream_id, expires_at_millis) WHERE expires_at_millis IS NOT NULL",
        ),
    ),
    Table(
        "witness_marks",
        "id serial, stream_id int, record_id name, reason text, revision u64, applied_at_millis int, evidence text",
        indexes=("UNIQUE by_record (stream_id, record_id)", BY_POSITION),
        since=2,
    ),
    Table(
        "witness_links",
        "stream_id int, record_id name, source_id name, revision u64",
        key=("stream_id", "record_id", "source_id"),
        indexes=("by_source (stream_id, source_id, record_id)",),
        clustered=True,
    ),
    Table(
        "witness_notes",
        "stream_id int, record_id name, due int, note text, evidence text",
        key=("stream_id", "record_id"),
        indexes=("by_due (stream_id, due) WHERE due IS NOT NULL",),
        clustered=True,
        since=2,
    ),
    Table("witness_trail", "stream_id int, step int, at_millis int, witness text", key=("stream_id", "step")),
    Table(
        "witness_history",
        "id serial, stream_id int, at_millis int, kind text, detail text, position int",
        indexes=("by_stream (stream_id, id)",),
    ),
    Table(
        "witness_displaced",
        """id serial, stream_id int, record_id name, epoch int, at_millis int, action text, record text, cause text,
        revision u64, written_at_millis int, evidence text, new_id name, new_revision u64, sender text, writes text,
        last_event text, outcome text, listed int, new_event text""",
        indexes=(
            "by_record (stream_id, record_id)",
            "by_stream (stream_id, id)",
            "open (stream_id, new_id) WHERE outcome = 'kept'",
        ),
    ),
    Table(
        "witness_seen",
        "stream_id int, event_id name, at_millis int",
        key=("stream_id", "event_id"),
        indexes=("by_age (stream_id, at_millis)",),
        clustered=True,
    ),
    Table(
        "witness_inbox",
        "stream_id int, event_id name, at_millis int, digest text, event text",
        key=("stream_id", "event_id"),
        indexes=("by_age (stream_id, at_millis)", "waiting (stream_id, at_millis) WHERE event IS NOT NULL"),
    ),
    Table(
        "witness_gaps",
        "id serial, stream_id int, kind text, starts_at text, ends_at text, noted_at_millis int",
        indexes=("by_stream (stream_id, kind)",),
    ),
    Table(
        "witness_cursors",
        """id serial, stream_id int, name name, lease int, version int, position int, alerts int, repairs int,
        in_full int, state text, kind text""",
        indexes=("UNIQUE by_name (stream_id, name)",),
        since=2,
    ),
    Table(
        "witness_refusals",
        "stream_id int, record_id name, name name, answer text",
        key=("stream_id", "record_id", "name"),
        since=2,
    ),
    Table(
        "witness_lineage",
        "stream_id int, record_id name, source_id name",
        key=("stream_id", "record_id", "source_id"),
        indexes=("by_source (stream_id, source_id, record_id)",),
        clustered=True,
        since=2,
    ),
    Table(
        "witness_copies",
        "stream_id int, record_id name, origin name",
        key=("stream_id", "record_id"),
        indexes=("by_origin (stream_id, origin)",),
        clustered=True,
        since=3,
    ),
    Table("witness_skips", "stream_id int, lowest int, highest int", key=("stream_id", "lowest"), since=2),
)


class Editor(Protocol):
    """Changes the schema, inside one write transaction."""

    sql: Sql

    def names(self) -> set[str]:
        """Returns the name of every table, view and index that exists."""

    def users_tables(self) -> list[str]:
        """Returns the tables beside the mirror that are not ours."""

    def columns(self, table: str) -> list[str]: ...

    def exclude_writers(self) -> None:
        """Waits for each write that is under way, and makes later ones wait for this transaction."""

    def indexes(self, table: str) -> list[tuple[Any, ...]]:
        """Returns the name of each ordinary index, and the statement that makes it."""

    def refusing(self, query: str, message: str) -> str:
        """Returns a query with the same columns that always fails with this message."""

    def initialise(self) -> None:
        """Prepares an empty database."""

    def create_table(self, table: Table) -> None:
        """Creates the table without its indexes."""

    def add_column(self, table: str, column: str, kind: str) -> None: ...

    def rename_table(self, table: str, name: str) -> None: ...

    def create_search_index(self) -> None:
        """Indexes every row of `witness_records`, in place of any earlier index."""

    def track_deleted_text(self) -> None:
        """Sets up the record of what waits for an erasure, where erasing is our job."""

    def put_view(self, name: str, query: str) -> None:
        """Creates or replaces a view, and keeps its grants and the views that depend on it."""

    def copy_grants(self, name: str, models: list[str]) -> None:
        """Grants on `name` what a role has on every one of `models`."""


def add_missing(editor: Editor) -> None:
    """Creates each table, column and index of the current format that the database lacks."""
    existing = editor.names()
    for table in TABLES:
        if table.name not in existing:
            editor.create_table(table)
        present = editor.columns(table.name)
        for column, kind in table.typed_columns().items():
            if column not in present:
                editor.add_column(table.name, column, kind)
        for index in table.indexes:
            unique, name, rest = re.findall(r"(UNIQUE )?(\w+) (.*)", index)[0]
            if f"{table.name}_{name}" not in existing:
                editor.sql.run(f"CREATE {unique}INDEX {table.name}_{name} ON {table.name} {rest}")


def paged(sql: Sql, query: str, params: Sequence[Any] = (), after: int = 0) -> Iterator[tuple[Any, ...]]:
    """Yields all the rows of a query that reads one page. Unlike `Sql.scan`, it lets the caller write meanwhile.

    The query must be in the order of its first column, and its last parameter is the value to start after.
    """
    while found := sql.rows(query, [*params, after]):
        yield from found
        after = found[-1][0]


@contextlib.contextmanager
def indexes_deferred(editor: Editor, table: str) -> Iterator[None]:
    """Drops a table's ordinary indexes while it is filled, since they are quicker to build at the end."""
    indexes = editor.indexes(table)
    for name, _ in indexes:
        editor.sql.run(f"DROP INDEX {name}")
    yield
    for _, statement in indexes:
        editor.sql.run(statement)
