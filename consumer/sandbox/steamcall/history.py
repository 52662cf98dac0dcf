"""Defines a project's history, the cursors that point into it, and the errors that a cursor can cause."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from hashlib import blake2s
from typing import Any

import msgspec

from ..service import Refusal

STATUSES = {
    "invalid_request": 400,
    "invalid_cursor": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "project_state_conflict": 409,
    "event_recovery_required": 410,
    "rate_limited": 429,
    "unavailable": 503,
}


def refusal(code: str, message: str, **details: str) -> Refusal:
    return Refusal(STATUSES[code], code, message, **details)


def recovery_required(reason: str) -> Refusal:
    return refusal("event_recovery_required", "Events cannot continue from this cursor.", reason=reason)


EVENTS, REFRESHES = "ev", "rf"


class Cursors:
    """Issues and reads signed cursors. A restore raises `generation`, which invalidates every earlier cursor."""

    def __init__(self, secret: bytes) -> None:
        self.generation = 1
        self._secret = secret

    def issue(self, purpose: str, position: object, bound_to: str = "") -> str:
        text = f"{purpose}.g{self.generation}.{position}"
        return f"{text}.{self._signature(text, bound_to)}"

    def read(self, cursor: str, purpose: str, bound_to: str = "") -> str:
        """Returns the position that a cursor was issued for. Refuses a forged cursor, or one from before a restore."""
        text, _, signature = cursor.rpartition(".")
        if signature != self._signature(text, bound_to) or not text.startswith(f"{purpose}."):
            raise refusal("invalid_cursor", "This cursor was not issued for this request.")
        _, generation, position = text.split(".")
        if generation != f"g{self.generation}":
            raise recovery_required("restore")
        return position

    def _signature(self, text: str, bound_to: str) -> str:
        # The "+" makes the cursor invalid if a client forgets to percent-encode it in a query.
        return "+" + blake2s(f"{text} {bound_to}".encode(), key=self._secret, digest_size=8).hexdigest()


EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
STATE_BY_OUTCOME = {
    "complete_changed": "completed",
    "complete_unchanged": "completed",
    "private": "completed",
    "not_found": "completed",
    "incomplete": "failed",
    "temporarily_unavailable": "failed",
    "unsupported_scope": "failed",
    "recovery_exhausted": "failed",
}


@lru_cache(maxsize=256)
def timestamp(millis: int) -> str:
    moment = EPOCH + timedelta(milliseconds=millis)
    return moment.isoformat(timespec="milliseconds" if millis % 1000 else "seconds").replace("+00:00", "Z")


class Refresh(msgspec.Struct, frozen=True, gc=False):
    id: str
    state: str | None  # None once its history is gone
    outcome: str | None
    created_at: int
    updated_at: int

    def describe(self) -> dict[str, Any]:
        return {
            "refresh_id": self.id,
            "state": self.state,
            "outcome": self.outcome,
            "created_at": timestamp(self.created_at),
            "updated_at": timestamp(self.updated_at),
            "completed_at": timestamp(self.updated_at) if self.outcome else None,
            "history_available": self.state is not None,
        }


class Event(msgspec.Struct, frozen=True, gc=False):
    id: str
    type: str
    refresh_id: str | None
    occurred_at: int
    json: bytes

    @classmethod
    def of(cls, event_id: str, type: str, project_id: str, now: int, data: dict[str, Any]) -> "Event":
        envelope = {
            "id": event_id,
            "version": 1,
            "type": type,
            "occurred_at": timestamp(now),
            "project_id": project_id,
            "data": data,
        }
        if refresh_id := data.get("refresh_id"):
            envelope["links"] = {"refresh": f"/v2/steam/inventory-refreshes/{refresh_id}"}
        return cls(event_id, type, refresh_id, now, msgspec.json.encode(envelope))


@dataclass
class History:
    refreshes: dict[str, Refresh] = field(default_factory=dict)
    refresh_ids: list[str] = field(default_factory=list)  # oldest first
    events: list[Event] = field(default_factory=list)  # position N is just after the Nth event
    expired: int = 0  # how many of the oldest events were dropped ahead of their time
    coverage: list[dict[str, str]] = field(default_factory=list)

    def copy(self) -> "History":
        return History(
            self.refreshes.copy(),
            self.refresh_ids.copy(),
            self.events.copy(),
            self.expired,
            self.coverage.copy(),
        )

    def put(self, refresh: Refresh) -> None:
        if refresh.id not in self.refreshes:
            self.refresh_ids.append(refresh.id)
        self.refreshes[refresh.id] = refresh
