"""Defines the messages that a target is sent, and plans a cursor's next messages.

A *target* is a webhook or a sink. A *full epoch* sends it the whole mirror again, and ends with a notice that tells it
to delete whatever was not sent. That deletion is the *sweep*.

The plan is stored before any of it is sent. So a message that may have arrived is known by its sequence, and is
repeated exactly for as long as its records stay unchanged.
"""

import asyncio
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec.structs import replace

from consumer import registry
from consumer.base.runtime import RETRY_AFTER_SECONDS_MAX
from consumer.config import SinkSettings, WebhookSettings
from consumer.errors import Retryable
from consumer.reasons import Reason
from consumer.store import log, streams
from consumer.store.cursors import Cursor, CursorPosition, FullEpoch, Retry, State, UnconfirmedMessage
from consumer.store.database import Sql
from consumer.store.log import Entry
from consumer.store.streams import StreamRow

RECORDS, RECONCILED = "records.changed", "stream.reconciled"
POSITION_LIMIT = 2**53 - 2**40  # A target's sequence must be lower, so that ours can still rise above it.

Route = tuple[str, str]  # The name of a stream and the name of a target.


class Message(NamedTuple):
    """Carries records or a `stream.reconciled` notice.

    `previous` is the sequence of the message that it follows, or None if it starts a full epoch.
    """

    stream: str
    previous: int | None
    sequence: int
    end: CursorPosition
    entries: Sequence[Entry]  # A range of the log, which is empty in a notice.
    texts: Sequence[str]  # The JSON of each put among the entries, in order.
    notice: Mapping[str, Any]
    dropping: bool  # Whether the stream is being dropped everywhere.


class Alert(NamedTuple):
    """A `stream.halted` or `stream.resumed` notice. It has no sequence, and goes ahead of any records."""

    stream: str
    entry: streams.HistoryEntry


class MessageRefused(Retryable):
    """The target will not take this message as it is, but it may take a smaller one."""

    def __init__(self, message: str, answer: str = "") -> None:
        super().__init__(message)
        self.answer = answer  # This may echo a record, so it is never logged.


class OutOfStep(Retryable):
    """The last message that the target has stored is not the one that ours follows."""

    def __init__(self, message: str, sequence: int) -> None:
        super().__init__(message)
        self.sequence = sequence


def accepts(stored: int, message: Message) -> bool:
    """Returns whether a target that last stored this sequence must apply the message."""
    return stored < message.sequence and message.previous in (None, stored)


class Target(ABC):
    """A webhook or a sink, as a sender sees it."""

    kind: str  # This is "webhook" or "sink".
    retry_seconds_max: float
    from_now = False  # Whether a new cursor starts at the log's end.

    def __init__(self, name: str, settings: WebhookSettings | SinkSettings, streams_max: int) -> None:
        """At most `streams_max` of its streams send at once."""
        self.name, self.settings = name, settings
        self.slots = asyncio.Semaphore(streams_max)

    def takes(self, message_type: str) -> bool:
        return self.settings.takes(message_type)

    @abstractmethod
    async def send(self, message: Message | Alert) -> None:
        """Returns once the target has stored it, or raises `Retryable`."""


PLAN_BYTES = 2**20
PLAN_ENTRIES = 8000
PLAN_MESSAGES = 32
UNCONFIRMED_MAX = 64


def hold_reason(stream: StreamRow) -> str | None:
    """Returns why the stream's records may not be sent now, or None if they may."""
    if stream.halted == Reason.DROPPING and stream.progress.drop_everywhere:
        return None
    if stream.halted and stream.progress.refusal:  # A halt of the handler alone leaves the records right.
        return f"{stream.name} is halted ({stream.halted}), and its records wait until that is cleared."
    return None if stream.progress.loaded else f"{stream.name} has not finished a load, and its records wait for that."


def has_records(cursor: Cursor) -> bool:
    """Returns whether any puts or removals wait for the cursor."""
    position = cursor.state.point.position
    return cursor.state.in_full or (position is not None and position < cursor.stream.progress.position)


def seconds_until_due(retry: Retry, now_millis: int) -> float:
    """Returns the seconds that remain of a backoff.

    A backoff that is longer than any that we set counts as over, since the clock must have stepped back.
    """
    seconds = (retry.due_millis - now_millis) / 1000
    return seconds if 0 < seconds <= 2 * RETRY_AFTER_SECONDS_MAX else 0


def is_due(cursor: Cursor, now_millis: int) -> bool:
    """Returns whether the backoff for records and repairs has ended.

    The backoff for a refused record also ends when that record changes.
    """
    retry = cursor.state.retry
    return not seconds_until_due(retry, now_millis) or (retry.refused and not cursor.refusal)


def unsent_notices(sql: Sql, cursor: Cursor) -> list[streams.HistoryEntry]:
    """Returns the halts, resumes and reconciles in the stream's history that the target has not been told of."""
    alerts, repairs = cursor.state.alerts, cursor.state.point.repairs
    entries = streams.history(sql, cursor.stream.id, min(alerts, repairs)) if cursor.notices else []
    return [it for it in entries if it.id > (repairs if it.kind == "reconciled" else alerts)]


