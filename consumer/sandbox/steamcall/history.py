"""A project's refreshes and events: everything that a backup holds."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import msgspec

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
