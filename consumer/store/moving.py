"""Moves a mirror to another database, so that at no moment do two of them take writes.

A move has five transactions, and can resume after a kill between any two. They reserve the target, stop the old
mirror's writes, make and check the copy, retire the old mirror, and open the new one.
"""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from consumer.errors import ConsumerError, Misconfigured
from consumer.store import Access, cursors, open_database, schema, streams, use_mirror_for_temporary_files
from consumer.store.database import STREAMS_MAX, Database, Lock, NoMirror, Sql
from consumer.store.migrations import migrate
from consumer.store.migrations.tables import Editor, indexes_deferred
from consumer.store.records import text_in
from consumer.store.schema import Move, Moved
from consumer.store.streams import HandlerBackfill

MOVE_LOCK = Lock(0, STREAMS_MAX + 1)  # Put-backs use the lower leases, one for each stream.
SENDERS_MAX = 1000  # PostgreSQL has room for only so many locks
SENDERS_SECONDS = 10
NO_COPY = ""  # the id in a target that is reserved and still empty
RECORDS = "witness_records"
NOT_COPIED = ("witness_schema", "witness_views")  # they describe the database that they are in
PART_ROWS = 4096
PART_CHARACTERS = 2**20
COPYING_SHARE = 0.6  # Copying takes this share of a move's time. Indexing and checking take the rest.

Row = tuple[Any, ...]


class Location(NamedTuple):
    """Says where a mirror is, or where it will be."""

    url: str
    schema: str | None

    def open(self, access: Access) -> contextlib.closing[Database]:
        use_mirror_for_temporary_files(self.url)
        return contextlib.closing(open_database(self.url, access, self.schema))

    def blocking_move(self, access: Access) -> Move | None:
        """Returns the note of a move that forbids this access, or None. It raises `NoMirror` if there is none."""
        try:
            with self.open(access):
                return None
        except Moved as moved:
            return moved.move


class Outcome(NamedTuple):
    source: str
    target: str
    streams: int
    records: int
    tables_left: Sequence[str]


def move(
    source: Location, target: Location, agree: Callable[[Sequence[str]], None], advance: Callable[[float], None]
) -> Outcome:
    """Makes the move, or finishes it. `agree` gets the users' tables that would stay behind, and may raise."""
    source.blocking_move("read")  # An earlier format must be migrated first.
    with exclusively(source) as old:
        with old.edit() as editor:
            note, tables_left = schema.move_of(editor.sql), editor.users_tables()
        if not holds_copy(target, note):
            if tables_left:
                agree(tables_left)
            with target.open("edit") as new:
                note = make_copy(old, new, advance)
        with target.open("edit") as new:
            if note and note.stage == "leaving":
                with old.edit() as editor:
                    if schema.move_of(editor.sql) != note:
                        raise ConsumerError("The move was cancelled or begun again elsewhere. The copy is not in use.")
                    mark(editor, Move("retired", note.id, new.location))
            with new.edit() as editor:
                if (arriving := schema.move_of(editor.sql)) and note and arriving.id == note.id:
                    mark(editor, None)
                rows = streams.every(editor.sql, 0).values()
            return Outcome(old.location, new.location, len(rows), sum(it.progress.records for it in rows), tables_left)


def cancel(source: Location) -> bool:
    """Lets the old mirror take writes again. Returns False if no move was under way."""
    with exclusively(source) as old, old.edit() as editor:
        if (note := schema.move_of(editor.sql)) and note.stage != "leaving":
            raise Moved(note)
        mark(editor, None)
        return note is not None


@contextlib.contextmanager
def exclusively(source: Location) -> Iterator[Database]:
    """Opens the old mirror, unless another move is at work on it."""
    with contextlib.suppress(schema.NeedsMigration):  # No worker migrates a mirror until its move is cancelled.
        if (note := source.blocking_move("read")) and note.stage == "arriving":
            raise Moved(note)
    with source.open("edit") as old:
        if not old.try_lock(MOVE_LOCK):
            raise ConsumerError("Another `consumer move` is working on this mirror. Wait for it to end.")
        yield old


def holds_copy(target: Location, note: Move | None) -> bool:
    """Returns True if the target has the copy that the old mirror's note names.

    It returns False if a new copy can be made there, and raises if the target holds anything else.
    """
    retired = note if note and note.stage == "retired" else None
    try:
        found = target.blocking_move("check")
    except NoMirror:
        if retired:
            raise Moved(retired) from None
        return False
    except schema.NeedsMigration:
        found = None
    if found and found.stage == "arriving" and note and found.id == note.id:
        return True
    if retired:
        with target.open("edit") as new:
            if found is None and new.location == retired.other:  # The move is complete.
                return True
        raise Moved(retired)
    if is_reserved(found):
        return False
    what = {"retired": "a retired mirror", "arriving": "an unfinished copy from another move"}
    if found is None or found.stage not in what:  # It may be the only mirror, so do not advise deleting it.
        raise Misconfigured(
            "The target already holds a mirror, perhaps this very one. Nothing has changed. Name a new file or schema."
        )
    raise Misconfigured(
        f"The target already holds {what[found.stage]}. Nothing has changed. "
        "Name a new file or schema, or delete that one first."
    )


