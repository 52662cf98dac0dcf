"""What kept rows were derived from. The mirror's own links go with their rows, so these are a copy."""

from collections.abc import Collection, Iterator

from consumer.store.database import Sql

INSERT = "INSERT INTO witness_lineage (stream_id, record_id, source_id)"
CHUNK = 2000


def copy_links(sql: Sql, stream_id: int) -> None:
    """Before a reconcile removes any row: it may come to a kept row's ancestors first."""
    query = "SELECT stream_id, record_id, source_id FROM witness_links WHERE stream_id = ?"
    sql.run(f"{INSERT} {query} ON CONFLICT DO NOTHING", [stream_id])


def note_copy(sql: Sql, stream_id: int, record_id: str, new_id: str) -> None:
    """A record that was put back under a new id is deleted under that id."""
    query = "SELECT stream_id, source_id, ? FROM witness_lineage WHERE stream_id = ? AND source_id = ? LIMIT 1"
    if new_id != record_id:
        sql.run(f"{INSERT} {query} ON CONFLICT DO NOTHING", [new_id, stream_id, record_id])


def trim(sql: Sql, stream_id: int) -> None:
    """Leaves the links of rows that still have text, and of their ancestors."""
    sql.run(
        """DELETE FROM witness_lineage WHERE stream_id = ? AND record_id IN (
            WITH RECURSIVE needed (id) AS (
                SELECT record_id FROM witness_displaced WHERE stream_id = ? AND record IS NOT NULL
                UNION SELECT source_id FROM needed CROSS JOIN witness_lineage WHERE stream_id = ? AND record_id = id)
            SELECT record_id FROM witness_lineage WHERE stream_id = ? EXCEPT SELECT id FROM needed)""",
        [stream_id] * 4,
    )


def take_descendants(sql: Sql, stream_id: int, ids: Collection[str]) -> Iterator[list[str]]:
    """Of every generation, in bounded chunks. Their links are forgotten."""
    query = f"SELECT record_id FROM witness_lineage WHERE stream_id = ? AND source_id = ANY(?) LIMIT {CHUNK}"
    work = [[*ids]]
    while work:
        if found := [key for (key,) in sql.rows(query, [stream_id, work[-1]])]:
            sql.run("DELETE FROM witness_lineage WHERE stream_id = ? AND record_id = ANY(?)", [stream_id, found])
            work.append(found)
            yield found
        else:
            work.pop()
