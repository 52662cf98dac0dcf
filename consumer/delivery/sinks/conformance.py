"""The rules that the worker relies on, as a check that users run on their own sink."""

import secrets
import time
from collections.abc import Callable, Sequence

from consumer.delivery.importing import require_sink
from consumer.delivery.sinks import Put, Sink, SinkBatch
from consumer.model import Removal, same_content

FIRST = 2**52 + 1  # real positions and epochs need 64 bits
EPOCH = 2**42 + 1


class Trial:
    def __init__(self, sink: Sink, stream: str) -> None:
        self.sink, self.stream, self.position = sink, stream, 0

    def write(self, epoch: int, puts: Sequence[Put] = (), removals: Sequence[str] = ()) -> None:
        previous, self.position = self.position, max(FIRST, self.position + 7)
        gone = [Removal(record_id, "deleted") for record_id in removals]
        self.sink.write(SinkBatch(self.stream, previous, self.position, epoch, puts, gone))
        require(self.sink.position(self.stream) == self.position, "position() returns that of the last write")

    def holds(self, rule: str, *puts: Put) -> None:
        require(self.sink.position(self.stream) == self.position, rule)
        if contents := getattr(self.sink, "contents", None):
            held = {it.record_id: it for it in contents(self.stream)}
            require(held.keys() == {it.record_id for it in puts}, rule)
            for put in puts:
                require(same_content(held[put.record_id].json, put.json), rule)
                require(held[put.record_id].expires_at_millis == put.expires_at_millis, "a put keeps its expiry")

    def refuses(self, previous: int, put: Put) -> None:
        try:
            self.sink.write(SinkBatch(self.stream, previous, self.position + 1, EPOCH, [put]))
        except Exception:
            return
        require(False, "write() raises unless the sink holds batch.previous")


def check(sink: Sink, record: Callable[[str, str, int | None], str]) -> None:
    """`record` gives the JSON for an id, a text and an expiry."""

    def put(number: int, text: str = "tea", expiry: int | None = None) -> Put:
        record_id = f"00000000-0000-4000-8000-{number:012}"
        return Put(record_id, record(record_id, text, expiry), expiry)

    require_sink(sink, type(sink).__name__)
    name = f"check-{secrets.token_hex(4)}"
    ours, other = Trial(sink, name), Trial(sink, f"{name}-2")
    require(not sink.position(name), "position() is 0 for a stream that was never written")
    sink.sweep(name, EPOCH)
    kept, changed, doomed, stale = put(1, "é 茶 \0"), put(2, expiry=int(time.time() + 3600) * 1000), put(3), put(4)
    ours.write(EPOCH, [kept, changed, doomed, stale])
    require(not sink.position(other.stream), "each stream has a position of its own")
    other.write(EPOCH, [doomed, stale])
    ours.holds("write() stores each put", kept, changed, doomed, stale)
    ours.write(EPOCH, [changed := put(2, "coffee")], [doomed.record_id, put(9).record_id])
    ours.holds("write() replaces and removes records", kept, changed, stale)
    for previous in (0, FIRST, ours.position + 1):
        ours.refuses(previous, put(2, "from a worker that has lost its turn"))
    ours.holds("a write that fails changes nothing", kept, changed, stale)
    ours.write(EPOCH + 1, [kept])
    ours.write(EPOCH + 2, [changed])
    sink.sweep(name, EPOCH + 1)
    ours.holds("sweep() removes the records of earlier epochs, and nothing else", kept, changed)
    ours.write(EPOCH + 2)
    other.holds("one stream's writes and sweeps leave another alone", doomed, stale)
    for trial in (ours, other):
        sink.sweep(trial.stream, EPOCH + 3)
        trial.holds("sweep() can empty a stream, and keeps its position")


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(f"The sink breaks this rule: {rule}.")
