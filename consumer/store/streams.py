"""Each stream's row: its durable progress, who writes it, and what that writer last reported."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from consumer.model import Witness
from consumer.ports import Place
from consumer.store import schema
from consumer.store.database import Lock, Sql


class Halted(Struct, frozen=True):
    reason: str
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
    lost: Place = Place(None, None)  # where the stream stood before a reconcile
    command: str | None = None  # the exact recovery command, stored before it is sent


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

    @property
    def place(self) -> Place:
        return Place(self.witness, self.receipt)


class Report(Struct, frozen=True):
    """What a writer says of its stream with each heartbeat."""

    state: str = "stopped"
    reason: str | None = None
    message: str | None = None
    verified_millis: int | None = None
    pending: int | None = None
    lag_seconds: float | None = None
    load_fraction: float | None = None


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

    @property
    def lock(self) -> Lock:
        return Lock(self.id, self.lease)

    @property
    def report(self) -> Report:
        return msgspec.json.decode(self.report_json, type=Report)

    @property
    def progress(self) -> Progress:
        return msgspec.json.decode(self.progress_json, type=Progress)


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def every(sql: Sql, now_millis: int, where: str = "", params: Sequence[object] = ()) -> dict[str, StreamRow]:
    found = sql.rows(
        f"""SELECT id, name, source, version, owner, lease, wanted, heartbeat_millis, {schema.state_of("?")},
        halted, report, progress FROM witness_streams {where}""",
        [now_millis, *params],
    )
    return {row[1]: StreamRow(*row) for row in found}


def named(sql: Sql, name: str, now_millis: int, *, hold: bool = False) -> StreamRow | None:
    """With `hold`, the stream's writer waits until this write transaction ends."""
    return every(sql, now_millis, f"WHERE name = ? {sql.dialect.for_update if hold else ''}", [name]).get(name)


def register(sql: Sql, sources: Mapping[str, str]) -> None:
    for name, source in sorted(sources.items()):
        sql.run(
            """INSERT INTO witness_streams (name, source, version, lease, wanted, state, epoch, loaded, report,
            progress) VALUES (?, ?, 0, 0, 0, 'stopped', 1, 0, '{}', '{}') ON CONFLICT (name) DO NOTHING""",
            [name, source],
        )


def want(sql: Sql, stream_id: int) -> None:
    """Asks the stream's writer to let go. A request that is not renewed lapses."""
    sql.run("UPDATE witness_streams SET wanted = wanted + 1 WHERE id = ?", [stream_id])


def heartbeat(sql: Sql, stream_id: int, owner: str, report: Report, now_millis: int) -> None:
    """Passes over a row that is being written: that write carries a heartbeat of its own."""
    sql.run(
        f"""UPDATE witness_streams SET heartbeat_millis = ?, state = ?, reason = ?, report = ?, verified_millis = ?
        WHERE id = (SELECT id FROM witness_streams WHERE id = ? AND owner = ? {sql.dialect.skip_locked})""",
        [now_millis, report.state, report.reason, as_json(report), report.verified_millis, stream_id, owner],
    )
