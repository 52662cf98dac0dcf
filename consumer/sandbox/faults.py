"""Faults that a test queues up for the requests to come."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from .reply import Reply, Stream


@dataclass(kw_only=True)
class Fault:
    route_suffix: str  # of the path without its query; "" matches every request
    status: int | None = None  # status, code and body each replace the answer
    code: str | None = None
    body: bytes | str | None = None
    handled: bool = False  # the request takes effect although its answer is replaced
    headers: Mapping[str, str] = field(default_factory=dict)
    drop: Literal["before", "after"] | None = None  # hang up before or after the request takes effect
    truncate: int | None = None  # hang up after this many bytes of the body; True means half
    drip: float = 0.0
    delay: float = 0.0
    rewrite: Callable[[Any], Any] | None = None  # edits a successful JSON answer, in place or by returning
    before: Callable[[], object] | None = None
    after: Callable[[], object] | None = None
    times: int | None = 1  # None means until cleared
    skip: int = 0
    fired: int = 0

    @property
    def replaces_answer(self) -> bool:
        return not (self.status is None and self.code is None and self.body is None)

    def spoil(self, answer: Reply) -> Reply:
        """What the client gets in place of `answer`."""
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
                reply.stream = CutStream(reply.stream, self.truncate)
            else:
                kept = len(reply.body) // 2 if self.truncate is True else self.truncate
                headers["content-length"] = str(len(reply.body))
                reply.body = reply.body[: min(kept, len(reply.body) - 1)]
        return reply


class CutStream:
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
    """At most one fault fires for a request: the oldest that matches and has nothing left to skip."""

    def __init__(self) -> None:
        self.pending: list[Fault] = []
        self._lock = threading.Lock()

    def add(self, route_suffix: str = "", **effects: Any) -> Fault:
        """Queue a fault; `effects` are the fields of Fault."""
        fault = Fault(route_suffix=route_suffix, **effects)
        with self._lock:
            if fault.times != 0:
                self.pending.append(fault)
        return fault

    def clear(self) -> None:
        with self._lock:
            self.pending.clear()

    def take(self, path: str) -> Fault | None:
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
