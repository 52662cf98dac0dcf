"""SteamCall's routes and JSON. Every name that the vendor does not document is here, marked as assumed.

Each text that we keep has a pattern, so none is long or holds what a database refuses.
"""

import functools
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from consumer.errors import Halt, Retryable
from consumer.reasons import Reason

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
"""By terminal state."""
EVENT_TYPES = {f"inventory.refresh.{state}": state for state in OUTCOMES}
TEST_TYPE = "webhook.test"
REFRESH_LINK = "/v2/steam/inventory-refreshes/"

CURSOR = r"\A[!-~]{1,512}\Z"
Cursor = Annotated[str, Meta(pattern=CURSOR)]
EventId = Annotated[str, Meta(pattern=r"\Aevt_[0-9a-f]{32}\Z")]
RefreshId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")]
Time = Annotated[str, Meta(pattern=r"(?a)\A[1-8]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,6})?(?:Z|\+00:00)\Z")]
Word = Annotated[str, Meta(pattern=r"(?a)\A[\w.-]{1,64}\Z")]


@functools.lru_cache(8192)  # each event's time is needed five times, within two steps of its arrival
def millis(time: str) -> int:
    """Raises ValueError for a date that does not exist, which a decoder reports like any other misfit."""
    return round(datetime.fromisoformat(time).timestamp() * 1000)


def violation(what: str) -> Halt:
    return Halt(Reason.PROTOCOL_VIOLATION, f"SteamCall broke its contract: {what}.")


def bad_frame(what: str) -> Retryable:
    """A stream passes through proxies for hours, so it is opened again a few times before that is a halt."""
    return Retryable(f"SteamCall's stream broke its contract: {what}.", halt_as=Reason.PROTOCOL_VIOLATION)


class Result(Struct, gc=False):
    refresh_id: RefreshId
    state: str
    outcome: str


class Links(Struct, gc=False):
    refresh: str


class Envelope(Struct, gc=False):
    """What a test delivery shares with an event."""

    id: EventId
    version: Literal[1]
    type: str
    project_id: str


class Event(Envelope, gc=False):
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


class Moment(Struct):
    """The data of a checkpoint frame."""

    as_of: Time

    def __post_init__(self) -> None:
        millis(self.as_of)


# From here on the layouts are assumed. Of their names, the vendor documents only
# as_of, complete, notice and history_available.


class Checkpoint(Moment):
    cursor: Cursor


class Item(Struct, gc=False):
    cursor: Cursor
    event: Event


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
    """Also the stored record."""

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
