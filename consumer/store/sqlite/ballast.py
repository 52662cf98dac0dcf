"""Keeps a full disk from hiding a halt or a block, with a `-ballast` file that holds space for them.

Once the disk is full, each urgent write gets one slice of that space just before it commits. Other writes are refused
until the ballast is whole again. The slices are small, because another program may take whatever is left of each.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from consumer.errors import Retryable
from consumer.store.database import Sql
from consumer.store.sqlite.locks import open_beside
from consumer.store.sqlite.session import Session

SLICE_BYTES = 64 * 2**10
SPARE_SLICES = 8  # on top of one for each stream
SLICES_MAX = 1024
SHORTAGE_SECONDS = 300  # for how long after a failed write the disk still counts as full

ALARMS = "SELECT id, halted, blocked FROM witness_streams WHERE halted NOTNULL OR blocked NOTNULL"
CLAIMS = "SELECT id, owner FROM witness_streams WHERE owner NOTNULL"  # only a stream's writer can halt or block it


class Ballast:
    """Keeps the `-ballast` file at its size, and frees parts of it. Its methods need the mirror's write lock."""

    def __init__(self, mirror: Path, read: Callable[[], contextlib.AbstractContextManager[Sql]]) -> None:
        self._mirror, self._read = mirror, read
        self._short_until = 0.0

    @contextlib.contextmanager
    def transaction(self, writer: Session) -> Iterator[None]:
        """Opens a write transaction, which may use the ballast only if it stores a halt, a block or a claim."""
        [(streams,)] = writer.rows("SELECT coalesce(max(id), 0) FROM witness_streams")
        wanted = min(SLICES_MAX, SPARE_SLICES + streams) * SLICE_BYTES
        size, changes = self._resize(wanted), writer.db.total_changes
        try:
            with writer.transaction():
                yield
                if writer.db.total_changes > changes and (size < wanted or time.monotonic() < self._short_until):
                    # The second half is for alarms alone, so that a worker which keeps restarting cannot use it up.
                    if self._adds(writer, ALARMS) or (size > wanted // 2 and self._adds(writer, CLAIMS)):
                        self._resize(max(0, size - SLICE_BYTES))
                    elif size < wanted:
                        raise Retryable(f"{self._mirror}: the disk is full. Check the disk and its free space.")
        except sqlite3.OperationalError:
            self._short_until = time.monotonic() + SHORTAGE_SECONDS
            writer.checkpoint("RESTART")  # The next write can then reuse the space that the WAL has.
            raise

    def _resize(self, wanted: int) -> int:
        """Brings the file as near to this size as the disk allows, and returns its size."""
        size = 0
        with contextlib.suppress(OSError), open_beside(self._mirror, "-ballast") as file:
            size = file.truncate(wanted) if file.tell() > wanted else file.tell()
            while size < wanted:  # Random bytes, since a file system may compress zeroes to nothing.
                size += file.write(os.urandom(min(SLICE_BYTES, wanted - size)))
        return size

    def _adds(self, writer: Session, query: str) -> bool:
        """Returns True if the open transaction gives the query a row that the committed data does not."""
        with self._read() as committed:
            return bool(set(writer.rows(query)) - set(committed.rows(query)))
