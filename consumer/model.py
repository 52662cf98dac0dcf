"""Defines the values that pass between a source, the engine, the store and a user's handler. It does no I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NewType, Protocol

from msgspec import Struct

from consumer.base import jsontext

Witness = NewType("Witness", str)
"""A source's proof of how far the mirror is. Only that source can read it."""

Indexing = Literal["words", "stems", "none"]
"""What a stream's search index holds."""

BatchReason = Literal["load", "change", "correction", "backfill"]
RemovalReason = Literal["deleted", "expired", "hidden", "source_changed", "reconciled", "dropped", "skipped"]


class Record(Struct, gc=False):
    """One record. `json` is the whole of it; the other fields are read out of that."""

    record_id: str
    revision: int
    json: str
    kind: str | None = None
    text: str = ""
    more_text: str = ""
    tags: Sequence[str] = ()
    created_at_millis: int | None = None
    modified_at_millis: int | None = None
    event_time_millis: int | None = None
    valid_until_millis: int | None = None
    sources: Sequence[tuple[str, int]] = ()
    metadata_json: str = "{}"

    @property
    def data(self) -> dict[str, Any]:
        """Returns the record's JSON, parsed anew on each use."""
        parsed: dict[str, Any] = jsontext.parse(self.json)
        return parsed


class Removal(Struct, frozen=True, gc=False):
    """Says that a record has left the mirror, and why."""

    record_id: str
    reason: RemovalReason


class Change(Struct, frozen=True, gc=False):
    """One event of the feed. `id` is unique within the stream, across restores too."""

    id: str
    kind: str
    record_id: str
    revision: int
    at_millis: int


class Batch(Struct, frozen=True):
    """What one write did to the mirror. No record is in both `puts` and `removals`."""

    stream: str
    reason: BatchReason
    epoch: int
    puts: Sequence[Record] = ()
    removals: Sequence[Removal] = ()
    changes: Sequence[Change] = ()


class Rows:
    """Holds the rows of a handler's query. A real cursor would lead back to the connection and its `commit`."""

    def __init__(self, rows: Iterable[tuple[Any, ...]]) -> None:
        self._rows = iter(rows)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return self._rows

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(self._rows, None)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)


class Db(Protocol):
    """Lets a handler run SQL in the open transaction. Placeholders are `?` on both databases."""

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Rows: ...


class StoredRow(Struct, array_like=True, gc=False):
    """A stored row, without its text. The expiry is its own or the earliest that it inherits."""

    revision: int
    expires_at_millis: int | None
    provenance: str | None = None
    key: int = 0  # The row's own id.


class StoredMark(Struct, array_like=True, gc=False):
    """Describes the mark that a removed row leaves."""

    reason: str
    provenance: str | None


class Note(Struct, gc=False):
    """Holds a reminder that a source stores for one record, such as a read that it must make again."""

    due: int  # `Lookup.due` returns the note from this source position on.
    text: str


class StoredNote(Struct, array_like=True, gc=False):
    """A record's note, if it has one, and its latest provenance, if that is known here."""

    due: int | None  # This is in the store's own form.
    text: str | None
    provenance: str | None


class Gap(Struct, frozen=True):
    """A period that the source's history does not cover. An unknown end is None."""

    kind: str
    start: str | None
    end: str | None

    def as_json(self) -> dict[str, str | None]:
        return {"kind": self.kind, "starts_at": self.start, "ends_at": self.end}


class Step(Struct):
    """Lists what a source asks one transaction to write. With no `witness`, the stored one stays."""

    witness: Witness | None = None
    puts: Sequence[Record] = ()
    removals: Sequence[Removal] = ()  # A removal may name a record that has no row.
    changes: Sequence[Change] = ()
    gaps: Sequence[Gap] = ()
    provenance: Mapping[str, str] = {}  # By id, the events that led to the row or the mark. Only the source reads it.
    at_millis: int = 0  # The latest time that the source has shown.
    notes: Mapping[str, Note | None] = {}  # These are by id. None deletes a record's note.


class Verdict(Struct, frozen=True):
    """Holds the figures from a diagnose that found nothing wrong. Any other diagnose raises."""

    pending: int | None = None  # The backlog, as the server counts it.
    lag_seconds: float | None = None
    idle: bool = False  # Nothing is left to fetch or apply.


class ScanPage(Struct):
    """A confirmed part of the source's listing, in id order.

    A `complete` page lists every record with an id above `after` and up to `through` (None: the end).
    Any other page says nothing about the records that it lacks.
    """

    witness: Witness
    resume: str | None  # It is None on the last page.
    records: Sequence[Record] = ()
    complete: bool = False
    after: str = ""
    through: str | None = None
    fraction: float | None = None
    gaps: Sequence[Gap] = ()
    provenance: str | None = None  # It applies to every row that the page puts or removes.


class Reading(Struct):
    """Records read by id, and the witness that covers them."""

    records: Mapping[str, Record | None]
    witness: Witness
    evaluated_at_millis: int


def same_content(ours: str | None, theirs: str | None) -> bool:
    """Compares JSON texts. Servers do not promise a key order, so that alone is no difference."""
    if ours == theirs or ours is None or theirs is None:
        return ours == theirs
    return jsontext.equal(ours, theirs)
