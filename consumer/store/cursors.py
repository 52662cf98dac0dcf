"""Stores how far each webhook or sink has come in a stream's log and history.

Only the process that holds a cursor's lock sends its messages.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from consumer.errors import Retryable
from consumer.reasons import Reason
from consumer.store import log
from consumer.store.database import Lock, Sql
from consumer.store.streams import StreamRow, as_json, every, history


class FullEpoch(Struct, frozen=True):
    """Describes a resend of the whole mirror that is under way."""

    reason: str
    repair: int = 0  # the history's entry that it answers, if any
    marks_after: int = 0  # removals up to this position are not sent, since the sweep at its end covers them


class CursorPosition(Struct, frozen=True):
    """Says what a receiver holds once it has applied a message."""

    position: int | None  # None for one that has never taken records
    sequence: int | None = 0  # None at the start of a full epoch
    epoch: int = 0
    repairs: int = 0  # the last `reconciled` entry of the history that it has had
    full: FullEpoch | None = None


class UnconfirmedMessage(Struct, frozen=True):
    """Describes a message that may have arrived.

    A range of the log can only shrink, so an equal count of entries means that the message is unchanged.
    """

    previous: int | None
    end: CursorPosition
    entries: int  # 0 for a notice


class Retry(Struct, frozen=True):
    """Counts the failures since the last success, and says when to try again."""

    attempts: int = 0
    due_millis: int = 0
    error: str | None = None
    refused: bool = False  # the receiver refuses one record, which `witness_refusals` names until it changes


class State(Struct, frozen=True):
    """Holds all that a cursor remembers. It is stored as JSON, so a new field needs a default."""

    point: CursorPosition  # of the last message that is known to have arrived
    alerts: int = 0  # the last `halted` or `resumed` entry that it has had
    highest: int = 0  # the highest sequence that was given out, or that the receiver has named
    unconfirmed: tuple[UnconfirmedMessage, ...] = ()
    full_due: str | None = None  # why a full epoch must begin
    full_asked_millis: int = 0
    entries_max: int | None = None  # in a message, since the receiver refused a larger one
    retry: Retry = Retry()
    alert_retry: Retry = Retry()  # its own, so that a halt is announced however long the records wait
    discarded: bool = False  # it lacks messages that an operator gave up, until its next full epoch
    evicted: str | None = None  # what to tell the operator, while Redis lacks records that it has evicted
    skipped: Mapping[str, int] = {}  # the records that are sent as removals, each with the position of that version

    @property
    def in_full(self) -> bool:
        return bool(self.full_due or self.point.full)


class Refusal(NamedTuple):
    """Names a record that the receiver refuses, with its answer."""

    record_id: str
    answer: str


class Cursor(NamedTuple):
    """Holds one row of `witness_cursors`, together with its stream's row."""

    stream: StreamRow
    name: str
    lock: Lock
    version: int
    state: State
    alerts_waiting: bool
    repairs_waiting: bool
    refusal: Refusal | None
    kind: str  # webhook or sink, for when it has left the config

    @property
    def notices(self) -> bool:
        return self.alerts_waiting or self.repairs_waiting


LATER = "EXISTS (SELECT 1 FROM witness_history h WHERE h.stream_id = c.stream_id AND h.id > {} AND h.kind IN ({}))"
ALERTS, REPAIRS = LATER.format("c.alerts", "'halted', 'resumed'"), LATER.format("c.repairs", "'reconciled'")
BEHIND = f"(c.position < s.position OR c.in_full = 1 OR {ALERTS} OR {REPAIRS})"

decode_state = msgspec.json.Decoder(State).decode


def find(sql: Sql, streams: Collection[str] | None = None, *, behind: bool = False) -> list[Cursor]:
    """Returns the cursors of these streams, or of all. With `behind`, only those that have work or need attention."""
    found = sql.rows(
        f"""SELECT s.name, c.name, c.id, c.lease, c.version, c.state, {ALERTS}, {REPAIRS}, coalesce(c.kind, 'webhook')
        FROM witness_streams s JOIN witness_cursors c ON c.stream_id = s.id
        WHERE {BEHIND if behind else "true"} {"" if streams is None else "AND s.name = ANY(?)"}""",
        [] if streams is None else [sorted(streams)],
    )
    rows = every(sql, 0, "WHERE name = ANY(?)", [sorted({row[0] for row in found})], dropped=True) if found else {}
    cursors, found = [], sorted(it for it in found if it[0] in rows)
    for stream, name, number, lease, version, text, alerts, repairs, kind in found:
        row, state, lock = rows[stream], decode_state(text), Lock(-number, lease)
        if state.skipped:
            state = replace(state, skipped=unchanged(sql, row, state.skipped))
        refusal = refusal_of(sql, row.id, name) if state.retry.refused else None
        cursors.append(Cursor(row, name, lock, version, state, bool(alerts), bool(repairs), refusal, kind))
    return cursors


def unchanged(sql: Sql, row: StreamRow, positions: Mapping[str, int]) -> dict[str, int]:
    """Returns those of the records that are still at these positions. A change gives a record a new position."""
    keys = [log.key_of(row.id, position) for position in positions.values()]
    found = sql.rows("SELECT record_id FROM witness_records WHERE id = ANY(?) ORDER BY id", [keys])
    return {record_id: positions[record_id] for (record_id,) in found if record_id in positions}


def named(sql: Sql, stream: str, name: str) -> Cursor | None:
    return next((cursor for cursor in find(sql, [stream]) if cursor.name == name), None)


class Wanted(NamedTuple):
    """Describes a cursor that the config asks for."""

    stream: str
    name: str
    takes_records: bool
    from_now: bool
    kind: str = "webhook"