def is_reserved(note: Move | None) -> bool:
    """Returns True if the note is that of a target which is reserved and still empty."""
    return note is not None and note.id == NO_COPY


def make_copy(old: Database, new: Database, advance: Callable[[float], None]) -> Move:
    """Copies the mirror, and returns the old one's note. After a failure, the old mirror takes writes again."""
    with new.edit() as editor:  # Reserve the target, or after a kill a worker would take it for a new mirror.
        if "witness_schema" not in editor.names():
            migrate(editor)
            mark(editor, Move("arriving", NO_COPY, old.location))
    note = Move("leaving", uuid.uuid4().hex, new.location)
    stop_writes(old, note)
    with new.edit() as editor:
        try:
            if not is_reserved(schema.move_of(editor.sql)):
                raise Misconfigured("A mirror was made in the target meanwhile. Name a new file or schema.")
            copy_mirror(old, editor, advance)
            mark(editor, Move("arriving", note.id, old.location))
        except BaseException:
            with old.edit() as undoing:
                mark(undoing, None)
            raise
    return note


def stop_writes(old: Database, note: Move) -> None:
    """Stops the old mirror's writes, once messages in flight are noted as delivered, so that none is repeated."""
    with old.read() as sql:
        locks = list(dict.fromkeys(it.lock for it in (*cursors.find(sql, behind=True), *cursors.find(sql))))
    waiting, deadline = locks[:SENDERS_MAX], time.monotonic() + SENDERS_SECONDS
    while (waiting := [lock for lock in waiting if not old.try_lock(lock)]) and time.monotonic() < deadline:
        time.sleep(0.001)
    with old.edit() as editor:
        editor.exclude_writers()
        mark(editor, note)


def mark(editor: Editor, note: Move | None) -> None:
    """Stores the note of a move, which our programs check. For other programs, the views raise its message."""
    was = schema.move_of(editor.sql)
    editor.sql.run("UPDATE witness_schema SET moved = ?", [note and streams.as_json(note)])
    refusal = note.message if note and note.stage != "leaving" else None
    if refusal or (was and was.stage != "leaving"):
        for name, query in editor.sql.rows("SELECT name, definition FROM witness_views"):
            editor.put_view(name, editor.refusing(query, refusal) if refusal else query)


def copy_mirror(old: Database, editor: Editor, advance: Callable[[float], None]) -> None:
    """Copies every table of a mirror that takes no writes into an empty one, and reads each back to check it."""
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
    """Copies the records, and returns their digest. Their words are split again, as the new database stores them."""
    progress = {row.id: row.progress for row in streams.every(old, 0, dropped=True).values()}
    total, copied, sent = sum(it.records for it in progress.values()), 0, 0
    key, record = columns.index("id"), columns.index("record")
    texts_of = itemgetter(*map(columns.index, ("stream_id", "record", "text", "text_at", "text_length", "more_text")))

    def with_words(row: Row) -> Row:
        stream_id, json, text, at, length, more_text = texts_of(row)
        text = text_in(json, at, length) if text is None else text
        return *row, new.search_text(progress[stream_id].indexing, text, more_text or "")

    found = parts(old.scan(f"SELECT {', '.join(columns)} FROM {RECORDS} ORDER BY id"), lambda row: len(row[record]))
    with ThreadPoolExecutor(1) as reader:  # This thread prepares each part while the one before it is written.
        prepare = partial(next, ((digest(part), list(map(with_words, part))) for part in found), None)
        coming = reader.submit(prepare)
        while prepared := coming.result():
            coming, (part_digest, rows) = reader.submit(prepare), prepared
            new.add_records([*columns, "search_text"], rows, range(rows[0][key], rows[-1][key] + 1))
            copied, sent = copied + len(rows), sent + part_digest
            advance(COPYING_SHARE * copied / max(total, copied))
    return sent


def parts(rows: Iterable[Row], size_of: Callable[[Row], int]) -> Iterator[list[Row]]:
    """Divides the rows into lists that are bounded in number and in size."""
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
    """Returns a digest of every value, whatever the order of the rows. It holds only within this process."""
    return sum(map(hash, rows))


def start_afresh(sql: Sql) -> None:
    """Leaves the copied streams with no worker. A handler's tables are not copied, so it gets every record again."""
    for row in streams.every(sql, 0, dropped=True).values():
        was = row.progress
        backfill = HandlerBackfill(0, was.position) if was.handler and was.records else None
        sql.run(
            """UPDATE witness_streams SET owner = NULL, wanted = 0, state = 'stopped', reason = NULL, progress = ?
            WHERE id = ?""",
            [streams.as_json(replace(was, backfill=backfill, handler_left_at=None, reindexed=None)), row.id],
        )
