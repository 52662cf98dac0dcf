"""What a cursor sends, and what it needs of whatever it sends to."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from consumer.errors import Retryable
from consumer.store.cursors import Point
from consumer.store.log import Entry

RECORDS, RECONCILED = "records.changed", "stream.reconciled"
POSITION_LIMIT = 2**53 - 2**40  # of a sequence that a target names, which leaves us room above it

Route = tuple[str, str]  # a stream and a target


class Changes(NamedTuple):
    """A stretch of the log. `texts` has the JSON of each put among the `entries`, in order."""

    entries: Sequence[Entry]
    texts: Sequence[str]


class Message(NamedTuple):
    """Records or a `stream.reconciled` notice. It follows `previous`, or starts a full epoch if that is None."""

    stream: str
    previous: int | None
    sequence: int
    end: Point
    changes: Changes | None
    notice: Mapping[str, Any] = {}


class Alert(NamedTuple):
    """A `stream.halted` or `stream.resumed` notice. It has no sequence, and goes ahead of any records."""

    stream: str
    type: str
    entry_id: int
    at_millis: int
    detail: Mapping[str, Any]


class Refused(Retryable):
    """The target will not take this message as it is. A smaller one may do."""

    def __init__(self, message: str, answer: str) -> None:
        super().__init__(message)
        self.answer = answer  # may echo a record, so it is never logged


class OutOfStep(Retryable):
    """The last message that the target has stored is not the one that ours follows."""

    def __init__(self, message: str, sequence: int) -> None:
        super().__init__(message)
        self.sequence = sequence


def accepts(stored: int, message: Message) -> bool:
    """Whether a target that last stored this sequence must apply the message."""
    return stored < message.sequence and message.previous in (None, stored)


class Target(Protocol):
    kind: str  # webhook or sink
    name: str
    from_now: bool  # a new cursor starts at the log's end
    bytes_max: int  # of the entries in a message
    timeout_seconds: float
    retry_seconds_max: float
    slots: asyncio.Semaphore  # shared by its streams

    def takes(self, message_type: str) -> bool: ...

    async def send(self, message: Message | Alert) -> None:
        """Returns once the target has stored it, or raises `Retryable`."""
