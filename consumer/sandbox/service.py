"""Defines what every stand-in shares: requests and replies, injected faults, and seeded identifiers."""

import threading
import time
from abc import ABC, abstractmethod
from base64 import urlsafe_b64encode
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, ClassVar, Literal, Protocol

import msgspec

# Requests and replies.


@dataclass(slots=True)
class Request:
    method: str
    path: str
    query: str
    headers: Mapping[str, str]
    body: bytes
    held: ExitStack  # holds the request's read slot, and is closed after the reply's delay


class Stream(Protocol):
    """A response body that is still being produced."""

    def pull(self) -> bytes | None:
        """Returns the next bytes without blocking: b"" if there are none yet, and None after the end."""

    def wait(self) -> None:
        """Blocks briefly, and returns early when there may be something to pull."""

    def close(self) -> None:
        """Ends the stream. It is safe to call again, and from another thread."""


@dataclass(slots=True)
class Reply:
    """A stand-in's answer to one request.

    The last four fields describe network faults. `Server` performs them, and a caller with no socket can read them.
    """

    status: int
    headers: dict[str, str]
    body: bytes
    stream: Stream | None = None
    injected: bool = False  # made up or altered by a fault
    dropped: bool = False  # the connection closed with no answer, and the status is 0
    truncated: bool = False  # the connection closes before the body is whole
    delay: float = 0.0  # seconds before the first byte
    drip: float = 0.0  # seconds between the bytes of the body

    def json(self) -> Any:
        return msgspec.json.decode(self.body)


class Refusal(Exception):
    """An error answer. The methods that write without HTTP raise it too."""

    def __init__(self, status: int, code: str, message: str, **details: str) -> None:
        super().__init__(f"{status} {code}: {message}")
        self.status = status
        self.error = {"code": code, "message": message, **details}
        self.headers: dict[str, str] = {}


# Faults that a test queues for the requests to come.


@dataclass(kw_only=True)
class Fault:
    """Describes how to disturb the requests to a route."""

    route_suffix: str  # the end of the path, without its query; "" matches every request
    status: int | None = None  # status, code and body each replace the answer
    code: str | None = None
    body: bytes | str | None = None
    handled: bool = False  # the request takes effect although its answer is replaced
    headers: Mapping[str, str] = field(default_factory=dict)
    drop: Literal["before", "after"] | None = None  # hang up before or after the request takes effect
    truncate: int | None = None  # hang up after this many bytes of the body; True means half
    drip: float = 0.0  # seconds between the bytes of the body
    delay: float = 0.0  # seconds before the first byte
    rewrite: Callable[[Any], Any] | None = None  # edits a successful JSON answer, in place or by returning
    before: Callable[[], object] | None = None
    after: Callable[[], object] | None = None
    times: int | None = 1  # None means until cleared
    skip: int = 0  # how many matching requests pass before it first fires
    fired: int = 0

    @property
    def replaces_answer(self) -> bool:
        return not (self.status is None and self.code is None and self.body is None)

    def apply_to(self, answer: Reply) -> Reply:
        """Returns the reply that the client gets in place of `answer`."""
        if self.drop:
            if answer.stream:
                answer.stream.close()
            return Reply(0, {}, b"", injected=True, dropped=True, delay=self.delay)
        headers = answer.headers | {name.lower(): value for name, value in self.headers.items()}
        reply = replace(answer, headers=headers, injected=True, delay=self.delay, drip=self.drip)
        if self.body is not None:
            reply.body = self.body.encode() if isinstance(self.body, str) else self.body
        if self.rewrite and reply.status == 200 and not reply.stream:
            document = reply.json()
            rewritten = self.rewrite(document)
            reply.body = msgspec.json.encode(document if rewritten is None else rewritten)
        if self.truncate is not None:
            reply.truncated = True
            if reply.stream:
                reply.stream = TruncatedStream(reply.stream, self.truncate)
            else:
                kept = len(reply.body) // 2 if self.truncate is True else self.truncate
                headers["content-length"] = str(len(reply.body))
                reply.body = reply.body[: min(kept, len(reply.body) - 1)]
        return reply


class TruncatedStream:
    """Ends a stream after a number of bytes, even in the middle of a frame."""

    def __init__(self, stream: Stream, size: int) -> None:
        self._stream = stream
        self._left = size

    def wait(self) -> None:
        self._stream.wait()

    def close(self) -> None:
        self._stream.close()

    def pull(self) -> bytes | None:
        chunk = self._stream.pull() if self._left > 0 else None
        if chunk is None:
            self.close()
            return None
        chunk = chunk[: self._left]
        self._left -= len(chunk)
        return chunk


