"""The Database port on SQLite."""

import contextlib
import fcntl
import os
import sqlite3
import threading
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import sqlite_utils

from consumer.errors import Misconfigured, Problem, Trouble
from consumer.model import Db
from consumer.store import Access, schema
from consumer.store.database import Dialect, Lock, Match, NoMirror, Sql
from consumer.store.sqlite_guest import guest
from consumer.store.words import search_text

APPLICATION_ID = int.from_bytes(b"WtnC")
BUSY_SECONDS = 30
ROWS_PER_INSERT = (256, 32, 4, 1)  # few sizes, so that the prepared statements are reused
INDEXED = "coalesce(search_text, text || coalesce(' ' || more_text, ''))"
DIALECT = Dialect(
    now_millis="round((julianday('now') - 2440587.5) * 86400000)",
    timestamp="strftime('%Y-%m-%dT%H:%M:%fZ', {millis} / 1000.0, 'unixepoch')",
    json_text="json_extract({column}, '$.{field}')",
    json_flag="json_extract({column}, '$.{field}')",
    has_tag="EXISTS (SELECT 1 FROM json_each(r.tags) WHERE value = ?)",
    contains="instr({column}, ?) > 0",
    skip_locked="",
    # The driver gives up the interpreter for each row that it fetches, and must wait to get it back.
    all_rows="json_group_array(json_array({columns}))",
)
WRITER_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "secure_delete = ON",
    "cache_size = -8192",
    "wal_autocheckpoint = 8192",
    f"journal_size_limit = {64 * 2**20}",
)

migrations = sqlite_utils.Migrations("witness-consumer")


@migrations()
def initial(db: sqlite_utils.Database) -> None:
    types = {"serial": int, "int": int, "u64": bytes, "text": str, "name": str}  # bytes: stored as given
    for table in schema.TABLES:
        columns = {name: types[kind] for name, kind in table.typed_columns().items()}
        db.table(table.name).create(columns, pk=table.key)
        for statement in table.index_statements():
            db.execute(statement)
    db.execute("CREATE VIRTUAL TABLE witness_search USING fts5(words, content='', tokenize='ascii')")
    for name, query in schema.views(DIALECT).items():
        db.create_view(name, query)
    db.table("witness_schema").insert({"version": 1})
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")


