"""How far each webhook or sink has come in a stream's log and in its history. Only the holder of its lock sends."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from consumer.errors import Retryable
from consumer.reasons import Reason
from consumer.store import history, log
from consumer.store.database import Lock, Sql
from consumer.store.streams import StreamRow, as_json, every


class Full(Struct, frozen=True):
    """A full epoch that is under way."""

    reason: str
    repair: int = 0  # the history's entry that it answers, if any


class Point(Struct, frozen=True):
    """What a receiver holds once it has applied a message."""

    position: int | None  # None for one that has never taken records
    sequence: int | None = 0  # None at the start of a full epoch
    epoch: int = 0
    repairs: int = 0  # the last `reconciled` entry of the history that it has had
    full: Full | None = None


class Sent(Struct, frozen=True):
    """A message that may have arrived. Entries only ever leave a range of the log, so their number identifies it."""

    previous: int | None
    end: Point
    entries: int  # 0 for a notice


class Retry(Struct, frozen=True):
    attempts: int = 0
    due_millis: int = 0
    error: str | None = None
    refused: bool = False  # the receiver refuses one record, which `witness_refusals` names until it changes


class State(Struct, frozen=True):
    point: Point  # of the last message that is known to have arrived
    alerts: int = 0  # the last `halted` or `resumed` entry that it has had
    highest: int = 0  # the highest sequence that was given out, or that the receiver has named
    unconfirmed: tuple[Sent, ...] = ()
    full_due: str | None = None  # why a full epoch must begin
    full_asked_millis: int = 0
    entries_max: int | None = None  # in a message, since the receiver refused a larger one
    retry: Retry = Retry()
    alert_retry: Retry = Retry()  # its own, so that a halt is announced however long the records wait
    discarded: bool = False  # it lacks messages that an operator gave up, until its next full epoch

    @property
    def in_full(self) -> bool:
        return bool(self.full_due or self.point.full)


class Refusal(NamedTuple):
    record_id: str
    answer: str


class Cursor(NamedTuple):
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


LATER = (
    "EXISTS (SELECT 1 FROM witness_history h WHERE h.stream_id = c.stream_id AND h.id > {} AND h.kind {} 'reconciled')"
)
ALERTS, REPAIRS = LATER.format("c.alerts", "<>"), LATER.format("c.repairs", "=")
BEHIND = f"(c.position < s.position OR c.in_full = 1 OR {ALERTS} OR {REPAIRS})"

decode_state = msgspec.json.Decoder(State).decode


def find(sql: Sql, streams: Collection[str] | None = None, *, behind: bool = False) -> list[Cursor]:
    """Of these streams or of all, dropped ones too. With `behind`, only those that fail or may have work."""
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
        refusal = refusal_of(sql, row.id, name) if state.retry.refused else None
        cursors.append(Cursor(row, name, lock, version, state, bool(alerts), bool(repairs), refusal, kind))
    return cursors


def named(sql: Sql, stream: str, name: str) -> Cursor | None:
    return next((cursor for cursor in find(sql, [stream]) if cursor.name == name), None)


class Wanted(NamedTuple):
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
        state = cursor.state if cursor else at_end(sql, row, State(Point(None)), discarded=False)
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
    """Whether one of these, each a stream and a target, lacks its cursor. A stream that is being dropped needs none."""
    found = sql.rows(
        """SELECT s.name, c.name FROM witness_streams s LEFT JOIN witness_cursors c ON c.stream_id = s.id
        WHERE s.dropped = 0 AND coalesce(s.halted, '') <> ?""",
        [Reason.DROPPING],
    )
    stored_streams = {stream for stream, _ in found}
    return any(stream in stored_streams for stream, _ in set(routes).difference(found))


def at_end(sql: Sql, row: StreamRow, state: State, *, discarded: bool = True) -> State:
    """Past every record and notice that there is now."""
    last = max((entry.id for entry in history.entries(sql, row.id)), default=0)
    position = None if state.point.position is None else row.progress.position
    point = Point(position, state.point.sequence or 0, max(state.point.epoch, row.progress.epoch), last)
    return State(point, last, state.highest, discarded=discarded)


def after_drop(state: State, now_millis: int) -> State:
    """The stream's history is gone, and its next load is sent as a full epoch."""
    point = replace(state.point, repairs=0, full=None)
    full_due = None if point.position is None else "new_load"
    return State(point, 0, state.highest, full_due=full_due, full_asked_millis=now_millis)


STORED = ("position", "alerts", "repairs", "in_full", "state")


def stored(state: State) -> list[object]:
    """`in_full` is also set while it fails, since a sink can fail with nothing to send."""
    point, unfinished = state.point, state.in_full or state.retry.attempts > 0
    return [point.position, state.alerts, point.repairs, int(unfinished), as_json(state)]


def save(sql: Sql, cursor: Cursor, state: State) -> Cursor | None:
    """None if someone else has changed the cursor since it was read."""
    changed = sql.run(
        f"""UPDATE witness_cursors SET version = version + 1, {", ".join(f"{column} = ?" for column in STORED)}
        WHERE id = ? AND stream_id = ? AND name = ? AND version = ?""",
        [*stored(state), -cursor.lock.number, cursor.stream.id, cursor.name, cursor.version],
    )
    if changed and cursor.state.retry.refused and not state.retry.refused:
        forget_refusal(sql, cursor)
    return cursor._replace(version=cursor.version + 1, state=state) if changed else None


def change(sql: Sql, cursor: Cursor, state: State) -> None:
    """Raises if a worker has moved the cursor since it was read, so that the caller can try again."""
    if not save(sql, cursor, state):
        raise Retryable(f"A worker was moving the cursor of {cursor.name} at the same moment.")


def delete(sql: Sql, cursor: Cursor) -> None:
    forget_refusal(sql, cursor)
    sql.run("DELETE FROM witness_cursors WHERE id = ?", [-cursor.lock.number])


def break_lock(sql: Sql, cursor: Cursor) -> None:
    """A frozen holder keeps the old lock, and finds that it can no longer save."""
    sql.run(
        "UPDATE witness_cursors SET lease = lease + 1, version = version + 1 WHERE id = ? AND version = ?",
        [-cursor.lock.number, cursor.version],
    )


def refusal_of(sql: Sql, stream_id: int, name: str) -> Refusal | None:
    query = "SELECT record_id, answer FROM witness_refusals WHERE stream_id = ? AND name = ?"
    found = sql.rows(query, [stream_id, name])
    return Refusal(*found[0]) if found else None


def note_refusal(sql: Sql, cursor: Cursor, entry: log.Entry, answer: str) -> None:
    """The answer may echo the record, so it is kept only until the writer next changes that."""
    forget_refusal(sql, cursor)
    sql.hold(cursor.stream.id)
    if log.page(sql, cursor.stream.id, entry.position - 1, 1)[:1] == [entry]:
        row = (cursor.stream.id, entry.record_id, cursor.name, answer)
        sql.insert("witness_refusals", ("stream_id", "record_id", "name", "answer"), [row])


def forget_refusal(sql: Sql, cursor: Cursor) -> None:
    sql.run("DELETE FROM witness_refusals WHERE stream_id = ? AND name = ?", [cursor.stream.id, cursor.name])
