"""The port that `ops.listen` names."""

import json
import threading
import time
from collections.abc import Callable
from typing import Any

from consumer.base.hints import completed_json
from consumer.base.runtime import race
from consumer.config import Config
from consumer.engine.live import LiveStatus
from consumer.net.listener import Incoming, Listener, Outgoing
from consumer.net.network import Network
from consumer.ops import markup, metrics, page, runbook, systemd
from consumer.ops.problems import problems_of
from consumer.ops.samples import Samples
from consumer.ops.status import status, trouble_first
from consumer.ops.worker import Worker

CACHED_PER_CPU_SECOND = 5
FOREIGN_HOST = b"This port is on loopback, so ask for it as localhost or 127.0.0.1. ops.listen can open it to others.\n"


class Ops:
    def __init__(self, config: Config, worker: Worker, network: Network) -> None:
        """Binds the port at once."""
        self._worker, self._runtime = worker, network.runtime
        self._started = self._runtime.now()
        self._samples = Samples(worker, network.runtime.executor("destination sizes", 1))
        self._metrics = metrics.Metrics(worker, self._samples, network.runtime)
        network.observe = self._metrics.observe
        self._routes: dict[str, Callable[[], Outgoing]] = {
            "/": Cached(self._page),
            "/metrics": Cached(lambda: Outgoing(200, self._metrics.text(), metrics.CONTENT_TYPE)),
            "/status": Cached(self._status),
            "/runbook": Cached(lambda: html(runbook.render())),
            "/livez": lambda: probe(worker.responsive(), "A worker is stuck."),
            "/readyz": lambda: probe(worker.ready(), "Not started, or the destination is unreachable."),
        }
        self._listener = Listener(config.ops.listen, self._answer, what="ops.listen")

    async def run(self) -> None:
        self._listener.start()
        await race(self._samples.run(), systemd.keep_informed(self._worker))

    def close(self) -> None:
        self._listener.close()

    def _answer(self, request: Incoming) -> Outgoing:
        if self._listener.has_foreign_host(request):
            return Outgoing(403, FOREIGN_HOST)
        if request.path not in self._routes:
            return Outgoing(404, f"No such path. There are: {' '.join(self._routes)}\n".encode())
        if request.method not in ("GET", "HEAD"):
            return Outgoing(405, b"This port is read-only.\n", headers=[("Allow", "GET, HEAD")])
        answer = self._routes[request.path]()
        return answer._replace(headers=[*answer.headers, ("Cache-Control", "no-store")])

    def _status(self) -> Outgoing:
        failing = [
            {"stream": it.stream, "webhook": it.webhook, "kind": it.kind, "state": "retrying", "reason": it.error}
            for it in self._worker.queues()
            if it.error and it.messages
        ]
        found = completed_json({"streams": statuses(self._worker.live_statuses()), "webhooks": failing})
        return Outgoing(200, (json.dumps(found, indent=2) + "\n").encode(), "application/json")

    def _page(self) -> Outgoing:
        worker, now = self._worker, self._runtime.now()
        streams, backlogs = statuses(worker.live_statuses()), self._samples.backlogs
        problems = problems_of(streams, worker.queues(), backlogs, now, self._started)
        view = page.View(streams, problems, backlogs, now, worker.responsive(), worker.destination_error())
        return html(page.render(view))


class Cached:
    """Reuses an answer for a few times as long as it took to make, so that no crowd of readers slows the worker."""

    def __init__(self, make: Callable[[], Outgoing]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._answer: Outgoing | None = None
        self._good_until = 0.0

    def __call__(self) -> Outgoing:
        with self._lock:
            if self._answer is None or time.monotonic() >= self._good_until:
                began = time.thread_time()
                self._answer = self._make()
                self._good_until = time.monotonic() + (time.thread_time() - began) * CACHED_PER_CPU_SECOND
            return self._answer


def html(text: str) -> Outgoing:
    return Outgoing(200, text.encode(), "text/html; charset=utf-8", markup.HEADERS)


def probe(passed: bool, otherwise: str) -> Outgoing:
    return Outgoing(200, b"ok\n") if passed else Outgoing(503, f"{otherwise}\n".encode())


def statuses(live_statuses: list[LiveStatus]) -> list[dict[str, Any]]:
    return trouble_first(status(live.name, live.source, live.report(), live.progress) for live in live_statuses)
