"""The Database port on PostgreSQL: connections, transactions and advisory locks."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import Identifier

from consumer.errors import Misconfigured, Problem, Trouble
from consumer.store import Access, schema
from consumer.store.database import Lock, NoMirror, Sql
from consumer.store.postgres_schema import create_schema
from consumer.store.postgres_sql import Session, lock_key

CONNECTION_DEFAULTS = {
    "application_name": "witness-consumer",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "15000",
}
REFUSALS = ("password", "authentication failed", "does not exist", "pg_hba.conf", "permission denied")
SCHEMA_LOCK = Lock(0, 0)

Connection = psycopg.Connection[tuple[Any, ...]]


class Postgres:
    writers = 4

    def __init__(self, url: str, access: Access, schema_name: str | None) -> None:
        try:
            self._parameters: dict[str, Any] = CONNECTION_DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:  # its message would quote the URL
            raise Misconfigured("The PostgreSQL URL is malformed. Percent-encode any punctuation in it.") from None
        if any("@" in str(self._parameters.get(part, "")) for part in ("host", "port", "dbname")):
            raise Misconfigured("The PostgreSQL URL has a stray @. Percent-encode the password's punctuation.")
        self.label = f"PostgreSQL at {self._parameters.get('host', 'its local socket')}"
        self._idle: list[Connection] = []
        self._locks: set[Lock] = set()
        self._lock_connection: Connection | None = None
        self._lock_turn = threading.Lock()
        self._locks_in_doubt = False
        with self._connection() as connection:
            query = "SELECT current_schema(), current_setting('synchronous_commit')"
            [(default, durability)] = connection.execute(query).fetchall()
        self._schema: str = schema_name or default or "public"
        # Local settings only, so that they hold behind a pooler too.
        self._settings = f"SET LOCAL search_path = {Identifier(self._schema).as_string()}; SET LOCAL jit = off"
        self._durable = "; SET LOCAL synchronous_commit = on" if durability == "off" else ""
        self._open_schema(access)

    @contextlib.contextmanager
    def write(self) -> Iterator[Sql]:
        with self._writing() as session:
            schema.require_current(session)
            yield session

    @contextlib.contextmanager
    def read(self) -> Iterator[Sql]:
        with self._transaction(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {self._settings}") as session:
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
        with self._lock_turn, contextlib.suppress(Trouble):  # a lost connection has unlocked it
            if lock in self._locks and self._lock_connection:
                self._locks.remove(lock)
                self._call(self._lock_connection, "pg_advisory_unlock", lock)

    def sizes(self) -> dict[str, int]:
        with self.read() as sql:
            names = [table.name for table in schema.TABLES]
            query = "SELECT sum(pg_total_relation_size(name::regclass))::bigint FROM unnest(?::text[]) name"
            return {"database": sql.rows(query, [names])[0][0]}

    def close(self) -> None:
        self._close_idle()
        with self._lock_turn:
            if self._lock_connection:
                self._lock_connection.close()
            self._locks.clear()

    def _open_schema(self, access: Access) -> None:
        with self._writing() if access == "create" else self.read() as sql:
            if access == "create":  # two daemons may start on an empty database at once
                sql.rows("SELECT pg_advisory_xact_lock(?::bigint)", [lock_key(self._schema, SCHEMA_LOCK)])
            if sql.rows(
                "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'witness_schema'", [self._schema]
            ):
                schema.require_current(sql)
            elif access == "create":
                create_schema(sql, self._schema)
            else:
                raise NoMirror(f"There is no mirror in {self.label} yet. Start one with `consumer run`.")

    def _writing(self) -> contextlib.AbstractContextManager[Session]:
        begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '10s'"
        return self._transaction(f"{begin}; {self._settings}{self._durable}")

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[Session]:
        with self._connection() as connection:
            try:
                connection.execute(begin)
                yield Session(connection, self._schema)
                if connection.execute("COMMIT").statusmessage != "COMMIT":
                    raise Trouble(f"{self.label} rolled back a transaction that we asked it to commit.")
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
            finally:
                if connection.closed:  # the others have probably gone the same way
                    self._close_idle()
                    self._locks_in_doubt = bool(self._locks)
                else:
                    self._idle.append(connection)

    def _connect(self) -> Connection:
        settings: dict[str, Any] = self._parameters | {"client_encoding": "utf8"}
        return psycopg.connect(autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **settings)

    def _close_idle(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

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
            if problem := self._problem(error):
                raise problem from None
            raise

    def _problem(self, error: psycopg.Error) -> Problem | None:
        cause = " ".join((error.diag.message_primary or str(error).partition("\n")[0]).split()).rstrip(".")
        if password := self._parameters.get("password"):
            cause = cause.replace(password, "***")
        said = f"{self.label}: {cause}."
        if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
            problem = Trouble if self._locks else Misconfigured  # once we are running, it may be a failover
            self._close_idle()
            return problem(f"{said} It is a read-only replica. Point the destination at the primary.")
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            return Misconfigured(f"{said} Give this user a schema that it owns, and name it in destination.schema.")
        if isinstance(error, psycopg.errors.DuplicateTable | psycopg.errors.UndefinedTable):
            return Misconfigured(f"{said} Name a schema that the mirror alone uses, and that this user owns.")
        if error.sqlstate is None and not self._locks and any(word in cause for word in REFUSALS):
            return Misconfigured(f"{said} Check the user, the password and the database in the destination's URL.")
        if isinstance(error, psycopg.OperationalError | psycopg.errors.IdleInTransactionSessionTimeout):
            return Trouble(said)
        return None
