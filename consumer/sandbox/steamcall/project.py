"""Defines a project, the changes that a test can make to it, and its open streams of server-sent events."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from typing import Any
from weakref import WeakSet

import msgspec

from ..service import Service, new_hex, new_uuid
from .history import EVENTS, STATE_BY_OUTCOME, Cursors, Event, History, Refresh, timestamp

EVENTS_PER_PULL = 256
WAIT_SECONDS = 0.25  # The stream polls, because a test's clock can jump without notifying anyone.
FRAME = b"event: %b\nid: %b\ndata: %b\n\n"


def frame(name: str, **data: object) -> bytes:
    """Encodes a control frame, which has no id."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), msgspec.json.encode(data))


class EventStream:
    """One open stream of server-sent events."""

    def __init__(self, project: "Project", key: str, position: int) -> None:
        self._project = project
        self._key = key
        self._position = position
        self._generation = project.cursors.generation
        self._opened_at = self._sent_at = project.clock()
        self._closed = False
        as_of = msgspec.json.encode({"as_of": timestamp(project.now_millis())})
        checkpoint = FRAME % (b"checkpoint", project.cursor(position).encode(), as_of)
        # Each item is (position, bytes, whether the stream then ends), and is sent on reaching that position.
        self._queued = deque([(position, checkpoint, False)])
        project.streams.add(self)

    def queue(self, data: bytes, end: bool) -> None:
        """Queues bytes to send after the events so far. With `end`, the stream then closes."""
        self._queued.append((self._project.tip, data, end))

    def pull(self) -> bytes | None:
        with self._project.lock:
            if self._closed:
                return None
            now = self._project.clock()
            data = self._next_bytes(now)
            if data:
                self._sent_at = now
            return data

    def wait(self) -> None:
        project = self._project
        with project.changed:
            behind = self._position < project.tip or self._queued
            if not (self._closed or behind or self._last_frame(project.clock())):
                project.changed.wait(min(WAIT_SECONDS, project.limits.heartbeat_seconds))

    def close(self) -> None:
        with self._project.changed:
            self._closed = True
            self._project.streams.discard(self)
            self._project.changed.notify_all()

    def _next_bytes(self, now: float) -> bytes:
        project = self._project
        if self._queued and self._queued[0][0] <= self._position:
            _, data, end = self._queued.popleft()
            if end:
                self.close()
            return data
        if last := self._last_frame(now):
            self.close()
            return last
        fence = self._queued[0][0] if self._queued else project.tip
        frames = []
        for event in project.history.events[self._position : min(fence, self._position + EVENTS_PER_PULL)]:
            self._position += 1
            frames.append(FRAME % (event.type.encode(), project.cursor(self._position).encode(), event.json))
        if not frames and now - self._sent_at >= project.limits.heartbeat_seconds:
            return b": heartbeat\n\n"
        return b"".join(frames)

    def _last_frame(self, now: float) -> bytes | None:
        """Returns the frame that ends the stream, or None if the stream can continue."""
        project = self._project
        if not project.keys.get(self._key):
            return frame("stream.authorization_revoked", reason="authorization_changed")
        restored = self._generation != project.cursors.generation
        if reason := "restore" if restored else project.why_unreachable(self._position):
            return frame("stream.recovery_required", reason=reason)
        lifetime = project.limits.stream_lifetime_seconds
        if lifetime is not None and now - self._opened_at >= lifetime:
            return frame("stream.closing", reason="lifetime", retry_after_ms=0)
        return None


OUTCOMES = ("complete_changed",) * 8 + ("complete_unchanged",) * 4 + tuple(STATE_BY_OUTCOME)
WRITES_PER_LOCK = 500  # a long workload releases the lock this often, so that requests get answered


@dataclass
class Limits:
    """Holds the stand-in's limits, since the real service does not publish its own. None means no limit."""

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
        """Returns the event cursor just after that many events, or at the tip."""
        return self.cursors.issue(EVENTS, self.tip if position is None else position)

    def refreshes(self) -> dict[str, dict[str, Any]]:
        """Returns every refresh, as it appears on the wire."""
        with self.lock:
            return {refresh.id: refresh.describe() for refresh in self.history.refreshes.values()}

    def why_unreachable(self, position: int) -> str | None:
        """Returns why events cannot continue from a position of this generation, or None if they can."""
        if position >= self.tip:
            return None
        age_millis = self.now_millis() - self.history.events[position].occurred_at
        if position < self.history.expired or age_millis > self.limits.retention_seconds * 1000:
            return "retention"
        limit = self.limits.replay_events
        return "replay_limit" if limit is not None and self.tip - position > limit else None

    def begin(self, state: str = "queued", refresh_id: str | None = None) -> str:
        """Adds an unfinished refresh, or moves one on to `running`. Neither adds an event."""
        with self.lock:
            return self._put(refresh_id, state, None, self.now_millis()).id

    def finish(self, refresh_id: str | None = None, outcome: str = "complete_changed", captured: bool = True) -> Event:
        """Finishes a refresh, or a new one. Unless it is `captured`, it adds a coverage notice and no event."""
        with self._changing():
            event = self._finish(refresh_id, outcome, self.now_millis())
            if captured:
                self.history.events.append(event)
            else:
                self.add_coverage()
            return event

    def write(self, count: int) -> list[Event]:
        """Finishes `count` new refreshes, with seeded outcomes."""
        written: list[Event] = []
        while len(written) < count:
            with self._changing():
                now = self.now_millis()
                outcomes = self.random.choices(OUTCOMES, k=min(WRITES_PER_LOCK, count - len(written)))
                events = [self._finish(None, outcome, now) for outcome in outcomes]
                self.history.events += events
            written += events
        return written

    def emit(self, event: Event, **changes: Any) -> Event:
        """Appends an event again under a new cursor, with `changes` made to its envelope."""
        envelope = msgspec.json.decode(event.json) | changes
        with self._changing():
            json = msgspec.json.encode(envelope)
            copy = Event(envelope["id"], envelope["type"], event.refresh_id, self.now_millis(), json)
            self.history.events.append(copy)
            return copy

    def lose_history(self, refresh_id: str) -> None:
        """Discards a refresh's state and outcome, so that it is listed with `history_available` false."""
        with self.lock:
            self.history.put(msgspec.structs.replace(self.history.refreshes[refresh_id], state=None, outcome=None))

    def add_coverage(self, kind: str = "capture_gap", seconds: int = 60) -> dict[str, str]:
        """Reports the last `seconds` as not covered, on every replay page from now on."""
        with self.lock:
            now = self.now_millis()
            notice = {"kind": kind, "from": timestamp(now - seconds * 1000), "to": timestamp(now)}
            self.history.coverage.append(notice)
            return notice

    def expire_events(self) -> None:
        """Expires every event so far, so that only a cursor at the tip can continue."""
        with self._changing():
            self.history.expired = self.tip

    def push(self, data: bytes, end: bool = False) -> None:
        """Sends any bytes on each open stream, after the events so far. With `end`, the streams then close."""
        with self._changing():
            for stream in self.streams:
                stream.queue(data, end)

    def close_streams(self, reason: str = "drain", retry_after_ms: int = 0) -> None:
        self.push(frame("stream.closing", reason=reason, retry_after_ms=retry_after_ms), end=True)

    def require_recovery(self, reason: str = "retention") -> None:
        """Sends the recovery frame on each open stream, although the cursors stay valid."""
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
        """Restores a backup in a new generation, which invalidates every cursor. The keys do not change."""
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
