"""Defines a sink: a store that keeps a stream's records with its own position. docs/delivery.md has the rules."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from consumer.base import jsontext
from consumer.model import Removal


class Put(Struct, frozen=True, gc=False):
    """A record's JSON, unchanged. The expiry is its own or the earliest that it inherits."""

    record_id: str
    json: str
    expires_at_millis: int | None = None

    @property
    def data(self) -> dict[str, Any]:
        """Returns the JSON, parsed anew on each use."""
        parsed: dict[str, Any] = jsontext.parse(self.json)
        return parsed


class SinkBatch(Struct, frozen=True):
    """Takes a stream from the position `previous` to `position`. It names a record at most once, and may be empty."""

    stream: str
    previous: int
    position: int
    epoch: int
    puts: Sequence[Put] = ()
    removals: Sequence[Removal] = ()


class SinkStatus(Struct, frozen=True):
    """What is true of a stream's records in a sink, for as long as the sink holds `position`.

    `readable` is false whenever the records may be wrong or incomplete. Readers must then refuse to answer.
    """

    stream: str
    position: int
    state: str
    reason: str | None = None
    verified_at_millis: int | None = None
    readable: bool = False
    source: str = ""  # as in the stream's settings
    scope: Mapping[str, str | None] = {}  # as in `Status.scope`


class Eviction(Struct, frozen=True):
    """Redis has lost some of a stream's records, and kept its position."""

    message: str
    has_room: bool  # Whether enough memory is free to try a refill.


class Sink(Protocol):
    """A store that keeps a stream's records together with its position.

    All calls come from one thread. A sink may also have `contents(stream)`, `report(status)` and `close()`.
    """

    def position(self, stream: str) -> int:
        """Returns the position of the last batch that the store holds, or 0. Read it from the store each time."""

    def write(self, batch: SinkBatch) -> None:
        """Stores each put with the epoch, and then the position. Raises unless the store holds `batch.previous`."""

    def sweep(self, stream: str, epoch: int) -> None:
        """Removes the stream's records that were last put in an earlier epoch."""
