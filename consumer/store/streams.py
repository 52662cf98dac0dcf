"""Each stream's row: its durable progress, who writes it, and what that writer last reported."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict

import msgspec
from msgspec import Struct

from consumer.errors import Blocked, Misconfigured
from consumer.model import Indexing, Witness
from consumer.ports import ResumePoint
from consumer.reasons import Reason, State
from consumer.store import schema
from consumer.store.database import STREAMS_MAX, Lock, Sql

REPORTED = ("heartbeat_millis", "state", "reason", "verified_millis", "report")
SET_REPORTED = ", ".join(f"{column} = ?" for column in REPORTED)
HEARTBEATS_PER_STATEMENT = 250


class Halted(Struct, frozen=True):
    reason: Reason
    message: str
    at_millis: int
    needs_reconcile: bool = False


class Counts(Struct, frozen=True):
    added: int = 0
    changed: int = 0
    removed: int = 0


class Scanning(Struct, frozen=True):
    """A load or a reconcile that has begun. Every step of either can be taken up again from here."""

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


class Fill(Struct, frozen=True):
    """A handler that has yet to read the log to its end."""

    position: int
    marks_after: int  # earlier removals are of records that it never had
    records: int = 0


class Progress(Struct, frozen=True):
    binding: Mapping[str, str | None] | None = None
    witness: Witness | None = None
    receipt: str | None = None
    epoch: int = 1
    loaded: bool = False
    halt: Halted | None = None
    scan: Scanning | None = None
    verify_due: bool = False
    verify_resume: str | None = None
    records: int = 0
    changes: int = 0
    steps: int = 0
    gaps: int = 0
    position: int = 0  # the last one that the log has given out
    handler: str | None = None  # as module:function
    fill: Fill | None = None
    handler_left_at: int | None = None  # the position up to which a retired handler's tables are right
    drop_everywhere: bool = False
    indexing: Indexing = "words"
    reindexed: int | None = None  # while the index is being rebuilt: the position that this has reached

    @property
    def point(self) -> ResumePoint:
        return ResumePoint(self.witness, self.receipt)

    def fits(self, binding: Mapping[str, str | None]) -> bool:
        return self.binding in (None, binding)

    def require_binding(self, binding: Mapping[str, str | None]) -> None:
        if not self.fits(binding):
            sides = [", ".join(f"{k}={v!r}" for k, v in sorted(it.items())) for it in (self.binding or {}, binding)]
            raise Blocked(Reason.BINDING_CHANGED, "The mirror was made for {}. The config now says {}.".format(*sides))

    def require_handler(self, stream: str, handler: str | None) -> None:
        if self.handler in (None, handler):
            return
        renamed = (
            f"names {handler}. If it was only renamed, run `consumer detach {stream} handler --renamed-to {handler}`"
        )
        said = f"The stream has the handler {self.handler}, and this config {renamed if handler else 'has none'}."
        raise Blocked(Reason.HANDLER_MISSING, said)


class ProgressFields(TypedDict, total=False):
    """What a transaction may change in `Progress`."""

    binding: Mapping[str, str | None]
    witness: Witness
    receipt: str | None
    epoch: int
    loaded: bool
    halt: Halted | None
    scan: Scanning | None
    verify_due: bool
    verify_resume: str | None
    records: int
    changes: int
    steps: int
    gaps: int
    position: int
    handler: str | None
    fill: Fill | None
    handler_left_at: int | None
    drop_everywhere: bool
    indexing: Indexing
    reindexed: int | None


class ScanningFields(TypedDict, total=False):
    resume: str | None
    listed: bool
    counts: Counts
    full: bool
    command: str | None
    fork: str | None


class Report(Struct, frozen=True):
    """What a writer says of its stream with each heartbeat."""

    state: str = State.STOPPED
    reason: str | None = None
    message: str | None = None
    verified_millis: int | None = None
    pending: int | None = None
    lag_seconds: float | None = None
    load_fraction: float | None = None
    targets: tuple[str, ...] = ()  # the webhooks that this writer's process delivers to


class StreamRow(NamedTuple):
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
    dropped: int

    @property
    def lock(self) -> Lock:
        return Lock(self.id, self.lease)

    @property
    def role(self) -> str | None:
        """What kind of process writes it: daemon, once or command."""
        return self.owner and self.owner.partition(":")[0]

    @property
    def report(self) -> Report:
        return msgspec.json.decode(self.report_json, type=Report)

    @property
    def progress(self) -> Progress:
        return msgspec.json.decode(self.progress_json, type=Progress)


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def every(
    sql: Sql, now_millis: int, where: str = "", params: Sequence[object] = (), *, dropped: bool = False
) -> dict[str, StreamRow]:
    """With `dropped`, also the streams of which only marks and cursors are left."""
    found = sql.rows(
        f"""SELECT id, name, source, version, owner, lease, wanted, heartbeat_millis, {schema.state_of("?")},
        halted, report, progress, dropped FROM witness_streams {where}""",
        [now_millis, *params],
    )
    return {row[1]: StreamRow(*row) for row in found if dropped or not row[-1]}


def named(sql: Sql, name: str, now_millis: int, *, hold: bool = False, dropped: bool = False) -> StreamRow | None:
    """With `hold`, the stream's writer waits until this write transaction ends."""
    row = every(sql, now_millis, "WHERE name = ?", [name], dropped=dropped).get(name)
    if row and hold:
        sql.hold(row.id)
        return named(sql, name, now_millis, dropped=dropped)
    return row


