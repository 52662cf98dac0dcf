"""What a handler may do with its db, through the harness that users test theirs with."""

import contextlib
import sqlite3
import traceback

import pytest

from consumer.delivery.handler import Handler
from consumer.errors import Retryable
from consumer.model import Batch
from consumer.store import open_database
from consumer.store.guard import REFUSED
from consumer.testing import Harness, memory

FORBIDDEN = [
    "COMMIT",
    "/* all done */ end",
    "ROLLBACK",
    "BEGIN",
    "DELETE FROM witness_records",
    "UPDATE witness_streams SET epoch = 9",
    "DROP TABLE witness_marks",
    "DROP VIEW memories",
]
SETTING = {"sqlite": "PRAGMA cache_size = 1", "postgres": "SET synchronous_commit = off"}
IMPOSSIBLE = ["SELECT 1; COMMIT", "DELETE FROM memories"]


@pytest.fixture
def attempt(destination):
    """Runs a step inside a handler that has already written a row of its own."""
    steps = []

    def apply(batch, db):
        db.execute("CREATE TABLE IF NOT EXISTS mine (id TEXT PRIMARY KEY)")
        db.execute("INSERT INTO mine VALUES (?)", [batch.puts[0].record_id])
        return steps[-1](db)

    def attempt(step):
        steps.append(step)
        harness.put(memory(f"r{len(steps)}", "tea is sold out"))

    with Harness(apply, url=destination.url, schema=destination.settings.get("schema")) as harness:
        attempt(lambda db: None)
        attempt.kept = lambda: (harness.rows("SELECT id FROM mine"), harness.rows("SELECT record_id FROM memories"))
        yield attempt


@pytest.mark.both
def test_it_can_neither_end_the_transaction_nor_write_our_tables(attempt, destination):
    def refusal(step):
        with pytest.raises(Exception) as raised:
            attempt(step)
        assert attempt.kept() == ([("r1",)], [("r1",)])
        return "".join(traceback.format_exception_only(raised.value))

    for sql in [*FORBIDDEN, SETTING[destination.kind]]:
        assert REFUSED in refusal(lambda db, sql=sql: db.execute(sql)), sql
    for sql in IMPOSSIBLE:
        refusal(lambda db, sql=sql: db.execute(sql))
    for step in (lambda db: db.commit(), lambda db: db.executescript("SELECT 1")):
        assert "AttributeError" in refusal(step)


@pytest.mark.both
def test_it_can_read_the_views_use_savepoints_and_quote_a_question_mark(attempt):
    def step(db):
        db.execute("INSERT INTO mine SELECT record_id || '?' FROM memories WHERE record_id = ?", ["r2"])
        db.execute("SAVEPOINT mine")
        with contextlib.suppress(Exception):
            db.execute("INSERT INTO mine VALUES ('r1')")
        db.execute("ROLLBACK TO mine")
        db.execute("CREATE VIEW drinks AS SELECT record_id FROM memories")
        assert list(db.execute("SELECT count(*), '100%; commit' FROM drinks")) == [(2, "100%; commit")]

    attempt(step)
    assert sorted(attempt.kept()[0]) == [("r1",), ("r2",), ("r2?",)]


def test_it_can_keep_a_full_text_index_of_its_own(attempt):
    attempt(lambda db: db.execute("CREATE VIRTUAL TABLE found USING fts5(words)"))
    attempt(lambda db: db.execute("INSERT INTO found SELECT content FROM memories"))
    hits = []
    attempt(lambda db: hits.extend(db.execute("SELECT words FROM found('tea')")))
    assert len(hits) == 3


@pytest.mark.both
def test_a_swallowed_error_that_broke_the_transaction_commits_nothing(attempt, destination):
    def step(db):
        insert = "INSERT OR ROLLBACK" if destination.kind == "sqlite" else "INSERT"
        for sql in (f"{insert} INTO mine VALUES ('r1')", "INSERT INTO mine VALUES ('after')"):
            with contextlib.suppress(Exception):
                db.execute(sql)

    with pytest.raises(RuntimeError):
        attempt(step)
    assert attempt.kept() == ([("r1",)], [("r1",)])


@pytest.mark.postgres
def test_a_deferred_constraint_fails_as_the_handler_does(destination):
    def apply(batch, db):
        db.execute("CREATE TABLE once (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
        db.execute("INSERT INTO once VALUES (1), (1)")

    with contextlib.closing(open_database(destination.url, "create", destination.schema)) as database:
        assert trouble_of(database, apply).halt_as == "handler_failed"


def test_a_full_disk_is_not_the_handlers_failure_even_if_it_hides_the_error(destination):
    def apply(batch, db):
        with contextlib.suppress(sqlite3.Error):
            db.execute("CREATE TABLE big AS SELECT zeroblob(9000000)")

    with contextlib.closing(open_database(destination.url, "create")) as database:
        with database.write() as sql:
            sql.rows("PRAGMA max_page_count = 1")
        trouble = trouble_of(database, apply)
    assert trouble.halt_as is None and "free space" in trouble.message


def trouble_of(database, apply):
    with pytest.raises(Retryable) as raised, database.write() as sql:
        Handler("shop:apply", apply).apply(sql, Batch("cache", "change", 1))
    return raised.value


def test_a_db_that_is_kept_cannot_be_used_later(attempt):
    kept = []
    attempt(kept.append)
    with pytest.raises(RuntimeError, match="has ended"):
        kept[0].execute("DELETE FROM mine")


def test_a_coroutine_behind_a_decorator_is_a_failure_and_not_a_skip(attempt):
    async def later(db):
        db.execute("DELETE FROM mine")

    with pytest.raises(TypeError, match="had not done"):
        attempt(later)
