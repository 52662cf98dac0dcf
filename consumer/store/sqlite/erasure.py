"""Removes the remains of deleted text from SQLite's files.

`secure_delete` zeroes a deleted row, but older copies of it stay in the WAL and in the unused middle of pages, and its
words stay in the search index. So an erasure rebuilds our tables and that index, and then empties the WAL. `VACUUM`
would also do, but it may renumber the rows of a user's table.

The one row of `witness_erasure` lets the work outlast any process. Its times are Unix milliseconds, or 0 for none.
`unerased` is the time of the first delete since the last rebuild. The rebuild moves that to `unflushed`, where it stays
until the WAL has been emptied. `erase_at_millis` is when the last attempt began, and `obstacle` says what held it up.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from consumer.errors import Retryable
from consumer.store import schema
from consumer.store.database import ERASURE_OBSTACLES, Sql, UnerasedText
from consumer.store.sqlite.locks import open_beside
from consumer.store.sqlite.session import NOW_MILLIS, Session

MIB = 2**20
READER_WAIT_MILLIS = 2000
SLOWEST_BYTES_PER_SECOND = 5 * MIB  # of the mirror; about a fifteenth of the usual speed
HEARTBEAT_MILLIS = schema.HEARTBEAT_STALE_SECONDS * 1000


def unerased_text(sql: Sql) -> UnerasedText | None:
    """Returns since when deleted text has waited for an erasure and why, or None if none waits."""
    [(*times, obstacle)] = sql.rows("SELECT unerased, unflushed, obstacle FROM witness_erasure")
    return UnerasedText(min(filter(None, times)), obstacle or "not_started") if any(times) else None


def pause_seconds_max(mirror: Path) -> float:
    """Returns how long an erasure may keep other writers waiting before that counts as trouble."""
    return schema.HEARTBEAT_STALE_SECONDS + mirror.stat().st_size / SLOWEST_BYTES_PER_SECOND


def erase(writer: Session, mirror: Path, through_millis: float) -> None:
    """Does the work of `Database.erase`. The caller holds the write lock throughout."""
    Path(f"{mirror}-erase").unlink(missing_ok=True)  # An erasure that was killed leaves its copy behind.
    if not is_wanted(writer, through_millis):
        return
    # This write comes first, since an empty WAL would not show that a reader holds an older snapshot.
    writer.run(f"UPDATE witness_erasure SET erase_at_millis = {NOW_MILLIS}, obstacle = 'unfinished'")
    flush(writer)
    if is_wanted(writer, through_millis):  # An earlier attempt may have left only the WAL to do.
        # The copy of the tables and the WAL each take up to the size of the mirror.
        if (missing := 2 * mirror.stat().st_size + MIB - shutil.disk_usage(mirror.parent).free) > 0:
            give_up(writer, "disk_space", f"free {missing // MIB + 1:,} MiB more")
        with heartbeats_excused(writer, mirror):
            rebuild(writer, mirror)
            flush(writer)
    writer.run("UPDATE witness_erasure SET obstacle = NULL")


def is_wanted(writer: Session, through_millis: float) -> bool:
    """Returns True if the files hold text that was deleted at this time or earlier."""
    return (found := unerased_text(writer)) is not None and found.since_millis <= through_millis


def flush(writer: Session) -> None:
    """Copies the WAL into the database, over the old pages, and cuts the WAL to nothing."""
    if not writer.checkpoint("TRUNCATE", READER_WAIT_MILLIS):
        give_up(writer, "reader", "end that transaction")
    writer.run("UPDATE witness_erasure SET unflushed = 0")


def give_up(writer: Session, obstacle: str, advice: str) -> NoReturn:
    """Stores what is in the erasure's way, and raises an error that says so."""
    writer.run("UPDATE witness_erasure SET obstacle = ?", [obstacle])
    seen = f"Deleted text is still in the mirror's files. {ERASURE_OBSTACLES[obstacle]}"
    raise Retryable(seen, advice=f"{advice}, then run `consumer erase`")


@contextlib.contextmanager
def heartbeats_excused(writer: Session, mirror: Path) -> Iterator[None]:
    """Stores that live workers cannot send heartbeats for a while, so that none loses its stream to a standby.

    The pause has an end, because this process may be killed before it can withdraw it.
    """
    excuse = f"UPDATE witness_streams SET paused_until_millis = {NOW_MILLIS} + ? WHERE owner NOTNULL AND"
    is_alive = f"heartbeat_millis > {NOW_MILLIS} - {HEARTBEAT_MILLIS}"
    writer.run(f"{excuse} {is_alive}", [int(pause_seconds_max(mirror) * 1000)])
    try:
        yield
    finally:  # They now have the usual time for their next heartbeat.
        writer.run(f"{excuse} paused_until_millis > {NOW_MILLIS}", [HEARTBEAT_MILLIS])


def rebuild(writer: Session, mirror: Path) -> None:
    """Refills our tables and the search index in one transaction, so that a kill undoes it."""
    with scratch_attached(writer, mirror), writer.transaction():
        for table in schema.OWNED_TABLES:
            refill(writer, table)
        writer.run("INSERT INTO witness_search (witness_search) VALUES ('delete-all')")
        writer.index_all_records()
        writer.run("UPDATE witness_erasure SET unflushed = unerased, unerased = 0")


def refill(writer: Session, table: str) -> None:
    """Copies a table out, empties it, and copies it back. A bare DELETE frees every page, which zeroes it.

    The copy has the same indexes, so SQLite moves each tree in order and sorts nothing. Triggers are set aside
    meanwhile: they would fire for each row, and make the DELETE go row by row.
    """
    query = "SELECT type, name, sql FROM main.sqlite_master WHERE tbl_name = ? COLLATE NOCASE AND sql NOTNULL"
    parts = writer.rows(f"{query} ORDER BY type <> 'table'", [table])
    for kind, name, statement in parts:
        if kind == "trigger":
            writer.run('DROP TRIGGER "{}"'.format(name.replace('"', '""')))
        else:
            writer.run(re.sub("TABLE |INDEX ", r"\g<0>scratch.", statement, count=1))
    # OR FAIL spares SQLite a journal of each page, which it would need to undo this one statement.
    writer.run(f"INSERT OR FAIL INTO scratch.{table} SELECT * FROM main.{table}")
    writer.run(f"DELETE FROM main.{table}")
    writer.run(f"INSERT OR FAIL INTO main.{table} SELECT * FROM scratch.{table}")
    for statement in (statement for kind, _, statement in parts if kind == "trigger"):
        writer.run(statement)


@contextlib.contextmanager
def scratch_attached(writer: Session, mirror: Path) -> Iterator[None]:
    """Attaches an empty database for the copies. Inside the mirror, they would leave its file twice as large."""
    open_beside(mirror, "-erase").close()
    with contextlib.ExitStack() as stack:
        stack.callback(os.unlink, f"{mirror}-erase")
        writer.run("ATTACH ? AS scratch", [f"{mirror}-erase"])
        stack.callback(writer.run, "DETACH scratch")
        writer.db.executescript("PRAGMA scratch.journal_mode = MEMORY; PRAGMA scratch.synchronous = OFF")
        yield
