"""The values that pass between a source, the engine, the store and a user's handler. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NewType, Protocol

from msgspec import Struct

from consumer.base import jsontext

Witness = NewType("Witness", str)
"""A source's proof of how far the mirror is. Only that source can read it."""

Indexing = Literal["words", "stems", "none"]
"""What a stream's search index holds."""

BatchReason = Literal["load", "change", "correction", "backfill"]
RemovalReason = Literal["deleted", "expired", "hidden", "source_changed", "reconciled", "dropped"]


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
        """The record's JSON, parsed anew on each use."""
        parsed: dict[str, Any] = jsontext.parse(self.json)
        return parsed


class Removal(Struct, frozen=True, gc=False):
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


class Rows(Protocol):
    def __iter__(self) -> Iterator[tuple[Any, ...]]: ...
    def fetchone(self) -> tuple[Any, ...] | None: ...
    def fetchall(self) -> list[tuple[Any, ...]]: ...


class Db(Protocol):
    """A handler's way into the open transaction. Placeholders are `?` on both databases."""

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Rows: ...


class StoredRow(Struct, array_like=True, gc=False):
    """A stored row, without its text. The expiry is its own or the earliest that it inherits."""

    revision: int
    expires_at_millis: int | None
    evidence: str | None = None
    key: int = 0  # the row's own id


class StoredMark(Struct, array_like=True, gc=False):
    """What is left of a removed row."""

    reason: str
    evidence: str | None


class Note(Struct, gc=False):
    """A source's own reminder about one record."""

    due: int  # the source position from which `Lookup.due` returns it
    text: str


class StoredNote(Struct, array_like=True, gc=False):
    """A record's note, if it has one, and its latest evidence, if that is known here."""

    due: int | None  # in the store's own form
    text: str | None
    evidence: str | None


class Gap(Struct, frozen=True):
    """A period that the source's history does not cover. An unknown end is None."""

    kind: str
    start: str | None
    end: str | None

    def as_json(self) -> dict[str, str | None]:
        return {"kind": self.kind, "starts_at": self.start, "ends_at": self.end}


class Step(Struct):
    """What a source asks one transaction to write. With no `witness`, the stored one stays."""

    witness: Witness | None = None
    puts: Sequence[Record] = ()
    removals: Sequence[Removal] = ()  # may name a record that has no row
    changes: Sequence[Change] = ()
    gaps: Sequence[Gap] = ()
    evidence: Mapping[str, str] = {}  # by id: what vouches for its row or its mark. Only the source reads it
    at_millis: int = 0  # the latest time that the source has shown
    notes: Mapping[str, Note | None] = {}  # by id. None deletes a record's note


class Verdict(Struct, frozen=True):
    """A clean check of the witness. An unclean one raises."""

    pending: int | None = None  # the server's own figure
    lag_seconds: float | None = None
    idle: bool = False  # nothing is left to fetch or apply


class ScanPage(Struct):
    """A confirmed part of the source's listing, in id order.

    A `complete` page lists every record with an id above `after` and up to `through` (None: the end).
    Any other page says nothing about the records that it lacks.
    """

    witness: Witness
    resume: str | None  # None on the last page
    records: Sequence[Record] = ()
    complete: bool = False
    after: str = ""
    through: str | None = None
    fraction: float | None = None
    gaps: Sequence[Gap] = ()
    evidence: str | None = None  # for every row that it puts or removes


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
