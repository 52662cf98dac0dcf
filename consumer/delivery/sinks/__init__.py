"""What a sink is: a store that keeps a stream's records together with its own position. docs/sinks.md has the rules."""

from collections.abc import Sequence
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
        """The JSON, parsed anew on each use."""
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
    """What is true of a stream's records in a sink, for as long as the sink holds `position`."""

    stream: str
    position: int
    state: str
    reason: str | None = None
    verified_at_millis: int | None = None


class Sink(Protocol):
    """All calls come from one thread. It may also have `contents(stream)`, `report(status)` and `close()`."""

    def position(self, stream: str) -> int:
        """That of the last batch which the store holds, or 0. Read it from the store each time."""

    def write(self, batch: SinkBatch) -> None:
        """Raises unless the store holds `batch.previous`. Stores each put with the epoch, and the position last."""

    def sweep(self, stream: str, epoch: int) -> None:
        """Removes the stream's records that were last put in an earlier epoch."""
