"""The Database port on PostgreSQL: connections, transactions and advisory locks."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg.sql import Identifier

from consumer.errors import Misconfigured, Retryable
from consumer.store import Access, schema
from consumer.store.database import Lock, NoMirror, Sql
from consumer.store.migrations import migrate
from consumer.store.postgres import preflight
from consumer.store.postgres.editor import PostgresEditor, catch_up_sequences
from consumer.store.postgres.errors import READ_ONLY, label_of, parsed, problem_of
from consumer.store.postgres.session import OWN_SETTINGS, SILENCE_LIMIT, Session, lock_key

CONNECTION_DEFAULTS: dict[str, Any] = {
    "application_name": "witness-consumer",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "15000",
}
# By default the server keeps a vanished client's locks for two hours. And the session that holds ours is idle.
SESSION_SETTINGS = """SELECT set_config(name, value, false) FROM pg_settings JOIN (VALUES
    ('tcp_keepalives_idle', '5'), ('tcp_keepalives_interval', '2'), ('tcp_keepalives_count', '5'),
    ('idle_session_timeout', '0')) wanted (name, value) USING (name)"""
LOCK_LIMIT = "SET LOCAL lock_timeout = '10s'"
SCHEMA_LOCK = Lock(0, 0)

Connection = psycopg.Connection[tuple[Any, ...]]


class Postgres:
    writers = 8  # with the readers, the roster and the locks: under 20 connections

    def __init__(self, url: str, access: Access, schema_name: str | None) -> None:
        self._parameters: dict[str, Any] = CONNECTION_DEFAULTS | parsed(url) | {"client_encoding": "utf8"}
        self.label = label_of(self._parameters)
        self._opened = False
        self._idle: list[Connection] = []
        self._locks: set[Lock] = set()
        self._lock_connection: Connection | None = None
        self._lock_turn = threading.Lock()
        self._locks_in_doubt = False
        self._sizing = threading.Lock()
        try:
            self._open(access, schema_name)
        except BaseException:
            self.close()
            raise
        self._opened = True

    @contextlib.contextmanager
    def write(self) -> Iterator[Sql]:
        with self._writing() as session:
            schema.require_current(session, writing=True)
            yield session

    @contextlib.contextmanager
    def edit(self) -> Iterator[PostgresEditor]:
        with self._writing() as session:
            yield PostgresEditor(session, self._schema)

    @contextlib.contextmanager
    def read(self) -> Iterator[Sql]:
        begin = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {LOCK_LIMIT}"
        with self._transaction(f"{begin}; {self._settings}") as session:
            yield session
        if self._locks_in_doubt:
            with self._lock_turn:
                self._lock_session()

    def try_lock(self, lock: Lock) -> bool:
        with self._lock_turn:
            connection = self._lock_session()
            if lock not in self._locks and self._call(connection, "pg_try_advisory_lock", lock):
                self._locks.add(lock)
            return lock in self._locks

    def unlock(self, lock: Lock) -> None:
        with self._lock_turn, contextlib.suppress(Retryable):  # a lost connection has unlocked it
            if lock in self._locks and self._lock_connection:
                self._locks.remove(lock)
                self._call(self._lock_connection, "pg_advisory_unlock", lock)

    def sizes(self) -> dict[str, int]:
        with self._sizing, self.read() as sql:  # however many scrape at once, they share a connection
            names = list(schema.TABLES)
            query = "SELECT sum(pg_total_relation_size(name::regclass))::bigint FROM unnest(?::text[]) name"
            return {"database": sql.rows(query, [names])[0][0]}

    def erase(self, *, now: bool = False) -> Iterator[bool]:
        """PostgreSQL's files are its own to vacuum."""
        return iter(())

    def close(self) -> None:
        self._close_idle()
        with self._lock_turn:
            if self._lock_connection:
                self._lock_connection.close()
            self._locks.clear()

    def _open(self, access: Access, schema_name: str | None) -> None:
        with self._connection() as connection:
            [(default, durability, read_only)] = connection.execute(
                """SELECT current_schema(), current_setting('synchronous_commit'),
                current_setting('transaction_read_only')::boolean"""
            ).fetchall()
            server = f"{connection.info.host}:{connection.info.port}, database {connection.info.dbname}"
        if read_only and access != "read":
            raise Misconfigured(f"{self.label} takes no writes. {READ_ONLY}")
        self._schema: str = schema_name or default or "public"
        self.location = f"PostgreSQL at {server}, schema {self._schema}"
        # Local settings only, so that they hold behind a pooler too.
        self._settings = f"SET LOCAL search_path = {Identifier(self._schema).as_string()}; {OWN_SETTINGS}"
        self._durable = "; SET LOCAL synchronous_commit = on" if durability == "off" else ""
        if access == "edit":
            return
        with self.read() if access == "read" else self._writing() as sql:
            if access in ("create", "check"):  # two daemons may start on an empty database at once
                sql.rows("SELECT pg_advisory_xact_lock(?::bigint)", [lock_key(self._schema, SCHEMA_LOCK)])
            if access == "check":
                preflight.try_migration(sql, self._schema)
            if sql.rows(
                "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'witness_schema'", [self._schema]
            ):
                # Named in full, so that a missing privilege is reported as one.
                sql.rows(f"SELECT 1 FROM {Identifier(self._schema, 'witness_schema').as_string()}")
                if access != "read":
                    preflight.require_writable(sql, self._schema)
            elif access != "create":
                raise NoMirror(f"There is no mirror in {self.label} yet. Start one with `consumer run`.")
            if access == "create":
                migrate(PostgresEditor(sql, self._schema))
            schema.require_current(sql, writing=access == "write")
            if access in ("write", "create"):
                catch_up_sequences(sql)

    def _writing(self) -> contextlib.AbstractContextManager[Session]:
        begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; {LOCK_LIMIT}; {SILENCE_LIMIT}"
        return self._transaction(f"{begin}; {self._settings}{self._durable}")

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[Session]:
        with self._connection() as connection:
            try:
                connection.execute(begin)
                yield Session(connection, self._schema)
                if connection.execute("COMMIT").statusmessage != "COMMIT":
                    raise Retryable(f"{self.label} rolled back a transaction that we asked it to commit.")
            except BaseException:
                with contextlib.suppress(psycopg.Error):
                    connection.rollback()
                raise

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Connection]:
        with self._translated():
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            try:
                yield connection
            except psycopg.errors.ReadOnlySqlTransaction:
                connection.close()  # a new one may reach the new primary
                raise
            finally:
                if connection.closed:  # the others have probably gone the same way
                    self._close_idle()
                    self._locks_in_doubt = bool(self._locks)
                else:
                    self._idle.append(connection)

    def _connect(self) -> Connection:
        connection: Connection = psycopg.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **self._parameters
        )
        connection.execute(SESSION_SETTINGS)
        return connection

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):  # one at a time, since other threads take from the list too
            while True:
                self._idle.pop().close()

    def _lock_session(self) -> Connection:
        """After a restart it takes back each of our locks that no one else has taken meanwhile."""
        with contextlib.suppress(psycopg.Error):
            if self._lock_connection:
                self._lock_connection.execute("")
                self._locks_in_doubt = False
                return self._lock_connection
        with self._translated():
            self._lock_connection = connection = self._connect()
        self._locks = {lock for lock in self._locks if self._call(connection, "pg_try_advisory_lock", lock)}
        self._locks_in_doubt = False
        return connection

    def _call(self, connection: Connection, function: str, lock: Lock) -> bool:
        with self._translated():
            [(done,)] = connection.execute(f"SELECT {function}($1::bigint)", [lock_key(self._schema, lock)]).fetchall()
        return bool(done)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise problem_of(error, self._parameters, opened=self._opened) from None
