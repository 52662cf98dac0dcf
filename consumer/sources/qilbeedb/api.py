"""Sends one request to QilbeeDB, and maps each failure to a class of `consumer.errors`."""

import math
from functools import partial
from typing import TypeVar

import msgspec

from consumer.base import jsontext
from consumer.base.privacy import unquoted
from consumer.base.secrets import Key
from consumer.errors import Blocked, ConsumerError, Diverged, Refetch, Retryable, TooLarge
from consumer.net.busy import retry_while_busy
from consumer.net.network import Endpoint, Network, Pool, Request, Response
from consumer.reasons import Reason
from consumer.sources import UNDECODABLE
from consumer.sources.qilbeedb import wire
from consumer.sources.qilbeedb.budget import ServerBudget
from consumer.sources.qilbeedb.checks import violation
from consumer.sources.qilbeedb.pacer import READS_IN_FLIGHT_MAX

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
    """A 400 on a read. The server has one code for a bad request and for too much work, and ours are valid."""


class Refused(ConsumerError):
    """The server's last word on one write, which has changed nothing."""

    def __init__(self, message: str, status: int, code: str | None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Api:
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
        self.read_concurrency = read_concurrency  # None: paced
        self.budget = network.shared(("qilbeedb", endpoint.origin), ServerBudget)
        self.unavailable_at = -math.inf  # the last 503 that did not come from the server itself
        self._seconds, self.runtime = seconds, network.runtime
        # Diagnoses keep connections of their own: one that outlives a read shows that no restart followed it.
        self._others = network.pool(endpoint, "feed", REQUESTS_IN_FLIGHT)
        self._pools: dict[str, Pool] = {
            "diagnose": network.pool(endpoint, "diagnose", REQUESTS_IN_FLIGHT),
            "batch": network.pool(endpoint, "batch", read_concurrency or 1),
            "query": network.pool(endpoint, "query", 1),
        }
        self._paced = network.pool(endpoint, "paced batch", READS_IN_FLIGHT_MAX)

    async def call(self, route: str, body: object, answer: type[T], query: str = "") -> tuple[T, Response]:
        """With no body, the request is a GET."""
        headers = {"Authorization": f"Bearer {self.key.value}", **HEADERS}
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        request = Request(route, method, PATHS[route] + query, headers, content, self._seconds)
        response = await retry_while_busy(partial(self._send, request), self.runtime, self._seconds)
        if response.status != 200:
            raise self._failure(route, response)
        return self._decoded(route, response, answer), response

    async def _send(self, request: Request) -> Response:
        send = partial(self._pools.get(request.route, self._others).send, request)
        if request.route == "query":
            response = await self.budget.scan_page(send)
        elif request.route == "batch" and not self.read_concurrency:
            response = await self.budget.pacer.send(send, partial(self._paced.send, request))
        else:
            response = await send()
        self.budget.answered(response)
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
        status, code = response.status, error_code(response.body)
        said = f"{self._where(route)} answered {status}{f' {code}' if code else ''}"
        if status in (401, 403):
            lack = "does not know this key" if status == 401 else "refuses this key a capability, or this scope"
            return Blocked(Reason.UNAUTHORIZED, f"{said}: the server {lack}.")
        if route in WRITER_ROUTES and (
            status == 413 or (status in (400, 404, 409) and code not in (None, "not_found"))
        ):
            return Refused(f"{said}.", status, code)
        wrong_url = status in (404, 405) and route == "identity" and not self.budget.round_trip  # it has never answered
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
    try:
        code = msgspec.json.decode(body, type=wire.ErrorAnswer).error.code
    except UNDECODABLE:
        return None
    return code if code.isidentifier() and len(code) <= 40 else None
