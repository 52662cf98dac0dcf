"""Moves a mirror to another database, so that at no moment do two of them take writes.

Each of five transactions can be the last before a kill: reserve the target, stop the old mirror's writes, make and
check the copy, retire the old mirror, and open the new one.
"""

import contextlib
import time
import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple

from consumer.errors import ConsumerError, Misconfigured
from consumer.store import Access, cursors, open_database, schema, streams, views
from consumer.store.database import STREAMS_MAX, Database, Lock, NoMirror
from consumer.store.migrations import migrate
from consumer.store.migrations.tables import Editor
from consumer.store.moved import Move, Moved
from consumer.store.moving.copying import copy_mirror

MOVE_LOCK = Lock(0, STREAMS_MAX + 1)  # each lower lease may be a put-back's
SENDERS_MAX = 1000  # PostgreSQL has room for only so many locks
SENDERS_SECONDS = 10
NO_COPY = ""  # the id in a target that is reserved and still empty


class Place(NamedTuple):
    url: str
    schema: str | None

    def open(self, access: Access) -> contextlib.closing[Database]:
        return contextlib.closing(open_database(self.url, access, self.schema))

    def look(self, access: Access) -> Move | None:
        """The note of a mirror that cannot be read. Raises `NoMirror`, and creates nothing."""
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
    source: Place, target: Place, agree: Callable[[Sequence[str]], None], advance: Callable[[float], None]
) -> Outcome:
    """`agree` is given the users' tables that would stay behind, and raises unless that is wanted."""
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


def cancel(source: Place) -> bool:
    """Lets the old mirror take writes again. False if it did already."""
    with exclusively(source) as old, old.edit() as editor:
        if (note := schema.move_of(editor.sql)) and note.stage != "leaving":
            raise Moved(note)
        mark(editor, None)
        return note is not None


def exclusively(source: Place) -> contextlib.closing[Database]:
    if (note := source.look("read")) and note.stage == "arriving":
        raise Moved(note)
    opened = source.open("edit")
    with contextlib.ExitStack() as on_failure:
        if not on_failure.enter_context(opened).try_lock(MOVE_LOCK):
            raise ConsumerError("Another `consumer move` is working on this mirror. Wait for it to end.")
        on_failure.pop_all()
    return opened


def holds_copy(target: Place, note: Move | None) -> bool:
    """Whether the target has the copy that the old mirror's note names. If not, a new one must be possible."""
    retired = note if note and note.stage == "retired" else None
    try:
        found = target.look("check")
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
            if found is None and new.location == retired.other:  # the move is complete
                return True
        raise Moved(retired)
    if is_reserved(found):
        return False
    what = {"retired": "a retired mirror", "arriving": "an unfinished copy from another move"}
    if found is None or found.stage not in what:  # it may be the only one, so nobody is told to delete it
        raise Misconfigured(
            "The target already holds a mirror, perhaps this very one. Nothing has changed. Name a new file or schema."
        )
    raise Misconfigured(
        f"The target already holds {what[found.stage]}. Nothing has changed. "
        "Name a new file or schema, or delete that one first."
    )


def is_reserved(note: Move | None) -> bool:
    return note is not None and note.id == NO_COPY


def make_copy(old: Database, new: Database, advance: Callable[[float], None]) -> Move:
    """Returns the old mirror's note. A copy that fails leaves no record, and the old mirror takes writes again."""
    with new.edit() as editor:  # or after a kill a worker would take the target for a new mirror, with no witness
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
    """It first waits for messages in flight to be noted as delivered, or the new mirror would repeat them."""
    with old.read() as sql:
        locks = list(dict.fromkeys(it.lock for it in (*cursors.find(sql, behind=True), *cursors.find(sql))))
    waiting, deadline = locks[:SENDERS_MAX], time.monotonic() + SENDERS_SECONDS
    while (waiting := [lock for lock in waiting if not old.try_lock(lock)]) and time.monotonic() < deadline:
        time.sleep(0.001)
    with old.edit() as editor:
        editor.exclude_writers()
        mark(editor, note)


def mark(editor: Editor, note: Move | None) -> None:
    """Our programs read the note. For any other, the views raise it."""
    was = schema.move_of(editor.sql)
    editor.sql.run("UPDATE witness_schema SET moved = ?", [note and streams.as_json(note)])
    refusal = note.message if note and note.stage != "leaving" else None
    if refusal or (was and was.stage != "leaving"):
        for name, query in views.definitions(editor.sql.dialect).items():
            editor.put_view(name, editor.refusing(query, refusal) if refusal else query)
