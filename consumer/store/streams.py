"""Stores each stream's progress, its writer's latest report, and the history of what has happened to it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from consumer.errors import Blocked, Halt, Misconfigured, Obstacle, Stale, exit_code_of
from consumer.model import Indexing, Witness
from consumer.ports import ResumePoint
from consumer.reasons import BLOCKS, HANDLER_REASONS, NOT_LOADED, Reason, State
from consumer.store import schema
from consumer.store.database import STREAMS_MAX, Lock, Sql

REPORTED = ("heartbeat_millis", "state", "reason", "verified_millis", "report")
SET_REPORTED = ", ".join(f"{column} = ?" for column in REPORTED)
HEARTBEATS_PER_STATEMENT = 250
TRAIL_DENSITY = 64
SELECT_ROWS = f"""SELECT id, name, source, version, owner, lease, wanted, heartbeat_millis, {schema.state_of("?")},
    halted, report, progress, member, {schema.LEFT_OUT}, dropped FROM witness_streams"""


class StoredObstacle(Struct, frozen=True):
    """Holds a halt or a block as it is stored."""

    reason: Reason
    seen: str = msgspec.field(name="message")
    at_millis: int
    needs_reconcile: bool = False
    advice: str | None = None

    def error(self) -> Obstacle:
        return (Blocked if self.reason in BLOCKS else Halt)(self.reason, self.seen, advice=self.advice)


class Counts(Struct, frozen=True):
    """Counts the records that a scan has added, changed and removed."""

    added: int = 0
    changed: int = 0
    removed: int = 0


class Scanning(Struct, frozen=True):
    """Holds the state of a load or a reconcile that has begun, so that it can resume after any step."""

    purpose: Literal["load", "reconcile"]
    epoch: int
    resume: str | None = None
    listed: bool = False  # every page is merged
    counts: Counts = Counts()
    evidence: str = ""
    cause: str = ""  # the halt that a reconcile answers
    full: bool = False  # receivers get every record, not only the corrections
    lost: ResumePoint = ResumePoint(None, None)  # where the stream stood before a reconcile
    command: str | None = None  # the exact recovery command, stored before it is sent
    fork: str | None = None  # where the source's history parts from ours, found before the mirror changed
    verified_millis: int | None = None  # when the mirror had last equalled its source before a reconcile


class HandlerBackfill(Struct, frozen=True):
    """Says how far a handler has read the log, while it is still being given the existing records."""

    position: int
    marks_after: int  # earlier removals are of records that it never had
    records: int = 0


class Progress(Struct, frozen=True):
    """Holds all that a stream must remember across a restart. It is stored as JSON with each write."""

    binding: Mapping[str, str | None] | None = None
    witness: Witness | None = None
    receipt: str | None = None
    epoch: int = 1
    loaded: bool = False
    empty: bool = False  # it has not loaded, but the source had neither a journal nor a record when last asked
    halt: StoredObstacle | None = None
    block: StoredObstacle | None = None  # it stands until a diagnose succeeds, with a worker running or not
    scan: Scanning | None = None
    verify_due: bool = False
    verify_resume: str | None = None
    records: int = 0
    changes: int = 0
    steps: int = 0
    gaps: int = 0
    position: int = 0  # the last one that the log has given out
    handler: str | None = None  # as module:function
    backfill: HandlerBackfill | None = msgspec.field(name="fill", default=None)
    handler_left_at: int | None = None  # the position up to which a retired handler's tables are right
    drop_everywhere: bool = False
    indexing: Indexing = "words"
    reindexed: int | None = None  # while the index is being rebuilt: the position that this has reached

    @property
    def point(self) -> ResumePoint:
        return ResumePoint(self.witness, self.receipt)

    @property
    def private(self) -> bool:
        """Returns whether the mirror was made for a private scope."""
        return (self.binding or {}).get("visibility") == "private"

    @property
    def obstacle(self) -> StoredObstacle | None:
        """Returns why the stream cannot go on. It has both a halt and a block only if its handler halted it."""
        return self.block or self.halt

    @property
    def refusal(self) -> str | None:
        """Returns why readers are refused, or None if they are served. Every kind of reader follows this rule.

        They are refused when the rows may be wrong or incomplete, and served when the stream is only behind.
        """
        if (obstacle := self.obstacle) and (obstacle.needs_reconcile or obstacle.reason not in HANDLER_REASONS):
            return obstacle.reason
        return None if self.loaded or self.empty else NOT_LOADED

    def fits(self, binding: Mapping[str, str | None]) -> bool:
        """Returns True if the mirror was made for this source and scope, or has not been made yet."""
        return self.binding in (None, binding)

    def require_binding(self, binding: Mapping[str, str | None]) -> None:
        if not self.fits(binding):
            sides = [", ".join(f"{k}={v!r}" for k, v in sorted(it.items())) for it in (self.binding or {}, binding)]
            raise Blocked(Reason.BINDING_CHANGED, "The mirror was made for {}. The config now says {}.".format(*sides))

    def require_handler(self, stream: str, handler: str | None) -> None:
        """Raises if the stream has a handler and this config lacks it, since that handler would miss changes."""
        if self.handler in (None, handler):
            return
        has = f"The stream has the handler {self.handler}, and this config"
        if handler is None:
            raise Blocked(Reason.HANDLER_MISSING, f"{has} has none.")
        raise Blocked(
            Reason.HANDLER_MISSING,
            f"{has} names {handler}.",
            advice=f"if it was only renamed, run `consumer detach {stream} handler --renamed-to {handler}`. "
            f"If it is a new handler, retire the old one with `consumer detach {stream} handler`",
        )


class Report(Struct, frozen=True):
    """Holds what a writer says of its stream with each heartbeat."""

    state: str = State.STOPPED
    reason: str | None = None
    seen: str | None = msgspec.field(name="message", default=None)
    verified_millis: int | None = None
    pending: int | None = None
    lag_seconds: float | None = None
    load_fraction: float | None = None
    targets: tuple[str, ...] = ()  # the webhooks that this writer's process delivers to
    advice: str | None = None

    def refusal(self, progress: Progress) -> str | None:
        """Applies `Progress.refusal`, and also counts a halt or a block that the writer has not been able to store."""
        stopped = self.state in (State.HALTED, State.BLOCKED) and self.reason not in HANDLER_REASONS
        return progress.refusal or (self.reason if stopped else None)


class StreamRow(NamedTuple):
    """Holds one row of `witness_streams`."""

    id: int
    name: str
    source: str
    version: int
    owner: str | None
    lease: int
    wanted: int  # raised by each request for the stream; 0 when there is none
    heartbeat_millis: int | None
    state: str  # as the view gives it
    halted: str | None
    report_json: str
    progress_json: str
    member: int  # 1 if it belongs to a group
    left_out: bool  # see `schema.LEFT_OUT`
    dropped: int

    @property
    def lock(self) -> Lock:
        return Lock(self.id, self.lease)

    @property
    def role(self) -> str | None:
        """Returns what kind of process writes the stream: daemon, once or command."""
        return self.owner and self.owner.partition(":")[0]

    @property
    def report(self) -> Report:
        return msgspec.json.decode(self.report_json, type=Report)

    @property
    def progress(self) -> Progress:
        return msgspec.json.decode(self.progress_json, type=Progress)

    def stale(self, reason: str, consequence: str) -> Stale:
        """Returns the error for a caller who is refused because the stream is halted or blocked."""
        return Stale(f"{self.name} is {self.state} ({reason}), so {consequence}.", reason, exit_code_of([self.state]))


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def every(
    sql: Sql, now_millis: int, where: str = "", params: Sequence[object] = (), *, dropped: bool = False
) -> dict[str, StreamRow]:
    """Returns the streams by name. With `dropped`, it includes those of which only marks and cursors are left."""
    found = sql.rows(f"{SELECT_ROWS} {where}", [now_millis, *params])
    return {row[1]: StreamRow(*row) for row in found if dropped or not row[-1]}


def named(sql: Sql, name: str, now_millis: int, *, hold: bool = False) -> StreamRow | None:
    """Returns the stream, or None. With `hold`, its writer waits until this write transaction ends."""
    row = every(sql, now_millis, "WHERE name = ?", [name]).get(name)
    if row and hold:
        sql.hold(row.id)
        return named(sql, name, now_millis)
    return row


def register(sql: Sql, sources: Mapping[str, str]) -> None:
    """Adds the streams that are new, and brings back those that were dropped."""
    if not sources.keys() - {name for (name,) in sql.rows("SELECT name FROM witness_streams WHERE dropped = 0")}:
        return
    sql.hold(0)  # No stream has this id. Holding it keeps two workers from choosing the same new ids.
    known = sql.rows("SELECT name, id, dropped FROM witness_streams")
    for name in [name for name, _, dropped in known if dropped and name in sources]:
        sql.run("UPDATE witness_streams SET dropped = 0, source = ? WHERE name = ?", [sources[name], name])
    new, used = sorted(sources.keys() - {row[0] for row in known}), {row[1] for row in known}
    if len(new) + len(used) > STREAMS_MAX:
        raise Misconfigured(f"A destination holds at most {STREAMS_MAX:,} streams. Drop some, or use a second one.")
    free = (number for number in range(1, STREAMS_MAX + 1) if number not in used)
    blank = dict.fromkeys(("version", "lease", "wanted", "loaded", "position", "dropped"), 0)
    usual = blank | {"epoch": 1, "state": State.STOPPED, "report": "{}", "progress": "{}", "binding": "{}"}
    members = {name for (name,) in sql.rows("SELECT name FROM witness_members")}
    rows = [(next(free), name, sources[name], int(name in members), NOT_LOADED, *usual.values()) for name in new]
    sql.insert("witness_streams", ("id", "name", "source", "member", "refusal", *usual), rows)


def report_unowned(sql: Sql, row: StreamRow, report: Report, now_millis: int) -> None:
    """Stores why a stream has no writer, on behalf of a worker that may not write it."""
    query = f"UPDATE witness_streams SET {SET_REPORTED} WHERE id = ? AND owner IS NULL AND version = ?"
    sql.run(query, [*reported(report, now_millis), row.id, row.version])


def want(sql: Sql, row: StreamRow) -> None:
    """Asks the stream's writer to release it. The request lapses unless it is renewed."""
    sql.run(
        f"""UPDATE witness_streams SET wanted = wanted + 1
        WHERE id = (SELECT id FROM witness_streams WHERE id = ? AND owner = ? {sql.dialect.skip_locked})""",
        [row.id, row.owner],
    )


