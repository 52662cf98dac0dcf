"""Decides a cursor's next messages, from one snapshot of the log and the history.

The plan is stored before any of it is sent. So a message that may have arrived is known by its sequence, and is
repeated exactly for as long as its records stay unchanged.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from consumer.base.backoff import RETRY_AFTER_SECONDS_MAX
from consumer.delivery.target import RECONCILED, RECORDS, Alert, Changes, Message, Target
from consumer.reasons import Reason
from consumer.sources import registry
from consumer.store import history, log
from consumer.store.cursors import Cursor, Full, Point, Retry, Sent, State
from consumer.store.database import Sql
from consumer.store.streams import StreamRow

PLAN_BYTES = 2**20
PLAN_ENTRIES = 8000
PLAN_MESSAGES = 32
UNCONFIRMED_MAX = 64


def held(stream: StreamRow) -> str | None:
    """Why the stream's records may not be sent now."""
    if stream.halted == Reason.DROPPING and stream.progress.drop_everywhere:
        return None
    if stream.halted:
        return f"{stream.name} is halted ({stream.halted}), and its records wait until that is cleared."
    return None if stream.progress.loaded else f"{stream.name} has not finished a load, and its records wait for that."


def has_records(cursor: Cursor) -> bool:
    position = cursor.state.point.position
    return cursor.state.in_full or (position is not None and position < cursor.stream.progress.position)


def seconds_until_due(retry: Retry, now_millis: int) -> float:
    """A wait longer than any that we set means that the clock has stepped back."""
    seconds = (retry.due_millis - now_millis) / 1000
    return seconds if 0 < seconds <= 2 * RETRY_AFTER_SECONDS_MAX else 0


def is_due(cursor: Cursor, now_millis: int) -> bool:
    """Of its records and repairs. The wait for a refused record ends when that record changes."""
    retry = cursor.state.retry
    return not seconds_until_due(retry, now_millis) or (retry.refused and not cursor.refusal)


def plan(
    sql: Sql, cursor: Cursor, target: Target, now_millis: int, source_millis: int | None
) -> tuple[State, Sequence[Message | Alert]]:
    """Without the source's time only an alert can be planned. The state may move on with nothing to send."""
    state = cursor.state
    entries = history.entries(sql, cursor.stream.id, min(state.alerts, state.point.repairs)) if cursor.notices else []
    repairs = [it for it in entries if it.kind == "reconciled" and it.id > state.point.repairs]
    alerts = [it for it in entries if it.kind != "reconciled" and it.id > state.alerts]
    while alerts and not target.takes(f"stream.{alerts[0].kind}"):
        state = replace(state, alerts=alerts.pop(0).id)
    repair = repairs[0] if repairs and not (alerts and alerts[0].id < repairs[0].id) else None
    if source_millis is not None and is_due(cursor, now_millis) and (repair or not alerts):
        planner = Planner(sql, cursor.stream, state, target, now_millis, source_millis)
        planner.plan(repair, only_notice=bool(alerts))
        if planner.messages or planner.state != state:
            return planner.state, planner.messages
    if alerts and not seconds_until_due(state.alert_retry, now_millis):
        first = alerts[0]
        return state, [Alert(cursor.stream.name, f"stream.{first.kind}", first.id, first.at_millis, first.detail)]
    return state, []


