"""Defines what the engine asks of a source, and what a source may ask about the mirror.

A source subclasses `Source`, and also `Checkpointed` if its server stores a position for each consumer.
"""

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

from consumer.base.files import Key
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
    """The ids that must be read again, because their note has fallen due or their record may have expired."""

    notes: dict[str, str]
    expired: dict[str, int]  # each with its expiry, the earliest first
    next_expiry_millis: int | None
    any_notes: bool  # whether the stream has any note, due or not


class Lookup(Protocol):
    """Reads one stream's rows from one snapshot of the mirror. An answer leaves out any id with nothing stored."""

    def held(self, ids: Collection[str]) -> dict[str, StoredRow]:
        """Returns the rows of these records, without their JSON."""

    def marks(self, ids: Collection[str]) -> dict[str, StoredMark]:
        """Returns the marks that the removal of these records left."""

    def texts(self, ids: Collection[str]) -> dict[str, str]:
        """Returns the stored JSON of these records."""

    def notes(self, ids: Collection[str]) -> dict[str, StoredNote]:
        """Returns the notes that the source has stored about these records."""

    def due(self, position: int, expired_by_millis: int, limit: int) -> Due:
        """Returns the notes that are due at `position`, and the rows that have expired by that time."""

    def seen(self, event_ids: Collection[str]) -> set[str]:
        """Returns those of these event ids that have already been applied."""

    def gaps(self) -> list[Gap]:
        """Returns the stored gaps, which are the stretches of history that the mirror is known to lack."""

    def deliveries(self, limit: int) -> dict[str, str]:
        """Returns the pushed events that are waiting to be applied, by id."""


class Bookkeeping(Lookup, Protocol):
    """Lets a source store its own state in the transaction of a step. A source uses only what it needs."""

    def add_seen(self, event_ids: Sequence[str]) -> None:
        """Remembers new event ids, for a source that may repeat them."""

    def use_deliveries(self, event_ids: Collection[str]) -> None:
        """Takes these pushed events out of the inbox, because this step applies them."""


class Follower(Protocol):
    """The calls that a running feed can make to the engine."""

    async def records(self, question: Callable[[Lookup], T]) -> T:
        """Runs `question` on a snapshot of the mirror that includes every step applied so far."""

    def diagnosed(self, verdict: Verdict) -> None:
        """Reports that the server has just confirmed the feed's position."""

    def caught_up(self, at_millis: int) -> None:
        """Reports that everything the source had at that time is now applied and durable."""

    async def rest(self, seconds: float) -> bool:
        """Sleeps between two polls. It ends early, and returns True, if an application is waiting for the stream."""

    def now_millis(self) -> int:
        """Returns the time by our own clock."""


Confirmed = Callable[[Bookkeeping], Step]
"""Returns the changes of some confirmed pages. The writer calls it once, inside the transaction."""

Linger = Callable[[Callable[[], object]], bool]
"""Keeps a transaction open until a condition holds, or for a moment at most. False means that it must commit now."""


class Feed(Protocol):
    """One attempt at following a stream. Any error ends the attempt, and drops what it has fetched."""

    async def run(self) -> None:
        """Fetches, reads and diagnoses pages ahead of the writer, within its limits, until it is cancelled."""

    async def confirmed(self) -> Confirmed | None:
        """Waits for the pages that begin a transaction. Returns None when a feed opened with `once` has finished."""

    def more(self, linger: Linger) -> Confirmed | None:
        """Returns further pages for the open transaction, or None to commit it. It runs in the writer's thread."""
        return None

    async def committed(self) -> None:
        """Tells the feed that all the pages that it has handed over are durable."""


class ResumePoint(NamedTuple):
    """What the destination has stored about a stream's position. Both fields are None for a new stream."""

    witness: Witness | None
    receipt: str | None  # the last commit that the server acknowledged

    def require_witness(self) -> Witness:
        if self.witness is None:
            raise RuntimeError("The stream has no witness before its first scan.")
        return self.witness


class OpenFeed(Protocol):
    def __call__(self, follower: Follower, *, once: bool) -> Feed: ...