class Faults:
    """A queue of faults. At most one fires for a request: the oldest that matches and has nothing left to skip."""

    def __init__(self) -> None:
        self.pending: list[Fault] = []
        self._lock = threading.Lock()

    def add(self, route_suffix: str = "", **effects: Any) -> Fault:
        """Queues a fault and returns it. `effects` are the fields of `Fault`."""
        fault = Fault(route_suffix=route_suffix, **effects)
        with self._lock:
            if fault.times != 0:
                self.pending.append(fault)
        return fault

    def clear(self) -> None:
        with self._lock:
            self.pending.clear()

    def take(self, path: str) -> Fault | None:
        """Returns the fault that fires for a request to this path, if there is one."""
        with self._lock:
            for index, fault in enumerate(self.pending):
                if not path.endswith(fault.route_suffix):
                    continue
                if fault.skip:
                    fault.skip -= 1
                    continue
                fault.fired += 1
                if fault.fired == fault.times:
                    del self.pending[index]
                return fault
        return None


# The base class of every stand-in.


class Service(ABC):
    """Does what every stand-in does around a request: it counts it, injects any fault, and tells the observer."""

    STATUSES: ClassVar[Mapping[str, int]] = {}  # by error code; the first code of a status is its default

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.lock = threading.RLock()
        self.faults = Faults()
        self.counts: Counter[str] = Counter()
        # The observer gets the real answer if the request was handled, and the injected answer if it was not.
        self.observer: Callable[[str, str, bytes, Reply], object] | None = None

    @abstractmethod
    def answer(self, request: Request) -> Reply:
        """Handles one request while the lock is held. Raises `Refusal` for an error answer."""

    @abstractmethod
    def error_reply(self, refusal: Refusal) -> Reply: ...

    def now_millis(self) -> int:
        # Rounded to microseconds first, or a clock at exactly 1.001 s would read as 1,000 ms.
        return round(self.clock() * 1_000_000) // 1000

    def route_of(self, path: str) -> str:
        """Returns the name under which `counts` records a path."""
        return path

    def count(self, route_suffix: str = "") -> int:
        """Returns how many requests have arrived for the routes that end with this suffix."""
        with self.lock:
            return sum(count for route, count in self.counts.items() if route.endswith(route_suffix))

    def handle(self, method: str, target: str, headers: Mapping[str, str], body: bytes = b"") -> Reply:
        """Answers a request with no socket and no sleep. Header names must be in lower case."""
        with ExitStack() as held:
            return self.handle_holding(held, method, target, headers, body)

    def handle_holding(
        self, held: ExitStack, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> Reply:
        """Answers as `handle` does, but keeps any read slot that the request takes until `held` is closed."""
        path, _, query = target.partition("?")
        request = Request(method, path, query, headers, body, held)
        with self.lock:
            self.counts[self.route_of(path)] += 1
        fault = self.faults.take(path)
        if fault is None:
            answer = reply = self._answer_or_refuse(request)
        else:
            answer, reply = self._answer_with_fault(request, fault)
        if self.observer:
            self.observer(method, target, body, answer)
        if fault and fault.after:
            fault.after()
        return reply

    def _answer_or_refuse(self, request: Request) -> Reply:
        try:
            with self.lock:
                return self.answer(request)
        except Refusal as refusal:
            return self.error_reply(refusal)

    def _answer_with_fault(self, request: Request, fault: Fault) -> tuple[Reply, Reply]:
        """Returns the reply that the observer sees, and the reply that the client gets."""
        if fault.before:
            fault.before()
        if fault.drop == "before" or (fault.replaces_answer and not fault.handled):
            reply = fault.apply_to(self._injected_error(fault))
            return reply, reply
        answer = self._answer_or_refuse(request)
        return answer, fault.apply_to(self._injected_error(fault) if fault.replaces_answer else answer)

    def _injected_error(self, fault: Fault) -> Reply:
        status = fault.status or (self.STATUSES.get(fault.code, 500) if fault.code else 200)
        codes = (code for code, known in self.STATUSES.items() if known == status)
        code = fault.code or next(codes, "internal_error")
        return self.error_reply(Refusal(status, code, "injected fault"))


# Identifiers and secrets. They come from a seeded generator, so that a run can be replayed.


UUID4_CLEAR = ~(0xF << 76 | 0x3 << 62)
UUID4_SET = 0x4 << 76 | 0x2 << 62


def new_uuid(random: Random) -> str:
    digits = "%032x" % (random.getrandbits(128) & UUID4_CLEAR | UUID4_SET)
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def new_hex(random: Random, digits: int = 32) -> str:
    return random.randbytes(digits // 2).hex()


def new_secret(random: Random) -> str:
    return base64url(random.randbytes(32))


def base64url(data: bytes) -> str:
    return urlsafe_b64encode(data).rstrip(b"=").decode()
