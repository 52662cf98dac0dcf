"""Provides the `Database` on PostgreSQL, with its connections, transactions, advisory locks and errors."""

import contextlib
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import Identifier

from consumer.errors import ConsumerError, Misconfigured, Retryable
from consumer.store import Access, schema
from consumer.store.database import UNFORESEEN, Denied, Lock, NoMirror, Sql
from consumer.store.migrations import migrate, require_free_names
from consumer.store.postgres.editor import PostgresEditor, catch_up_sequences
from consumer.store.postgres.session import OWN_SETTINGS, SILENCE_LIMIT, Session, lock_key, lost_race_to_create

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
# A pooler in transaction mode would lend the session that holds our locks to others, and keep it after we have gone.
# Inside a transaction the session stays ours, and ends with us. This one takes no snapshot, so vacuum is not held up.
KEEP_SESSION = """BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY; SELECT set_config(name, '0', true) FROM pg_settings
    WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')"""
LOCK_LIMIT = "SET LOCAL lock_timeout = '10s'"
SCHEMA_LOCK = Lock(0, 0)
TABLES_FAILING = """SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = ? AND relkind = 'r' AND relname = ANY(?) AND NOT ({}) ORDER BY 1"""
MAY_WRITE = " AND ".join(f"has_table_privilege(c.oid, '{it}')" for it in ("SELECT", "INSERT", "UPDATE", "DELETE"))
MAY_ALTER = "pg_has_role(relowner, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE')"
# A failure to connect carries no error code, so only its words tell a refusal from an outage.
REFUSALS = (
    *("password", "authentication failed", "pg_hba.conf", "not permitted", "permission denied"),
    *("does not exist", "invalid", "certificate", "does not support SSL"),
)
READ_ONLY = "It is a read-only replica. Point the destination at the primary."

Connection = psycopg.Connection[tuple[Any, ...]]


class Postgres:
    """Keeps a pool of connections for transactions, and one more connection that holds the locks."""

    writers = 8  # With those for reads, leases and locks, a worker stays under 20 connections.

    def __init__(self, url: str, access: Access, schema_name: str | None) -> None:
        self._parameters: dict[str, Any] = CONNECTION_DEFAULTS | parsed(url) | {"client_encoding": "utf8"}
        self.label = label_of(self._parameters)
        self._opened = False
        self._idle: list[Connection] = []
        self._locks: set[Lock] = set()
        self._lock_connection: Connection | None = None
        self._lock_mutex = threading.Lock()
        self._locks_in_doubt = False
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
            with self._lock_mutex:
                self._lock_session()

    def try_lock(self, lock: Lock) -> bool:
        with self._lock_mutex:
            connection = self._lock_session()
            if lock not in self._locks and self._call(connection, "pg_try_advisory_lock", lock):
                self._locks.add(lock)
            return lock in self._locks

    def unlock(self, lock: Lock) -> None:
        with self._lock_mutex, contextlib.suppress(Retryable):  # A connection that was lost has released its locks.
            if lock in self._locks and self._lock_connection:
                self._locks.remove(lock)
                self._call(self._lock_connection, "pg_advisory_unlock", lock)

    def sizes(self) -> dict[str, int]:
        with self.read() as sql:
            query = "SELECT sum(pg_total_relation_size(name::regclass))::bigint FROM unnest(?::text[]) name"
            return {"database": sql.rows(query, [list(schema.TABLES)])[0][0]}

    def unerased_text(self) -> None:
        """Returns None. PostgreSQL reuses the space of deleted rows in its own time, so we keep no account of it."""

    def erase(self, through_millis: float = math.inf) -> None:
        tables = ", ".join(f'"{self._schema}".{table}' for table in schema.OWNED_TABLES)
        raise ConsumerError(
            "Nothing was erased, since PostgreSQL manages its own files. Run this statement as the owner of the "
            "tables. It keeps readers and writers out of each table while it rewrites that one. The server's WAL and "
            f"its archives follow your own retention.\nVACUUM (FULL, ANALYZE) {tables};"
        )

    def close(self) -> None:
        self._close_idle()
        with self._lock_mutex:
            if self._lock_connection:
                with contextlib.suppress(psycopg.Error), self._lock_connection:
                    self._lock_connection.execute("SELECT pg_advisory_unlock_all()")  # A pooler may keep the session.
            self._locks.clear()

    def _open(self, access: Access, schema_name: str | None) -> None:
        """Chooses the schema, checks that this access is possible, and for "create" makes or migrates the mirror."""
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
            if access in ("create", "check"):  # Two daemons may start on an empty database at once.
                sql.rows("SELECT pg_advisory_xact_lock(?::bigint)", [lock_key(self._schema, SCHEMA_LOCK)])
            if access == "check":
                self._try_migration(sql)
            if sql.rows(
                "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'witness_schema'", [self._schema]
            ):
                # Named in full, so that a missing privilege is reported as one.
                sql.rows(f"SELECT 1 FROM {Identifier(self._schema, 'witness_schema').as_string()}")
                if access != "read":
                    self._require_privilege(sql, MAY_WRITE, "write")
            elif access != "create":
                raise NoMirror(
                    f"There is no mirror in {self.label} yet, in the schema {self._schema!r}. "
                    "Check the schema's name, or start one with `consumer run`."
                )
            if access == "create":
                migrate(PostgresEditor(sql, self._schema))
            schema.require_current(sql, writing=access == "write")
            if access in ("write", "create"):
                catch_up_sequences(sql)

    def _try_migration(self, sql: Sql) -> None:
        """Checks that `run` could create or update the mirror, by doing so and undoing it.

        For an older format it checks only privileges and names, since moving the rows would lock its worker out.
        """
        editor = PostgresEditor(sql, self._schema)
        if "witness_schema" in editor.names() and schema.require_known(sql) < schema.VERSION:
            self._require_privilege(sql, MAY_ALTER, "migrate")
            require_free_names(editor)
            return
        sql.run("SAVEPOINT trial")
        migrate(editor)
        sql.run("ROLLBACK TO SAVEPOINT trial")

    def _require_privilege(self, sql: Sql, condition: str, verb: str) -> None:
        """Raises unless the condition holds for each of our tables, so that the lack shows before a stream starts."""
        if refused := sql.rows(TABLES_FAILING.format(condition), [self._schema, list(schema.TABLES)]):
            raise Misconfigured(
                f"This PostgreSQL user may not {verb} {self._schema}.{refused[0][0]}. "
                "Connect as the owner of the schema and its tables."
            )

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
        """Lends an idle connection or a new one, and takes it back unless it has failed."""
        with self._translated():
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            try:
                yield connection
            except errors.ReadOnlySqlTransaction:
                connection.close()  # After a failover, a new connection may reach the new primary.
                raise
            finally:
                if connection.closed:  # The idle connections have probably been lost too.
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
        with contextlib.suppress(IndexError):  # They are taken one at a time, since other threads use the list too.
            while True:
                self._idle.pop().close()

    def _lock_session(self) -> Connection:
        """Returns the connection that holds our locks.

        If that was lost, it connects again, and takes back each lock that no one else has taken meanwhile.
        """
        with contextlib.suppress(psycopg.Error):
            if self._lock_connection:
                self._lock_connection.execute("SELECT")
                self._locks_in_doubt = False
                return self._lock_connection
        if self._lock_connection:
            self._lock_connection.close()
        with self._translated():
            connection = self._connect()
            if connection.execute("SELECT pg_backend_pid()").fetchall() != [(connection.info.backend_pid,)]:
                connection.execute(KEEP_SESSION)  # Only a pooler gives out a process id that is not the server's.
        self._lock_connection = connection
        self._locks = {lock for lock in self._locks if self._call(connection, "pg_try_advisory_lock", lock)}
        self._locks_in_doubt = False
        return connection

    def _call(self, connection: Connection, function: str, lock: Lock) -> bool:
        """Calls one of the advisory lock functions, and returns whether it succeeded."""
        key = lock_key(self._schema, lock)  # As a parameter, it would keep a snapshot until the transaction ends.
        with self._translated():
            [(done,)] = connection.execute(f"SELECT {function}({key})").fetchall()
        return bool(done)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise problem_of(error, self._parameters, opened=self._opened) from None


