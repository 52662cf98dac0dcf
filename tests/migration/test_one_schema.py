"""A new mirror is created directly, and a migrated one ends with the same tables and indexes."""

import contextlib

import pytest

from consumer.store import open_database, schema
from consumer.store.migrations.tables import TABLES
from tests.migration.conftest import Format2Replay, Replay

QUERIES = {
    "sqlite": [
        "SELECT type, name, tbl_name FROM sqlite_master",
        "SELECT m.name, c.* FROM sqlite_master m, pragma_table_info(m.name) c WHERE m.type = 'table'",
        "SELECT name, sql FROM sqlite_master WHERE type <> 'table'",
        "SELECT name FROM sqlite_master WHERE sql LIKE '%WITHOUT ROWID'",
    ],
    "postgres": [
        """SELECT table_name, column_name, ordinal_position, data_type, collation_name, is_identity, is_nullable
        FROM information_schema.columns WHERE table_schema = current_schema()""",
        "SELECT tablename, indexname, indexdef FROM pg_indexes WHERE schemaname = current_schema()",
        """SELECT event_object_table, trigger_name, event_manipulation, action_condition
        FROM information_schema.triggers WHERE trigger_schema = current_schema()""",
        "SELECT viewname, definition FROM pg_views WHERE schemaname = current_schema()",
    ],
}


def layout(destination):
    """Creates or migrates the mirror, and describes it. The handler's table and that of sqlite-utils are not ours."""
    open_database(destination.url, "create", destination.settings.get("schema")).close()
    others = {"copied", "_sqlite_migrations", "idx__sqlite_migrations_migration_set_name"}
    return [{row for row in destination.rows(query) if others.isdisjoint(row)} for query in QUERIES[destination.kind]]


@pytest.mark.both
@pytest.mark.parametrize("replay", [Replay, Format2Replay])
def test_a_migrated_mirror_has_the_schema_of_a_new_one(tmp_path, destination, replay):
    with contextlib.closing(replay(tmp_path, destination)):
        migrated = layout(destination)
    destination.lose()
    assert layout(destination) == migrated and all(migrated)


def test_the_lists_of_tables_agree_with_their_descriptions():
    assert {it.name for it in TABLES} == set(schema.TABLES)
    assert {it.name for it in TABLES if "stream_id" in it.typed_columns()} == set(schema.OWNED_TABLES)
