"""Runs the store's SQL on a SQLite connection, with its search index and the guard around a handler."""

import contextlib
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import msgspec

from consumer.model import Db, Indexing
from consumer.store import views
from consumer.store.database import POSITION_BITS, Dialect, Lock, Ranking, Sql
from consumer.store.guard import REFUSED, HandlerGuard
from consumer.store.search import indexed_words

APPLICATION_ID = int.from_bytes(b"WtnC")
ROWS_PER_INSERT = (256, 64, 16, 4, 1)  # There are few sizes, since each prepared statement keeps its last values.
RECORD_TEXT = """CASE WHEN r.text_length >= 0 THEN substr(r.record, r.text_at, r.text_length)
    ELSE coalesce(r.text, json_extract(substr(r.record, r.text_at, -r.text_length), '$')) END"""
INDEXED = f"coalesce(r.search_text, {RECORD_TEXT} || coalesce(' ' || r.more_text, ''))"
HAS_WORDS = "r.search_text IS NOT ''"
NOW_MILLIS = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS integer)"
NOTE_DELETE = f"UPDATE witness_erasure SET unerased = {NOW_MILLIS} WHERE unerased = 0"
INDEXED_AT_ONCE = 5000
BUSY_SECONDS = 30
DIALECT = Dialect(
    now_millis=NOW_MILLIS,
    timestamp="strftime('%Y-%m-%dT%H:%M:%fZ', {millis} / 1000.0, 'unixepoch')",
    json_text="json_extract({column}, '$.{field}')",
    json_flag="json_extract({column}, '$.{field}')",
    has_tag="EXISTS (SELECT 1 FROM json_each(r.tags) WHERE value = ?)",
    has_metadata="""EXISTS (SELECT 1 FROM json_each(r.metadata) m WHERE key = ? AND (m.type = 'text' AND value = ?
        OR EXISTS (SELECT 1 FROM json_each(?) v WHERE v.atom IS m.atom
        AND replace(v.type, 'real', 'integer') = replace(m.type, 'real', 'integer'))))""",
    json_quote="json_quote({text})",
    find="instr({text}, {part})",
    byte_size="length(CAST({text} AS BLOB))",
    record_text=RECORD_TEXT,
    in_handler="(SELECT in_handler FROM witness_schema) = 1",
    # Only a trigger may RAISE, but an error quotes a bad JSON path. As the key of the search for a stream's
    # rows it runs once, whether or not any row matches.
    guard="""witness_streams s CROSS JOIN witness_records r WHERE r.stream_id = CASE
        WHEN s.refusal IS NOT NULL AND {refusal} IS NOT NULL THEN json_extract('{{}}', {refusal})
        WHEN s.loaded = 1 THEN s.id END""",
    skip_locked="",
    # A filter on `stream_status` must leave a halted stream out before the guard sees it.
    filter_first="unlikely({condition})",
    # The driver gives up the interpreter for each row that it fetches, and must wait to get it back.
    all_rows="json_group_array(json_array({columns}))",
)


