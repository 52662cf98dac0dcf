"""Defines SteamCall's messages, our position in its history, and what each event does to a refresh.

Each text that we store must match a pattern, so none is long or holds a character that a database refuses.
"""

import functools
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from consumer.errors import Halt, Retryable
from consumer.model import Change, Record, Step
from consumer.ports import Bookkeeping
from consumer.reasons import Reason
from consumer.sources import JsonPosition

PROJECT = "/v2/projects/{project_id}"
ROUTES = {
    "checkpoint": "/events/checkpoint",
    "stream": "/events/stream",
    "replay": "/events",  # assumed
    "refreshes": "/refreshes",  # assumed
    "refresh": "/refreshes/{refresh_id}",
}
KEY_HEADER = "X-API-Key"  # assumed for all but the stream
PAGE_PARAMETER = "cursor"  # assumed
PAGE_ITEMS_MAX = 100  # assumed
INVALID_REQUEST = "invalid_request"  # assumed: the one code of a 400 that does not blame the cursor
LISTING_REACH_SECONDS = 7 * 86_400

OUTCOMES = {
    "completed": ("complete_changed", "complete_unchanged", "private", "not_found"),
    "failed": ("incomplete", "temporarily_unavailable", "unsupported_scope", "recovery_exhausted"),
}
"""The outcomes that each terminal state can have."""
EVENT_TYPES = {f"inventory.refresh.{state}": state for state in OUTCOMES}
TEST_TYPE = "webhook.test"
REFRESH_LINK = "/v2/steam/inventory-refreshes/"

CURSOR = r"\A[!-~]{1,512}\Z"
Cursor = Annotated[str, Meta(pattern=CURSOR)]
EventId = Annotated[str, Meta(pattern=r"\Aevt_[0-9a-f]{32}\Z")]
RefreshId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")]
Time = Annotated[str, Meta(pattern=r"(?a)\A[1-8]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,6})?(?:Z|\+00:00)\Z")]
Word = Annotated[str, Meta(pattern=r"(?a)\A[\w.-]{1,64}\Z")]


@functools.lru_cache(8192)  # Each event's time is needed five times, soon after the event arrives.
def millis(time: str) -> int:
    """Converts a time to milliseconds.

    For a date that does not exist it raises ValueError, which a decoder reports as a validation error.
    """
    return round(datetime.fromisoformat(time).timestamp() * 1000)


def violation(what: str) -> Halt:
    return Halt(Reason.PROTOCOL_VIOLATION, f"SteamCall broke its contract: {what}.")


def bad_frame(what: str) -> Retryable:
    """Returns the error for a malformed frame.

    A proxy may have damaged it, so the stream is reopened a few times before it halts.
    """
    return Retryable(f"SteamCall's stream broke its contract: {what}.", halt_as=Reason.PROTOCOL_VIOLATION)


class Result(Struct, gc=False):
    refresh_id: RefreshId
    state: str
    outcome: str


class Links(Struct, gc=False):
    refresh: str


class Envelope(Struct, gc=False):
    """The fields that a test delivery shares with an event."""

    id: EventId
    version: Literal[1]
    type: str
    project_id: str


class RefreshEvent(Envelope, gc=False):
    occurred_at: Time
    data: Result
    links: Links

    def __post_init__(self) -> None:
        data = self.data
        if EVENT_TYPES.get(self.type) != data.state or data.outcome not in OUTCOMES[data.state]:
            raise ValueError("its type, state and outcome do not go together")
        if self.links.refresh != REFRESH_LINK + data.refresh_id:
            raise ValueError("its link names another refresh")
        millis(self.occurred_at)


class Closing(Struct):
    reason: Literal["drain", "lifetime", "slow_consumer"]
    retry_after_ms: Annotated[int, Meta(ge=0, le=30_000)]


class RecoveryRequired(Struct):
    reason: Literal["retention", "restore", "replay_limit"]


class Revoked(Struct):
    reason: Literal["authorization_changed"]


class CheckpointTime(Struct):
    """The data of a checkpoint frame."""

    as_of: Time

    def __post_init__(self) -> None:
        millis(self.as_of)


# From here on the layouts are assumed. Of their names, the vendor documents only
# as_of, complete, notice and history_available.


class Checkpoint(CheckpointTime):
    cursor: Cursor


class Item(Struct, gc=False):
    cursor: Cursor
    event: RefreshEvent


class Notice(Struct):
    kind: str
    start: str | None = field(default=None, name="from")
    end: str | None = field(default=None, name="to")


class Coverage(Struct, kw_only=True):
    """A replay page without its events."""

    has_more: bool
    coverage: list[Notice] | None = None