def reported(report: Report, now_millis: int) -> list[object]:
    """Returns the values of the `REPORTED` columns."""
    return [now_millis, report.state, report.reason, report.verified_millis, as_json(report)]


def heartbeats(sql: Sql, reports: Mapping[tuple[int, str], Report], now_millis: int) -> None:
    """Stores the reports, which are keyed by stream id and owner.

    It skips a row that is being written, so that no stream delays another's heartbeat.
    """
    query = f"SELECT id, owner FROM witness_streams WHERE id = ANY(?) {sql.dialect.skip_locked}"
    owned = [key for key in sql.rows(query, [[stream_id for stream_id, _ in reports]]) if key in reports]
    values = "(CAST(? AS bigint), CAST(? AS bigint), ?, ?, CAST(? AS bigint), ?)"
    for start in range(0, len(owned), HEARTBEATS_PER_STATEMENT):
        some = owned[start : start + HEARTBEATS_PER_STATEMENT]
        sql.run(
            f"""WITH beat (id, {", ".join(REPORTED)}) AS (VALUES {", ".join([values] * len(some))})
            UPDATE witness_streams SET {", ".join(f"{column} = beat.{column}" for column in REPORTED)}
            FROM beat WHERE witness_streams.id = beat.id""",
            [value for key in some for value in (key[0], *reported(reports[key], now_millis))],
        )


