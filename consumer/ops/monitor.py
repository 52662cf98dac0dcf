"""Shows a running worker to the outside: keeps its overview, exports metrics, serves the port and tells systemd."""

import asyncio
import contextlib
import json
import os
import platform
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from importlib.metadata import version
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector

from consumer import registry
from consumer.base.runtime import Runtime, forever, race
from consumer.errors import ConsumerError, Misconfigured
from consumer.net.listener import Incoming, Listener, Outgoing
from consumer.ops.overview import (
    BACKLOG_SECONDS,
    BACKLOGS_KEPT,
    ERASURE_OVERDUE,
    Backlogs,
    Facts,
    GroupStatus,
    Overview,
    Problem,
    overview_of,
    read_facts,
    tally,
)
from consumer.ops.status import Status, status_of
from consumer.reasons import STATES, State
from consumer.text import completed, completed_json, printable

if TYPE_CHECKING:
    from consumer.app.service import Service

FACTS_SECONDS = 2
REST_PER_READ = 50  # Counting a long queue takes a while, so the next read waits this many times as long.


class Monitor:
    """Watches a worker. It reads the destination in the background, so that no request has to wait for that.

    Its attributes are replaced and never changed, since other threads read them.
    """

    def __init__(self, worker: "Service", runtime: Runtime) -> None:
        self.worker, self._runtime = worker, runtime
        self.facts: Facts | None = None
        self.sizes: Mapping[str, int] = {}
        self.backlogs: Mapping[str, Backlogs] = {}

    def overview(self) -> Overview:
        """Returns the overview from memory. Any thread may call it."""
        facts, worker, own = self.facts, self.worker, []
        if not worker.responsive():
            seen = "A handler, a write or the event loop has not returned for ops.stuck_seconds."
            advice = "look at the handler and the disk, then restart the worker"
            own.append(Problem("worker", "A worker is stuck", seen, advice, "worker-down"))
        if error := worker.destination_error():
            advice = "the worker keeps trying. To check the set-up, run `consumer doctor`"
            own.append(Problem("worker", "Cannot reach the destination", error, advice, "worker-down"))
        statuses = (
            status_of(it.name, it.source, it.report(), it.progress, facts.kept.get(it.name, {}) if facts else None)
            for it in worker.live_statuses()
        )
        return overview_of(statuses, facts or Facts({}, (), (), ()), self._runtime.now(), own)

    async def run(self) -> None:
        await race(self._keep_facts(), self._keep_backlogs())

    async def _keep_facts(self) -> None:
        executor = self._runtime.executor("destination facts", 1)
        while True:
            started = time.monotonic()
            try:
                await executor.submit(self._read_facts)
                await asyncio.sleep(min(60, max(FACTS_SECONDS, (time.monotonic() - started) * REST_PER_READ)))
            except ConsumerError:  # The worker reports a destination that is down.
                self.facts, self.sizes = None, {}
                await asyncio.sleep(FACTS_SECONDS)

    def _read_facts(self) -> None:
        if in_force := self.worker.in_force():
            config, database = in_force
            with database.read() as sql:
                self.facts = read_facts(database, sql, config)
            self.sizes = database.sizes()

    async def _keep_backlogs(self) -> None:
        while True:
            self.backlogs = {
                live.name: (*self.backlogs.get(live.name, ()), live.report().pending)[-BACKLOGS_KEPT:]
                for live in self.worker.live_statuses()
            }
            await asyncio.sleep(BACKLOG_SECONDS)


PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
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


HTML = "text/html; charset=utf-8"
CACHED_PER_CPU_SECOND = 5
FOREIGN_HOST = b"This port is on loopback, so ask for it as localhost or 127.0.0.1. ops.listen can open it to others.\n"