class Connection:
    dialect = DIALECT

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.db = sqlite_utils.Database(connection, execute_plugins=False, recursive_triggers=False)

    def run(self, statement: str, params: Sequence[Any] = ()) -> int:
        return self._execute(statement, params).rowcount

    def rows(self, statement: str, params: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self._execute(statement, params).fetchall()

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        head, row, done = (
            f"INSERT INTO {table} ({', '.join(columns)}) VALUES ",
            ",".join("?" * len(columns)),
            0,
        )
        for size in ROWS_PER_INSERT:
            while len(rows) - done >= size:
                values = list(chain.from_iterable(rows[done : done + size]))
                self.db.execute(head + ",".join([f"({row})"] * size), values)
                done += size

    def add_records(self, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        [(last,)] = self.rows("SELECT coalesce(max(id), 0) FROM witness_records")
        self.insert("witness_records", [*columns, "search_text"], [(*r, search_text(r[-2], r[-1])) for r in rows])
        self.run(
            f"INSERT INTO witness_search (rowid, words) SELECT id, {INDEXED} FROM witness_records WHERE id > ?",
            [last],
        )

    def drop_records(self, keys: list[int]) -> None:
        self.run(
            f"""INSERT INTO witness_search (witness_search, rowid, words)
            SELECT 'delete', id, {INDEXED} FROM witness_records WHERE id = ANY(?) ORDER BY id""",
            [keys],
        )
        self.run("DELETE FROM witness_records WHERE id = ANY(?)", [keys])

    def match(self, phrases: Sequence[str]) -> Match:
        return Match(
            tables="witness_search CROSS JOIN witness_records r",
            condition="witness_search MATCH ? AND r.id = witness_search.rowid",
            score="-bm25(witness_search)",
            params=[" ".join(f'"{phrase}"' for phrase in phrases)],
        )

    def guest(self) -> contextlib.AbstractContextManager[Db]:
        return guest(self.db.conn)

    def taken(self, locks: Collection[Lock]) -> set[Lock]:
        return set()

    def hold(self, stream_id: int) -> None:
        """A write transaction already holds the whole file."""

    def evict(self, stream_id: int) -> None:
        """Being in a write transaction, we know that no one else is."""

    def _execute(self, statement: str, params: Sequence[Any]) -> sqlite3.Cursor:
        if "= ANY(?)" in statement:
            statement = statement.replace("= ANY(?)", "IN (SELECT value FROM json_each(?))")
            params = [msgspec.json.encode(p).decode() if isinstance(p, list) else p for p in params]
        return self.db.execute(statement, params)


class Sqlite:
    writers = 1

    def __init__(self, path: str, access: Access) -> None:
        self.label, self._path, self._access = path, Path(path).resolve(), access
        self._turn = threading.Lock()
        self._writer: Connection | None = None
        self._readers: list[Connection] = []
        self._lock_file: int | None = None
        if access != "create" and not os.path.exists(path):
            raise NoMirror(f"There is no mirror at {path} yet. Start one with `consumer run`.")
        with self._translated():
            if access != "read":
                self._prepare_file()
            blank = self._is_blank()
            if blank and access != "create":
                raise NoMirror(f"The mirror at {path} is empty. Start it with `consumer run`.")
        if access == "create":
            self._migrate()

    @contextlib.contextmanager
    def write(self) -> Iterator[Sql]:
        with self._writing() as connection:
            schema.require_current(connection)
            yield connection

    @contextlib.contextmanager
    def read(self) -> Iterator[Sql]:
        with self._translated():
            try:
                connection = self._readers.pop()
            except IndexError:
                connection = self._connect(["query_only = ON"])
            try:
                connection.db.begin()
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

    def close(self) -> None:
        with self._turn, contextlib.ExitStack() as last:
            # A read-only connection closes last. Any other would delete the -wal and -shm files, and a
            # reader who may not write the folder cannot make them again.
            with contextlib.suppress(sqlite3.Error):
                if self._access != "read":
                    last.callback(self._connect(["schema_version"], "ro").db.close)
                if self._writer:
                    self._writer.run("PRAGMA busy_timeout = 0")
                    self._writer.rows("PRAGMA wal_checkpoint(TRUNCATE)")
            while self._readers:
                self._readers.pop().db.close()
            if self._writer:
                self._writer.db.close()
            if self._lock_file is not None:
                os.close(self._lock_file)
            self._writer = self._lock_file = None

    def _connect(self, pragmas: Sequence[str], mode: str = "rw") -> Connection:
        uri = f"{self._path.as_uri()}?mode={'ro' if self._access == 'read' else mode}"
        raw = sqlite3.connect(uri, BUSY_SECONDS, uri=True, isolation_level=None, check_same_thread=False)
        for pragma in pragmas:
            raw.execute(f"PRAGMA {pragma}")
        return Connection(raw)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Connection]:
        with self._turn, self._translated():
            self._writer = self._writer or self._connect(WRITER_PRAGMAS)
            # Our own BEGIN: a deferred one fails at once if it reads and then meets another writer.
            self._writer.db.execute("BEGIN IMMEDIATE")
            try:
                yield self._writer
                self._writer.db.execute("COMMIT")
            finally:
                self._writer.db.rollback()

    def _prepare_file(self) -> None:
        try:
            with contextlib.suppress(FileExistsError):  # SQLite gives its other files this one's mode
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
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
            schema.require_current(sql)
        return False

    def _migrate(self) -> None:
        with self._writing() as connection:
            migrations.apply(connection.db)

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

    def _unusable(self, cause: object) -> Problem:
        return Misconfigured(f"Cannot use {self.label}: {cause}. Check its folder, its owner and its permissions.")

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                raise Misconfigured(
                    f"{self.label} is damaged, or is not a SQLite database ({error}). "
                    "Restore it from a backup, or move it aside and reconcile."
                ) from None
            if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
                raise self._unusable(error) from None
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
                raise Trouble(f"{self.label} is busy: another program holds its write lock.") from None
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise Trouble(f"{self.label}: {error}. Check the disk and its free space.") from None
            raise
