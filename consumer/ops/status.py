"""A stream's status as JSON, alike from the destination and from a running daemon."""

import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from consumer.base.text import listed, timestamp
from consumer.reasons import STATES, State
from consumer.sources import registry
from consumer.store import database_of, schema, streams
from consumer.store.database import NoMirror, Sql
from consumer.store.sqlite import late_reports
from consumer.store.streams import Progress, Report, StreamRow

if TYPE_CHECKING:  # a reader needs no config
    from consumer.config import Config

SILENT_MILLIS = 10_000  # two heartbeats
SILENT = (
    "Its worker has stopped reporting. It was killed or frozen, or it cannot write to the destination. "
    "Next: read the worker's log or its page, which name the cause."
)


class Statuses(NamedTuple):
    configured: list[dict[str, Any]]  # trouble first
    leftovers: list[str]  # streams that only the destination has
    webhooks: list[dict[str, Any]]  # those that are failing, or have left the config


def status(name: str, source: str, report: Report, progress: Progress) -> dict[str, Any]:
    halt = progress.halt if report.state == State.HALTED else None
    descriptor = registry.descriptor(source) if source in registry.NAMES else None
    witness = progress.witness if progress.loaded else None
    return {
        "name": name,
        "source": source,
        "state": report.state,
        "reason": halt.reason if halt else report.reason,
        "message": halt.message if halt else report.message,
        "position": progress.position,
        "source_position": descriptor.position_of(witness) if descriptor and witness else None,
        "pending_positions": report.pending,
        "lag_seconds": report.lag_seconds,
        "verified_at": report.verified_millis and timestamp(report.verified_millis),
        "halted_at": halt and timestamp(halt.at_millis),
        "epoch": progress.epoch,
        "records": progress.records,
        "load_fraction": report.load_fraction,
        "verify_due": progress.verify_due,
        "coverage_gaps": progress.gaps,
        "limits": list(descriptor.limits) if descriptor else [],
    }


def stored_statuses(sql: Sql, now_millis: int, late: Mapping[str, Report] = {}) -> dict[str, dict[str, Any]]:
    """A report counts only while its writer's heartbeat does. `late` has newer ones, which could not be stored."""
    found, rows = {}, streams.every(sql, now_millis)
    late = {**locked_out(sql, rows.values(), now_millis), **late}
    for name, row in rows.items():
        report = row.report
        if row.owner and row.owner in late and not row.halted:
            report = late[row.owner]
        elif report.state != row.state:
            silent = row.state == State.STOPPED and row.owner is not None
            report = Report(row.state, message=SILENT if silent else None, verified_millis=report.verified_millis)
        found[name] = status(name, row.source, report, row.progress)
    return found


def locked_out(sql: Sql, rows: Iterable[StreamRow], now_millis: int) -> dict[str, Report]:
    """By owner, what the writers would report that are alive, and silent because their table is locked."""
    silent = [row for row in rows if row.owner and now_millis - (row.heartbeat_millis or 0) > SILENT_MILLIS]
    if not (silent and sql.dialect.table_lockers and (lockers := sql.rows(sql.dialect.table_lockers))):
        return {}
    said = f"Process {lockers[0][0]} of the database holds a lock on the mirror. Next: end its transaction."
    alive = sql.taken([row.lock for row in silent])
    return {
        row.owner: Report(State.RETRYING, message=said, verified_millis=row.report.verified_millis)
        for row in silent
        if row.owner and row.lock in alive and row.report.state != State.BLOCKED
    }


def statuses(config: "Config") -> Statuses:
    from consumer.delivery.waiting import obstacles

    found, webhooks = {}, []
    with contextlib.suppress(NoMirror), contextlib.closing(database_of(config, "read")) as db, db.read() as sql:
        schema.require_current(sql, writing=True)  # a move is why its streams have stopped
        now = int(time.time() * 1000)
        found, webhooks = stored_statuses(sql, now, late_reports.read(db, now)), obstacles(sql, config)
    unstarted = Report(message="It has never run here. Next: run `consumer run`.")
    configured = trouble_first(
        found.get(name) or status(name, settings.source, unstarted, Progress())
        for name, settings in config.streams.items()
    )
    return Statuses(configured, leftovers_among(found, config), webhooks)


def leftovers_among(stored: dict[str, dict[str, Any]], config: "Config") -> list[str]:
    """One that is running belongs to a worker with another config."""
    idle = (State.STOPPED, State.HALTED, State.BLOCKED, State.WAITING)
    return sorted(name for name, it in stored.items() if name not in config.streams and it["state"] in idle)


def leftovers_note(names: Sequence[str]) -> str:
    return (
        f"The destination holds streams that this config does not have: {listed(names)}. Their rows stay in the views, "
        f"and go stale. If no other config follows them, drop each: `consumer drop {names[0]}`."
    )


def trouble_first(statuses: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(statuses, key=lambda it: (STATES.index(it["state"]), -(it["pending_positions"] or 0), it["name"]))
