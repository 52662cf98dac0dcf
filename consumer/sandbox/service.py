"""What every stand-in does around a request: count it, inject a fault, tell the observer."""

import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import ClassVar

from .faults import Fault, Faults
from .reply import Refusal, Reply, Request


class Service(ABC):
    STATUSES: ClassVar[Mapping[str, int]] = {}  # by error code; the first code of a status is its default

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.lock = threading.RLock()
        self.faults = Faults()
        self.counts: Counter[str] = Counter()
        # Sees the true answer of each request that was handled, and the injected one otherwise.
        self.observer: Callable[[str, str, bytes, Reply], object] | None = None

    @abstractmethod
    def answer(self, request: Request) -> Reply:
        """Handle one request, under the lock. Raises Refusal for an error answer."""

    @abstractmethod
    def error_reply(self, refusal: Refusal) -> Reply: ...

    def now_millis(self) -> int:
        # Rounded to microseconds first, or a clock at exactly 1.001 s would read as 1,000 ms.
        return round(self.clock() * 1_000_000) // 1000

    def route_of(self, path: str) -> str:
        """The name that `counts` uses for a path."""
        return path

    def count(self, route_suffix: str = "") -> int:
        """How many requests have come for the routes that end like this."""
        with self.lock:
            return sum(count for route, count in self.counts.items() if route.endswith(route_suffix))

    def handle(self, method: str, target: str, headers: Mapping[str, str], body: bytes = b"") -> Reply:
        """Answer a request with no socket and no sleep. Header names are in lower case."""
        with ExitStack() as held:
            return self.handle_holding(held, method, target, headers, body)

    def handle_holding(
        self, held: ExitStack, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> Reply:
        """Like `handle`, but a read slot that the request takes stays taken until `held` unwinds."""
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
        """What the observer sees, and what the client gets."""
        if fault.before:
            fault.before()
        if fault.drop == "before" or (fault.replaces_answer and not fault.handled):
            reply = fault.spoil(self._made_up(fault))
            return reply, reply
        answer = self._answer_or_refuse(request)
        return answer, fault.spoil(self._made_up(fault) if fault.replaces_answer else answer)

    def _made_up(self, fault: Fault) -> Reply:
        status = fault.status or (self.STATUSES.get(fault.code, 500) if fault.code else 200)
        codes = (code for code, known in self.STATUSES.items() if known == status)
        code = fault.code or next(codes, "internal_error")
        return self.error_reply(Refusal(status, code, "injected fault"))
