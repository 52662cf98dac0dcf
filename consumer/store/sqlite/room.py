"""Keeps room on the disk for writing a halt or a block. It is inside SQLite's own files, where no one can take it.

The WAL is kept longer than its content, and other writes are refused while that reserve is short. The database
file is grown before each commit, so a checkpoint needs no new space, and the WAL can then be used again.
"""

import contextlib
import errno
import os
import resource
import shutil
import sqlite3
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from consumer.errors import Retryable
from consumer.store.database import Sql
from consumer.store.sqlite.page_gaps import zero_gaps
from consumer.store.sqlite.session import Session

RESERVE_BYTES = 256 * 2**10
RESERVE_BYTES_PER_STREAM = 40 * 2**10
RESERVE_BYTES_MAX = 48 * 2**20
WAL_HEADER_BYTES, FRAME_HEADER_BYTES = 32, 24
FRAME_COUNT_AT = 16  # in the -shm file: https://sqlite.org/walformat.html
PATIENCE_MILLIS = 50
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

ALARMS = "SELECT id, halted, state = 'blocked' FROM witness_streams WHERE halted NOTNULL OR state = 'blocked'"
# Only a stream's writer can halt it, and a block counts only while its heartbeat does.
CLAIMS = "SELECT id, owner, iif(state = 'blocked', heartbeat_millis, 0) FROM witness_streams WHERE owner NOTNULL"


class Room:
    """It works on the writer's connection, so only one thread may use it at a time."""

    def __init__(self, path: Path, writer: Session, read: Callable[[], contextlib.AbstractContextManager[Sql]]) -> None:
        self._path, self._writer, self._read = path, writer, read
        self._files: dict[str, int] = {}
        self._page_bytes, self.reserve = 0, RESERVE_BYTES

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Raises rather than let an ordinary write use the reserve."""
        writer = self._writer
        if not self._page_bytes:
            self._measure()
        roomy = self._keep_reserve() or self._checkpoint("RESTART")
        with transaction(writer):
            changes = writer.db.total_changes
            yield
            fits = writer.db.total_changes == changes or (self._grow("", self._measure()) and roomy)
            if not (fits or self._is_urgent()):
                raise Retryable(f"{self._path}: the disk is full. Check the disk and its free space.")
        self._keep_reserve()

    def empty_wal(self) -> bool:
        """Gives its space back, and with it any deleted text. Not if a reader needs it, or the disk is full."""
        emptied = shutil.disk_usage(self._path.parent).free > self.reserve and self._checkpoint("TRUNCATE")
        self._keep_reserve()
        return emptied

    def clear(self, pages: range) -> bool:
        """Empties the WAL, and zeroes what these pages do not use. False if that must wait."""
        if not self.empty_wal():
            return False
        with transaction(self._writer):
            if self._wal_end() > WAL_HEADER_BYTES:  # another process has written since
                return False
            self._measure()
            try:
                zero_gaps(self._file(""), self._page_bytes, pages)
            except OSError:
                return False
            self._writer.rows("PRAGMA shrink_memory")  # or its cache would write the old bytes back
        return True

    def close(self) -> None:
        """Only after the last connection: closing any descriptor of a file drops the process's locks on it."""
        while self._files:
            os.close(self._files.popitem()[1])

    def _is_urgent(self) -> bool:
        """Compares the open transaction with what is committed. The reserve's last half is for alarms alone."""

        def adds(query: str) -> bool:
            with self._read() as committed:
                return bool(set(self._writer.rows(query)) - set(committed.rows(query)))

        return adds(ALARMS) or (adds(CLAIMS) and self._wal_has(self._wal_end() + self.reserve // 2))

    def _measure(self) -> int:
        """Returns the size of the database."""
        [(self._page_bytes, pages, streams)] = self._writer.rows(
            "SELECT *, (SELECT coalesce(max(id), 0) FROM witness_streams) FROM pragma_page_size, pragma_page_count"
        )
        self.reserve = min(RESERVE_BYTES_MAX, RESERVE_BYTES + streams * RESERVE_BYTES_PER_STREAM)
        return int(pages * self._page_bytes)

    def _keep_reserve(self) -> bool:
        size = self._wal_end() + self.reserve
        if self._wal_has(size):
            return True
        # Under the write lock, since the C library may grow a file by writing to it.
        with contextlib.suppress(sqlite3.OperationalError), self._impatient(), transaction(self._writer):
            return self._grow("-wal", size) and self._wal_has(size)
        return True  # another process is writing, and keeps the reserve itself

    def _wal_end(self) -> int:
        frames = int.from_bytes(os.pread(self._file("-shm"), 4, FRAME_COUNT_AT), sys.byteorder)
        return WAL_HEADER_BYTES + frames * (FRAME_HEADER_BYTES + self._page_bytes)

    def _wal_has(self, size: int) -> bool:
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)  # it also stops writes inside a file that is longer
        return (limit == resource.RLIM_INFINITY or size <= limit) and size <= os.fstat(self._file("-wal")).st_size

    def _grow(self, suffix: str, size: int) -> bool:
        file = self._file(suffix)
        try:
            if (has := os.fstat(file).st_size) < size:
                allocate(file, has, size)
        except OSError as error:
            return error.errno not in FULL
        return True

    def _file(self, suffix: str) -> int:
        if suffix not in self._files:
            self._files[suffix] = os.open(f"{self._path}{suffix}", os.O_RDWR)
        return self._files[suffix]

    def _checkpoint(self, mode: str) -> bool:
        with contextlib.suppress(sqlite3.OperationalError), self._impatient():
            [(busy, _, _)] = self._writer.rows(f"PRAGMA wal_checkpoint({mode})")
            return not busy
        return False

    @contextlib.contextmanager
    def _impatient(self) -> Iterator[None]:
        [(usual,)] = self._writer.rows("PRAGMA busy_timeout")
        self._writer.rows(f"PRAGMA busy_timeout = {PATIENCE_MILLIS}")
        try:
            yield
        finally:
            self._writer.rows(f"PRAGMA busy_timeout = {usual}")


def allocate(file: int, start: int, end: int) -> None:
    """Where space cannot be set aside, the file only gets its length."""
    try:
        os.posix_fallocate(file, start, end - start)
    except (AttributeError, OSError) as error:
        if isinstance(error, OSError) and error.errno in FULL:
            raise
        os.ftruncate(file, end)


@contextlib.contextmanager
def transaction(writer: Session) -> Iterator[None]:
    """Our own BEGIN: a deferred one fails at once if it reads and then meets another writer."""
    writer.db.execute("BEGIN IMMEDIATE")
    try:
        yield
        writer.db.execute("COMMIT")
    finally:
        writer.db.rollback()