class Ops:
    """Serves the status page, the runbook, the metrics and the probes, on the port that `ops.listen` names."""

    def __init__(self, address: str, monitor: Monitor, figures: Metrics) -> None:
        """Binds the port at once. It answers from when `listener` is started until that is closed."""
        self._monitor, worker = monitor, monitor.worker
        self._routes: dict[str, Callable[[Incoming], Outgoing]] = {
            "/": Cached(self._page),
            "/metrics": Cached(lambda _: Outgoing(200, figures.text(), PROMETHEUS_TEXT)),
            "/status": Cached(self._status),
            "/runbook": self._runbook,
            "/livez": lambda _: probe(worker.responsive(), "A worker is stuck."),
            "/readyz": lambda _: probe(worker.ready(), "Not started, or the destination is unreachable."),
        }
        self.listener = Listener(address, self._answer, what="ops.listen")

    def _answer(self, request: Incoming) -> Outgoing:
        if self.listener.has_foreign_host(request):
            return Outgoing(403, FOREIGN_HOST)
        if request.path not in self._routes:
            return Outgoing(404, f"No such path. There are: {' '.join(self._routes)}\n".encode())
        if request.method not in ("GET", "HEAD"):
            return Outgoing(405, b"This port is read-only.\n", headers=[("Allow", "GET, HEAD")])
        answer = self._routes[request.path](request)
        return answer._replace(headers=[*answer.headers, ("Cache-Control", "no-store")])

    def _page(self, _: Incoming) -> Outgoing:
        from consumer.ops import page  # Most workers are only ever scraped and probed.

        return Outgoing(200, page.render(self._monitor.overview(), self._monitor.backlogs).encode(), HTML, page.HEADERS)

    def _status(self, _: Incoming) -> Outgoing:
        found = completed_json(self._monitor.overview().as_json())
        return Outgoing(200, (json.dumps(found, indent=2) + "\n").encode(), "application/json")

    def _runbook(self, request: Incoming) -> Outgoing:
        """Serves the runbook. Its commands name the stream in the link, but only if that is one of this worker's."""
        from consumer.ops import page

        asked = dict(parse_qsl(request.query)).get("stream")
        known = any(it.name == asked for it in self._monitor.worker.live_statuses())
        return Outgoing(200, page.render_runbook(asked if known else None).encode(), HTML, page.HEADERS)


class Cached:
    """Reuses an answer for a few times as long as it took to make, so that no crowd of readers slows the worker."""

    def __init__(self, make: Callable[[Incoming], Outgoing]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._answer: Outgoing | None = None
        self._good_until = 0.0

    def __call__(self, request: Incoming) -> Outgoing:
        with self._lock:
            if self._answer is None or time.monotonic() >= self._good_until:
                began = time.thread_time()
                self._answer = self._make(request)
                self._good_until = time.monotonic() + (time.thread_time() - began) * CACHED_PER_CPU_SECOND
            return self._answer


def probe(passed: bool, otherwise: str) -> Outgoing:
    return Outgoing(200, b"ok\n") if passed else Outgoing(503, f"{otherwise}\n".encode())


STATUS_SECONDS = 5.0
SETTLE_SECONDS = 1


async def keep_informed(worker: "Service") -> None:
    """Sends systemd the worker's status and its watchdog notices.

    It runs on the worker's own event loop, so if that loop stalls, the notices stop and systemd restarts the worker.
    """
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return await forever()
    if not worker.ready():
        # A destination that is refused ends the process meanwhile, and fails `systemctl start`.
        # One that is only unreachable is retried, and must not hold up the boot.
        await asyncio.sleep(SETTLE_SECONDS)
    notify(address, "READY=1")
    try:
        while True:
            notify(address, f"STATUS={summary(worker)}")
            if worker.responsive():
                notify(address, "WATCHDOG=1")
            await asyncio.sleep(interval_seconds())
    finally:
        notify(address, "STOPPING=1")


def summary(worker: "Service") -> str:
    """Returns the line that `systemctl status` shows."""
    if error := worker.destination_error():
        return f"Cannot reach the destination. {printable(completed(error))}"  # A newline would start another notice.
    states = tally(status_of(it.name, it.source, it.report(), it.progress).state for it in worker.live_statuses())
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    return f"Streams: {counts}" if counts else "Starting"


def interval_seconds() -> float:
    micros = os.environ.get("WATCHDOG_USEC", "")
    return min(STATUS_SECONDS, int(micros) / 4e6) if micros.isdecimal() and int(micros) else STATUS_SECONDS


def notify(address: str, notice: str) -> None:
    """Sends one notice to systemd. It never waits or fails, since systemd acts on a missed notice by itself."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(notice.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
