"""Defines what the store needs from a database. `sqlite/` and `postgres/` each provide it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from consumer.errors import ConsumerError, Misconfigured
from consumer.model import Db, Indexing

if TYPE_CHECKING:
    from consumer.store.migrations.tables import Editor

NUL, NO_NUL = "\0", "\ufffd"  # PostgreSQL refuses the one, so both databases get the other
POSITION_BITS = 47
POSITION = f"{{id}} & {2**POSITION_BITS - 1}"
"""The id of a row or a mark is its stream's id, then its position. So one key gives the log's order, and search's."""
STREAMS_MAX = 2 ** (63 - POSITION_BITS) - 1

UNFORESEEN = (
    "That transaction changed nothing. If someone has altered the witness_* tables, undo it or restore a backup. "
    "Otherwise report this as a bug."
)


class NoMirror(ConsumerError):
    """Nothing has been stored at the destination yet."""


class Denied(Misconfigured):
    """The database's user lacks a privilege. That also happens during a restore, which sets owners and grants late."""


class Dialect(NamedTuple):
    """Holds the pieces of SQL that differ between the databases. Names in braces are filled in with `format`."""

    now_millis: str
    timestamp: str  # of {millis}, as clients of this database expect one
    json_text: str  # the top-level {field} of {column}
    json_flag: str
    has_tag: str  # true when r.tags holds the parameter
    has_metadata: str  # of a key, a text, and a JSON scalar or NULL: true when r.metadata has either there
    json_quote: str  # {text} as a JSON string
    find: str  # where {part} starts in {text}, from 1; or 0
    byte_size: str  # of {text}
    record_text: str  # the primary text of `witness_records r`
    in_handler: str  # true inside a handler's transaction
    guard: str  # joins streams `s` to their loaded rows `r`, or raises {refusal}, after the query's filters on streams
    skip_locked: str
    filter_first: str = "{condition}"  # the same condition, with a hint to join its table before the others
    all_rows: str | None = None  # every row of {columns} as one JSON value, where that is the quicker way
    table_lockers: str | None = None  # a query for the processes whose lock on `witness_streams` keeps writers out


class Ranking(NamedTuple):
    """Says what a search looks for, and in which streams."""

    stream_ids: list[int]  # in order
    records: int  # in those streams
    phrases: Sequence[str]  # each its indexed words, with a space between
    any_term: bool
    condition: str  # on `witness_records r`
    params: Sequence[Any]
    limit: int


class Lock(NamedTuple):
    """Names a lock that dies with its process. If its holder is frozen, raising `lease` gives a new lock."""

    number: int  # a stream's id; negative for a lock that is not a stream's
    lease: int


ERASURE_OBSTACLES = {
    "not_started": "No worker has begun an erasure: none is running, or it cannot write.",
    "unfinished": "The last erasure has not finished: it is under way, was killed, or met an error that it logged.",
    "reader": "Another program keeps a read transaction open on the mirror, as backup tools do.",
    "disk_space": "An erasure needs free disk space of twice the mirror's size.",
}


class UnerasedText(NamedTuple):
    """Describes deleted text that is still in the database's files, though no query shows it."""

    since_millis: int  # the time of the oldest delete
    obstacle: str  # why they are still there, as a key of `ERASURE_OBSTACLES`


class Sql(Protocol):
    """Runs statements in an open transaction. Placeholders are `?`, and `= ANY(?)` takes a list."""

    dialect: Dialect

    def run(self, statement: str, params: Sequence[Any] = ()) -> int:
        """Runs a statement, and returns the number of rows that it changed."""

    def rows(self, statement: str, params: Sequence[Any] = ()) -> list[tuple[Any, ...]]: ...

    def scan(self, query: str) -> Iterator[tuple[Any, ...]]:
        """Yields rows as they are read, with the same values on both databases. Run nothing else meanwhile."""

    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None: ...

    def search_text(self, indexing: Indexing, text: str, more_text: str) -> str | None:
        """Returns what this database stores of a record's words. If that is empty, the row is not indexed."""

    def set_search_texts(self, texts: Mapping[int, str | None]) -> None:
        """Replaces the indexed words of consecutive rows, given by id."""

    def add_records(self, columns: Sequence[str], rows: Iterable[tuple[Any, ...]], ids: range) -> None:
        """Inserts the rows with these ids into `witness_records` and its search index."""
        self.insert("witness_records", columns, rows)

    def drop_records(self, keys: list[int]) -> None:
        """Deletes the rows with these ids from `witness_records` and its search index."""
        self.run("DELETE FROM witness_records WHERE id = ANY(?)", [keys])

    def discard(self, table: str, through_id: int) -> None:
        """Frees the first rows of a table that is about to be dropped, where that saves space."""

    def rank(self, ranking: Ranking) -> list[tuple[Any, ...]]:
        """Returns the id, the score and the record id of the best matches. A higher score is better."""

    def handler_db(self) -> AbstractContextManager[Db]:
        """Lends this transaction to a handler, which may neither end it nor write our tables."""

    def taken(self, locks: Collection[Lock]) -> set[Lock]:
        """Returns those locks that some process is known to hold, which saves a standby from trying each."""

    def hold(self, stream_id: int) -> None:
        """Waits for any other transaction that holds the stream, and makes later ones wait. Heartbeats still pass."""

    def evict(self, stream_id: int) -> None:
        """Ends a frozen writer's open transaction on the stream, where the database can."""


class Database(Protocol):
    """Gives transactions and locks on one destination. Threads can share it.

    It raises `Retryable` for trouble that may pass, and another `ConsumerError` for anything else.
    """

    label: str  # names the destination, with no secret
    location: str  # the same in full, to find it by
    writers: int  # how many write transactions can run at once

    def write(self) -> AbstractContextManager[Sql]:
        """Opens a transaction that commits durably when the block ends, or rolls back if it raises."""

    def edit(self) -> AbstractContextManager["Editor"]:
        """Opens a transaction that may change the schema, whatever its format and even if the mirror has moved."""

    def read(self) -> AbstractContextManager[Sql]:
        """Opens one snapshot. It never waits for a writer, and waits only a limited time for a locked table."""

    def try_lock(self, lock: Lock) -> bool:
        """Returns True if this handle now holds the lock, or did already. The lock dies with the process."""

    def unlock(self, lock: Lock) -> None: ...

    def sizes(self) -> dict[str, int]:
        """Returns the bytes on disk of the "database", and on SQLite also of the "wal"."""

    def unerased_text(self) -> UnerasedText | None:
        """Says since when deleted text has waited for an erasure. It is None if none waits, and on PostgreSQL."""

    def erase(self, through_millis: float = math.inf) -> None:
        """Removes all remains of deleted text from the files, if the oldest date from that time or earlier.

        Writes pause meanwhile. It raises `Retryable`, with the cause, if a reader or a lack of space is in the way.
        On PostgreSQL it only raises an error that names the statement to run.
        """

    def close(self) -> None: ...


def u64(value: int) -> int | str:
    """Returns an unsigned 64-bit number as a parameter. Past 63 bits it is text, or SQLite would round it."""
    return value if value < 2**63 else str(value)


def storable(text: str) -> str:
    """Returns the text with its NULs and lone surrogates replaced, since the databases cannot store them."""
    return text.encode(errors="replace").decode().replace(NUL, NO_NUL)
