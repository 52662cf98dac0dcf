"""Tries a handler against a real mirror, or a sink against its rules, with no server and no worker."""

import contextlib
import secrets
import tempfile
import time
from collections.abc import Sequence
from typing import Any, Self

from consumer.delivery.handler import Apply, call, checked, require_sink
from consumer.delivery.sinks import Put, Sink, SinkBatch
from consumer.model import Batch, BatchReason, Change, Record, Removal, RemovalReason, same_content
from consumer.sources.qilbeedb.wire import parse
from consumer.store import open_database, streams
from consumer.store.records import Records

FIRST_POSITION = 2**52 + 1  # Real positions and epochs need 64 bits, so these do too.
EPOCH = 2**42 + 1


class SinkStream:
    """One stream that `check_sink` writes to the sink, with the position that the sink should hold for it."""

    def __init__(self, sink: Sink, stream: str) -> None:
        self.sink, self.stream, self.position = sink, stream, 0

    def write(self, epoch: int, puts: Sequence[Put] = (), removals: Sequence[str] = ()) -> None:
        previous, self.position = self.position, max(FIRST_POSITION, self.position + 7)
        gone = [Removal(record_id, "deleted") for record_id in removals]
        self.sink.write(SinkBatch(self.stream, previous, self.position, epoch, puts, gone))
        require(self.sink.position(self.stream) == self.position, "position() returns that of the last write")

    def require_contents(self, rule: str, *puts: Put) -> None:
        """Raises with the rule unless the sink holds our position and exactly these records."""
        require(self.sink.position(self.stream) == self.position, rule)
        if contents := getattr(self.sink, "contents", None):
            held = {it.record_id: it for it in contents(self.stream)}
            require(held.keys() == {it.record_id for it in puts}, rule)
            for put in puts:
                require(same_content(held[put.record_id].json, put.json), rule)
                require(held[put.record_id].expires_at_millis == put.expires_at_millis, "a put keeps its expiry")

    def require_refusal(self, previous: int, put: Put) -> None:
        """Raises unless the sink refuses a batch that follows the wrong position."""
        try:
            self.sink.write(SinkBatch(self.stream, previous, self.position + 1, EPOCH, [put]))
        except Exception:
            return
        require(False, "write() raises unless the sink holds batch.previous")


def check_sink(sink: Sink) -> None:
    """Checks a sink against the rules for sinks, and raises AssertionError with the first rule that it breaks.

    The records are checked only if the sink has `contents`. This writes two streams whose names start with "check-",
    and leaves their positions behind, so give it a store that is meant for tests.
    """

    def put(number: int, text: str = "tea", expiry: int | None = None) -> Put:
        record_id = f"00000000-0000-4000-8000-{number:012}"
        return Put(record_id, memory(record_id, text, valid_until_millis=expiry).json, expiry)

    require_sink(sink, type(sink).__name__)
    name = f"check-{secrets.token_hex(4)}"
    ours, other = SinkStream(sink, name), SinkStream(sink, f"{name}-2")
    require(not sink.position(name), "position() is 0 for a stream that was never written")
    sink.sweep(name, EPOCH)
    kept, changed, doomed, stale = put(1, "é 茶 \0"), put(2, expiry=int(time.time() + 3600) * 1000), put(3), put(4)
    ours.write(EPOCH, [kept, changed, doomed, stale])
    require(not sink.position(other.stream), "each stream has a position of its own")
    other.write(EPOCH, [doomed, stale])
    ours.require_contents("write() stores each put", kept, changed, doomed, stale)
    ours.write(EPOCH, [changed := put(2, "coffee")], [doomed.record_id, put(9).record_id])
    ours.require_contents("write() replaces and removes records", kept, changed, stale)
    for previous in (0, FIRST_POSITION, ours.position + 1):
        ours.require_refusal(previous, put(2, "from a worker that has lost its lock"))
    ours.require_contents("a write that fails changes nothing", kept, changed, stale)
    ours.write(EPOCH + 1, [kept])
    ours.write(EPOCH + 2, [changed])
    sink.sweep(name, EPOCH + 1)
    ours.require_contents("sweep() removes the records of earlier epochs, and nothing else", kept, changed)
    ours.write(EPOCH + 2)
    other.require_contents("one stream's writes and sweeps leave another alone", doomed, stale)
    for stream in (ours, other):
        sink.sweep(stream.stream, EPOCH + 3)
        stream.require_contents("sweep() can empty a stream, and keeps its position")


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(f"The sink breaks this rule: {rule}.")


