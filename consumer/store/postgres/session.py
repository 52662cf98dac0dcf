"""Runs the store's SQL in a PostgreSQL transaction, with its search and the guard around a handler."""

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.pq import TransactionStatus

from consumer.model import Db, Indexing
from consumer.store import views
from consumer.store.database import Dialect, Lock, Ranking, Sql, u64
from consumer.store.guard import REFUSED, HandlerGuard
from consumer.store.search import indexed_words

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
# The search index is a GIN index over each record's words as we split them, in place of a tsvector. So it needs no
# extension, has no limit on a body's size, and finds what SQLite finds.
WORD_CHARACTERS_MAX = 200  # an index entry must fit a third of a page
WORDS = "string_to_array(btrim(search_text), ' ')"
INDEXED = "search_text <> ''"
SCANNED_RECORDS_MAX = 5000  # Up to this many, reading every row is quicker than the index of all streams.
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
    """Returns the key of an advisory lock. Those are shared by a whole database, so it names the schema too."""
    digest = hashlib.blake2b(f"{schema} {lock.number} {lock.lease}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


class U64Loader(Loader):
    """Reads a `numeric` column as the same value that SQLite would give."""

    def load(self, data: Buffer) -> int | str:
        return u64(int(bytes(data)))


def bound(params: Sequence[Any]) -> list[Any]:
    """Turns each list into the text of an array where that is simple, since psycopg is slow over a list's items."""
    return [array_text(it) if type(it) is list else it for it in params]


def array_text(items: list[Any]) -> str | list[Any]:
    json = msgspec.json.encode(items).decode()
    return items if "\\" in json else f"{{{json[1:-1]}}}"


class Session(Sql):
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

    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Inserts with COPY, so that the server stores each row while the next is being made."""
        if rows:
            with self._connection.cursor().copy(f"COPY {table} ({', '.join(columns)}) FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)

    def search_text(self, indexing: Indexing, text: str, more_text: str) -> str:
        return padded(indexed_words(f"{text} {more_text}", indexing))

    def set_search_texts(self, texts: Mapping[int, str | None]) -> None:
        self.run(
            """UPDATE witness_records SET search_text = new.words FROM unnest(?::bigint[], ?::text[]) new (key, words)
            WHERE id = new.key""",
            [list(texts), list(texts.values())],
        )

    def discard(self, table: str, through_id: int) -> None:
        """Does nothing, since deleted rows would keep their space until the transaction ends."""

    def rank(self, ranking: Ranking) -> list[tuple[Any, ...]]:
        # Left to itself, the planner would split every row's words again for a common one.
        self._connection.execute(f"{USUAL_SETTINGS}; SET LOCAL enable_seqscan = off; SET LOCAL work_mem = '32MB'")
        return self.rows(*ranking_query(ranking))

    @contextlib.contextmanager
    def handler_db(self) -> Iterator[Db]:
        """Lends the transaction with the usual planner settings, and lets the handler pause between statements."""
        self._connection.execute(f"{USUAL_SETTINGS}; {NO_SILENCE_LIMIT}")
        with PostgresGuard(self._connection).lent() as db:
            yield db
        self._connection.execute(f"{OWN_SETTINGS}; {SILENCE_LIMIT}")

    def hold(self, stream_id: int) -> None:
        self.rows("SELECT pg_advisory_xact_lock(?::bigint)", [lock_key(self._schema, Lock(stream_id, HOLD_LEASE))])

    def taken(self, locks: Collection[Lock]) -> set[Lock]:
        keys = {key for _, key in self.rows(ADVISORY_LOCKS)}
        return {lock for lock in locks if lock_key(self._schema, lock) in keys}

    def evict(self, stream_id: int) -> None:
        self.rows(
            f"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = current_user
            AND pid IN (SELECT pid FROM ({ADVISORY_LOCKS}) held WHERE key = ?) AND pid <> pg_backend_pid()""",
            [lock_key(self._schema, Lock(stream_id, HOLD_LEASE))],
        )


def padded(found: list[str]) -> str:
    """Joins words with a space at each end too, so that a plain search for a phrase's text matches whole words."""
    if found and len(max(found, key=len)) > WORD_CHARACTERS_MAX:
        found = [word[:WORD_CHARACTERS_MAX] for word in found]
    return f" {' '.join(found)} " if found else ""


