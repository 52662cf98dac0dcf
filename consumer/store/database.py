"""The little that differs between SQLite and PostgreSQL."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from consumer.errors import ConsumerError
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


class Dialect(NamedTuple):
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
    all_rows: str | None = None  # every row of {columns} as one JSON value, where that is the quicker way
    table_lockers: str | None = None  # a query for the processes whose lock on `witness_streams` keeps writers out


class Ranking(NamedTuple):
    """What to search for, and where."""

    stream_ids: list[int]  # in order
    records: int  # in those streams
    phrases: Sequence[str]  # each its indexed words, with a space between
    any_term: bool
    condition: str  # on `witness_records r`
    params: Sequence[Any]
    limit: int


class Lock(NamedTuple):
    """Raising `lease` abandons a lock whose holder is frozen, for a new one."""

    number: int  # a stream's id; negative for a lock that is not a stream's
    lease: int


class Sql(Protocol):
    """An open transaction. Placeholders are `?`, and `= ANY(?)` takes a list."""

    dialect: Dialect

    def run(self, statement: str, params: Sequence[Any] = ()) -> int:
        """Returns the number of rows changed."""

    def rows(self, statement: str, params: Sequence[Any] = ()) -> list[tuple[Any, ...]]: ...

    def scan(self, query: str) -> Iterator[tuple[Any, ...]]:
        """Rows as they are read, with the same values on both databases. No other statement may run meanwhile."""

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None: ...

    def texts(self, query: str, params: Sequence[Any]) -> list[str]:
        """The one column, named `record`, of many rows. It holds JSON."""

    def search_text(self, indexing: Indexing, text: str, more_text: str) -> str | None:
        """What this database stores of a record's words. A row for which it is empty is not indexed."""

    def set_search_texts(self, texts: Mapping[int, str | None]) -> None:
        """Indexes consecutive rows anew, by id."""

    def add_records(self, columns: Sequence[str], rows: Iterable[tuple[Any, ...]], ids: range) -> None:
        """Inserts the rows with these ids into `witness_records` and its search index."""

    def drop_records(self, keys: list[int]) -> None: ...

    def discard(self, table: str, through_id: int) -> None:
        """Frees the first rows of a table that is about to be dropped, where that saves space."""

    def rank(self, ranking: Ranking) -> list[tuple[Any, ...]]:
        """The id, the score and the record id of the best rows. A higher score is better."""

    def handler_db(self) -> AbstractContextManager[Db]:
        """For a handler, which may neither end the transaction nor write our tables."""

    def taken(self, locks: Collection[Lock]) -> set[Lock]:
        """Those that some process is known to hold. It only saves a standby from trying each."""

    def hold(self, stream_id: int) -> None:
        """Waits for any other transaction that holds the stream, and makes later ones wait. Heartbeats still pass."""

    def evict(self, stream_id: int) -> None:
        """Ends a frozen writer's open transaction on the stream, where the database can."""


class Database(Protocol):
    """Safe to share between threads. Raises `Retryable` for what may pass, else another `ConsumerError`."""

    label: str  # names the destination, with no secret
    location: str  # the same in full, to find it by
    writers: int  # how many write transactions can run at once

    def write(self) -> AbstractContextManager[Sql]:
        """Commits durably on leaving, or rolls back."""

    def edit(self) -> AbstractContextManager["Editor"]:
        """A write that may change the schema, whatever its version and whether or not the mirror has moved."""

    def read(self) -> AbstractContextManager[Sql]:
        """One snapshot. It never waits for a writer, and only so long for a lock on a table."""

    def try_lock(self, lock: Lock) -> bool:
        """True if this process now holds it, or did already. It dies with the process."""

    def unlock(self, lock: Lock) -> None: ...

    def sizes(self) -> dict[str, int]:
        """Bytes on disk: "database", and "wal" where that is ours to know."""

    def erase(self, *, now: bool = False) -> Iterator[bool]:
        """Clears deleted text from the files, if there is some and that is due or wanted `now`.

        After each short step it yields whether the text is gone. It ends on False if a reader holds the text.
        """

    def close(self) -> None: ...


def u64(value: int) -> int | str:
    """SQLite would turn a number past 63 bits into a float. As text it is exact on both databases."""
    return value if value < 2**63 else str(value)


def storable(text: str) -> str:
    return text.encode(errors="replace").decode().replace(NUL, NO_NUL)
