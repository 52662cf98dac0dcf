"""Copies every table of a mirror that takes no writes into an empty one, and reads it back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from consumer.errors import ConsumerError
from consumer.store import schema, streams
from consumer.store.columns import text_in
from consumer.store.database import Database, Sql
from consumer.store.migrations.tables import Editor, indexes_deferred
from consumer.store.streams import Fill

RECORDS = "witness_records"
NOT_COPIED = ("witness_schema", "witness_views")  # they describe the database that they are in
PART_ROWS = 4096
PART_CHARACTERS = 2**20
COPYING_SHARE = 0.6  # of the time; the rest goes to the indexes and the check

Row = tuple[Any, ...]


def copy_mirror(old: Database, editor: Editor, advance: Callable[[float], None]) -> None:
    new = editor.sql
    for table in (name for name in schema.TABLES if name not in NOT_COPIED):
        columns = [column for column in editor.columns(table) if (table, column) != (RECORDS, "search_text")]
        query, sent = f"SELECT {', '.join(columns)} FROM {table}", 0
        with indexes_deferred(editor, table), old.read() as sql:
            if table == RECORDS:
                sent = copy_records(sql, new, columns, advance)
            else:
                for part in parts(sql.scan(query), lambda row: sum(len(it) for it in row if type(it) is str)):
                    new.insert(table, columns, part)
                    sent += digest(part)
        if digest(new.scan(query)) != sent:
            raise ConsumerError(f"The copy of {table} differs from the original, so it was undone.")
    start_afresh(new)


def copy_records(old: Sql, new: Sql, columns: Sequence[str], advance: Callable[[float], None]) -> int:
    """Each database has its own way to store a record's words, so they are split again. Returns the rows' digest."""
    progress = {row.id: row.progress for row in streams.every(old, 0, dropped=True).values()}
    total, copied, sent = sum(it.records for it in progress.values()), 0, 0
    key, record = columns.index("id"), columns.index("record")
    texts_of = itemgetter(*map(columns.index, ("stream_id", "record", "text", "text_at", "text_length", "more_text")))

    def with_words(row: Row) -> Row:
        stream_id, json, text, at, length, more_text = texts_of(row)
        text = text_in(json, at, length) if text is None else text
        return *row, new.search_text(progress[stream_id].indexing, text, more_text or "")

    found = parts(old.scan(f"SELECT {', '.join(columns)} FROM {RECORDS} ORDER BY id"), lambda row: len(row[record]))
    with ThreadPoolExecutor(1) as reader:  # prepares each part while the one before it is written
        prepare = partial(next, ((digest(part), list(map(with_words, part))) for part in found), None)
        coming = reader.submit(prepare)
        while prepared := coming.result():
            coming, (part_digest, rows) = reader.submit(prepare), prepared
            new.add_records([*columns, "search_text"], rows, range(rows[0][key], rows[-1][key] + 1))
            copied, sent = copied + len(rows), sent + part_digest
            advance(COPYING_SHARE * copied / max(total, copied))
    return sent


def parts(rows: Iterable[Row], size_of: Callable[[Row], int]) -> Iterator[list[Row]]:
    part, size = [], 0
    for row in rows:
        part.append(row)
        size += size_of(row)
        if size >= PART_CHARACTERS or len(part) == PART_ROWS:
            yield part
            part, size = [], 0
    if part:
        yield part


def digest(rows: Iterable[Row]) -> int:
    """Of every value, in any order of rows. It holds only within this process."""
    return sum(map(hash, rows))


def start_afresh(sql: Sql) -> None:
    """No worker has these streams yet, and a handler's tables have stayed behind, so it gets the whole mirror."""
    for row in streams.every(sql, 0, dropped=True).values():
        was = row.progress
        fill = Fill(0, was.position) if was.handler and was.records else None
        sql.run(
            """UPDATE witness_streams SET owner = NULL, wanted = 0, state = 'stopped', reason = NULL, progress = ?
            WHERE id = ?""",
            [streams.as_json(replace(was, fill=fill, handler_left_at=None, reindexed=None)), row.id],
        )