def register(sql: Sql, wanted: Iterable[Wanted], now_millis: int) -> None:
    """Adds the cursors that are new. One that takes records for the first time gets the whole mirror."""
    known, rows = {(it.stream.name, it.name): it for it in find(sql)}, every(sql, 0)
    for stream, name, takes_records, from_now, kind in (it for it in wanted if it.stream in rows):
        cursor, row = known.get((stream, name)), rows[stream]
        state = cursor.state if cursor else at_end(sql, row, State(CursorPosition(None)), discarded=False)
        if takes_records and state.point.position is None:
            point = replace(state.point, position=row.progress.position if from_now else 0)
            state = replace(
                state, point=point, full_due=None if from_now else "new_webhook", full_asked_millis=now_millis
            )
        if cursor is None:
            sql.run(
                f"""INSERT INTO witness_cursors (stream_id, name, kind, lease, version, {", ".join(STORED)})
                VALUES (?, ?, ?, 0, 0, ?, ?, ?, ?, ?) ON CONFLICT (stream_id, name) DO NOTHING""",
                [row.id, name, kind, *stored(state)],
            )
        elif state != cursor.state:
            change(sql, cursor, state)
        if cursor and cursor.kind != kind:
            sql.run("UPDATE witness_cursors SET kind = ? WHERE id = ?", [kind, -cursor.lock.number])


def missing(sql: Sql, routes: Collection[tuple[str, str]]) -> bool:
    """Returns True if one of these pairs of a stream and a target lacks its cursor.

    A stream that is being dropped needs none.
    """
    found = sql.rows(
        """SELECT s.name, c.name FROM witness_streams s LEFT JOIN witness_cursors c ON c.stream_id = s.id
        WHERE s.dropped = 0 AND coalesce(s.halted, '') <> ?""",
        [Reason.DROPPING],
    )
    stored_streams = {stream for stream, _ in found}
    return any(stream in stored_streams for stream, _ in set(routes).difference(found))


def at_end(sql: Sql, row: StreamRow, state: State, *, discarded: bool = True) -> State:
    """Returns a state that is past every record and notice that there is now."""
    last = max((entry.id for entry in history(sql, row.id)), default=0)
    position = None if state.point.position is None else row.progress.position
    point = CursorPosition(position, state.point.sequence or 0, max(state.point.epoch, row.progress.epoch), last)
    return State(point, last, state.highest, discarded=discarded, skipped=state.skipped)


def after_drop(state: State, now_millis: int) -> State:
    """Returns the state after a drop. The stream's history is gone, and its next load is sent as a full epoch."""
    point = replace(state.point, repairs=0, full=None)
    full_due = None if point.position is None else "new_load"
    return State(point, 0, state.highest, full_due=full_due, full_asked_millis=now_millis)


STORED = ("position", "alerts", "repairs", "in_full", "state")


def stored(state: State) -> list[object]:
    """Returns the values of the `STORED` columns.

    Despite its name, `in_full` marks every cursor that needs attention even though no message waits for it.
    """
    point, attention = state.point, state.in_full or state.retry.attempts or state.evicted or state.skipped
    return [point.position, state.alerts, point.repairs, int(bool(attention)), as_json(state)]


def save(sql: Sql, cursor: Cursor, state: State) -> Cursor | None:
    """Stores a state and returns the new cursor, or None if someone else has changed it since it was read."""
    changed = sql.run(
        f"""UPDATE witness_cursors SET version = version + 1, {", ".join(f"{column} = ?" for column in STORED)}
        WHERE id = ? AND stream_id = ? AND name = ? AND version = ?""",
        [*stored(state), -cursor.lock.number, cursor.stream.id, cursor.name, cursor.version],
    )
    if changed and cursor.state.retry.refused and not state.retry.refused:
        forget_refusal(sql, cursor)
    return cursor._replace(version=cursor.version + 1, state=state) if changed else None


def change(sql: Sql, cursor: Cursor, state: State) -> None:
    """Stores a state for a command. It raises if a worker has moved the cursor, so that the caller can try again."""
    if not save(sql, cursor, state):
        raise Retryable(f"A worker was moving the cursor of {cursor.name} at the same moment.")


def delete(sql: Sql, cursor: Cursor) -> None:
    forget_refusal(sql, cursor)
    sql.run("DELETE FROM witness_cursors WHERE id = ?", [-cursor.lock.number])


def break_lock(sql: Sql, cursor: Cursor) -> None:
    """Gives the cursor a new lock. A frozen holder keeps the old one, and finds that it can no longer save."""
    sql.run(
        "UPDATE witness_cursors SET lease = lease + 1, version = version + 1 WHERE id = ? AND version = ?",
        [-cursor.lock.number, cursor.version],
    )


def refusal_of(sql: Sql, stream_id: int, name: str) -> Refusal | None:
    query = "SELECT record_id, answer FROM witness_refusals WHERE stream_id = ? AND name = ?"
    found = sql.rows(query, [stream_id, name])
    return Refusal(*found[0]) if found else None


def note_refusal(sql: Sql, cursor: Cursor, entry: log.Entry, answer: str) -> None:
    """Stores which record a target refuses. Its answer may echo the record, so it is deleted when that changes."""
    forget_refusal(sql, cursor)
    sql.hold(cursor.stream.id)
    if log.page(sql, cursor.stream.id, entry.position - 1, 1)[:1] == [entry]:
        row = (cursor.stream.id, entry.record_id, cursor.name, answer)
        sql.insert("witness_refusals", ("stream_id", "record_id", "name", "answer"), [row])


def forget_refusal(sql: Sql, cursor: Cursor) -> None:
    sql.run("DELETE FROM witness_refusals WHERE stream_id = ? AND name = ?", [cursor.stream.id, cursor.name])