def parsed(url: str) -> dict[str, Any]:
    """Returns the connection parameters in a URL. It hides the driver's own complaints, which quote parts of it."""
    malformed = Misconfigured(
        "The PostgreSQL URL is malformed. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "and percent-encode any punctuation in the password. Or write host=HOST dbname=DATABASE user=USER."
    )
    try:
        parameters = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise malformed from None
    host, port, name = (str(parameters.get(part, "")) for part in ("host", "port", "dbname"))
    if "@" in host + name or port.strip("0123456789,"):
        raise malformed
    return parameters


def label_of(parameters: Mapping[str, Any]) -> str:
    return f"PostgreSQL at {parameters.get('host', 'its local socket')}"


def problem_of(error: psycopg.Error, parameters: Mapping[str, Any], *, opened: bool) -> ConsumerError:
    """Returns our error for one of the driver's, with the next step. Its class says whether a retry can help.

    Once the mirror has been `opened` we know that the set-up was right, so a refusal may be a failover or a restore.
    """
    text = error.diag.message_primary or str(error)
    # These codes are for a bad value and for a trigger's own error. Either message may quote a row.
    if (error.sqlstate or "").startswith(("22", "P0")):
        text = f"{type(error).__name__} ({error.sqlstate}); the server's log has its text"
    refusal = next((line for line in text.splitlines() if any(word in line for word in REFUSALS)), None)
    cause = " ".join((refusal or text.partition("\n")[0]).split()).rstrip(".")
    if password := parameters.get("password"):
        cause = cause.replace(password, "***")
    said, refused = f"{label_of(parameters)}: {cause}.", Retryable if opened else Misconfigured
    if isinstance(error, errors.ReadOnlySqlTransaction):
        return refused(f"{said} {READ_ONLY}")
    if isinstance(error, errors.LockNotAvailable):
        return Retryable(f"{said} Another session holds a lock on the mirror. Look for it in pg_stat_activity.")
    if lost_race_to_create(error):
        return Retryable(f"{label_of(parameters)}: another transaction created the same table or index first.")
    if isinstance(error, errors.InsufficientPrivilege):
        return Denied(f"{said} Give this user a schema that it owns, and name it in destination.schema.")
    if isinstance(error, errors.DependentObjectsStillExist):
        detail = (error.diag.message_detail or "").partition("\n")[0]
        return Misconfigured(f"{said} {detail}. Nothing has changed. Have that read a public view, and start again.")
    if isinstance(error, errors.UndefinedTable) and opened:
        return Retryable(f"{said} The mirror's tables are gone. Unless a restore is under way, restart the worker.")
    if isinstance(error, errors.DuplicateTable | errors.DuplicateFunction | errors.UndefinedTable):
        return Misconfigured(f"{said} Name a schema that the mirror alone uses, and that this user owns.")
    if error.sqlstate is None and (refusal or not (opened or isinstance(error, psycopg.OperationalError))):
        return refused(f"{said} Check the user, the password, the database and the options in the destination's URL.")
    if isinstance(error, psycopg.OperationalError | psycopg.InternalError):
        return Retryable(said)
    return ConsumerError(f"{said} {UNFORESEEN}")
