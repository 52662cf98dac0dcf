"""Exports a running worker's figures as Prometheus metrics."""

import contextlib
import platform
from collections.abc import Iterable, Iterator
from datetime import datetime
from importlib.metadata import version

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector

from consumer import registry
from consumer.errors import Misconfigured
from consumer.ops.monitor import Monitor
from consumer.ops.overview import (
    ERASURE_OVERDUE,
    GroupStatus,
)
from consumer.ops.status import Status
from consumer.reasons import STATES, State

REQUEST_BUCKETS_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 5, 30)

HELP = {
    "build_info": "The versions of the worker and of Python.",
    "ready": "1 while the worker is started and its destination is reachable.",
    "reload_failures_total": "Reloads that were refused, leaving the old config running.",
    "database_size_bytes": "The size of the mirror.",
    "wal_size_bytes": "The size of SQLite's write-ahead log.",
    "erasure_overdue": "1 while the remains of deleted text have outlived destination.erase_hours.",
    "stream_info": "A stream's source and server.",
    "state": "1 for the stream's state, and 0 for the others.",
    "halted": "1 while the stream is halted.",
    "blocked": "1 while the stream is blocked.",
    "readable": "1 while readers are served from the stream, and 0 while they are refused.",
    "pending_positions": "The backlog, as the server counts it.",
    "lag_seconds": "How far behind the source the mirror is.",
    "last_verified_timestamp_seconds": "When the mirror was last known to equal the source.",
    "changes_applied_total": "Feed events that this process applied.",
    "commits_total": "Server checkpoints that this process committed.",
    "load_progress_ratio": "How much of the first load is done.",
    "records": "Records in the mirror.",
    "kept_rows": "Rows that a reconcile kept, and that are neither put back nor pruned.",
    "epoch": "The stream's epoch, which each reconcile raises.",
    "coverage_gaps": "Periods that the source's history does not cover.",
    "history_window_seconds": "How far back the source lists its records.",
    "outbox_records": "Records waiting for a webhook or a sink.",
    "outbox_oldest_age_seconds": "The age of the oldest message waiting for a webhook or a sink.",
    "outbox_failing": "1 while a webhook or a sink fails or has left the config, even if nothing waits for it.",
    "webhook_failures_total": "Deliveries by this process that failed.",
    "group_members": "The members that a group follows.",
    "group_discovery_stopped": "1 while a group's look for new members fails, or has not run for over a day.",
    "group_last_discovery_timestamp_seconds": "When a group last looked for new members with success.",
}

Figure = tuple[str, dict[str, str], float | None]
"""A key of HELP, its labels and its value."""


class Metrics:
    """Collects all the worker's metrics from memory, and leaves out a figure that is unknown.

    It touches no registry or setting of the process.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._build = {"version": version("witness-consumer"), "python": platform.python_version()}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._durations = Histogram(
            "consumer_request_duration_seconds",
            "Requests to sources and webhooks, with the wait for a turn.",
            ["server", "route"],
            buckets=REQUEST_BUCKETS_SECONDS,
            registry=None,
        )
        self._errors = Counter(
            "consumer_request_errors_total",
            "Requests that failed, by HTTP status or as transport.",
            ["server", "route", "code"],
            registry=None,
        )

    def observe(self, server: str, route: str, seconds: float, failure: str | None) -> None:
        """Records one request's duration, and its failure if it had one."""
        self._durations.labels(server, route).observe(seconds)
        if failure:
            self._errors.labels(server, route, failure).inc()

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    @contextlib.contextmanager
    def added_to(self, other: CollectorRegistry) -> Iterator[None]:
        """Shows the metrics in an application's registry. Two workers in one registry would repeat each name."""
        if any(metric.name == "consumer_build_info" for metric in other.collect()):
            raise Misconfigured("The registry already has a worker's metrics. Give each worker a registry of its own.")
        other.register(self)
        try:
            yield
        finally:
            other.unregister(self)

    def collect(self) -> Iterable[Metric]:
        families = {name: family(name) for name in HELP}
        for name, labels, value in self._figures():
            if value is not None:
                families[name].add_sample(f"consumer_{name}", labels, value)
        requests = [*self._durations.collect(), *self._errors.collect()]
        for metric in requests:  # The library's switch for leaving these out would change the whole process.
            metric.samples = [sample for sample in metric.samples if not sample.name.endswith("_created")]
        return [metric for metric in families.values() if metric.samples] + requests

    def _figures(self) -> Iterator[Figure]:
        monitor, worker, overview = self._monitor, self._monitor.worker, self._monitor.overview()
        yield "build_info", self._build, 1
        yield "ready", {}, worker.ready()
        yield "reload_failures_total", {}, worker.reload_failures
        yield "database_size_bytes", {}, monitor.sizes.get("database")
        yield "wal_size_bytes", {}, monitor.sizes.get("wal")
        for problem in overview.problems:
            if problem.runbook == ERASURE_OVERDUE:
                yield "erasure_overdue", {"cause": problem.reason or ""}, 1
        for live in worker.live_statuses():
            stream = {"stream": live.name}
            yield "stream_info", stream | {"source": live.source, "server": live.server}, 1
            yield "changes_applied_total", stream, live.changes_applied
            yield "commits_total", stream, live.commits
            yield "load_progress_ratio", stream, 1 if live.progress.loaded else live.load_fraction
        for status in overview.streams:
            yield from stream_figures(status)
        for group in overview.groups:
            yield from group_figures(group, overview.now)
        queues, failures = {(it.stream, it.webhook): it for it in overview.queues}, worker.delivery_failures()
        for route in {*failures, *queues} if monitor.facts else ():
            labels, queue = {"stream": route[0], "webhook": route[1]}, queues.get(route)
            yield "outbox_records", labels, queue.records if queue else 0
            yield "outbox_oldest_age_seconds", labels, queue.waited(overview.now) if queue else 0
            yield "outbox_failing", labels, bool(queue and queue.failing)
            yield "webhook_failures_total", labels, failures.get(route)


def family(name: str) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(f"consumer_{name.removesuffix('_total')}", HELP[name], kind)


def stream_figures(status: Status) -> Iterator[Figure]:
    stream = {"stream": status.name}
    for state in STATES:
        yield "state", stream | {"state": state}, state == status.state
    if status.state in (State.HALTED, State.BLOCKED):
        yield status.state, stream | {"reason": status.reason or ""}, 1
    yield "readable", stream, status.readable
    yield "pending_positions", stream, status.pending_positions
    yield "lag_seconds", stream, status.lag_seconds
    yield "last_verified_timestamp_seconds", stream, seconds_of(status.verified_at)
    yield "records", stream, status.records
    yield "epoch", stream, status.epoch
    for cause, count in (status.kept or {}).items():
        yield "kept_rows", stream | {"cause": cause}, count
    if window := registry.descriptor(status.source).history_window_seconds:
        yield "coverage_gaps", stream, status.coverage_gaps
        yield "history_window_seconds", stream, window


def group_figures(group: GroupStatus, now: float) -> Iterator[Figure]:
    labels = {"group": group.name}
    yield "group_members", labels, group.members
    yield "group_discovery_stopped", labels, group.discovery_stopped(now)
    yield "group_last_discovery_timestamp_seconds", labels, seconds_of(group.discovered_at)


def seconds_of(moment: str | None) -> float | None:
    return datetime.fromisoformat(moment).timestamp() if moment else None