def plan(
    sql: Sql, cursor: Cursor, target: Target, now_millis: int, source_millis: int | None
) -> tuple[State, Sequence[Message | Alert]]:
    """Returns the state to store, and the messages to send once it is stored.

    An *alert* announces a halt or its end, and a *repair* is a reconcile. Without the source's time only an alert can
    be planned. The state may move on with nothing to send.
    """
    state = cursor.state
    unsent = unsent_notices(sql, cursor)
    repairs = [it for it in unsent if it.kind == "reconciled"]
    alerts = [it for it in unsent if it.kind != "reconciled"]
    while alerts and not target.takes(f"stream.{alerts[0].kind}"):
        state = replace(state, alerts=alerts.pop(0).id)
    repair = repairs[0] if repairs and not (alerts and alerts[0].id < repairs[0].id) else None
    if source_millis is not None and is_due(cursor, now_millis) and (repair or not alerts):
        planner = Planner(sql, cursor.stream, state, target, now_millis, source_millis)
        planner.plan(repair, only_notice=bool(alerts))
        if planner.messages or planner.state != state:
            return planner.state, planner.messages
    if alerts and not seconds_until_due(state.alert_retry, now_millis):
        return state, [Alert(cursor.stream.name, alerts[0])]
    return state, []


class Planner:
    """Plans the messages that have a sequence: records, then the notice that they lead up to."""

    def __init__(
        self, sql: Sql, stream: StreamRow, state: State, target: Target, now_millis: int, source_millis: int
    ) -> None:
        self._sql, self._stream, self._target = sql, stream, target
        self._now_millis, self._source_millis = now_millis, source_millis
        self._dropping = stream.progress.drop_everywhere
        self.state, self._end = state, state.point
        self.messages: list[Message] = []

    def plan(self, repair: streams.HistoryEntry | None, *, only_notice: bool) -> None:
        """Fills `messages`. With `only_notice` an alert is waiting, and only a notice that is next may go first."""
        if not self._target.takes(RECORDS) or (position := self._end.position) is None:
            return self._announce(repair)
        full_repair = repair if repair and repair.detail["full"] else None
        if only_notice or hold_reason(self._stream):
            first = log.page(self._sql, self._stream.id, position, 1)
            if repair and not (full_repair or self.state.in_full or (first and first[0].position <= repair.position)):
                self._announce(repair)
        elif self.state.full_due or (full_repair and not (self._end.full and self._end.full.repair)):
            # A restored cursor may be in a full epoch that a later one has overtaken. Its notice would then delete
            # the later epoch's records, so a repair begins a new epoch.
            self._begin_full(full_repair)
        elif full := self._end.full:
            if self._add_records(position, log.END):
                self._end_full(full)
        elif self._add_records(position, repair.position if repair else log.END):
            self._announce(repair)

    def _begin_full(self, repair: streams.HistoryEntry | None) -> None:
        """Moves the cursor to the start of a new full epoch."""
        point, reason = self._end, self.state.full_due or "reconciled"
        epoch = self._unused_epoch(max(point.epoch, self._stream.progress.epoch) + 1)
        # The sweep makes old removals needless. A drop still sends those that the target has yet to get.
        swept_through = self._stream.progress.position if self._ends_in_sweep() else 0
        marks_after = (point.position or 0) if self._dropping else swept_through
        full = FullEpoch(reason, repair.id if repair else point.full.repair if point.full else 0, marks_after)
        start = CursorPosition(0, None, epoch, repair.id if repair else point.repairs, full)
        self.state = replace(
            self.state, point=start, unconfirmed=(), full_due=None, full_asked_millis=self._now_millis, discarded=False
        )

    def _unused_epoch(self, least: int) -> int:
        """Returns an epoch from the source's clock, so that it is above any that a lost or restored mirror has used."""
        return max(least, self.state.highest // 1000 + 1, self._source_millis)

    def _ends_in_sweep(self) -> bool:
        """Returns whether a full epoch ends by deleting what it did not send.

        It does not if the source's listing is incomplete, since the target may then hold history that the mirror lacks.
        """
        return registry.descriptor(self._stream.source).complete_listing or self._dropping

    def _end_full(self, full: FullEpoch) -> None:
        """Adds the notice that ends a full epoch. The log was read to its end, so every record has been put in it."""
        if not self._ends_in_sweep():
            return self._move_on(replace(self._end, full=None))
        repairs = streams.history(self._sql, self._stream.id, full.repair - 1) if full.repair else []
        usual = {"reason": full.reason, "evidence": "", "added": 0, "changed": 0, "removed": 0, "full": True}
        self._add(replace(self._end, full=None), notice=repairs[0].detail if repairs else usual)

    def _announce(self, repair: streams.HistoryEntry | None) -> None:
        """Adds the `stream.reconciled` notice of a repair, if the target takes those."""
        if repair is None:
            return
        if repair.detail["full"] and self._end.position is not None:  # It gets a full epoch once it takes records.
            self.state = replace(self.state, full_due="reconciled")
        end = replace(self._end, repairs=repair.id)
        if not self._target.takes(RECONCILED):
            return self._move_on(end)
        epoch = end.epoch if end.full else max(end.epoch + 1, repair.detail["epoch"])
        self._add(replace(end, epoch=epoch), notice=repair.detail)

    def _move_on(self, point: CursorPosition) -> None:
        """Moves the cursor with no message. That must wait until every message before it has arrived."""
        if not self.messages:
            self.state = replace(self.state, point=point)

    def _add_records(self, after: int, through: int) -> bool:
        """Adds messages for the log between two positions. Returns whether they reach `through` or the log's end."""
        state, message_bytes = self.state, self._target.settings.bytes_max
        messages_max = 1 if state.retry.attempts else PLAN_MESSAGES
        count_max = min(PLAN_ENTRIES, (state.entries_max or PLAN_ENTRIES) * messages_max + 1)
        bytes_max = min(max(PLAN_BYTES, message_bytes), message_bytes * messages_max) + 1
        marks_after = self._end.full.marks_after if self._end.full else 0
        found, ended = log.entries(self._sql, self._stream.id, after, count_max, bytes_max, marks_after)
        entries = [entry for entry in found if entry.position <= through]
        ended = ended or len(entries) < len(found)
        if not entries:
            self._end = replace(self._end, position=max(after, min(through, self._stream.progress.position)))
            self._move_on(self._end)
        while entries and len(self.messages) < messages_max:
            count = self._next_count(entries)
            if count == len(entries) and self.messages and not ended:
                break  # The next plan will make a fuller message of these.
            part, entries = entries[:count], entries[count:]
            self._add(replace(self._end, position=part[-1].position), part)
        return ended and not entries

    def _contents(self, entries: Sequence[Entry]) -> tuple[Sequence[Entry], Sequence[str]]:
        """Returns the entries and the JSON of their puts. A record that an operator has skipped becomes a removal."""
        texts, skipped = log.texts(self._sql, self._stream.id, entries), self.state.skipped
        if skipped:
            puts = [it for it in entries if not it.reason]
            texts = [text for it, text in zip(puts, texts, strict=True) if it.record_id not in skipped]
            entries = [it._replace(reason="skipped") if it.record_id in skipped else it for it in entries]
        return entries, texts

    def _next_count(self, entries: Sequence[Entry]) -> int:
        """Returns how many entries go in the next message: as many as fit, but at least one.

        If an earlier try is unchanged, it is repeated with the same entries.
        """
        running_bytes = list(accumulate([it.size for it in entries[: self.state.entries_max]]))
        fitting = bisect_right(running_bytes, self._target.settings.bytes_max)
        sent = self._last_sent()
        if sent and 0 < sent.entries <= fitting and entries[sent.entries - 1].position == sent.end.position:
            return sent.entries
        return max(1, fitting)

    def _add(self, end: CursorPosition, entries: Sequence[Entry] = (), notice: Mapping[str, Any] = {}) -> None:
        """Adds a message. It keeps its sequence if it repeats an earlier try, and otherwise gets a higher one."""
        previous, count, sent = self._end.sequence, len(entries), self._last_sent()
        if sent and sent == UnconfirmedMessage(previous, replace(end, sequence=sent.end.sequence), count):
            sequence = sent.end.sequence or 0
        else:
            if self._end.full and previous is None:  # This epoch may have been used before a restore of the mirror.
                end = replace(end, epoch=self._unused_epoch(end.epoch))
                self.state = replace(self.state, point=replace(self.state.point, epoch=end.epoch))
            sequence = max(self._next_sequence(), end.epoch * 1000)  # A target's sequence then bounds its epochs.
            unconfirmed = (
                *self.state.unconfirmed,
                UnconfirmedMessage(previous, replace(end, sequence=sequence), count),
            )
            self.state = replace(self.state, highest=sequence, unconfirmed=unconfirmed[-UNCONFIRMED_MAX:])
        self._end = replace(end, sequence=sequence)
        shown = {key: value for key, value in notice.items() if key != "receipt"}
        entries, texts = self._contents(entries)
        self.messages.append(
            Message(self._stream.name, previous, sequence, self._end, entries, texts, shown, self._dropping)
        )

    def _last_sent(self) -> UnconfirmedMessage | None:
        """Returns the latest try at the next message. Repeating any earlier one would make sequences go back."""
        return next((it for it in reversed(self.state.unconfirmed) if it.previous == self._end.sequence), None)

    def _next_sequence(self) -> int:
        """Returns a sequence above all earlier ones. The source's clock ensures that even for a restored mirror."""
        return max(self.state.highest + 1, self._source_millis * 1000)