def ranking_query(ranking: Ranking) -> tuple[str, list[Any]]:
    """Returns the query for `Sql.rank` and its parameters. It scores by BM25, with a fixed usual record length."""
    phrases = [padded(phrase.split()) for phrase in ranking.phrases]
    numbers, all_words = range(len(phrases)), "".join(phrases).split()
    counts = ", ".join(
        f"(octet_length(search_text) - octet_length(replace(search_text, ?, ' '))) / {size - 1} AS n{number}"
        for number, size in enumerate(len(phrase.encode()) for phrase in phrases)
    )
    by_index = ranking.records > SCANNED_RECORDS_MAX
    words = f"AND {INDEXED} AND {WORDS} {'&&' if ranking.any_term else '@>'} ?::text[]" if by_index else ""
    # `+ 0` keeps the planner to the one index. OFFSET keeps it from counting again at each use of a count.
    found = f"""SELECT id, record_id, octet_length(search_text) / 400.0::float8 + 0.3 AS size, {counts}
        FROM witness_records r WHERE stream_id {"+ 0" if by_index else ""} = ANY(?) {words} AND {ranking.condition}
        OFFSET 0"""
    matches = (" OR " if ranking.any_term else " AND ").join(f"n{number} > 0" for number in numbers)
    weights = [rarity(number, ranking.records) if ranking.any_term and len(phrases) > 1 else "1" for number in numbers]
    score = " + ".join(f"{weight} * n{number} / (n{number} + size)" for number, weight in enumerate(weights))
    query = f"""WITH found AS ({found})
        SELECT id, {score} AS score, record_id FROM found WHERE {matches} ORDER BY score DESC, record_id LIMIT ?"""
    return query, [*phrases, ranking.stream_ids, *([all_words] if by_index else []), *ranking.params, ranking.limit]


def rarity(number: int, records: int) -> str:
    """Returns the SQL for a phrase's weight, which is higher when fewer records hold it."""
    return f"(SELECT ln({records + 1} / (count(*) + 0.5))::float8 FROM found WHERE n{number} > 0)"


QUOTED = r"""\b[eE]'(?:[^'\\]|\\.|'')*'|'[^']*'|--[^\n]*|/\*.*?\*/|(\$\w*\$).*?\1"""
PLACEHOLDER = re.compile(rf'{QUOTED}|"[^"]*"|\?', re.DOTALL)
FORBIDDEN = r"""^[\s;]*(?:
        begin|start|commit|end|abort|prepare\s+transaction|rollback(?!\s+(?:\w+\s+)?to\b)|set|reset|discard
        |(?:drop|alter)\s+(?:schema|owned)
        |(?:drop|alter|create\s+or\s+replace)\s+(?:view|table)\s+(?:if\s+exists\s+)?(?:[\w"]+\s*[.,]\s*)*"?
            (?:{views})
        |(?:drop|alter|create\s+(?:unique\s+|or\s+replace\s+|constraint\s+)*(?:index|trigger|rule))\b.*\bwitness_\w+
    )\b"""
OUTAGES = ("08", "25P03", "40", "53", "55P03", "57P", "58")
"""SQLSTATEs of the connection, deadlocks, a full disk or memory, lock timeouts, shutdowns and I/O."""
ABORTED = "The handler went on after a failed statement, which PostgreSQL cannot do. Use ON CONFLICT or a savepoint."


@functools.lru_cache(512)
def numbered(statement: str) -> str:
    """Turns each `?` outside quotes and comments into `$1`, `$2` and so on."""
    numbers = itertools.count(1)
    return PLACEHOLDER.sub(lambda found: f"${next(numbers)}" if found[0] == "?" else found[0], statement)


@functools.lru_cache(512)
def forbidden(statement: str) -> bool:
    """Returns True if a handler's statement would end the transaction, change a setting, or alter our schema."""
    pattern, bare = FORBIDDEN.format(views="|".join(sorted(views.names()))), re.sub(QUOTED, " ", statement, flags=re.S)
    return bool(re.search(pattern, bare, re.IGNORECASE | re.VERBOSE | re.DOTALL))


def lost_race_to_create(error: psycopg.Error) -> bool:
    """Returns True if `CREATE ... IF NOT EXISTS` failed because another transaction created the same thing.

    The handlers of two streams can do that.
    """
    return isinstance(error, psycopg.errors.UniqueViolation) and error.diag.schema_name == "pg_catalog"


class PostgresGuard(HandlerGuard[psycopg.Connection[tuple[Any, ...]]]):
    """Turns on the setting `witness.guest`, which makes a trigger on each of our tables refuse writes."""

    def _guard(self) -> None:
        self._connection.execute("SET LOCAL witness.guest = 'on'")

    def _run(self, sql: str, params: Sequence[Any]) -> list[tuple[Any, ...]]:
        if forbidden(sql):
            raise RuntimeError(REFUSED)
        # The binary protocol takes one statement at a time, so none can ride in behind another.
        cursor = self._connection.execute(numbered(sql), params, binary=";" in sql.rstrip("; \t\r\n"))
        return cursor.fetchall() if cursor.description else []

    def _check(self) -> None:
        if self._connection.info.transaction_status == TransactionStatus.INERROR:
            raise RuntimeError(ABORTED)
        # A deferred constraint is tried now, while its failure is still known to be the handler's.
        self._connection.execute(
            """SAVEPOINT witness_check; SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK TO witness_check;
            RELEASE witness_check; SET LOCAL witness.guest = 'off'"""
        )

    def _is_outage(self, error: Exception) -> bool:
        if not isinstance(error, psycopg.Error):
            return False
        return self._connection.closed or (error.sqlstate or "").startswith(OUTAGES) or lost_race_to_create(error)
