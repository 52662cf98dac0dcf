"""Tries a handler against a real mirror, or a sink against its rules, with no server and no worker."""

import contextlib
import tempfile
from collections.abc import Sequence
from typing import Any, Self

from consumer.delivery.handler import call
from consumer.delivery.importing import Apply, checked
from consumer.delivery.sinks import Sink, conformance
from consumer.model import Batch, BatchReason, Change, Record, Removal, RemovalReason
from consumer.sources.qilbeedb.wire import parse
from consumer.store import open_database, streams
from consumer.store.records import Records


def memory(record_id: str, text: str = "", *, revision: int = 1, tags: Sequence[str] = (), **payload: Any) -> Record:
    """A QilbeeDB record. Other keywords replace members of its payload, such as `metadata`."""
    content = {"primary": text, "secondary": None, "context": None, "data": None, "embedding": None}
    usual = {"episode_type": "Observation", "event_time_millis": 0, "valid_until_millis": None, "metadata": {}}
    record = {"record_id": record_id, "revision": revision, "created_at_millis": 0, "modified_at_millis": 0}
    return parse(streams.as_json(record | {"payload": usual | {"content": content, "tags": tags} | payload}))


def check_sink(sink: Sink) -> None:
    """Raises AssertionError with the first rule that it breaks. Only a sink with `contents` has its records checked.

    It writes two streams whose names start with "check-", and leaves their positions behind: use a store for tests.
    """
    conformance.check(sink, lambda record_id, text, expiry: memory(record_id, text, valid_until_millis=expiry).json)


class HandlerFailed(Exception):
    """Carries a handler's error out of the transaction, which would reword a driver's error and drop its text."""


class Harness:
    """Each call is one transaction, under the worker's own guards. The handler's exceptions come through.

    The mirror is a temporary SQLite file, unless `url` names an empty destination.
    """

    def __init__(self, handler: Apply, *, stream: str = "test", url: str | None = None, schema: str | None = None):
        self._handler, self._stream = checked(handler, getattr(handler, "__name__", "")), stream
        self._events = self._position = 0
        with contextlib.ExitStack() as stack:
            url = url or f"{stack.enter_context(tempfile.TemporaryDirectory())}/mirror.db"
            self._database = stack.enter_context(contextlib.closing(open_database(url, "create", schema)))
            with self._database.write() as sql:
                streams.register(sql, {stream: "qilbeedb"})
                sql.run("UPDATE witness_streams SET loaded = 1 WHERE name = ?", [stream])
                self._id = streams.every(sql, 0)[stream].id
            self._stack = stack.pop_all()

    def put(self, *records: Record, reason: BatchReason = "change") -> None:
        """In a batch of changes, each record comes with its event."""
        changes = [self._event("created" if r.revision == 1 else "updated", r.record_id, r.revision) for r in records]
        self.apply(Batch(self._stream, reason, 1, records, (), changes if reason == "change" else ()))

    def remove(self, *record_ids: str, reason: RemovalReason = "deleted") -> None:
        removals = [Removal(record_id, reason) for record_id in record_ids]
        changes = [self._event("deleted", record_id, 2) for record_id in record_ids if reason == "deleted"]
        self.apply(Batch(self._stream, "correction" if reason == "reconciled" else "change", 1, (), removals, changes))

    def apply(self, batch: Batch) -> None:
        """Raises what the handler raised."""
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
        """Reads what has been committed."""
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
