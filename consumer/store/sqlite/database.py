"""Provides the `Database` on SQLite, with its file, its connections, its write lock and the size of its WAL."""

import contextlib
import logging
import math
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from consumer.base.logs import log, unquoted
from consumer.errors import ConsumerError, Misconfigured, Retryable
from consumer.store import Access, schema, views
from consumer.store.database import ERASURE_OBSTACLES, UNFORESEEN, Lock, NoMirror, Sql, UnerasedText
from consumer.store.sqlite import erasure
from consumer.store.sqlite.ballast import Ballast
from consumer.store.sqlite.locks import ERASING, WRITING, Locks, require_local, unusable
from consumer.store.sqlite.session import BUSY_SECONDS, Session, code_of

if TYPE_CHECKING:  # A reader does not need to load the migrations.
    from consumer.store.migrations.tables import Editor

MIB = erasure.MIB
QUIET_SECONDS = 2
BACKLOG_WRITE_SECONDS = 0.25  # a transaction that takes this long is a sign of a backlog
QUIET_WAL_BYTES, USUAL_WAL_BYTES, BACKLOG_WAL_BYTES = MIB, 64 * MIB, 256 * MIB
WRITER_PRAGMAS = (
    "page_size = 4096",  # A change to one row writes a dozen pages, so larger ones would multiply the bytes written.
    "journal_mode = WAL",
    "synchronous = FULL",
    "secure_delete = ON",
    "cache_size = -4096",
    "wal_autocheckpoint = 0",  # `_checkpoint_if_due` does it
    f"journal_size_limit = {USUAL_WAL_BYTES}",
)


def has_wal_reset_bug(version: tuple[int, ...]) -> bool:
    """Returns True if this SQLite can corrupt a file that two connections write and checkpoint at once."""
    return not (version >= (3, 51, 3) or (3, 50, 7) <= version < (3, 51) or (3, 44, 6) <= version < (3, 45))


def is_up_to_date(sql: Sql, names: set[str]) -> bool:
    """Returns True if the mirror has this build's format and views, so that a worker need not load the migrations."""
    if not names or schema.require_known(sql, writing=True) < schema.VERSION:
        return False
    stored, wanted = sql.rows("SELECT name, definition FROM witness_views"), views.definitions(sql.dialect)
    return wanted.keys() <= names and wanted.items() <= set(stored)


