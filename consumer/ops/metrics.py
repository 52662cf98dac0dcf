"""The metrics. Each scrape reads them from memory, and a figure that is unknown is left out."""

import platform
from collections.abc import Iterable, Iterator
from importlib.metadata import version

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector

from consumer.base.runtime import Runtime
from consumer.delivery.waiting import Queue
from consumer.engine.live import LiveStatus
from consumer.ops.samples import Samples
from consumer.ops.worker import Worker
from consumer.reasons import STATES, State
from consumer.sources import registry

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
REQUEST_BUCKETS_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 5, 30)
"""For each source whose history is finite."""

HELP = {
    "build_info": "The versions of the worker and of Python.",
    "ready": "1 while the worker is started and its destination is reachable.",
    "reload_failures_total": "Reloads that were refused, leaving the old config running.",
    "database_size_bytes": "The size of the mirror.",
    "wal_size_bytes": "The size of SQLite's write-ahead log.",
    "stream_info": "A stream's source and server.",
    "state": "1 for the stream's state, and 0 for the others.",
    "halted": "1 while the stream is halted.",
    "blocked": "1 while the stream is blocked.",
    "pending_positions": "The backlog, as the server counts it.",
    "lag_seconds": "How far behind the source the mirror is.",
    "last_verified_timestamp_seconds": "When the mirror was last known to equal the source.",
    "changes_applied_total": "Feed events that this process applied.",
    "commits_total": "Server checkpoints that this process committed.",
    "load_progress_ratio": "How much of the first load is done.",
    "records": "Records in the mirror.",
    "epoch": "The stream's epoch, which each reconcile raises.",
    "coverage_gaps": "Periods that the source's history does not cover.",
    "history_window_seconds": "How far back the source lists its records.",
    "outbox_records": "Records waiting for a webhook.",
    "outbox_oldest_age_seconds": "The age of the oldest message waiting for a webhook.",
    "webhook_failures_total": "Deliveries by this process that failed.",
}

Figure = tuple[str, dict[str, str], float | None]
"""A key of HELP, its labels and its value."""


class Metrics:
    def __init__(self, worker: Worker, samples: Samples, runtime: Runtime) -> None:
        self._worker, self._samples, self._runtime = worker, samples, runtime
        self._build = {"version": version("witness-consumer"), "python": platform.python_version()}
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._durations = Histogram(
            "consumer_request_duration_seconds",
            "Requests to sources and webhooks, with the wait for a turn.",
            ["server", "route"],
            buckets=REQUEST_BUCKETS_SECONDS,
            registry=self._registry,
        )
        self._errors = Counter(
            "consumer_request_errors_total",
            "Requests that failed, by HTTP status or as transport.",
            ["server", "route", "code"],
            registry=self._registry,
        )

    def observe(self, server: str, route: str, seconds: float, failure: str | None) -> None:
        self._durations.labels(server, route).observe(seconds)
        if failure:
            self._errors.labels(server, route, failure).inc()

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        families = {name: family(name) for name in HELP}
        for name, labels, value in self._figures():
            if value is not None:
                families[name].add_sample(f"consumer_{name}", labels, value)
        return [metric for metric in families.values() if metric.samples]

    def _figures(self) -> Iterator[Figure]:
        yield "build_info", self._build, 1
        yield "ready", {}, self._worker.ready()
        yield "reload_failures_total", {}, self._worker.reload_failures
        yield "database_size_bytes", {}, self._samples.sizes.get("database")
        yield "wal_size_bytes", {}, self._samples.sizes.get("wal")
        for live in self._worker.live_statuses():
            yield from stream_figures(live)
        for queue in self._worker.queues():
            yield from queue_figures(queue, self._runtime.now())


def family(name: str) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(f"consumer_{name.removesuffix('_total')}", HELP[name], kind)


def stream_figures(live: LiveStatus) -> Iterator[Figure]:
    report, progress, stream = live.report(), live.progress, {"stream": live.name}
    yield "stream_info", stream | {"source": live.source, "server": live.server}, 1
    for state in STATES:
        yield "state", stream | {"state": state}, state == report.state
    if report.state in (State.HALTED, State.BLOCKED):
        yield report.state, stream | {"reason": report.reason or ""}, 1
    yield "pending_positions", stream, report.pending
    yield "lag_seconds", stream, report.lag_seconds
    yield "last_verified_timestamp_seconds", stream, report.verified_millis and report.verified_millis / 1000
    yield "changes_applied_total", stream, live.changes_applied
    yield "commits_total", stream, live.commits
    yield "load_progress_ratio", stream, 1 if progress.loaded else report.load_fraction
    yield "records", stream, progress.records
    yield "epoch", stream, progress.epoch
    if window := registry.descriptor(live.source).history_window_seconds:
        yield "coverage_gaps", stream, progress.gaps
        yield "history_window_seconds", stream, window


def queue_figures(queue: Queue, now: float) -> Iterator[Figure]:
    labels = {"stream": queue.stream, "webhook": queue.webhook}
    yield "outbox_records", labels, queue.records
    yield "outbox_oldest_age_seconds", labels, max(0, now - queue.oldest_millis / 1000) if queue.oldest_millis else 0
    yield "webhook_failures_total", labels, queue.failures
