"""Works out a stream's status, from the destination or from a running worker's memory."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from consumer import registry
from consumer.reasons import State, sentence
from consumer.store import streams
from consumer.store.database import Database, Sql
from consumer.store.sqlite.locks import LateReports
from consumer.store.streams import Progress, Report, StreamRow
from consumer.text import timestamp

SILENT_MILLIS = 10_000  # two heartbeats
SILENT = "Its worker has stopped reporting. It was killed or frozen, or it cannot write to the destination."


class Status(Struct, frozen=True, kw_only=True):
    """One stream, as `consumer status --json` gives it. A figure that is unknown is None."""

    name: str
    source: str
    state: str
    reason: str | None  # why it is halted or blocked
    readable: bool  # whether the views and the reader serve it
    seen: str | None  # what was seen, if it is in trouble. This may quote a server
    next: str | None  # what to do about that, with each command in backticks
    message: str | None  # `seen` and `next` together
    position: int
    source_position: int | None
    pending_positions: int | None
    lag_seconds: float | None
    verified_at: str | None
    halted_at: str | None
    epoch: int
    records: int
    kept: dict[str, int] | None  # by cause, the kept rows that are neither put back nor pruned
    load_fraction: float | None
    verify_due: bool
    coverage_gaps: int
    limits: list[str]
    scope: dict[str, str | None]


def status_of(name: str, source: str, report: Report, progress: Progress, kept: dict[str, int] | None = None) -> Status:
    """Combines a stream's stored progress with its writer's report. A stored halt or block outranks the report."""
    state, reason, seen, advice = report.state, report.reason, report.seen, report.advice
    if obstacle := progress.obstacle:
        error = obstacle.error().about(name)
        state, reason, seen, advice = error.state, error.reason, error.seen, error.advice
    descriptor = registry.descriptor(source) if source in registry.NAMES else None
    witness = progress.witness if progress.loaded else None
    return Status(
        name=name,
        source=source,
        state=str(state),
        reason=reason and str(reason),
        readable=report.refusal(progress) is None,
        seen=seen,
        next=advice,
        message=seen and sentence(seen, advice),
        position=progress.position,
        source_position=descriptor.position_of(witness) if descriptor and witness else None,
        pending_positions=report.pending,
        lag_seconds=report.lag_seconds,
        verified_at=timestamp(report.verified_millis) if report.verified_millis else None,
        halted_at=timestamp(progress.halt.at_millis) if progress.halt else None,
        epoch=progress.epoch,
        records=progress.records,
        kept=kept,
        load_fraction=report.load_fraction,
        verify_due=progress.verify_due,
        coverage_gaps=progress.gaps,
        limits=list(descriptor.limits) if descriptor else [],
        scope=descriptor.scope_of(progress.binding) if descriptor else {},
    )


def stored_statuses(
    database: Database, sql: Sql, now_millis: int, kept: Mapping[str, dict[str, int]] | None = None
) -> dict[str, Status]:
    """Returns the status of every stream in the destination. A report counts only while its heartbeat is fresh."""
    found, rows = {}, streams.every(sql, now_millis)
    unstored = locked_out(sql, rows.values(), now_millis) | LateReports(database).read(now_millis)
    for name, row in rows.items():
        report = row.report
        if row.owner in unstored:
            report = unstored[row.owner]
        elif report.state != row.state:
            report = Report(row.state, verified_millis=report.verified_millis)
            if row.state == State.STOPPED and row.owner:
                advice = "read the worker's log or its page, which name the cause"
                report = Report(seen=SILENT, advice=advice, verified_millis=report.verified_millis)
        found[name] = status_of(name, row.source, report, row.progress, None if kept is None else kept.get(name, {}))
    return found


def locked_out(sql: Sql, rows: Iterable[StreamRow], now_millis: int) -> dict[str, Report]:
    """Finds the writers that are alive but silent, because their table is locked. Returns a report for each owner."""
    silent = [row for row in rows if row.owner and now_millis - (row.heartbeat_millis or 0) > SILENT_MILLIS]
    if not (silent and sql.dialect.table_lockers and (lockers := sql.rows(sql.dialect.table_lockers))):
        return {}
    seen = f"Process {lockers[0][0]} of the database holds a lock on the mirror."
    alive = sql.taken([row.lock for row in silent])
    return {
        row.owner: Report(
            State.RETRYING, seen=seen, advice="end its transaction", verified_millis=row.report.verified_millis
        )
        for row in silent
        if row.owner and row.lock in alive
    }
