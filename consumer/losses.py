"""What a source may offer after a restore: the cause of each difference, and writing lost rows back. No I/O."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, get_args, runtime_checkable

from msgspec import Struct

from consumer.model import Record, Witness

Cause = Literal["lost_create", "lost_update", "lost_review", "lost_delete", "conflict", "unknown"]
CAUSES: tuple[Cause, ...] = get_args(Cause)
Kind = Literal["creates", "updates", "reviews", "deletes"]
KIND_OF: Mapping[str, Kind] = dict(zip(CAUSES, get_args(Kind), strict=False))
"""The causes that can be put back."""
RESTORED_FROM = "restored_from"  # the metadata key under which a new record carries its old id

Why = Literal[
    "conflict",
    "unknown",
    "superseded",
    "not_selected",
    "too_recent",
    "changed",
    "expired",
    "source_changed",
    "ends_derived",
    "hidden",
    "already_sent",
    "too_large",
    "refused",
]
"""Why a kept row is left alone."""


class Trace(NamedTuple):
    """What the mirror has of a record, without its text: a row, or the mark of its removal."""

    evidence: str | None
    removed: str | None = None  # the mark's reason


class Loss(NamedTuple):
    """Why a row is kept. The revision and the time are those of our version, by the source's clock."""

    cause: Cause
    revision: int | None = None
    written_at_millis: int | None = None
    evidence: str | None = None  # only the source reads it


class Survey(Protocol):
    """The history that survived, as far as it has been read. After an error, each call goes on where it stopped."""

    async def find_fork(self, traces: Callable[[Collection[str]], Awaitable[Mapping[str, Trace]]]) -> str:
        """Call it before the mirror changes, and store the answer for any later survey of the same reconcile."""

    def read_through(self, witness: Witness) -> AsyncIterator[None]:
        """Yields after each page."""

    def judge(self, record_id: str, trace: Trace | None, ours: Record | None, theirs: Record | None) -> Loss | None:
        """None: nothing of ours was lost, or the record has since been deleted."""

    def evidence(self, record_id: str, theirs: Record | None) -> str:
        """For the row or the mark that replaces ours."""

    def is_stale(self, record_id: str, evidence: str, /) -> bool:
        """Whether it names an event that was lost."""

    def deleted(self) -> Iterator[list[str]]: ...


@runtime_checkable
class Surveyable(Protocol):
    """A source whose feed tells a loss from a later change."""

    def survey(self, lost: Witness, trail: Sequence[Witness], fork: str | None) -> Survey: ...


class Write(Struct, frozen=True):
    """One command of a put-back and, once it is answered, its receipt."""

    kind: Kind
    command: str
    last: bool  # no other follows for its row
    revision: int = 1  # that it makes
    record_id: str | None = None  # None until it is answered
    at_millis: int = 0
    kept_anew: bool = False  # the mirror applied it and a second restore lost it, so another kept row has it now


class Version(NamedTuple):
    record_id: str
    revision: int
    put_back: bool = False  # False: it is the version that was asked about


class Task(NamedTuple):
    """A kept row, with all that its next write depends on."""

    record_id: str
    loss: Loss
    record: Record | None
    done: Sequence[Write]
    unanswered: Write | None
    versions: Sequence[Version]  # what its sources are now or, after its first write, what that wrote is now
    held: Mapping[str, int]  # the mirror's revisions of it and its sources


class SourceWriter(Protocol):
    """Writes kept rows back to one stream's source. Only `identify` and `send` need a writer's key."""

    async def identify(self) -> tuple[str, Mapping[Kind, str]]:
        """Checks whose key it is. Returns its subject, and what it lacks for each kind of write that is barred."""

    async def begin(self, witness: Witness, evidence: Sequence[str]) -> None:
        """Starts afresh from the kept rows' distinct evidence, the oldest first."""

    def catch_up(self, witness: Witness, sent: Sequence[Write]) -> AsyncIterator[None]:
        """Reads what has changed, and yields after each page.

        Raises `Halt` if the mirror's history is gone, and `Diverged` if what it has read or sent is.
        """

    def took_effect(self, write: Write) -> bool: ...

    def is_applied(self, write: Write, witness: Witness) -> bool: ...

    def same_payload(self, one: Record, other: Record) -> bool: ...

    async def next_write(self, task: Task) -> Write | Why: ...

    async def objection(self, task: Task, write: Write) -> Why | None:
        """A last look at the source, just before the write is sent."""

    async def send(self, write: Write) -> Write | Why:
        """Returns it with its receipt. Sending it again changes nothing."""
