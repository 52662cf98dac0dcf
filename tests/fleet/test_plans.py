"""A page costs PostgreSQL the same however large the stream is, whatever its statistics say."""

import contextlib

import pytest

from consumer.model import Note, Record, Step
from consumer.store import derived, log, open_database
from consumer.store.records import Records

pytestmark = pytest.mark.postgres

BIG = 777
PAGE = 600
TABLES = ("witness_records", "witness_links", "witness_notes")


def key(number):
    return f"{number:08}"


def fill(destination, stream_id, rows, first=1):
    """Each record cites the one before it, and has an unsettled read."""
    numbered = f"lpad(n::text, 8, '0') FROM generate_series({first}, {first + rows - 1}) n"
    for statement in (
        f"""witness_records (id, stream_id, revision, record, record_id)
        SELECT {log.key_of(stream_id, 0)} + n, {stream_id}, 1, '{{}}', {numbered}""",
        f"""witness_links (stream_id, revision, source_id, record_id)
        SELECT {stream_id}, 1, lpad((n - 1)::text, 8, '0'), {numbered}""",
        f"witness_notes (stream_id, due, note, record_id) SELECT {stream_id}, n, '[true,1,1,1,1]', {numbered}",
    ):
        destination.rows(f"INSERT INTO {statement}")


def analyze(destination):
    destination.rows(f"ANALYZE {', '.join(TABLES)}")


def entries_read(sql):
    [(count,)] = sql.rows(
        """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
        WHERE relnamespace = current_schema()::regnamespace"""
    )
    return count


@pytest.mark.parametrize("rows", [20_000, pytest.param(200_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("statistics", ["none", "empty", "one other stream", "many tiny streams", "current"])
def test_a_page_reads_only_its_own_rows(destination, statistics, rows):
    with contextlib.closing(open_database(destination.url, "create", destination.schema)) as database:
        for table in TABLES:
            destination.rows(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
        if statistics == "one other stream":
            fill(destination, 1, 2000)
        if statistics == "many tiny streams":
            for stream_id in range(100):
                fill(destination, stream_id, 1, first=stream_id)
        if statistics not in ("none", "current"):
            analyze(destination)
        fill(destination, BIG, rows)
        if statistics == "current":
            analyze(destination)

        ids = [key(number) for number in range(5, rows, rows // PAGE)]
        page = {
            "held": lambda records: records.held(ids),
            "unsettled": lambda records: records.notes(ids),
            "due": lambda records: records.due(2**64 - 1, 0, PAGE),
            "between": lambda records: records.between(key(10), key(10 + PAGE)),
            "after": lambda records: derived.after(records, key(10)),
            "judge": lambda records: derived.check(records, ids),
            "dependents": lambda records: list(derived.dependents(records, ids)),
            "note": lambda records: records.annotate(Step(notes=dict.fromkeys(ids, Note(1, "[]")))),
            "remove": lambda records: records.remove(ids),
            "add": lambda records: records.add([Record(record_id, 2, "{}") for record_id in ids], rows, {}),
            "log": lambda records: log.entries(records.sql, BIG, rows // 2, PAGE, 2**20),
        }
        costs = {}
        with database.write() as sql:
            for name, step in page.items():
                before = entries_read(sql)
                step(Records(sql, BIG))
                costs[name] = entries_read(sql) - before
    assert costs["held"] >= PAGE
    assert {name: cost for name, cost in costs.items() if cost > 10 * PAGE} == {}
