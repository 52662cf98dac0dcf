"""Defines requests, responses and the pools of connections that carry them, independently of any HTTP library.

`http` sends the requests with httpx, and `listener` serves our own ports.
"""

import asyncio
import contextlib
import hashlib
import ipaddress
import itertools
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, cast
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import msgspec

from consumer.base.files import read_text
from consumer.base.logs import log
from consumer.base.runtime import Executor, Runtime, delay, monotonic
from consumer.errors import Retryable

PEM_BYTES_MAX = 8 * 2**20


class TlsFiles(NamedTuple):
    ca_file: Path | None = None
    client_cert_file: Path | None = None
    client_key_file: Path | None = None
    digest: str = ""  # of their contents, so that a renewed file gets new connections

    @classmethod
    def read(cls, *paths: Path | None) -> "TlsFiles":
        """Reads the files, given in the order of the fields, and notes a digest of their contents."""
        named = dict(zip(cls._fields, paths, strict=False))
        texts = [read_text(path, f"PEM {setting}", PEM_BYTES_MAX) for setting, path in named.items() if path]
        return cls(**named, digest=hashlib.sha256(repr(texts).encode()).hexdigest())


T = TypeVar("T")
REQUEST_SECONDS = 30.0
OVERDUE_SECONDS = 7  # with a poll and a check each second, a server that hangs is then noticed within 10 s


def host_and_port(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", address.strip(), re.ASCII)
    if not found or int(found[3]) > 65535:
        raise ValueError('must be a host and a port, such as "127.0.0.1:9464"')
    return found[1] or found[2], int(found[3])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Endpoint(NamedTuple):
    url: str
    tls: TlsFiles = TlsFiles()
    proxy: str | None = None
    headers: tuple[tuple[str, str], ...] = ()  # added to every request

    def __repr__(self) -> str:
        return f"Endpoint({self.origin})"

    @property
    def origin(self) -> str:
        """Returns the scheme, host and port. Only these may be shown, since the rest of a URL can hold a secret."""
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
    pacing: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """The sending thread enters this just before the body leaves, and exits it when the answer begins. It may block."""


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
        """Says whether the body is a JSON object.

        An error with any other body comes from a proxy, and says nothing about the server behind it.
        """
        try:
            msgspec.json.decode(self.body, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return False
        return True

    def retry_after(self, now: float) -> float:
        """Returns the seconds that the Retry-After header asks us to wait, or 0."""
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
        """Returns the next bytes of a streamed body, or an empty string at its end."""

    def abort(self) -> None:
        """Interrupts a call that is blocking another thread."""

    def close(self) -> None: ...


Observer = Callable[[str, str, float, str | None], None]
"""Receives each request's server, route and seconds and, if it failed, its status or "transport"."""


class Network:
    """Holds the connection pools of one worker or command, and the other objects that its streams share."""

    def __init__(self, runtime: Runtime, connect: Callable[[Endpoint], Connection]) -> None:
        self.runtime = runtime
        self.connect = connect
        self.observe: Observer = lambda server, route, seconds, failure: None
        self.slowest_answer_seconds = 0.0  # of the requests that succeeded
        self.in_flight: dict[object, tuple[str, float]] = {}  # each request's server, and when its answer is overdue
        self._shared: dict[object, Any] = {}
        self._pools: WeakValueDictionary[object, Pool] = WeakValueDictionary()  # a reload may leave one unused

    def silent_servers(self) -> set[str]:
        """Returns the servers that have left a request unanswered for so long that they may be hanging."""
        return {server for server, due in self.in_flight.copy().values() if monotonic() > due}

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """Returns the object that all streams share under this key, and calls `make` if there is none yet."""
        if key not in self._shared:
            self._shared[key] = make()
        return cast(T, self._shared[key])

    def pool(self, endpoint: Endpoint, purpose: str, width: int) -> "Pool":
        """Returns the pool for this endpoint and purpose.

        It sends requests in the order given, at most `width` at a time.
        """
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
        """Opens a separate connection for the length of the block.

        Yields a function that sends a request on it, and the chunks of the streamed answer.
        """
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
        """Runs the request in the pool's executor, and records its duration and outcome."""
        asked, clock = monotonic(), asyncio.get_running_loop().time

        def watched() -> Response:
            self._network.in_flight[job] = self._origin, clock() + min(OVERDUE_SECONDS, request.seconds / 2)
            try:
                return job()
            finally:
                del self._network.in_flight[job]

        try:
            response = await self._executor.submit(watched)
        except Retryable:
            self._note(request, monotonic() - asked, None)
            raise
        if response.status < 300:
            self._network.slowest_answer_seconds = max(self._network.slowest_answer_seconds, response.seconds)
        self._note(request, response.answered_at - asked, response.status)
        return response

    def _note(self, request: Request, seconds: float, status: int | None) -> None:
        """Counts and logs a request. It names the route and not the target, which may hold a secret."""
        server, route = self._origin, request.route
        self._network.observe(
            server, route, seconds, "transport" if status is None else None if status < 300 else str(status)
        )
        said = f"{request.method} {route} at {server}: {status or 'no answer'} in {seconds * 1000:.0f} ms"
        log(logging.DEBUG, "request", said, server=server, route=route, status=status, seconds=round(seconds, 4))


BUSY = (429, 503)
PATIENCE_SECONDS = 3
FIRST_SECONDS, LONGEST_SECONDS = 0.01, 0.5


async def retry_while_busy(send: Callable[[], Awaitable[Response]], runtime: Runtime, seconds_max: float) -> Response:
    """Returns the first answer that is not busy, or the last busy one, so that an outage still shows.

    It tries for `PATIENCE_SECONDS`, and at least twice unless that would mean waiting past `seconds_max`.
    """
    started, tries = monotonic(), itertools.count(1)
    while (response := await send()).status in BUSY:
        failures, spent = next(tries), monotonic() - started
        wait = delay(failures, runtime.random, response.retry_after(runtime.now()), FIRST_SECONDS, LONGEST_SECONDS)
        if spent + wait > (seconds_max if failures == 1 else PATIENCE_SECONDS):
            break
        await asyncio.sleep(wait)
    return response
