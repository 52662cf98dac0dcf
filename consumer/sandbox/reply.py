"""What goes into a stand-in and what comes out, with or without a socket."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec


@dataclass(slots=True)
class Request:
    method: str
    path: str
    query: str
    headers: Mapping[str, str]
    body: bytes
    held: ExitStack  # unwound once the answer has been waited for, just before it is sent


class Stream(Protocol):
    """A body that is still being produced."""

    def pull(self) -> bytes | None:
        """The next bytes: empty if there are none yet, None after the end. Never blocks."""

    def wait(self) -> None:
        """Block briefly, returning early when there may be something to pull."""

    def close(self) -> None:
        """Hang up. Safe to repeat, and to call from another thread."""


@dataclass(slots=True)
class Reply:
    """An answer. Server acts out the last four fields; a caller with no socket reads them."""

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
