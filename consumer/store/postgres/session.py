"""An open PostgreSQL transaction."""

import contextlib
import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader

from consumer.model import Db, Indexing
from consumer.store.database import Dialect, Lock, Ranking, u64
from consumer.store.postgres import search
from consumer.store.postgres.guard import handler_db, numbered
from consumer.store.words import indexed_words

# Each of our statements has an index. A plan made for its values would trust the statistics, which know nothing
# of a young table or a new stream, and would then read the whole stream for each page.
PLANNING = {"plan_cache_mode": "force_generic_plan"} | dict.fromkeys(
    ("enable_seqscan", "enable_bitmapscan", "enable_mergejoin", "enable_hashjoin", "jit"), "off"
)
OWN_SETTINGS = "; ".join(f"SET LOCAL {name} = {value}" for name, value in PLANNING.items())
USUAL_SETTINGS = "; ".join(f"SET LOCAL {name} TO DEFAULT" for name in PLANNING if name != "jit")
SILENCE_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = '15s'"  # frees a frozen process's row locks
NO_SILENCE_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = 0"
SCANNED_ROWS = 250
HOLD_LEASE = -1  # no writer's lock has this one
ADVISORY_LOCKS = """SELECT pid, (classid::bigint << 32) | objid::bigint AS key FROM pg_locks
    WHERE locktype = 'advisory' AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
DIALECT = Dialect(
    now_millis="(extract(epoch FROM statement_timestamp()) * 1000)::bigint",
    timestamp="to_timestamp({millis} / 1000.0)",
    json_text="({column}::json ->> '{field}')",
    json_flag="({column}::json ->> '{field}')::boolean",
    has_tag="r.tags::jsonb @> to_jsonb(?::text)",
    has_metadata="r.metadata::jsonb -> ?::text IN (to_jsonb(?::text), ?::jsonb)",
    json_quote="to_json({text})::text",
    find="strpos({text}, {part})",
    byte_size="octet_length({text})",
    record_text="""CASE WHEN r.text_length >= 0 THEN substr(r.record, r.text_at::int, r.text_length::int)
        ELSE coalesce(r.text, substr(r.record, r.text_at::int, -r.text_length::int)::json #>> '{}') END""",
    in_handler="current_setting('witness.guest', true) = 'on'",
    # A stream's records follow the function's, so it runs whatever the plan, and even if no record matches.
    # It claims many rows, so that a join with `stream_status` comes first. The OFFSET lets other joins use an index.
    guard="""witness_streams s CROSS JOIN LATERAL ((SELECT * FROM witness_refusal({refusal}) OFFSET 0)
        UNION ALL SELECT * FROM witness_records) r WHERE r.stream_id = s.id * s.loaded""",
    skip_locked="FOR UPDATE SKIP LOCKED",
    table_lockers="""SELECT pid FROM pg_locks WHERE relation = 'witness_streams'::regclass AND granted
        AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock')
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())""",
)


def lock_key(schema: str, lock: Lock) -> int:
    """Advisory locks are shared by a whole database, so the key names the schema too."""
    digest = hashlib.blake2b(f"{schema} {lock.number} {lock.lease}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


class U64Loader(Loader):
    def load(self, data: Buffer) -> int | str:
        return u64(int(bytes(data)))


def bound(params: Sequence[Any]) -> list[Any]:
    """psycopg takes 2 microseconds over each item of a list. With nothing escaped, its JSON is an array's text."""
    return [array_text(it) if type(it) is list else it for it in params]


def array_text(items: list[Any]) -> str | list[Any]:
    json = msgspec.json.encode(items).decode()
    return items if "\\" in json else f"{{{json[1:-1]}}}"


class Session:
    dialect = DIALECT

    def __init__(self, connection: psycopg.Connection[tuple[Any, ...]], schema: str) -> None:
        self._connection, self._schema = connection, schema

    def run(self, statement: str, params: Sequence[Any] = ()) -> int:
        return self._connection.execute(numbered(statement), bound(params)).rowcount

    def rows(self, statement: str, params: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self._connection.execute(numbered(statement), bound(params)).fetchall()

    def scan(self, query: str) -> Iterator[tuple[Any, ...]]:
        cursor = self._connection.cursor()
        cursor.adapters.register_loader("numeric", U64Loader)
        cursor.execute(f"DECLARE scanning NO SCROLL CURSOR FOR {query}")
        while found := cursor.execute(f"FETCH {SCANNED_ROWS} FROM scanning").fetchall():
            yield from found
        cursor.execute("CLOSE scanning")

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        if rows:
            self._copy(table, columns, rows)

    def _copy(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """The server stores each row while the next is being made."""
        with self._connection.cursor().copy(f"COPY {table} ({', '.join(columns)}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def texts(self, query: str, params: Sequence[Any]) -> list[str]:
        return [text for (text,) in self.rows(query, params)]

    def search_text(self, indexing: Indexing, text: str, more_text: str) -> str:
        return search.padded(indexed_words(f"{text} {more_text}", indexing))

    def set_search_texts(self, texts: Mapping[int, str | None]) -> None:
        self.run(
            """UPDATE witness_records SET search_text = new.words FROM unnest(?::bigint[], ?::text[]) new (key, words)
            WHERE id = new.key""",
            [list(texts), list(texts.values())],
        )

    def add_records(self, columns: Sequence[str], rows: Iterable[tuple[Any, ...]], ids: range) -> None:
        self._copy("witness_records", columns, rows)

    def discard(self, table: str, through_id: int) -> None:
        """Deleted rows would keep their space until the transaction ends."""

    def drop_records(self, keys: list[int]) -> None:
        self.run("DELETE FROM witness_records WHERE id = ANY(?)", [keys])

    def rank(self, ranking: Ranking) -> list[tuple[Any, ...]]:
        # Left to itself, the planner would split every row's words again for a common one.
        self._connection.execute(f"{USUAL_SETTINGS}; SET LOCAL enable_seqscan = off; SET LOCAL work_mem = '32MB'")
        return self.rows(*search.ranked(ranking))

    @contextlib.contextmanager
    def handler_db(self) -> Iterator[Db]:
        """A handler's statements are planned as usual, and it may pause between them."""
        self._connection.execute(f"{USUAL_SETTINGS}; {NO_SILENCE_LIMIT}")
        with handler_db(self._connection) as db:
            yield db
        self._connection.execute(f"{OWN_SETTINGS}; {SILENCE_LIMIT}")

    def hold(self, stream_id: int) -> None:
        self.rows("SELECT pg_advisory_xact_lock(?::bigint)", [self._hold_key(stream_id)])

    def taken(self, locks: Collection[Lock]) -> set[Lock]:
        keys = {key for _, key in self.rows(ADVISORY_LOCKS)}
        return {lock for lock in locks if lock_key(self._schema, lock) in keys}

    def evict(self, stream_id: int) -> None:
        self.rows(
            f"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = current_user
            AND pid IN (SELECT pid FROM ({ADVISORY_LOCKS}) held WHERE key = ?) AND pid <> pg_backend_pid()""",
            [self._hold_key(stream_id)],
        )

    def _hold_key(self, stream_id: int) -> int:
        return lock_key(self._schema, Lock(stream_id, HOLD_LEASE))