def memory(record_id: str, text: str = "", *, revision: int = 1, tags: Sequence[str] = (), **payload: Any) -> Record:
    """Returns a QilbeeDB record. Other keywords replace members of its payload, such as `metadata`."""
    content = {"primary": text, "secondary": None, "context": None, "data": None, "embedding": None}
    usual = {"episode_type": "Observation", "event_time_millis": 0, "valid_until_millis": None, "metadata": {}}
    record = {"record_id": record_id, "revision": revision, "created_at_millis": 0, "modified_at_millis": 0}
    return parse(streams.as_json(record | {"payload": usual | {"content": content, "tags": tags} | payload}))


class HandlerFailed(Exception):
    """Carries a handler's error out of the transaction, which would reword a driver's error and drop its text."""


class Harness:
    """Runs a handler against a real mirror, under the same guards as in a worker.

    Each call is one transaction, and raises whatever the handler raises. The mirror is a temporary SQLite file, unless
    `url` names an empty destination.
    """

    def __init__(self, handler: Apply, *, stream: str = "test", url: str | None = None, schema: str | None = None):
        self._handler, self._stream = checked(handler, getattr(handler, "__name__", "")), stream
        self._events = self._position = 0
        with contextlib.ExitStack() as stack:
            url = url or f"{stack.enter_context(tempfile.TemporaryDirectory())}/mirror.db"
            self._database = stack.enter_context(contextlib.closing(open_database(url, "create", schema)))
            with self._database.write() as sql:
                streams.register(sql, {stream: "qilbeedb"})
                sql.run("UPDATE witness_streams SET loaded = 1, refusal = NULL WHERE name = ?", [stream])
                self._id = streams.every(sql, 0)[stream].id
            self._stack = stack.pop_all()

    def put(self, *records: Record, reason: BatchReason = "change") -> None:
        """Puts records. If the reason is "change", the batch also has an event for each record."""
        changes = [self._event("created" if r.revision == 1 else "updated", r.record_id, r.revision) for r in records]
        self.apply(Batch(self._stream, reason, 1, records, (), changes if reason == "change" else ()))

    def remove(self, *record_ids: str, reason: RemovalReason = "deleted") -> None:
        """Removes records. If the reason is "deleted", the batch also has an event for each record."""
        removals = [Removal(record_id, reason) for record_id in record_ids]
        changes = [self._event("deleted", record_id, 2) for record_id in record_ids if reason == "deleted"]
        self.apply(Batch(self._stream, "correction" if reason == "reconciled" else "change", 1, (), removals, changes))

    def apply(self, batch: Batch) -> None:
        """Applies a batch to the mirror and calls the handler. If the handler raises, both are rolled back."""
        try:
            with self._database.write() as sql:
                records = Records(sql, self._id)
                records.remove([put.record_id for put in batch.puts] + [gone.record_id for gone in batch.removals])
                records.add(batch.puts, self._position, {})
                self._position += len(batch.puts)
                try:
                    call(self._handler, sql, batch)
                except Exception as error:
                    raise HandlerFailed(error) from None
        except HandlerFailed as failed:
            raise failed.args[0] from failed.args[0].__cause__

    def rows(self, query: str, params: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        """Returns the rows of a query, which sees only what has been committed."""
        with self._database.read() as sql:
            return sql.rows(query, params)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _event(self, kind: str, record_id: str, revision: int) -> Change:
        self._events += 1
        return Change(f"event-{self._events}", kind, record_id, revision, 0)
