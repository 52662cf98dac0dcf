"""What the engine asks of a source, and what a source may ask about the mirror."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from consumer.model import Gap, Reading, Record, ScanPage, Step, StoredRow, Verdict, Witness

T = TypeVar("T")


class Column(NamedTuple):
    """A column of a source's view. `kind` says where `field` is read from, and `field` defaults to `name`.

    row: a field of `Record`, or `expires_at_millis`. json, json_flag: a top-level member of the record's JSON.
    binding: a key of the stream's binding.
    """

    name: str
    kind: Literal["row", "json", "json_flag", "binding"] = "row"
    field: str = ""


class View(NamedTuple):
    """The SQL view of a source's records. Its first column is `stream`. Add new columns only at the end."""

    name: str
    columns: Sequence[Column]


class Note(NamedTuple):
    """A source's own reminder about one record."""

    due: int  # the source position from which `Lookup.due` returns it
    text: str


class Due(NamedTuple):
    """Ids to read again: those whose note is due, and those that may have expired."""

    notes: dict[str, str]
    expired: dict[str, int]  # each with its expiry, the earliest first
    next_expiry_millis: int | None
    any_notes: bool  # due or not


class Lookup(Protocol):
    """One stream's rows, in one snapshot. An id with nothing stored is absent from an answer."""

    def held(self, ids: Collection[str]) -> dict[str, StoredRow]: ...
    def texts(self, ids: Collection[str]) -> dict[str, str]: ...
    def notes(self, ids: Collection[str]) -> dict[str, str]: ...
    def due(self, position: int, expired_by_millis: int, limit: int) -> Due: ...
    def seen(self, event_ids: Collection[str]) -> set[str]: ...
    def gaps(self) -> list[Gap]: ...

    def deliveries(self, limit: int) -> dict[str, str]:
        """Pushed events that wait to be applied, by id."""


class Bookkeeping(Lookup, Protocol):
    """What a source may store for itself, in the transaction of a step. It uses only what it needs."""

    def set_notes(self, notes: Mapping[str, Note | None]) -> None:
        """None deletes a record's note."""

    def add_seen(self, event_ids: Sequence[str]) -> None:
        """Remembers new event ids, for a source that may repeat them."""

    def use_deliveries(self, event_ids: Collection[str]) -> None:
        """Takes pushed events out of the inbox."""


class Follower(Protocol):
    """The engine's side of a running feed."""

    async def look(self, question: Callable[[Lookup], T]) -> T:
        """Sees every step that has been applied."""

    def verified(self, verdict: Verdict) -> None: ...


Confirmed = Callable[[Bookkeeping], Step]
"""Confirmed pages. Called once, inside the transaction, it decides what they change."""


class Feed(Protocol):
    """One attempt at following. Any error ends it, and so drops what it has fetched."""

    async def run(self) -> None:
        """Fetches, reads and diagnoses ahead, within bounds, until cancelled."""

    async def confirmed(self) -> Confirmed | None:
        """Waits for the next pages. Asking again says that the last ones are durable.

        None means that a feed opened with `once` has done its work.
        """


class ResumePoint(NamedTuple):
    """What the destination holds about a stream's position. A blank stream has neither."""

    witness: Witness | None
    receipt: str | None  # the last commit that the server acknowledged


class Source(Protocol):
    """One stream of one server. Every method raises only the classes of `consumer.errors`."""

    kind: str
    server: str
    binding: dict[str, str | None]
    """What a mirror belongs to. The URL is no part of it."""
    scan_needs_verify: bool
    """Whether a restore can spoil a scan unseen."""

    def key_changed(self) -> bool: ...

    async def check(self, point: ResumePoint) -> Verdict:
        """Checks the key and the witness. Only this raises a halt that rests on positions."""

    def feed(self, point: ResumePoint, follower: Follower, *, once: bool) -> Feed:
        """Follows from a place that has just been checked."""

    def uncommitted(self, point: ResumePoint) -> bool: ...

    async def commit(self, point: ResumePoint) -> str | None:
        """Brings the server's checkpoint up to the witness, and returns the receipt."""

    def scan(self, resume: str | None) -> AsyncIterator[ScanPage]:
        """A new scan starts with an empty page that holds its first witness.

        Raises `Diverged` when the history that it began in is gone.
        """

    def revise(self, listed: Record, stored: str | None) -> Record:
        """What the mirror should hold, given a listed record and the stored text."""

    def parse(self, text: str) -> Record: ...

    async def read(self, ids: Sequence[str]) -> Reading: ...

    async def holds(self, witness: Witness) -> bool:
        """Whether the server's history still holds all that this witness covers."""

    def reached(self, witness: Witness, other: Witness) -> bool | None:
        """Whether all that `other` covers has been applied at `witness`. None: they cannot be compared."""

    def named_since(self, witness: Witness) -> AsyncIterator[tuple[list[str], Witness]]:
        """The ids that later events name, up to the present, each list with where to go on from."""

    def comparable(self, record: Record) -> bool:
        """Whether the feed owes the mirror this state of a record."""

    async def recovery(self, lost: ResumePoint, witness: Witness, evidence: str) -> tuple[str | None, list[Gap]]:
        """The command that moves the server's checkpoint to `witness`, and what `lost` may have missed."""

    async def recover(self, command: str) -> tuple[str, dict[str, Any]]:
        """Sends that command, as often as need be. Returns the place's receipt and the server's own."""

    async def accept_rewind(self, point: ResumePoint) -> ResumePoint: ...

    async def describe(self, point: ResumePoint, trail: Sequence[tuple[int, Witness]]) -> dict[str, Any]:
        """The positions of both sides for an operator, with the fork if `trail` shows one."""
