"""One project, and what a test or a rehearsal can make happen in it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from typing import Any
from weakref import WeakSet

import msgspec

from ..chance import new_hex, new_uuid
from ..service import Service
from .cursors import EVENTS, Cursors
from .history import STATE_BY_OUTCOME, Event, History, Refresh, timestamp
from .stream import EventStream, frame

OUTCOMES = ("complete_changed",) * 8 + ("complete_unchanged",) * 4 + tuple(STATE_BY_OUTCOME)
WRITES_PER_TURN = 500  # a long workload lets go of the lock this often, so that requests get answered


@dataclass
class Limits:
    """The real service does not publish these. None means no limit."""

    retention_seconds: float = 7 * 86_400
    replay_events: int | None = None  # how far behind the tip a cursor may be
    requests_per_window: int | None = None
    window_seconds: int = 1
    heartbeat_seconds: float = 15
    stream_lifetime_seconds: float | None = None


class Project(Service):
    def __init__(self, clock: Callable[[], float], seed: int) -> None:
        super().__init__(clock)
        self.random = Random(seed)
        self.project_id = f"prj_{new_hex(self.random)}"
        self.limits = Limits()
        self.history = History()
        self.cursors = Cursors(self.random.randbytes(16))
        self.keys: dict[str, bool] = {}  # whether each may read events
        self.listing_complete = True  # False marks every page of the listing as incomplete
        self.streams: WeakSet[EventStream] = WeakSet()
        self.changed = threading.Condition(self.lock)

    @property
    def tip(self) -> int:
        return len(self.history.events)

    def cursor(self, position: int | None = None) -> str:
        """The event cursor just after that many events, or at the tip."""
        return self.cursors.issue(EVENTS, self.tip if position is None else position)

    def refreshes(self) -> dict[str, dict[str, Any]]:
        """Every refresh, as on the wire."""
        with self.lock:
            return {refresh.id: refresh.describe() for refresh in self.history.refreshes.values()}

    def why_unreachable(self, position: int) -> str | None:
        """The reason that events cannot continue from a position of this generation, if there is one."""
        if position >= self.tip:
            return None
        age_millis = self.now_millis() - self.history.events[position].occurred_at
        if position < self.history.expired or age_millis > self.limits.retention_seconds * 1000:
            return "retention"
        limit = self.limits.replay_events
        return "replay_limit" if limit is not None and self.tip - position > limit else None

    def begin(self, state: str = "queued", refresh_id: str | None = None) -> str:
        """Add an unfinished refresh, or move one on to `running`. Neither is an event."""
        with self.lock:
            return self._put(refresh_id, state, None, self.now_millis()).id

    def finish(self, refresh_id: str | None = None, outcome: str = "complete_changed", captured: bool = True) -> Event:
        """Finish a refresh, or a new one. An event that is not captured leaves only a coverage notice."""
        with self._changing():
            event = self._finish(refresh_id, outcome, self.now_millis())
            if captured:
                self.history.events.append(event)
            else:
                self.add_coverage()
            return event

    def write(self, count: int) -> list[Event]:
        """Finish `count` new refreshes, with seeded outcomes."""
        written: list[Event] = []
        while len(written) < count:
            with self._changing():
                now = self.now_millis()
                outcomes = self.random.choices(OUTCOMES, k=min(WRITES_PER_TURN, count - len(written)))
                events = [self._finish(None, outcome, now) for outcome in outcomes]
                self.history.events += events
            written += events
        return written

    def emit(self, event: Event, **changes: Any) -> Event:
        """Append an event again under a new cursor, with `changes` made to its envelope."""
        envelope = msgspec.json.decode(event.json) | changes
        with self._changing():
            json = msgspec.json.encode(envelope)
            copy = Event(envelope["id"], envelope["type"], event.refresh_id, self.now_millis(), json)
            self.history.events.append(copy)
            return copy

    def lose_history(self, refresh_id: str) -> None:
        """Keep the refresh, with history_available false and no state."""
        with self.lock:
            self.history.put(msgspec.structs.replace(self.history.refreshes[refresh_id], state=None, outcome=None))

    def add_coverage(self, kind: str = "capture_gap", seconds: int = 60) -> dict[str, str]:
        """Report the last `seconds` as not covered, on every replay page from now on."""
        with self.lock:
            now = self.now_millis()
            notice = {"kind": kind, "from": timestamp(now - seconds * 1000), "to": timestamp(now)}
            self.history.coverage.append(notice)
            return notice

    def expire_events(self) -> None:
        """Drop every event so far from retention. Only a cursor at the tip survives."""
        with self._changing():
            self.history.expired = self.tip

    def push(self, data: bytes, end: bool = False) -> None:
        """Send any bytes down each open stream, after the events so far, and then hang up if `end`."""
        with self._changing():
            for stream in self.streams:
                stream.interject(data, end)

    def close_streams(self, reason: str = "drain", retry_after_ms: int = 0) -> None:
        self.push(frame("stream.closing", reason=reason, retry_after_ms=retry_after_ms), end=True)

    def require_recovery(self, reason: str = "retention") -> None:
        """Send the recovery frame, although the cursors stay good."""
        self.push(frame("stream.recovery_required", reason=reason), end=True)

    def issue_key(self, can_read: bool = True) -> str:
        with self.lock:
            key = f"sandbox_{new_hex(self.random, 48)}"
            self.keys[key] = can_read
            return key

    def revoke_key(self, key: str) -> None:
        with self._changing():
            self.keys.pop(key, None)

    def backup(self) -> History:
        with self.lock:
            return self.history.copy()

    def restore(self, backup: History) -> None:
        """Go back to a backup in a new generation, which ends every cursor. Keys stay as they are."""
        with self._changing():
            self.history = backup.copy()
            self.cursors.generation += 1

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self.changed:
            yield
            self.changed.notify_all()

    def _put(self, refresh_id: str | None, state: str, outcome: str | None, now: int) -> Refresh:
        created_at = self.history.refreshes[refresh_id].created_at if refresh_id else now
        refresh = Refresh(refresh_id or new_uuid(self.random), state, outcome, created_at, now)
        self.history.put(refresh)
        return refresh

    def _finish(self, refresh_id: str | None, outcome: str, now: int) -> Event:
        state = STATE_BY_OUTCOME[outcome]
        refresh = self._put(refresh_id, state, outcome, now)
        data = {"refresh_id": refresh.id, "state": state, "outcome": outcome}
        return Event.of(f"evt_{new_hex(self.random)}", f"inventory.refresh.{state}", self.project_id, now, data)