class Diagnosis(NamedTuple):
    """The result of a diagnose that found nothing wrong.

    Only this can open a feed, so no feed starts from a position that was not diagnosed.
    """

    verdict: Verdict
    open_feed: OpenFeed  # needs a witness


class Source(Protocol):
    """One stream of one server. Every method raises only the classes of `consumer.errors`."""

    kind: str  # its name in the registry
    server: str
    binding: dict[str, str | None]
    """Identifies the data that the mirror copies. It leaves out the URL, so that a server can move."""
    key: Key
    scan_needs_verify: bool = False
    """True if a restore during a scan could go unnoticed, so that a verify must follow each scan."""

    async def diagnose(self, point: ResumePoint) -> Diagnosis:
        """Checks the key and the witness. No other method may raise a halt because of what positions show."""

    def scan(self, resume: str | None) -> AsyncIterator[ScanPage]:
        """Lists the records, page by page. A new scan starts with an empty page that holds its first witness.

        Raises `Diverged` if the server no longer has the history in which the scan began.
        """

    def parse(self, text: str) -> Record:
        """Rebuilds a record from its stored JSON."""

    async def holds(self, witness: Witness) -> bool:
        """Asks whether the server's history still holds everything that this witness covers."""

    async def describe(self, point: ResumePoint, trail: Sequence[tuple[int, Witness]]) -> dict[str, Any]:
        """Returns our position and the server's, for an operator.

        If `trail` shows where the two histories fork, that is included.
        """

    async def now_millis(self) -> int:
        """Asks the source for its time.

        No earlier call can have returned a later time, unless its clock stepped back.
        """

    async def read(self, ids: Sequence[str]) -> Reading:
        """Reads these records, and returns them with a witness that covers what was read."""

    def named_since(self, witness: Witness) -> AsyncIterator[tuple[list[str], Witness]]:
        """Yields the record ids of the events from `witness` to the present.

        Each list comes with the witness to continue from.
        """

    def reached(self, witness: Witness, other: Witness) -> bool | None:
        """Says whether a mirror at `witness` has applied all that `other` covers.

        It returns None if the two cannot be compared.
        """
        return None

    async def includes(self, witness: Witness, goal: Witness) -> bool:
        """Asks the server whether a mirror at `witness` has all that the source held when `read` returned `goal`."""

    def comparable(self, record: Record) -> bool:
        """Says whether the feed announces this state of a record. Only then is a mirror wrong to lack it."""
        return True

    async def is_empty(self) -> bool:
        """Says whether the source is known to hold no record.

        It is called only after `diagnose` has raised `Waiting`.
        """
        return False

    def revise(self, listed: Record, stored: str | None) -> Record:
        """Returns the record that the mirror should hold, given the listed record and the stored JSON."""
        return listed

    def gaps_between(self, lost: Witness, found: Witness) -> list[Gap]:
        """Returns the stretches of events that a reconcile from `lost` to `found` cannot bring back."""
        return []


@runtime_checkable
class Checkpointed(Protocol):
    """A source whose server stores each consumer's position. A diagnose reads it, and a commit moves it."""

    commit_seconds: float | None
    """The least time between commits. With None, the engine paces them."""

    def page_behind(self, point: ResumePoint) -> bool:
        """Says whether the checkpoint is at least one full page behind the witness."""

    def uncommitted(self, point: ResumePoint) -> bool:
        """Says whether a commit is needed, because the last known checkpoint or the stored receipt is behind."""

    async def commit(self, point: ResumePoint) -> str | None:
        """Brings the checkpoint up to the witness, and returns the receipt. After an error, diagnose again."""

    async def recovery_command(self, witness: Witness, evidence: str) -> str:
        """Builds the command that moves the checkpoint to `witness`, even if that is backwards."""

    async def recover(self, command: str) -> tuple[str, dict[str, Any]]:
        """Sends that command, which is safe to repeat.

        Returns the receipt to store, and the server's own receipt to show.
        """

    async def accept_rewind(self, point: ResumePoint) -> ResumePoint:
        """Accepts a checkpoint that someone else has moved back, and returns the same witness with a receipt for it."""
