"""A stream's status as JSON, alike from the destination and from a running daemon."""

from collections.abc import Iterable
from typing import Any

from consumer.model import STATES
from consumer.reasons import LIMITS
from consumer.store import streams
from consumer.store.database import Sql
from consumer.store.streams import Progress, Report
from consumer.text import timestamp


def status(name: str, source: str, report: Report, progress: Progress) -> dict[str, Any]:
    halt = progress.halt if report.state == "halted" else None
    return {
        "name": name,
        "source": source,
        "state": report.state,
        "reason": halt.reason if halt else report.reason,
        "message": halt.message if halt else report.message,
        "pending_positions": report.pending,
        "lag_seconds": report.lag_seconds,
        "verified_at": report.verified_millis and timestamp(report.verified_millis),
        "halted_at": halt and timestamp(halt.at_millis),
        "epoch": progress.epoch,
        "records": progress.records,
        "load_fraction": report.load_fraction,
        "verify_due": progress.verify_due,
        "coverage_gaps": progress.gaps,
        "limits": LIMITS.get(source, []),
    }


def stored_statuses(sql: Sql, now_millis: int) -> dict[str, dict[str, Any]]:
    """A report counts only while its writer's heartbeat does."""
    found = {}
    for name, row in streams.every(sql, now_millis).items():
        report = row.report
        if report.state != row.state:
            report = Report(row.state, verified_millis=report.verified_millis)
        found[name] = status(name, row.source, report, row.progress)
    return found


def trouble_first(statuses: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(statuses, key=lambda it: (STATES.index(it["state"]), -(it["pending_positions"] or 0), it["name"]))
