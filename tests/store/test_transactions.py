"""A write lands whole or not at all."""

import contextlib

import pytest

from consumer.store import open_database, streams


@pytest.fixture
def database(destination):
    with contextlib.closing(open_database(destination.url, "create", destination.settings.get("schema"))) as opened:
        yield opened


@pytest.mark.both
def test_an_exception_undoes_the_inserts_before_it(database, destination):
    with pytest.raises(KeyError), database.write() as sql:
        streams.register(sql, {"cache": "qilbeedb"})
        sql.insert("witness_trail", ("stream_id", "step"), [(1, 1)])
        raise KeyError
    assert destination.rows("SELECT name FROM witness_streams") == destination.rows("SELECT 1 FROM witness_trail") == []


def test_sqlite_syncs_each_commit(database):
    with database.write() as sql:
        assert sql.rows("PRAGMA synchronous") == [(2,)]


@pytest.mark.both
@pytest.mark.parametrize("ids", [["a,b", "{c}", "NULL", " d ", "", "茶"], ['e"', "f\\", "g\n", "h"]])
def test_a_list_of_ids_matches_exactly_those(database, ids):
    with database.write() as sql:
        sql.insert("witness_views", ("name",), [(it,) for it in [*ids, "a", "c", "d", "gn"]])
        found = sql.rows("SELECT name FROM witness_views WHERE name = ANY(?)", [ids])
    assert sorted(found) == [(it,) for it in sorted(ids)]