class Sqlite:
    """Keeps one connection for writes, and a pool of connections for reads."""

    writers = 1

    def __init__(self, path: str, access: Access) -> None:
        self.label, self._path, self._access = path, Path(path).resolve(), "read" if access == "check" else access
        self.location, may_create = str(self._path), access in ("create", "edit")
        self._mutex, self._ballast = threading.Lock(), Ballast(self._path, self.read)
        self._writer: Session | None = None
        self._readers: list[Session] = []
        self._written_at, self._backlog_until, self._logged_wal_bytes = time.monotonic(), 0.0, 0
        if access != "read":
            require_local(Path(path))
        self._file: os.stat_result = self._open_file(may_create)
        self._locks = Locks(self._path, self._file)
        with self.read() as sql:
            if names := {name for (name,) in sql.rows("SELECT name FROM sqlite_master")}:
                if "witness_schema" not in names:
                    raise Misconfigured(f"{path} is another program's database. Give the mirror a file of its own.")
            elif not may_create:
                raise NoMirror(f"The mirror at {path} is empty. Start it with `consumer run`.")
            if access == "check":
                from consumer.store.migrations import require_free_names
                from consumer.store.sqlite.editor import SqliteEditor

                require_free_names(SqliteEditor(cast(Session, sql)))
            if not may_create:
                schema.require_current(sql, writing=access == "write")
            must_migrate = access == "create" and not is_up_to_date(sql, names)
        if must_migrate:
            from consumer.store.migrations import migrate

            with self.edit() as editor:
                migrate(editor)

    @contextlib.contextmanager
    def write(self) -> Iterator[Sql]:
        with self._writing() as connection:
            schema.require_current(connection, writing=True)
            yield connection

    @contextlib.contextmanager
    def edit(self) -> Iterator["Editor"]:
        from consumer.store.sqlite.editor import SqliteEditor

        with self._write_locked() as connection, connection.transaction():
            yield SqliteEditor(connection)

    @contextlib.contextmanager
    def read(self) -> Iterator[Sql]:
        if self._access == "read" and not self._is_same_file():  # A restore or a rebuild has replaced it.
            current = Sqlite(self.location, "read")
            self._file, self._readers = current._file, current._readers
        readers = self._readers
        with self._translated():
            try:
                connection = readers.pop()
            except IndexError:
                connection = self._connect(["query_only = ON", "cache_size = -512"])  # Each write clears this cache.
            try:
                connection.db.execute("BEGIN")
                yield connection
            finally:
                connection.db.rollback()
                readers.append(connection)

    def try_lock(self, lock: Lock) -> bool:
        return self._locks.try_lock(lock)

    def unlock(self, lock: Lock) -> None:
        self._locks.unlock(lock)

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for name, suffix in (("database", ""), ("wal", "-wal")):
            with contextlib.suppress(OSError):
                sizes[name] = os.path.getsize(f"{self._path}{suffix}")
        return sizes

    def unerased_text(self) -> UnerasedText | None:
        with self.read() as sql:
            return erasure.unerased_text(sql)

    def erase(self, through_millis: float = math.inf) -> None:
        from consumer.base.runtime import long_job  # A reader does not need to load asyncio.

        with self._write_locked() as writer, long_job():
            schema.require_current(writer, writing=True)
            self._locks.wait(ERASING, BUSY_SECONDS)
            try:
                erasure.erase(writer, self._path, through_millis)
            except OSError as error:
                raise Retryable(f"{error.filename}: {error.strerror}. Check the disk and its free space.") from None

    def close(self) -> None:
        with self._mutex, contextlib.ExitStack() as last:
            last.callback(lambda: self._locks.unlock(*self._locks.held))
            with contextlib.suppress(sqlite3.Error, ConsumerError):
                if self._writer and self.try_lock(WRITING):
                    self._writer.checkpoint("TRUNCATE")
                # A read-only connection closes last. Any other would delete the -wal and -shm files, and a
                # reader who may not write the folder cannot make them again.
                if self._access != "read":
                    last.callback(self._connect(["schema_version"], "ro").db.close)
            for connection in filter(None, [*self._readers, self._writer]):
                connection.db.close()
            self._writer, self._readers = None, []

    def _connect(self, pragmas: Sequence[str], mode: str = "rw") -> Session:
        uri = f"{self._path.as_uri()}?mode={'ro' if self._access == 'read' else mode}"
        raw = sqlite3.connect(uri, timeout=BUSY_SECONDS, uri=True, isolation_level=None, check_same_thread=False)
        for pragma in pragmas:
            raw.execute(f"PRAGMA {pragma}")
        return Session(raw)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Session]:
        with self._write_locked() as writer:
            started = time.monotonic()
            with self._ballast.transaction(writer):
                yield writer
            self._checkpoint_if_due(writer, started)

    @contextlib.contextmanager
    def _write_locked(self) -> Iterator[Session]:
        """Lends the writing connection, while no other thread or process of ours writes or checkpoints."""
        with self._mutex, self._translated():
            self._require_same_file()
            try:
                self._take_write_lock()
                self._writer = self._writer or self._connect(WRITER_PRAGMAS)
                yield self._writer
            finally:
                self._locks.unlock(WRITING, ERASING)
            self._require_same_file()

    def _take_write_lock(self) -> None:
        """Waits for our own lock. A wait behind an erasure may be longer, and does not count as being stuck."""
        from consumer.base.runtime import long_job

        for _ in range(BUSY_SECONDS):
            if self._locks.wait(WRITING, 1):
                return
            if not self._locks.wait(ERASING, 0.1):  # Another waiter may be trying it too, but only for a moment.
                with long_job():
                    if not self._locks.wait(ERASING, erasure.pause_seconds_max(self._path)):
                        break
            self._locks.unlock(ERASING)
        raise Retryable(f"{self.label} is busy: another `consumer` process holds its write lock.")

    def _checkpoint_if_due(self, writer: Session, started: float) -> None:
        """Copies a long WAL into the database after a write, and logs one that a reader keeps from being reused.

        A backlog changes the same pages of the indexes again and again, so it waits longer, and copies each only once.
        After a quiet spell, the WAL's space is given back too.
        """
        is_quiet, self._written_at = started - self._written_at > QUIET_SECONDS, time.monotonic()
        if self._written_at - started > BACKLOG_WRITE_SECONDS:
            self._backlog_until = self._written_at + QUIET_SECONDS
        size = self.sizes().get("wal", 0)
        limit = BACKLOG_WAL_BYTES if started < self._backlog_until else USUAL_WAL_BYTES
        if size > (QUIET_WAL_BYTES if is_quiet else limit):
            if writer.checkpoint("TRUNCATE" if is_quiet else "PASSIVE"):
                self._logged_wal_bytes = 0
            elif size > 2 * max(limit, self._logged_wal_bytes):
                self._logged_wal_bytes = size
                said = f"{self.label}-wal has grown to {size // MIB:,} MiB. {ERASURE_OBSTACLES['reader']}"
                log(logging.WARNING, "wal_growing", said)

    def _require_same_file(self) -> None:
        """Raises if the file was deleted or replaced. SQLite would go on writing where no one can read."""
        if not self._is_same_file():
            raise Misconfigured(f"{self.label} was deleted or replaced while in use. Start the worker again.")

    def _is_same_file(self) -> bool:
        try:
            return os.path.samestat(self._file, os.stat(self.location))
        except OSError:
            return False

    def _open_file(self, may_create: bool) -> os.stat_result:
        """Checks that this access can use the file, and returns its status. A new or empty file is made private."""
        try:
            if may_create:
                with contextlib.suppress(FileExistsError):  # SQLite gives its other files this one's mode.
                    os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
                if not self._path.stat().st_size:  # A client that looked before there was a mirror leaves one.
                    self._path.chmod(0o600)
            status = self._path.stat()
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not may_create:
                raise NoMirror(f"There is no mirror at {self.label} yet. Start one with `consumer run`.") from None
            raise unusable(self.label, error.strerror) from None
        if self._access != "read" and not (os.access(self._path, os.W_OK) and os.access(self._path.parent, os.W_OK)):
            raise unusable(self.label, "the file or its folder is not writable")
        return status

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        """Turns each of SQLite's errors into one of ours, whose class says whether trying again can help."""
        try:
            yield
        except sqlite3.Error as error:
            code = code_of(error)
            if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                raise Misconfigured(
                    f"{self.label} is damaged, or is not a SQLite database ({error}). "
                    "Restore it from a backup, or move it aside and reconcile."
                ) from None
            if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
                raise unusable(self.label, error) from None
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
                raise Retryable(f"{self.label} is busy: another program holds its write lock.") from None
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise Retryable(f"{self.label}: {error}. Check the disk and its free space.") from None
            raise ConsumerError(f"{self.label}: {unquoted(error)}. {UNFORESEEN}") from None
