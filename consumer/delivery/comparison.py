"""When a sink is next compared with its cursor, and the status that its readers are then given."""

from typing import NamedTuple

from consumer.base.runtime import monotonic
from consumer.delivery.sinks import SinkStatus
from consumer.delivery.sinks.target import COMPARE_SECONDS, REFILLING, SinkTarget
from consumer.engine.handle import Destination
from consumer.engine.stream import Stream
from consumer.reasons import State
from consumer.store import cursors, streams
from consumer.store.cursors import Cursor
from consumer.store.database import Sql


class Mirror(NamedTuple):
    """One moment of a stream. The log up to the cursor's `stream.progress.position` bears out `verified_millis`."""

    cursor: Cursor
    state: str
    reason: str | None
    verified_millis: int | None


class Comparison:
    """Of one stream in one sink. It is due at the start, at intervals, and whenever the status would change."""

    def __init__(self, sink: SinkTarget, name: str, stream: Stream | None) -> None:
        self.sink, self._name, self._stream = sink, name, stream
        self.failed = False
        self._next_at = 0.0
        self._seen: object = None
        self._refilling: bool | None = None  # as last reported
        self._epoch = 0
        self._verified: int | None = None  # of what the sink holds
        self._awaited: tuple[int, int | None] | None = None  # a position, and `_verified` once the sink has it

    def due(self, *, refilling: bool) -> bool:
        """A first diagnose may be about to halt the stream."""
        if self._stream and self._stream.live.state == State.STARTING:
            return False
        changed = self._condition() != self._seen or self._refilling not in (None, refilling)
        return changed or monotonic() >= self._next_at

    def hasten(self) -> None:
        self._next_at = 0

    def skip(self) -> None:
        self._seen, self._refilling, self.failed = self._condition(), None, False
        self._next_at = monotonic() + COMPARE_SECONDS

    def ended(self, state: cursors.State, *, failed: bool = False) -> None:
        self._refilling, self.failed = state.in_full, failed
        self._next_at = monotonic() + (min(COMPARE_SECONDS, 1 + state.retry.attempts) if failed else COMPARE_SECONDS)

    async def read(self, destination: Destination) -> Mirror | None:
        """None if the cursor is gone, or if the stream's writer is another process that does this itself."""
        stream, now_millis = self._stream, destination.now_millis()
        standby = stream is not None and stream.live.state == State.STANDBY
        own = stream.live.report() if stream and (stream.writer or stream.live.state == State.BLOCKED) else None
        seen = self._condition()

        def read(sql: Sql) -> Mirror | None:
            cursor, row = cursors.named(sql, self._name, self.sink.name), streams.named(sql, self._name, now_millis)
            if not (cursor and row) or (standby and self.sink.name in row.report.targets):
                return None
            report = own or row.report
            state = State.HALTED if row.halted else own.state if own else row.state
            reason = row.halted or (report.reason if state in (State.HALTED, State.BLOCKED) else None)
            return Mirror(cursor, str(state), reason and str(reason), report.verified_millis)

        if (mirror := await destination.read(read)) is None:
            self.skip()
        else:  # it stays due until it has ended
            self._seen, self._next_at = seen, 0
        return mirror

    def status(self, mirror: Mirror, state: cursors.State, position: int) -> SinkStatus:
        """A sink that is behind gets the mirror's `verified_at` only when it has all that the mirror had then."""
        progress, reached = mirror.cursor.stream.progress, state.point.position or 0
        unsound = state.in_full or state.discarded or not progress.loaded
        if unsound or state.point.epoch != self._epoch:
            self._epoch, self._verified, self._awaited = state.point.epoch, None, None
        if not unsound:
            now = progress.position, mirror.verified_millis
            for needed, verified in filter(None, (self._awaited, now)):
                if reached >= needed:
                    self._verified, self._awaited = verified, None
            self._awaited = self._awaited or now
        refilling = state.in_full and progress.loaded and mirror.state not in (State.HALTED, State.BLOCKED)
        return SinkStatus(self._name, position, REFILLING if refilling else mirror.state, mirror.reason, self._verified)

    def _condition(self) -> object:
        live = self._stream and self._stream.live
        return live and (live.state, live.reason, live.verified_millis is None)
