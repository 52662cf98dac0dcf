"""What the engine asks of a source, and what a source may ask about the mirror.

A source subclasses `Source`, and each optional protocol that it fulfils.
"""

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

from consumer.base.secrets import Key
from consumer.model import Gap, Reading, Record, ScanPage, Step, StoredMark, StoredNote, StoredRow, Verdict, Witness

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


class Due(NamedTuple):
    """Ids to read again: those whose note is due, and those that may have expired."""

    notes: dict[str, str]
    expired: dict[str, int]  # each with its expiry, the earliest first
    next_expiry_millis: int | None
    any_notes: bool  # due or not


class Lookup(Protocol):
    """One stream's rows, in one snapshot. An id with nothing stored is absent from an answer."""

    def held(self, ids: Collection[str]) -> dict[str, StoredRow]: ...
    def marks(self, ids: Collection[str]) -> dict[str, StoredMark]: ...
    def texts(self, ids: Collection[str]) -> dict[str, str]: ...
    def notes(self, ids: Collection[str]) -> dict[str, StoredNote]: ...
    def due(self, position: int, expired_by_millis: int, limit: int) -> Due: ...
    def seen(self, event_ids: Collection[str]) -> set[str]: ...
    def gaps(self) -> list[Gap]: ...

    def deliveries(self, limit: int) -> dict[str, str]:
        """Pushed events that wait to be applied, by id."""


class Bookkeeping(Lookup, Protocol):
    """What a source may store for itself, in the transaction of a step. It uses only what it needs."""

    def add_seen(self, event_ids: Sequence[str]) -> None:
        """Remembers new event ids, for a source that may repeat them."""

    def use_deliveries(self, event_ids: Collection[str]) -> None:
        """Takes pushed events out of the inbox."""


class Follower(Protocol):
    """The engine's side of a running feed."""

    async def look(self, question: Callable[[Lookup], T]) -> T:
        """Sees every step that has been applied."""

    def diagnosed(self, verdict: Verdict) -> None:
        """The server has just confirmed the feed's position."""

    def caught_up(self, at_millis: int) -> None:
        """All that the source had at that time is now applied and durable."""

    def now_millis(self) -> int:
        """Our own clock."""

    def short_of_memory(self) -> bool:
        """Whether other work needs some of the room in which a feed fetches ahead."""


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

    def require_witness(self) -> Witness:
        if self.witness is None:
            raise RuntimeError("The stream has no witness before its first scan.")
        return self.witness


class OpenFeed(Protocol):
    def __call__(self, follower: Follower, *, once: bool) -> Feed: ...


class Diagnosis(NamedTuple):
    """A clean diagnose. It is the only way to a feed, so none starts from a position that was not diagnosed."""

    verdict: Verdict
    open_feed: OpenFeed  # needs a witness


class Source(Protocol):
    """One stream of one server. Every method raises only the classes of `consumer.errors`."""

    kind: str  # its name in the registry
    server: str
    binding: dict[str, str | None]
    """What a mirror belongs to. The URL is no part of it."""
    key: Key

    async def diagnose(self, point: ResumePoint) -> Diagnosis:
        """Checks the key and the witness. Only this raises a halt that rests on positions."""

    def scan(self, resume: str | None) -> AsyncIterator[ScanPage]:
        """Lists the records. A new scan starts with an empty page that holds its first witness.

        Raises `Diverged` when the history that it began in is gone.
        """

    def parse(self, text: str) -> Record:
        """Rebuilds a record from its stored JSON."""

    async def holds(self, witness: Witness) -> bool:
        """Whether the server's history still holds all that this witness covers."""

    async def describe(self, point: ResumePoint, trail: Sequence[tuple[int, Witness]]) -> dict[str, Any]:
        """The positions of both sides for an operator, with the fork if `trail` shows one."""

    async def now_millis(self) -> int:
        """The source's clock, asked for afresh. Unless it stepped back, no earlier call can have returned more."""

    def revise(self, listed: Record, stored: str | None) -> Record:
        """What the mirror should hold, given a listed record and the stored text."""
        return listed

    def gaps_between(self, lost: Witness, found: Witness) -> list[Gap]:
        """The events that a reconcile from `lost` to `found` cannot bring back."""
        return []


@runtime_checkable
class Checkpointed(Protocol):
    """A source whose server stores each consumer's position. A diagnose reads it, and a commit moves it."""

    commit_seconds: float | None
    """The least time between commits. With None, the engine paces them."""

    def page_behind(self, point: ResumePoint) -> bool:
        """Whether a page's worth of positions is uncommitted."""

    def uncommitted(self, point: ResumePoint) -> bool:
        """Whether the checkpoint, as last read or moved, or the receipt is behind."""

    async def commit(self, point: ResumePoint) -> str | None:
        """Brings the checkpoint up to the witness, and returns the receipt. After an error, diagnose again."""

    async def recovery_command(self, witness: Witness, evidence: str) -> str:
        """The command that moves the checkpoint to `witness`, backwards too."""

    async def recover(self, command: str) -> tuple[str, dict[str, Any]]:
        """Sends that command, as often as need be. Returns the receipt to store, and the server's own to show."""

    async def accept_rewind(self, point: ResumePoint) -> ResumePoint:
        """The same witness, with a receipt for the checkpoint as someone else has left it."""


@runtime_checkable
class Verifiable(Protocol):
    """A source that can read records by id, so that a mirror's content can be verified while it changes."""

    scan_needs_verify: bool = False
    """Whether a restore can spoil a scan unseen."""

    async def read(self, ids: Sequence[str]) -> Reading: ...

    def named_since(self, witness: Witness) -> AsyncIterator[tuple[list[str], Witness]]:
        """The ids that later events name, up to the present, each list with where to go on from."""

    def reached(self, witness: Witness, other: Witness) -> bool | None:
        """Whether all that `other` covers has been applied at `witness`. None: they cannot be compared."""
        return None

    def comparable(self, record: Record) -> bool:
        """Whether an event announces this state of a record, so that a mirror without it is wrong."""
        return True


class Journal(Protocol):
    """A feed's storage on the server, for the `activate` and `audit` commands."""

    async def activate(self) -> tuple[int, bool]:
        """Returns the baseline, and whether the journal was active before."""

    async def audit(self, on_progress: Callable[[float | None], None]) -> dict[str, Any]: ...


class Delivery(NamedTuple):
    """An event that a source has pushed to us."""

    event_id: str
    digest: str  # of the body as it was sent
    event: str | None  # None for a test delivery


class Intake(Protocol):
    """Checks the deliveries for one stream. Its methods block, and run in the listener's threads."""

    keys_file: Path
    body_bytes_max: int

    def reload(self) -> None:
        """Reads the signing keys again. If it raises, the earlier ones stay."""

    def accept(self, headers: Sequence[tuple[str, str]], body: bytes, now: float) -> Delivery:
        """Raises `InvalidDelivery`."""