class Planner:
    """Plans the messages that have a sequence: records, then the notice that they lead up to."""

    def __init__(
        self, sql: Sql, stream: StreamRow, state: State, target: Target, now_millis: int, source_millis: int
    ) -> None:
        self._sql, self._stream, self._target = sql, stream, target
        self._now_millis, self._source_millis = now_millis, source_millis
        self.state, self._end = state, state.point
        self.messages: list[Message] = []

    def plan(self, repair: history.Entry | None, *, only_notice: bool) -> None:
        """With `only_notice`, an alert waits, and only a notice with no records before it may go first."""
        if not self._target.takes(RECORDS) or (position := self._end.position) is None:
            return self._announce(repair)
        full_repair = repair if repair and repair.detail["full"] else None
        if only_notice or held(self._stream):
            first = log.page(self._sql, self._stream.id, position, 1)
            if repair and not (full_repair or self.state.in_full or (first and first[0].position <= repair.position)):
                self._announce(repair)
        elif self.state.full_due or (full_repair and not (self._end.full and self._end.full.repair)):
            # A restored cursor's own full epoch may have been overtaken, and its notice would sweep too much.
            self._begin_full(full_repair)
        elif full := self._end.full:
            if self._add_records(position, log.END):
                self._end_full(full)
        elif self._add_records(position, repair.position if repair else log.END):
            self._announce(repair)

    def _begin_full(self, repair: history.Entry | None) -> None:
        point, reason = self._end, self.state.full_due or "reconciled"
        epoch = self._unused_epoch(max(point.epoch, self._stream.progress.epoch) + 1)
        full = Full(reason, repair.id if repair else point.full.repair if point.full else 0)
        start = Point(0, None, epoch, repair.id if repair else point.repairs, full)
        self.state = replace(
            self.state, point=start, unconfirmed=(), full_due=None, full_asked_millis=self._now_millis, discarded=False
        )

    def _unused_epoch(self, least: int) -> int:
        """The source's time, so it is higher than any that a lost or restored mirror has used."""
        return max(least, self.state.highest // 1000 + 1, self._source_millis)

    def _end_full(self, full: Full) -> None:
        """The log was read to its end, so every record has been put in this epoch."""
        complete = registry.descriptor(self._stream.source).complete_listing or self._stream.progress.drop_everywhere
        if not complete:  # the receiver may hold older history
            return self._move_on(replace(self._end, full=None))
        repairs = history.entries(self._sql, self._stream.id, full.repair - 1) if full.repair else []
        usual = {"reason": full.reason, "evidence": "", "added": 0, "changed": 0, "removed": 0, "full": True}
        self._add(replace(self._end, full=None), None, repairs[0].detail if repairs else usual)

    def _announce(self, repair: history.Entry | None) -> None:
        if repair is None:
            return
        if repair.detail["full"] and self._end.position is not None:  # should it come to take records again
            self.state = replace(self.state, full_due="reconciled")
        end = replace(self._end, repairs=repair.id)
        if not self._target.takes(RECONCILED):
            return self._move_on(end)
        epoch = end.epoch if end.full else max(end.epoch + 1, repair.detail["epoch"])
        self._add(replace(end, epoch=epoch), None, repair.detail)

    def _move_on(self, point: Point) -> None:
        """A step with no message is taken only once all that comes before it has arrived."""
        if not self.messages:
            self.state = replace(self.state, point=point)

    def _add_records(self, after: int, through: int) -> bool:
        """Returns whether the plan reaches `through`, or the log's end."""
        state, stream_id = self.state, self._stream.id
        messages_max = 1 if state.retry.attempts else PLAN_MESSAGES
        count_max = min(PLAN_ENTRIES, (state.entries_max or PLAN_ENTRIES) * messages_max + 1)
        bytes_max = min(max(PLAN_BYTES, self._target.bytes_max), self._target.bytes_max * messages_max) + 1
        found, ended = log.entries(self._sql, stream_id, after, count_max, bytes_max)
        entries = [entry for entry in found if entry.position <= through]
        ended = ended or len(entries) < len(found)
        if not entries:
            self._end = replace(self._end, position=max(after, min(through, self._stream.progress.position)))
            self._move_on(self._end)
        while entries and len(self.messages) < messages_max:
            count = self._next_count(entries)
            if count == len(entries) and self.messages and not ended:  # the next plan fills it
                break
            part, entries = entries[:count], entries[count:]
            self._add(
                replace(self._end, position=part[-1].position), Changes(part, log.texts(self._sql, stream_id, part))
            )
        return ended and not entries

    def _next_count(self, entries: Sequence[log.Entry]) -> int:
        """As many as fit, or as were sent before if those are unchanged. A record over the limit goes alone."""
        room, fitting = self._target.bytes_max, 0
        for entry in entries[: self.state.entries_max]:
            room -= entry.size
            if room < 0:
                break
            fitting += 1
        sent = self._last_sent()
        if sent and 0 < sent.entries <= fitting and entries[sent.entries - 1].position == sent.end.position:
            return sent.entries
        return max(1, fitting)

    def _add(self, end: Point, changes: Changes | None, notice: Mapping[str, Any] | None = None) -> None:
        previous, count, sent = self._end.sequence, len(changes.entries) if changes else 0, self._last_sent()
        if sent and sent == Sent(previous, replace(end, sequence=sent.end.sequence), count):
            sequence = sent.end.sequence or 0
        else:
            if self._end.full and previous is None:  # before a restore of the mirror, this epoch may have been used
                end = replace(end, epoch=self._unused_epoch(end.epoch))
                self.state = replace(self.state, point=replace(self.state.point, epoch=end.epoch))
            sequence = max(self._next_sequence(), end.epoch * 1000)  # so that a target's sequence bounds its epochs
            unconfirmed = (*self.state.unconfirmed, Sent(previous, replace(end, sequence=sequence), count))
            self.state = replace(self.state, highest=sequence, unconfirmed=unconfirmed[-UNCONFIRMED_MAX:])
        self._end = replace(end, sequence=sequence)
        shown = {key: value for key, value in (notice or {}).items() if key != "receipt"}
        self.messages.append(Message(self._stream.name, previous, sequence, self._end, changes, shown))

    def _last_sent(self) -> Sent | None:
        """The latest try at the next message. Only that may be repeated, or sequences would go back."""
        return next((it for it in reversed(self.state.unconfirmed) if it.previous == self._end.sequence), None)

    def _next_sequence(self) -> int:
        return max(self.state.highest + 1, self._source_millis * 1000)
