"""Shares connections and threads between the streams of one server. The transport is passed in."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit

from consumer.errors import Trouble
from consumer.runtime import Lane, Runtime, monotonic

T = TypeVar("T")
REQUEST_SECONDS = 30.0


class Endpoint(NamedTuple):
    url: str
    ca_file: str | None = None
    proxy: str | None = None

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

    def retry_after(self, now: float) -> float:
        value = self.headers.get("retry-after", "").strip()
        if value.isascii() and value.isdigit():
            return float(value)
        with contextlib.suppress(ValueError, OverflowError):
            if date := parsedate_tz(value):
                return max(0, mktime_tz(date) - now)
        return 0


class Line(Protocol):
    """One connection, which reopens when it must. Its calls block, and raise only `Trouble`."""

    def send(self, request: Request) -> Response: ...

    def receive(self) -> bytes:
        """The next bytes of a streamed body, or none at its end."""

    def abort(self) -> None:
        """Ends a call that another thread is in."""

    def close(self) -> None: ...


Observer = Callable[[str, str, float, str | None], None]
"""Told of each request: server, route, seconds, and the status or "transport" if it failed."""


class Network:
    def __init__(self, runtime: Runtime, connect: Callable[[Endpoint], Line]) -> None:
        self.runtime = runtime
        self.connect = connect
        self.observe: Observer = lambda server, route, seconds, failure: None
        self._shared: dict[object, Any] = {}

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """One object for all the streams that ask with this key."""
        if key not in self._shared:
            self._shared[key] = make()
        made: T = self._shared[key]
        return made

    def channel(self, endpoint: Endpoint, purpose: str, width: int) -> "Channel":
        """At most `width` requests for this purpose are in flight to the server, in order of asking."""
        lane = self.runtime.lane(f"{endpoint.origin} {purpose} {width}", width)
        return self.shared((endpoint, purpose, width), lambda: Channel(self, endpoint, lane))


class Channel:
    def __init__(self, network: Network, endpoint: Endpoint, lane: Lane) -> None:
        self._network, self._endpoint, self._lane = network, endpoint, lane
        self._origin = endpoint.origin
        self._idle: list[Line] = []

    async def send(self, request: Request) -> Response:
        def job() -> Response:
            line = self._take_line()
            try:
                return line.send(request)
            finally:
                self._idle.append(line)

        return await self._observed(request, job)

    @contextlib.asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[tuple[Response, AsyncIterator[bytes]]]:
        """Sends on a connection of its own, which closes on leaving."""
        line = self._network.connect(self._endpoint)

        async def chunks() -> AsyncIterator[bytes]:
            while chunk := await self._lane.submit(line.receive):
                yield chunk

        try:
            yield await self._observed(request, lambda: line.send(request)), chunks()
        finally:
            line.abort()
            self._lane.submit(line.close)

    def _take_line(self) -> Line:
        try:
            return self._idle.pop()
        except IndexError:
            return self._network.connect(self._endpoint)

    async def _observed(self, request: Request, job: Callable[[], Response]) -> Response:
        asked = monotonic()
        try:
            response = await self._lane.submit(job)
        except Trouble:
            self._network.observe(self._origin, request.route, monotonic() - asked, "transport")
            raise
        failure = None if response.status < 300 else str(response.status)
        self._network.observe(self._origin, request.route, response.answered_at - asked, failure)
        return response