class Replay(Coverage, kw_only=True):
    items: list[Item]


class Refresh(Struct, kw_only=True, gc=False):
    """One inventory refresh, as SteamCall lists it and as we store it."""

    refresh_id: RefreshId
    state: Word | None
    outcome: Word | None
    created_at: Time | None = None
    updated_at: Time | None = None
    completed_at: Time | None = None
    history_available: bool

    def __post_init__(self) -> None:
        for time in (self.created_at, self.updated_at, self.completed_at):
            if time:
                millis(time)

    @property
    def terminal(self) -> bool:
        return self.state in OUTCOMES


class Listing(Struct):
    items: list[Refresh]
    next_cursor: Cursor | None
    complete: bool
    notice: str | None = None


class Error(Struct):
    code: Any = None
    reason: Any = None


class ErrorAnswer(Struct):
    error: Error


class Position(JsonPosition, frozen=True, omit_defaults=True):
    """The witness of a stream."""

    cursor: str
    at: str  # By the server's clock. It only dates a gap; progress is marked by the cursor alone.
    provisional: bool = False  # The listing is unfinished, and starts over if this cursor is refused.
    unasked: str | None = None  # coverage notices have been asked for only up to this cursor

    @classmethod
    def after(cls, item: Item, asked: str | None = None) -> Self:
        return cls(item.cursor, item.event.occurred_at, unasked=None if asked == item.cursor else asked)

    @classmethod
    def at_checkpoint(cls, checkpoint: Checkpoint, *, provisional: bool = False) -> Self:
        return cls(checkpoint.cursor, checkpoint.as_of, provisional)


UNFINISHED, TERMINAL = 0, 1
"""SteamCall has no revisions, so a refresh gets one of these two as its revision."""

decode = msgspec.json.Decoder(Refresh).decode
encode = msgspec.json.Encoder().encode


def as_record(refresh: Refresh) -> Record:
    return Record(
        refresh.refresh_id,
        TERMINAL if refresh.terminal else UNFINISHED,
        encode(refresh).decode(),
        kind=refresh.state,
        text=refresh.outcome or refresh.state or "history_unavailable",
        created_at_millis=millis(refresh.created_at) if refresh.created_at else None,
        modified_at_millis=millis(refresh.updated_at) if refresh.updated_at else None,
    )


def parse(text: str) -> Record:
    return replace(as_record(decode(text)), json=text)


def revise(listed: Record, stored: str | None) -> Record:
    """Returns the listed record, unless the stored one is terminal and the listing shows no other outcome.

    A difference in times alone does not replace a row, because an event carries fewer times than a listing.
    """
    if stored is None or not (ours := decode(stored)).terminal:
        return listed
    theirs = decode(listed.json)
    differs = theirs.terminal and theirs.outcome and (theirs.state, theirs.outcome) != (ours.state, ours.outcome)
    return listed if differs else parse(stored)


def after_event(event: RefreshEvent, ours: Refresh | None) -> Refresh | None:
    """Returns the refresh as this event leaves it, or None if nothing changes.

    Deliveries come in any order, so an event may repeat what we hold or be older.
    """
    result, at = event.data, event.occurred_at
    if ours and ours.terminal:
        repeats = (ours.state, ours.outcome) == (result.state, result.outcome)
        if repeats or (ours.outcome and ours.completed_at and millis(ours.completed_at) > millis(at)):
            return None if ours.history_available else replace(ours, history_available=True)
    return Refresh(
        refresh_id=result.refresh_id,
        state=result.state,
        outcome=result.outcome,
        created_at=ours.created_at if ours else None,
        updated_at=at,
        completed_at=at,
        history_available=True,
    )


def step_of(events: Sequence[RefreshEvent], mirror: Bookkeeping) -> Step:
    """Returns the changes that these events make.

    Each event is applied once, by its id, however often and by whichever route it arrives.
    """
    seen = mirror.seen([event.id for event in events])
    stored = mirror.texts(mirror.held({event.data.refresh_id for event in events if event.id not in seen}))
    puts: dict[str, Refresh] = {}
    changes = []
    for event in events:
        if event.id in seen:
            continue
        seen.add(event.id)
        key = event.data.refresh_id
        changes.append(Change(event.id, event.type, key, TERMINAL, millis(event.occurred_at)))
        if refresh := after_event(event, puts.get(key) or (decode(stored[key]) if key in stored else None)):
            puts[key] = refresh
    mirror.add_seen([change.id for change in changes])
    return Step(puts=[as_record(put) for put in puts.values()], changes=changes)