def statement_parts(rows: Iterable[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    """Divides rows among statements. It takes few at a time, so each is bound while the processor still caches it."""
    rows = iter(rows)
    while waiting := list(islice(rows, ROWS_PER_INSERT[0])):
        for size in ROWS_PER_INSERT:
            while len(waiting) >= size:
                yield waiting[:size]
                del waiting[:size]


class Session(Sql):
    dialect = DIALECT

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.db = connection

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Takes the write lock at once. A deferred transaction fails if it reads and then meets another writer."""
        self.db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.db.execute("COMMIT")
        finally:
            self.db.rollback()

    def checkpoint(self, mode: str, wait_millis: int = 0) -> bool:
        """Returns False if another connection or a full disk kept it from copying the whole WAL into the database."""
        self.rows(f"PRAGMA busy_timeout = {wait_millis}")
        try:
            [(busy, frames, copied)] = self.rows(f"PRAGMA main.wal_checkpoint({mode})")
            return not busy and copied == frames
        except sqlite3.OperationalError:
            return False
        finally:
            self.rows(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")

    def run(self, statement: str, params: Sequence[Any] = ()) -> int:
        return self._execute(statement, params).rowcount

    def rows(self, statement: str, params: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self._execute(statement, params).fetchall()

    def scan(self, query: str) -> Iterator[tuple[Any, ...]]:
        return self.db.execute(query)

    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Inserts many rows with each statement.

        It uses OR FAIL, or SQLite would copy each page that it changes, to be able to undo this one statement.
        """
        for part in statement_parts(rows):
            names, values = list(columns), list(chain.from_iterable(part))
            for at in reversed(range(len(names))):  # Leave out columns that are all None, which is slow to bind.
                if values[at] is None and values[at :: len(names)].count(None) == len(part):
                    del values[at :: len(names)], names[at]
            places = ",".join([f"({','.join('?' * len(names))})"] * len(part))
            self.db.execute(f"INSERT OR FAIL INTO {table} ({', '.join(names)}) VALUES {places}", values)

    def search_text(self, indexing: Indexing, text: str, more_text: str) -> str | None:
        """Returns None for plain ASCII words, which the index splits itself."""
        if indexing == "words" and text.isascii() and more_text.isascii():
            return None
        return "" if indexing == "none" else " ".join(indexed_words(f"{text}\n{more_text}", indexing))

    def set_search_texts(self, texts: Mapping[int, str | None]) -> None:
        self._unindex(list(texts))
        changes = [(text, key) for key, text in texts.items()]
        self.db.executemany("UPDATE witness_records SET search_text = ? WHERE id = ?", changes)
        self.index_records(range(min(texts), max(texts) + 1))

    def add_records(self, columns: Sequence[str], rows: Iterable[tuple[Any, ...]], ids: range) -> None:
        super().add_records(columns, rows, ids)
        self.index_records(ids)

    def index_records(self, ids: range) -> None:
        self.run(
            f"""INSERT INTO witness_search (rowid, words)
            SELECT id, {INDEXED} FROM witness_records r WHERE id >= ? AND id < ? AND {HAS_WORDS}""",
            [ids.start, ids.stop],
        )

    def index_all_records(self) -> None:
        """Indexes in parts, because SQLite keeps a copy of each page that one statement changes."""
        part, after = f"SELECT id FROM witness_records WHERE id > ? ORDER BY id LIMIT {INDEXED_AT_ONCE}", 0
        while last := self.rows(f"SELECT max(id) FROM ({part})", [after])[0][0]:
            self.index_records(range(after + 1, last + 1))
            after = last

    def discard(self, table: str, through_id: int) -> None:
        self.run(f"DELETE FROM {table} WHERE id <= ?", [through_id])

    def drop_records(self, keys: list[int]) -> None:
        self._unindex(keys)
        super().drop_records(keys)

    def rank(self, ranking: Ranking) -> list[tuple[Any, ...]]:
        """Ranks by FTS5's BM25. The range of row ids keeps the search of the index to the chosen streams."""
        ids, wanted = (
            ranking.stream_ids,
            (" OR " if ranking.any_term else " ").join(f'"{it}"' for it in ranking.phrases),
        )
        return self.rows(
            f"""SELECT r.id, -bm25(witness_search) AS score, r.record_id
            FROM witness_search CROSS JOIN witness_records r
            WHERE witness_search MATCH ? AND witness_search.rowid BETWEEN ? AND ? AND r.id = witness_search.rowid
            AND witness_search.rowid >> {POSITION_BITS} IN ({", ".join(map(str, ids))}) AND {ranking.condition}
            ORDER BY score DESC, r.record_id LIMIT ?""",
            [wanted, ids[0] << POSITION_BITS, ((ids[-1] + 1) << POSITION_BITS) - 1, *ranking.params, ranking.limit],
        )

    def handler_db(self) -> contextlib.AbstractContextManager[Db]:
        return SqliteGuard(self.db).lent()

    def taken(self, locks: Collection[Lock]) -> set[Lock]:
        return set()

    def hold(self, stream_id: int) -> None:
        """Does nothing, since a write transaction holds the whole file."""

    def evict(self, stream_id: int) -> None:
        """Does nothing, since no one else can be in a write transaction while we are."""

    def _unindex(self, keys: list[int]) -> None:
        """Takes these rows' words out of the search index, and notes that an erasure is needed."""
        self.run(NOTE_DELETE)
        self.run(
            f"""INSERT INTO witness_search (witness_search, rowid, words)
            SELECT 'delete', id, {INDEXED} FROM witness_records r WHERE id = ANY(?) AND {HAS_WORDS} ORDER BY id""",
            [keys],
        )

    def _execute(self, statement: str, params: Sequence[Any]) -> sqlite3.Cursor:
        if "= ANY(?)" in statement:
            statement = statement.replace("= ANY(?)", "IN (SELECT value FROM json_each(?))")
            params = [msgspec.json.encode(p).decode() if isinstance(p, list) else p for p in params]
        return self.db.execute(statement, params)


def code_of(error: Exception) -> int:
    """Returns SQLite's primary result code, or 0 for an error that has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


READS = {sqlite3.SQLITE_READ, sqlite3.SQLITE_SELECT, sqlite3.SQLITE_FUNCTION}
NEVER = {sqlite3.SQLITE_TRANSACTION, sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_DETACH}
# These change nothing. Full-text and R*Tree tables ask for the last two by themselves.
PRAGMAS = {"table_info", "table_xinfo", "table_list", "index_list", "index_info", "data_version", "page_size"}
OUTAGES = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CORRUPT}
ROLLED_BACK = "A statement of the handler's has rolled the page's transaction back. Do not use OR ROLLBACK."


def authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    """Tells SQLite whether a handler may take this action. It may read anything, and write only its own tables."""
    if action in READS:
        return sqlite3.SQLITE_OK
    names = [name.lower() for name in (first, second) if name]
    if action == sqlite3.SQLITE_PRAGMA:
        return sqlite3.SQLITE_OK if names[0] in PRAGMAS else sqlite3.SQLITE_DENY
    if action == sqlite3.SQLITE_UPDATE:  # The second name is that of a column, and not of a table.
        names = names[:1]
    ours = any(name.startswith("witness_") or name in views.names() for name in names)
    return sqlite3.SQLITE_DENY if ours or action in NEVER else sqlite3.SQLITE_OK


class SqliteGuard(HandlerGuard[sqlite3.Connection]):
    """Sets an authorizer, with which SQLite refuses a forbidden statement before it runs."""

    def _guard(self) -> None:
        # A savepoint flushes the search index. Left to a statement of the handler's, that write would be denied.
        self._connection.execute("SAVEPOINT witness_flush")
        self._connection.execute("RELEASE witness_flush")
        # The views read this flag. It is cleared again before the commit.
        self._connection.execute("UPDATE witness_schema SET in_handler = 1")
        self._connection.set_authorizer(authorize)

    def _unguard(self) -> None:
        self._connection.set_authorizer(None)
        if self._connection.in_transaction:
            self._connection.execute("UPDATE witness_schema SET in_handler = 0")

    def _run(self, sql: str, params: Sequence[Any]) -> list[tuple[Any, ...]]:
        self._check()  # Outside a transaction, the statement would commit by itself.
        try:
            return self._connection.execute(sql, params).fetchall()
        except sqlite3.DatabaseError as error:
            if code_of(error) == sqlite3.SQLITE_AUTH:
                error.add_note(REFUSED)
            raise

    def _check(self) -> None:
        if not self._connection.in_transaction:
            raise RuntimeError(ROLLED_BACK)

    def _is_outage(self, error: Exception) -> bool:
        return code_of(error) in OUTAGES