class HistoryEntry(NamedTuple):
    """Records a halt, a resumption, a reconcile or a put-back."""

    at_millis: int
    kind: str  # halted, resumed, reconciled or put_back
    detail: dict[str, Any]
    id: int
    position: int  # the log's last at that time


def extend_trail(sql: Sql, stream_id: int, step: int, witness: Witness, at_millis: int) -> None:
    """Adds a witness to the trail of earlier ones, and thins the trail.

    It keeps the last 64 steps, every second one of the 64 before, every fourth one of 128 more, and so on.
    """
    sql.run("INSERT INTO witness_trail VALUES (?, ?, ?, ?)", [stream_id, step, at_millis, witness])
    thinned = step - TRAIL_DENSITY * (step & -step)
    if thinned > 1:
        sql.run("DELETE FROM witness_trail WHERE stream_id = ? AND step = ?", [stream_id, thinned])


def trail(sql: Sql, stream_id: int) -> list[tuple[int, Witness]]:
    """Returns the stream's earlier witnesses with their times, the oldest first."""
    return sql.rows("SELECT at_millis, witness FROM witness_trail WHERE stream_id = ? ORDER BY step", [stream_id])


def add_history(sql: Sql, stream_id: int, kind: str, detail: Mapping[str, Any], at_millis: int, position: int) -> None:
    columns = ("stream_id", "at_millis", "kind", "detail", "position")
    sql.insert("witness_history", columns, [(stream_id, at_millis, kind, as_json(detail), position)])


def history(sql: Sql, stream_id: int, after: int = 0, *, put_backs: bool = False) -> list[HistoryEntry]:
    """Returns the history after the entry with this id. Put-backs change no stream, so they must be asked for."""
    query = "SELECT at_millis, kind, detail, id, position FROM witness_history WHERE stream_id = ? AND id > ?"
    found = sql.rows(f"{query} AND kind <> ? ORDER BY id", [stream_id, after, "" if put_backs else "put_back"])
    return [
        HistoryEntry(at_millis, kind, msgspec.json.decode(detail), *rest) for at_millis, kind, detail, *rest in found
    ]


def last_reconcile(sql: Sql, stream_id: int) -> dict[str, Any]:
    """Returns the detail of the last reconcile, or nothing if the stream has halted since, or never has."""
    found = history(sql, stream_id)
    return found[-1].detail if found and found[-1].kind == "reconciled" else {}
