"""Sends requests to QilbeeDB within the limits that leave it room for its own users, and classifies each failure.

The server has two read slots, which its users' searches need too. Waiting for each answer would leave both idle for a
round trip, so the next read leaves when the last one should be just finishing.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import TypeVar

import msgspec

from consumer.base import jsontext
from consumer.base.files import Key
from consumer.base.logs import unquoted
from consumer.base.runtime import monotonic
from consumer.errors import Blocked, ConsumerError, Diverged, Refetch, Retryable, TooLarge
from consumer.net import BUSY, Endpoint, Network, Pool, Request, Response, retry_while_busy
from consumer.reasons import Reason
from consumer.sources import UNDECODABLE
from consumer.sources.qilbeedb import wire
from consumer.sources.qilbeedb.wire import violation

READS_IN_FLIGHT_MAX = 4
OVERLAP_SHARE = 0.015  # of the time, for which two of our reads may be on the server together
ROUND_TRIP_SECONDS_MIN = 0.0005  # a thread cannot time a shorter wait
LEAST_GAIN = 0.1  # reads go one at a time if the round trip is less than this share of a read's time
SAMPLES = 64
BUSY_SECONDS = 10


class ReadPacer:
    """Spaces out the batch reads to one server.

    It starts with one read at a time, and returns to that when the server is busy.
    """

    def __init__(self) -> None:
        self.width, self.spacing = 1, 0.0  # how many reads may be in flight, and the seconds between two of them
        self.diagnose_seconds: deque[float] = deque(maxlen=SAMPLES)
        self._read_seconds: deque[float] = deque(maxlen=SAMPLES)
        self._sent_at = self._busy_until = -math.inf
        self._line = threading.Lock()
        self._answers: list[threading.Event] = []  # of the latest reads, the oldest first

    @contextlib.contextmanager
    def paced(self) -> Iterator[None]:
        """Blocks the sending thread until its read may leave. The event loop's timers are too coarse for this."""
        answered = threading.Event()
        with self._line:
            while len(self._answers) >= self.width:
                self._answers.pop(0).wait()
            if self._answers:
                self._answers[-1].wait(self._sent_at + self.spacing - time.monotonic())
            self._answers.append(answered)
            self._sent_at = time.monotonic()
        try:
            yield
        finally:
            answered.set()

    def learn(self, response: Response, round_trip: float) -> None:
        """Sets the width and the spacing after the answer to a read."""
        if response.status == 200 and not response.new_connection:
            self._read_seconds.append(response.seconds)
        elif response.status in BUSY:
            self._busy_until = monotonic() + BUSY_SECONDS
        quickest = min(self._read_seconds, default=math.inf)
        if monotonic() < self._busy_until or round_trip < max(ROUND_TRIP_SECONDS_MIN, LEAST_GAIN * quickest):
            self.width = 1
            return
        self.spacing = max(self._least_spacing(round_trip), quickest / READS_IN_FLIGHT_MAX)
        self.width = max(2, math.ceil(quickest / self.spacing))

    def _least_spacing(self, round_trip: float) -> float:
        """Returns the least spacing at which the recent reads would have overlapped for `OVERLAP_SHARE` of the time.

        A read's time includes delays on the network and in this process. Diagnoses meet the same delays, so the
        slowest diagnose's is taken off the slowest read, and so on down. Only half is taken off, because a delay on
        the way to the server makes a read finish late there, just as more work would.
        """
        reads, diagnoses = sorted(self._read_seconds), sorted(self.diagnose_seconds) or [0]
        delays = [diagnoses[rank * len(diagnoses) // len(reads)] - diagnoses[0] for rank in range(len(reads))]
        works = sorted((read - round_trip - late / 2 for read, late in zip(reads, delays, strict=True)), reverse=True)
        # If the `count` longest reads exceed the spacing, they overlap the next by `total - count * spacing`.
        allowed = OVERLAP_SHARE * sum(works)
        return max((total - allowed) / count for count, total in enumerate(accumulate(works), 1))


IDLE_POLLS_PER_SECOND = 50
ANSWER_BYTES = 2**20
USUAL_RECORD_BYTES = 1024
FAILED_SCAN_PAUSE_SECONDS_MAX = 5


class ServerBudget:
    """Holds the limits that all the streams of one server share: on memory, reads, scan pages and idle polls."""

    def __init__(self) -> None:
        self.bytes_held = 0  # by the pages that feeds have fetched and not yet written
        self.remembered: dict[object, int] = {}  # how many of its earlier reads each feed remembers
        self.pacer = ReadPacer()
        self.round_trip = 0.0  # the quickest answer so far. What a request takes beyond it counts as the server's work
        self._next_idle_poll = self._next_scan_page = 0.0
        self._scanning = asyncio.Lock()

    def answered(self, response: Response) -> None:
        if response.status == 200:
            self.round_trip = min(self.round_trip or math.inf, response.seconds)

    async def scan_page(self, send: Callable[[], Awaitable[Response]]) -> Response:
        """Sends one page of a scan.

        A page holds the server's write lock, so the next page waits for as long as this one took.
        """
        async with self._scanning:
            if (wait := self._next_scan_page - monotonic()) > 0:
                await asyncio.sleep(wait)
            asked = monotonic()
            try:
                response = await send()
            except BaseException:  # The server may still be at work on the page.
                self._next_scan_page = monotonic() + min(monotonic() - asked, FAILED_SCAN_PAUSE_SECONDS_MAX)
                raise
            self._next_scan_page = response.answered_at + response.seconds - self.round_trip
            return response

    def reserve_idle_poll(self) -> float:
        """Reserves the next free time for an idle stream's poll, and returns the seconds until then."""
        now = monotonic()
        turn = max(now, self._next_idle_poll)
        self._next_idle_poll = turn + 1 / IDLE_POLLS_PER_SECOND
        return turn - now


class RequestSize:
    """Learns how much to ask for at once: within the server's work budget, and about `ANSWER_BYTES` of answer."""

    def __init__(self, most: int) -> None:
        self.work = self._most = most
        self.record_bytes = ANSWER_BYTES / 32  # This is a guess until the first record arrives.
        self._guessing = True

    def records(self, bytes_max: int = ANSWER_BYTES) -> int:
        """Returns how many records are expected to fit in that many bytes."""
        return max(1, int(bytes_max / self.record_bytes))

    def answered(self, records: int, size: int) -> None:
        """Raises the work limit a little after a success, and updates the estimate of a record's size."""
        self.work = min(self._most, self.work + self.work // 16 + 1)
        if records:
            self.record_bytes = max(size / records, self.record_bytes / 32)
            self._guessing = False
        elif self._guessing:  # Answers with no record lower the guess, or a mass expiry would go in tiny steps.
            self.record_bytes = max(USUAL_RECORD_BYTES, self.record_bytes * 0.85)

    def refused(self, asked: int) -> None:
        """Lowers the work limit to half of a request that was too much."""
        self.work = max(1, min(self.work, asked // 2))


T = TypeVar("T")

ROUTES = {
    "openapi": "/openapi.json",
    "identity": "/api/v1/identity",
    "diagnose": "/api/v2/memory/consumers/diagnose",
    "changes": "/api/v2/memory/changes",
    "activate": "/api/v2/memory/changes/activate",
    "audit": "/api/v2/memory/changes/audit",
    "commit": "/api/v2/memory/checkpoints",
    "recover": "/api/v2/memory/checkpoints/recover",
    "recovery": "/api/v2/memory/checkpoints/recoveries/read",
    "batch": "/api/v1/memory/records/batch",
    "query": "/api/v1/memory/query",
}
WRITER_ROUTES = {  # a server that lacks these can still be followed
    "command": "/api/v1/memory/commands",
    "review": "/api/v1/memory/reviews",
    "review_state": "/api/v1/memory/reviews/state",
}
PATHS = ROUTES | WRITER_ROUTES | {"workspaces": "/api/v1/company/memory/workspaces"}
HEADERS = {"Content-Type": "application/json", "Accept-Encoding": "gzip"}
REQUESTS_IN_FLIGHT = 8
ENVELOPE_DEPTH = 5  # all that lies deeper in an answer is inside a record, which is decoded by itself


class OverBudget(TooLarge):
    """The server answered a read with 400.

    It uses that status both for a bad request and for too much work. Our requests are valid, so we take it to mean too
    much work.
    """


class WriteRefused(ConsumerError):
    """The server has refused one write for good, and has changed nothing."""

    def __init__(self, message: str, status: int, code: str | None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Api:
    """Sends requests to one server with one key."""

    def __init__(
        self,
        network: Network,
        endpoint: Endpoint,
        key: Key,
        *,
        read_concurrency: int | None = None,
        seconds: float = 30,
    ) -> None:
        self.key, self.origin, self.now = key, endpoint.origin, network.runtime.now
        self.read_concurrency = read_concurrency  # With None, `ReadPacer` decides.
        self.budget = network.shared(("qilbeedb", endpoint.origin), ServerBudget)
        self.unavailable_at = -math.inf  # the last 503 that did not come from the server itself
        self._seconds, self.runtime = seconds, network.runtime
        # Diagnoses have their own connections. If one is still open after a read, the server has not restarted since.
        self._others = network.pool(endpoint, "feed", REQUESTS_IN_FLIGHT)
        self._pools: dict[str, Pool] = {
            "diagnose": network.pool(endpoint, "diagnose", REQUESTS_IN_FLIGHT),
            "batch": network.pool(endpoint, "batch", read_concurrency or 1),
            "query": network.pool(endpoint, "query", 1),
        }
        self._overlapping = network.pool(endpoint, "paced batch", READS_IN_FLIGHT_MAX)

    async def call(self, route: str, body: object, answer: type[T], query: str = "") -> tuple[T, Response]:
        """Sends a request, and returns its decoded answer with the raw response. With no body, the request is a GET."""
        headers = {"Authorization": f"Bearer {self.key.value}", **HEADERS}
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        request = Request(route, method, PATHS[route] + query, headers, content, self._seconds)
        response = await retry_while_busy(partial(self._send, request), self.runtime, self._seconds)
        if response.status != 200:
            raise self._failure(route, response)
        return self._decoded(route, response, answer), response

    async def _send(self, request: Request) -> Response:
        """Sends one attempt through the pool and the limits of its route, and records how long it took."""
        send = partial(self._pools.get(request.route, self._others).send, request)
        if request.route == "query":
            response = await self.budget.scan_page(send)
        elif request.route == "batch" and not self.read_concurrency:
            pool = self._overlapping if self.budget.pacer.width > 1 else self._pools["batch"]
            response = await pool.send(request._replace(pacing=self.budget.pacer.paced))
            self.budget.pacer.learn(response, self.budget.round_trip)
        else:
            response = await send()
        self.budget.answered(response)
        if request.route == "diagnose" and response.status == 200 and not response.new_connection:
            self.budget.pacer.diagnose_seconds.append(response.seconds)
        if response.status == 503 and error_code(response.body) != "retrieval_busy":
            self.unavailable_at = response.answered_at
        return response

    def _decoded(self, route: str, response: Response, shape: type[T]) -> T:
        try:
            return jsontext.decode(response.body, shape, ENVELOPE_DEPTH)
        except UNDECODABLE as error:
            misshapen = isinstance(error, msgspec.ValidationError) and is_json(response.body)
            if route == "identity" and (misshapen or "json" not in response.headers.get("content-type", "")):
                raise self._unsupported(route, "something else") from None
            if misshapen:
                raise violation(f"in the answer of {PATHS[route]}, {unquoted(error)}") from None
            raise Retryable(f"{self._where(route)} answered with something that is not whole JSON.") from None

    def _failure(self, route: str, response: Response) -> ConsumerError:
        """Returns the error that an unsuccessful answer stands for. Its class decides what the engine does next."""
        status, code = response.status, error_code(response.body)
        said = f"{self._where(route)} answered {status}{f' {code}' if code else ''}"
        if status in (401, 403):
            lack = "does not know this key" if status == 401 else "refuses this key a capability, or this scope"
            return Blocked(Reason.UNAUTHORIZED, f"{said}: the server {lack}.")
        if route in WRITER_ROUTES and (
            status == 413 or (status in (400, 404, 409) and code not in (None, "not_found"))
        ):
            return WriteRefused(f"{said}.", status, code)
        # A round trip of 0 means that this server has never answered a request successfully.
        wrong_url = status in (404, 405) and route == "identity" and not self.budget.round_trip
        if status in (400, 404, 405, 409) and not (response.is_json_object or wrong_url):
            return Retryable(
                f"{said}, and not in JSON, as a proxy may while the server restarts. If it lasts, check url."
            )
        if status in (404, 405) or status < 400 or (status == 400 and route == "identity"):
            return self._unsupported(route, str(status))
        if code == "storage_inconsistency":
            return Retryable(f"{said}.", halt_as=Reason.STORAGE_INCONSISTENCY, patience=1)
        if code == "journal_history_conflict":
            return Diverged(f"{said}, for a position that its diagnose accepted.", halt_as=Reason.PROTOCOL_VIOLATION)
        if code in ("revision_conflict", "checkpoint_regression"):
            return Refetch(f"{said}: the checkpoint was moved by someone else.")
        if status in (400, 409):
            return OverBudget(f"{said}.") if status == 400 and route in ("batch", "query") else violation(said)
        return Retryable(f"{said}.", retry_after=response.retry_after(self.now()))

    def _unsupported(self, route: str, got: str) -> Blocked:
        return Blocked(
            Reason.UNSUPPORTED_SERVER,
            f"We expected QilbeeDB's answer from {self._where(route)}, and got {got}. "
            "It is not QilbeeDB, or is too old to have that route.",
        )

    def _where(self, route: str) -> str:
        return self.origin + PATHS[route]


def is_json(body: bytes) -> bool:
    try:
        jsontext.decode(body, msgspec.Raw)
    except UNDECODABLE:
        return False
    return True


def error_code(body: bytes) -> str | None:
    """Returns the code of an error answer, or None if it has none that is safe to print."""
    try:
        code = msgspec.json.decode(body, type=wire.ErrorAnswer).error.code
    except UNDECODABLE:
        return None
    return code if code.isidentifier() and len(code) <= 40 else None
