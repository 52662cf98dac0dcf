"""Shows a running worker to the outside: keeps its overview up to date, and serves it on the ops port."""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

from consumer.base.runtime import Runtime, race
from consumer.errors import ConsumerError
from consumer.net.listener import Incoming, Listener, Outgoing
from consumer.ops.overview import (
    BACKLOG_SECONDS,
    BACKLOGS_KEPT,
    Backlogs,
    Facts,
    Overview,
    Problem,
    overview_of,
    read_facts,
)
from consumer.ops.status import status_of
from consumer.text import completed_json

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
HTML = "text/html; charset=utf-8"
CACHED_PER_CPU_SECOND = 5
FOREIGN_HOST = b"This port is on loopback, so ask for it as localhost or 127.0.0.1. ops.listen can open it to others.\n"


class Ops:
    """Serves the status page, the runbook, the metrics and the probes, on the port that `ops.listen` names."""

    def __init__(self, address: str, monitor: Monitor, metrics: Callable[[], bytes]) -> None:
        """Binds the port at once. It answers from when `listener` is started until that is closed."""
        self._monitor, worker = monitor, monitor.worker
        self._routes: dict[str, Callable[[Incoming], Outgoing]] = {
            "/": Cached(self._page),
            "/metrics": Cached(lambda _: Outgoing(200, metrics(), PROMETHEUS_TEXT)),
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
