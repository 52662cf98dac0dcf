"""Shares connections and threads between the streams of one server. The transport is passed in."""

import contextlib
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import msgspec

from consumer.base.logs import log
from consumer.base.runtime import Executor, Runtime, monotonic
from consumer.errors import Retryable
from consumer.net.tls import TlsFiles

T = TypeVar("T")
REQUEST_SECONDS = 30.0


def host_and_port(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", address.strip(), re.ASCII)
    if not found or int(found[3]) > 65535:
        raise ValueError('must be a host and a port, such as "127.0.0.1:9464"')
    return found[1] or found[2], int(found[3])


class Endpoint(NamedTuple):
    url: str
    tls: TlsFiles = TlsFiles()
    proxy: str | None = None
    headers: tuple[tuple[str, str], ...] = ()  # added to every request

    def __repr__(self) -> str:
        return f"Endpoint({self.origin})"

    @property
    def origin(self) -> str:
        """The only part of the URL that may be shown: the rest can hold a secret."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


class Request(NamedTuple):
    route: str  # a label for metrics, from a fixed set
    method: str
    target: str
    headers: Mapping[str, str]
    body: bytes | None = None
    seconds: float = REQUEST_SECONDS  # the deadline; for a streamed body, the longest silence
    streamed: bool = False


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]  # with lower-case names
    body: bytes
    reopened_at: float  # when its connection last had to be made anew, on the monotonic clock
    answered_at: float
    seconds: float  # from sending the request until its answer began: the round trip and the server's work
    new_connection: bool = False  # then `seconds` may include a proxy's own connecting

    @property
    def is_json_object(self) -> bool:
        """An error with any other body is a proxy's, and says nothing about the server behind it."""
        try:
            msgspec.json.decode(self.body, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return False
        return True

    def retry_after(self, now: float) -> float:
        value = self.headers.get("retry-after", "").strip()
        if value.isascii() and value.isdigit():
            return float(value)
        with contextlib.suppress(ValueError, OverflowError):
            if date := parsedate_tz(value):
                return max(0, mktime_tz(date) - now)
        return 0


class Connection(Protocol):
    """One connection, which reopens when it must. Its calls block, and raise only `Retryable`."""

    def send(self, request: Request) -> Response: ...

    def receive(self) -> bytes:
        """The next bytes of a streamed body, or none at its end."""

    def abort(self) -> None:
        """Ends a call that another thread is in."""

    def close(self) -> None: ...


class Timeout(NamedTuple):
    at: float  # on the monotonic clock
    seconds: float
    message: str


Observer = Callable[[str, str, float, str | None], None]
"""Told of each request: server, route, seconds, and the status or "transport" if it failed."""


class Network:
    def __init__(self, runtime: Runtime, connect: Callable[[Endpoint], Connection]) -> None:
        self.runtime = runtime
        self.connect = connect
        self.observe: Observer = lambda server, route, seconds, failure: None
        self.slowest_answer_seconds = 0.0  # of the requests that succeeded
        self.timeouts: dict[str, Timeout] = {}  # the last one of each server
        self._shared: dict[object, Any] = {}
        self._pools: WeakValueDictionary[object, Pool] = WeakValueDictionary()  # a reload may leave one unused

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """One object for all the streams that ask with this key."""
        if key not in self._shared:
            self._shared[key] = make()
        made: T = self._shared[key]
        return made

    def pool(self, endpoint: Endpoint, purpose: str, width: int) -> "Pool":
        """At most `width` requests for this purpose are in flight to the server, in order of asking."""
        executor = self.runtime.executor(f"{endpoint.origin} {purpose} {width}", width)
        return self._pools.setdefault((endpoint, purpose, width), Pool(self, endpoint, executor))


class Pool:
    """Connections to one endpoint, kept open between requests."""

    def __init__(self, network: Network, endpoint: Endpoint, executor: Executor) -> None:
        self._network, self._endpoint, self._executor = network, endpoint, executor
        self._origin = endpoint.origin
        self._idle: list[Connection] = []

    async def send(self, request: Request) -> Response:
        def job() -> Response:
            connection = self._take_connection()
            try:
                return connection.send(request)
            finally:
                self._idle.append(connection)

        return await self._observed(request, job)

    @contextlib.asynccontextmanager
    async def streaming(self) -> AsyncIterator[tuple[Callable[[Request], Awaitable[Response]], AsyncIterator[bytes]]]:
        """A connection of its own, which closes on leaving: how to send on it, and the streamed body."""
        connection = self._network.connect(self._endpoint)

        async def send(request: Request) -> Response:
            return await self._observed(request, lambda: connection.send(request))

        async def chunks() -> AsyncIterator[bytes]:
            while chunk := await self._executor.submit(connection.receive):
                yield chunk

        try:
            yield send, chunks()
        finally:
            connection.abort()
            self._executor.submit(connection.close)

    def _take_connection(self) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            return self._network.connect(self._endpoint)

    async def _observed(self, request: Request, job: Callable[[], Response]) -> Response:
        asked = monotonic()
        try:
            response = await self._executor.submit(job)
        except Retryable as error:
            if monotonic() - asked >= request.seconds:
                self._network.timeouts[self._origin] = Timeout(monotonic(), request.seconds, error.message)
            self._note(request, monotonic() - asked, None)
            raise
        if response.status < 300:
            self._network.slowest_answer_seconds = max(self._network.slowest_answer_seconds, response.seconds)
        self._note(request, response.answered_at - asked, response.status)
        return response

    def _note(self, request: Request, seconds: float, status: int | None) -> None:
        """By its route, since a target may hold a secret."""
        server, route = self._origin, request.route
        self._network.observe(
            server, route, seconds, "transport" if status is None else None if status < 300 else str(status)
        )
        said = f"{request.method} {route} at {server}: {status or 'no answer'} in {seconds * 1000:.0f} ms"
        log(logging.DEBUG, "request", said, server=server, route=route, status=status, seconds=round(seconds, 4))
