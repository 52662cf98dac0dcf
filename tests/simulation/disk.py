"""The real SQLite store, held in memory, with locks that die with a simulated process."""

import contextlib
import functools
import sqlite3

from consumer.errors import Retryable
from consumer.store.migrations import migrate
from consumer.store.sqlite import database as sqlite
from consumer.store.sqlite.editor import SqliteEditor

TABLES = """
CREATE TABLE copied (stream, record_id, record, PRIMARY KEY (stream, record_id));
CREATE TABLE counted (stream, event_id, kind, record_id, times, PRIMARY KEY (stream, event_id));
CREATE TABLE oracle_scanned (stream PRIMARY KEY, witness);
CREATE TABLE oracle_unhandled (event_id PRIMARY KEY);
CREATE TABLE oracle_deleted (record_id PRIMARY KEY);
CREATE TABLE oracle_displaced (stream, record_id, record, was_kept);
"""


@functools.cache
def blank():
    raw = sqlite3.connect(":memory:", isolation_level=None)
    raw.execute("BEGIN")
    migrate(SqliteEditor(sqlite.Session(raw)))
    raw.execute("COMMIT")
    raw.executescript(TABLES)
    return raw.serialize()


class Unguarded(sqlite3.Connection):
    def set_authorizer(self, authorizer):
        """Setting one has SQLite prepare every statement again, which costs a tenth of a seed's time."""


class Disk:
    def __init__(self, guarded):
        """Our handler tries nothing that is forbidden, so only some seeds need to show that the guard allows it."""
        self.locks, self._factory = {}, sqlite3.Connection if guarded else Unguarded
        self.restore(blank())

    def backup(self):
        return self.raw.serialize()

    def restore(self, image):
        self.raw = sqlite3.connect(":memory:", isolation_level=None, factory=self._factory, cached_statements=1000)
        self.raw.deserialize(image)
        self.raw.executescript("PRAGMA temp_store = MEMORY; PRAGMA locking_mode = EXCLUSIVE")
        self.connection = sqlite.Session(self.raw)

    def rows(self, query, *params):
        return self.raw.execute(query, params).fetchall()


class Database(sqlite.Sqlite):
    """One process's handle. Each job runs whole on the one thread, so all can share a connection."""

    def __init__(self, world):
        self._world, self._disk = world, world.disk
        self.label = "the simulated disk"

    @contextlib.contextmanager
    def _writing(self):
        world, raw = self._world, self._disk.raw
        fault = world.random.random() / world.flakiness if world.faulty else 1
        before = world.oracle.before_write()
        raw.execute("BEGIN IMMEDIATE")
        try:
            yield self._disk.connection
            if fault < 0.1:
                raise Retryable("the disk is full")
            world.oracle.after_write(before)
            raw.execute("COMMIT")
        finally:
            raw.rollback()
        if fault < 0.2:
            raise Retryable("the commit landed, but its answer was lost")

    @contextlib.contextmanager
    def read(self):
        yield self._disk.connection

    def try_lock(self, lock):
        return self._disk.locks.setdefault(lock, self) is self

    def unlock(self, lock):
        if self._disk.locks.get(lock) is self:
            del self._disk.locks[lock]

    def close(self):
        for lock in list(self._disk.locks):
            self.unlock(lock)