def register(sql: Sql, sources: Mapping[str, str]) -> None:
    """Adds the streams that are new, and brings back those that were dropped."""
    if not sources.keys() - {name for (name,) in sql.rows("SELECT name FROM witness_streams WHERE dropped = 0")}:
        return
    sql.hold(0)  # no stream has this id, so it only keeps two workers from choosing the same ids
    known = sql.rows("SELECT name, id, dropped FROM witness_streams")
    for name in [name for name, _, dropped in known if dropped and name in sources]:
        sql.run("UPDATE witness_streams SET dropped = 0, source = ? WHERE name = ?", [sources[name], name])
    new, used = sorted(sources.keys() - {row[0] for row in known}), {row[1] for row in known}
    if len(new) + len(used) > STREAMS_MAX:
        raise Misconfigured(f"A destination holds at most {STREAMS_MAX:,} streams. Drop some, or use a second one.")
    free = (number for number in range(1, STREAMS_MAX + 1) if number not in used)
    blank = dict.fromkeys(("version", "lease", "wanted", "loaded", "position", "dropped"), 0)
    usual = blank | {"epoch": 1, "state": State.STOPPED, "report": "{}", "progress": "{}", "binding": "{}"}
    rows = [(next(free), name, sources[name], *usual.values()) for name in new]
    sql.insert("witness_streams", ("id", "name", "source", *usual), rows)


def report_unowned(sql: Sql, row: StreamRow, report: Report, now_millis: int) -> None:
    """For a worker that may not write the stream, to say why no one does."""
    query = f"UPDATE witness_streams SET {SET_REPORTED} WHERE id = ? AND owner IS NULL AND version = ?"
    sql.run(query, [*reported(report, now_millis), row.id, row.version])


def want(sql: Sql, row: StreamRow) -> None:
    """Asks the row's writer to let go. A request that is not renewed lapses."""
    sql.run(
        f"""UPDATE witness_streams SET wanted = wanted + 1
        WHERE id = (SELECT id FROM witness_streams WHERE id = ? AND owner = ? {sql.dialect.skip_locked})""",
        [row.id, row.owner],
    )


def reported(report: Report, now_millis: int) -> list[object]:
    return [now_millis, report.state, report.reason, report.verified_millis, as_json(report)]


def heartbeats(sql: Sql, reports: Mapping[tuple[int, str], Report], now_millis: int) -> None:
    """Keyed by stream id and owner. It passes over a row that is being written, so no stream delays another's."""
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
