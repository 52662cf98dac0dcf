"""One open stream of server-sent events."""

from collections import deque
from typing import TYPE_CHECKING

import msgspec

from .history import timestamp

if TYPE_CHECKING:
    from .project import Project

EVENTS_PER_PULL = 256
WAIT_SECONDS = 0.25  # a passed-in clock can jump, and gives no signal when it does
FRAME = b"event: %b\nid: %b\ndata: %b\n\n"


def frame(name: str, **data: object) -> bytes:
    """A control frame, which has no id."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), msgspec.json.encode(data))


class EventStream:
    def __init__(self, project: "Project", key: str, position: int) -> None:
        self._project = project
        self._key = key
        self._position = position
        self._generation = project.cursors.generation
        self._opened_at = self._sent_at = project.clock()
        self._closed = False
        as_of = msgspec.json.encode({"as_of": timestamp(project.now_millis())})
        checkpoint = FRAME % (b"checkpoint", project.cursor(position).encode(), as_of)
        # Each waits for the position that it names: (position, bytes, whether the stream then ends).
        self._interjections = deque([(position, checkpoint, False)])
        project.streams.add(self)

    def interject(self, data: bytes, end: bool) -> None:
        self._interjections.append((self._project.tip, data, end))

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
            behind = self._position < project.tip or self._interjections
            if not (self._closed or behind or self._last_frame(project.clock())):
                project.changed.wait(min(WAIT_SECONDS, project.limits.heartbeat_seconds))

    def close(self) -> None:
        with self._project.changed:
            self._closed = True
            self._project.streams.discard(self)
            self._project.changed.notify_all()

    def _next_bytes(self, now: float) -> bytes:
        project = self._project
        if self._interjections and self._interjections[0][0] <= self._position:
            _, data, end = self._interjections.popleft()
            if end:
                self.close()
            return data
        if last := self._last_frame(now):
            self.close()
            return last
        fence = self._interjections[0][0] if self._interjections else project.tip
        frames = []
        for event in project.history.events[self._position : min(fence, self._position + EVENTS_PER_PULL)]:
            self._position += 1
            frames.append(FRAME % (event.type.encode(), project.cursor(self._position).encode(), event.json))
        if not frames and now - self._sent_at >= project.limits.heartbeat_seconds:
            return b": heartbeat\n\n"
        return b"".join(frames)

    def _last_frame(self, now: float) -> bytes | None:
        """The frame that ends the stream, if it cannot go on."""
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
