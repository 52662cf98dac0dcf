"""The Database port on SQLite: its file, connections and locks."""

import contextlib
import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from consumer.base.privacy import unquoted
from consumer.errors import ConsumerError, Misconfigured, Retryable
from consumer.store import Access, schema
from consumer.store.database import UNFORESEEN, Lock, NoMirror, Sql
from consumer.store.sqlite import erasure
from consumer.store.sqlite.room import Room, transaction
from consumer.store.sqlite.session import APPLICATION_ID, Session

if TYPE_CHECKING:  # a reader needs no migration
    from consumer.store.migrations.tables import Editor

BUSY_SECONDS = 30
QUIET_SECONDS = 2
QUIET_WAL_BYTES = 2**20
WRITER_PRAGMAS = (
    "page_size = 8192",
    "journal_mode = WAL",
    "synchronous = FULL",
    "secure_delete = ON",
    "cache_size = -4096",
    "wal_autocheckpoint = 4096",
    f"journal_size_limit = {64 * 2**20}",
)


class Sqlite:
    writers = 1

    def __init__(self, path: str, access: Access) -> None:
        self.label, self._path, self._access = path, Path(path).resolve(), access
        self.location = str(self._path)
        self._turn = threading.Lock()
        self._writer: Session | None = None
        self._room: Room | None = None
        self._eraser = erasure.Eraser(self, self._clear)
        self._readers: list[Session] = []
        self._lock_file: int | None = None
        try:
            self._path.stat()
        except FileNotFoundError:
            if access not in ("create", "edit"):
                raise NoMirror(f"There is no mirror at {path} yet. Start one with `consumer run`.") from None
        except OSError as error:
            raise self._unusable(error.strerror) from None
        with self._translated():
            if access != "read":
                self._prepare_file()
            self._file, self._written_at = self._path.stat(), time.monotonic()
            blank = self._is_blank()
            if blank and access not in ("create", "edit"):
                raise NoMirror(f"The mirror at {path} is empty. Start it with `consumer run`.")
        if access == "create":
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

        with self._my_turn() as connection, transaction(connection):
            yield SqliteEditor(connection)

    @contextlib.contextmanager
    def read(self) -> Iterator[Sql]:
        with self._translated():
            try:
                connection = self._readers.pop()
            except IndexError:
                connection = self._connect(["query_only = ON", "cache_size = -512"])  # each write empties it
            try:
                connection.db.execute("BEGIN")
                yield connection
            finally:
                connection.db.rollback()
                self._readers.append(connection)

    def try_lock(self, lock: Lock) -> bool:
        try:
            self._set_lock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, lock: Lock) -> None:
        self._set_lock(lock, fcntl.LOCK_UN)

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for name, suffix in (("database", ""), ("wal", "-wal")):
            with contextlib.suppress(OSError):
                sizes[name] = os.path.getsize(f"{self._path}{suffix}")
        return sizes

    def erase(self, *, now: bool = False) -> Iterator[bool]:
        return self._eraser.steps(now=now)

    def close(self) -> None:
        if self._room:
            with contextlib.suppress(ConsumerError):  # the duty stays for the next process
                self._eraser.finish_if_small()
        with self._turn, contextlib.ExitStack() as last:
            if self._room:
                last.callback(self._room.close)
                with contextlib.suppress(sqlite3.Error, OSError):
                    self._room.empty_wal()
            # A read-only connection closes last. Any other would delete the -wal and -shm files, and a
            # reader who may not write the folder cannot make them again.
            with contextlib.suppress(sqlite3.Error):
                if self._access != "read":
                    last.callback(self._connect(["schema_version"], "ro").db.close)
            while self._readers:
                self._readers.pop().db.close()
            if self._writer:
                self._writer.db.close()
            if self._lock_file is not None:
                os.close(self._lock_file)
            self._writer = self._room = self._lock_file = None

    def _connect(self, pragmas: Sequence[str], mode: str = "rw") -> Session:
        uri = f"{self._path.as_uri()}?mode={'ro' if self._access == 'read' else mode}"
        raw = sqlite3.connect(uri, timeout=BUSY_SECONDS, uri=True, isolation_level=None, check_same_thread=False)
        for pragma in pragmas:
            raw.execute(f"PRAGMA {pragma}")
        return Session(raw)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Session]:
        with self._my_turn() as writer:
            room = self._room_of(writer)
            quiet = time.monotonic() - self._written_at > QUIET_SECONDS
            if quiet and self.sizes().get("wal", 0) > room.reserve + QUIET_WAL_BYTES:
                room.empty_wal()
            writer.dropped_records = False
            try:
                with room.transaction():
                    yield writer
                    if writer.dropped_records:
                        writer.run(erasure.NOTE_DUTY)
            finally:
                self._written_at = time.monotonic()

    @contextlib.contextmanager
    def _my_turn(self) -> Iterator[Session]:
        with self._turn, self._translated():
            self._require_same_file()
            self._writer = self._writer or self._connect(WRITER_PRAGMAS)
            yield self._writer
            self._require_same_file()

    def _room_of(self, writer: Session) -> Room:
        """Only once the tables exist."""
        if self._room is None:
            for trigger in erasure.TRIGGERS:
                writer.run(trigger)
            self._room = Room(self._path, writer, self.read)
        return self._room

    def _clear(self, pages: range) -> bool:
        with self._my_turn() as writer:
            return self._room_of(writer).clear(pages)

    def _require_same_file(self) -> None:
        """SQLite would go on writing to a file that no one can open any more."""
        with contextlib.suppress(OSError):
            if os.path.samestat(self._file, self._path.stat()):
                return
        raise Misconfigured(f"{self.label} was deleted or replaced while in use. Start the worker again.")

    def _prepare_file(self) -> None:
        try:
            with contextlib.suppress(FileExistsError):  # SQLite gives its other files this one's mode
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            if not self._path.stat().st_size:  # as any client leaves behind that looked before there was a mirror
                self._path.chmod(0o600)
        except OSError as error:
            raise self._unusable(error.strerror) from None
        if not (os.access(self._path, os.W_OK) and os.access(self._path.parent, os.W_OK)):
            raise self._unusable("the file or its folder is not writable")

    def _is_blank(self) -> bool:
        with self.read() as sql:
            if not sql.rows("SELECT 1 FROM sqlite_master LIMIT 1"):
                return True
            if sql.rows("PRAGMA application_id") != [(APPLICATION_ID,)]:
                raise Misconfigured(f"{self.label} is another program's database. Give the mirror a file of its own.")
            if self._access in ("read", "write"):
                schema.require_current(sql, writing=self._access == "write")
        return False

    def _set_lock(self, lock: Lock, operation: int) -> None:
        with self._turn if self._lock_file is None else contextlib.nullcontext():
            if self._lock_file is None:
                self._lock_file = self._open_lock_file()
        fcntl.lockf(self._lock_file, operation, 1, (lock.number % 2**31) << 31 | lock.lease)

    def _open_lock_file(self) -> int:
        try:
            owner = self._path.stat()
            descriptor = os.open(f"{self._path}-lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            if os.geteuid() == 0:  # or the service could not open it afterwards
                os.fchown(descriptor, owner.st_uid, owner.st_gid)
        except OSError as error:
            raise self._unusable(f"its lock file: {error.strerror}") from None
        return descriptor

    def _unusable(self, cause: object) -> ConsumerError:
        return Misconfigured(f"Cannot use {self.label}: {cause}. Check its folder, its owner and its permissions.")

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                raise Misconfigured(
                    f"{self.label} is damaged, or is not a SQLite database ({error}). "
                    "Restore it from a backup, or move it aside and reconcile."
                ) from None
            if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
                raise self._unusable(error) from None
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
                raise Retryable(f"{self.label} is busy: another program holds its write lock.") from None
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise Retryable(f"{self.label}: {error}. Check the disk and its free space.") from None
            raise ConsumerError(f"{self.label}: {unquoted(error)}. {UNFORESEEN}") from None
