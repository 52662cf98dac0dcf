"""Writes to one partition, and looks inside it, without going through HTTP."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from .records import Eligibility
from .state import Address
from .store import Store, Writer
from .wire import Derivation, Disposition, Source
from .workload import Mix, Workload
from .writes import check_derivation

if TYPE_CHECKING:
    from .core import Qilbee

WRITES_PER_TURN = 500  # a long workload lets go of the lock this often, so that requests get answered


class Partition:
    """A handle that stays valid across restores. A write that the server would refuse raises Refusal.

    `fields` are the keywords of `payload_json`.
    """

    def __init__(self, server: "Qilbee", address: Address, subject: str) -> None:
        self._server = server
        self._address = address
        self._subject = subject
        self._author = msgspec.json.encode({"credential_id": server.writer_id, "subject_id": subject})

    @property
    def scope(self) -> dict[str, str | None]:
        return msgspec.structs.asdict(self._address.scope)

    @property
    def tip(self) -> int | None:
        with self._store() as store:
            return store.journal.tip if store.journal else None

    def cursor(self, sequence: int | None = None) -> dict[str, Any]:
        """The cursor at a sequence, or at the tip, as on the wire."""
        with self._store() as store:
            journal = store.journal
            if journal is None or not (sequence is None or journal.baseline <= sequence <= journal.tip):
                raise LookupError(f"the journal has no position {sequence}")
            return msgspec.json.decode(journal.cursor(journal.tip if sequence is None else sequence), type=dict)

    def visible(self) -> dict[str, str]:
        """The JSON text of each record that the read routes would return now, in order of id."""
        with self._store() as store:
            eligibility = Eligibility(store.records, self._server.now_millis())
            records = (store.records[record_id] for record_id in store.sorted_ids())
            return {record.id: record.json.decode() for record in records if eligibility.allows(record)}

    def checkpoint(self, consumer_id: str) -> dict[str, Any] | None:
        with self._server.lock:
            stored = self._server.state.progress.checkpoints.get((self._address, self._subject, consumer_id))
        return msgspec.json.decode(msgspec.json.encode(stored), type=dict) if stored else None

    def recoveries(self, consumer_id: str) -> list[dict[str, Any]]:
        """The receipts of a consumer's recoveries, oldest first."""
        with self._server.lock:
            return [
                msgspec.json.decode(answer)["receipt"]
                for (consumer, _), answer in self._server.state.progress.recoveries.items()
                if consumer == (self._address, self._subject, consumer_id)
            ]

    def activate(self, baseline: int = 0) -> None:
        """Start the journal, unless there is one."""
        with self._store() as store:
            store.activate(baseline)

    @contextmanager
    def unjournaled(self) -> Iterator[None]:
        """Writes inside get no events: records older than the baseline, or drift if a journal exists."""
        with self._store() as store:
            store.journaling = False
            try:
                yield
            finally:
                store.journaling = True

    def create(self, text: str = "Tea is sold out", **fields: Any) -> str:
        with self._writer() as writer:
            return writer.create(payload_json(text, writer.now, **fields), fields.get("valid_until_millis")).id

    def derive(self, source_ids: Iterable[str], text: str = "Order more tea", **fields: Any) -> str:
        with self._writer() as writer:
            records = map(writer.store.writable, source_ids)
            sources = tuple(Source(record.id, record.revision) for record in records)
            derivation = Derivation(sources, "summary", "1", "sandbox")
            check_derivation(derivation)
            payload = payload_json(text, writer.now, **fields)
            return writer.create(payload, fields.get("valid_until_millis"), derivation).id

    def update(self, record_id: str, text: str = "Tea is back", **fields: Any) -> None:
        with self._writer() as writer:
            payload = payload_json(text, writer.now, **fields)
            writer.update(writer.store.writable(record_id), payload, fields.get("valid_until_millis"))

    def delete(self, record_id: str) -> None:
        with self._writer() as writer:
            writer.delete(writer.store.writable(record_id))

    def review(self, record_id: str, disposition: Disposition, evidence_ref: str = "sandbox") -> None:
        with self._writer() as writer:
            writer.review(writer.store.writable(record_id), disposition, evidence_ref)

    def attach_embedding(self, record_id: str) -> None:
        with self._writer() as writer:
            writer.attach_embedding(writer.store.writable(record_id))

    def emit(self, kind: str, record_id: str) -> None:
        """Add an event of any kind, as a later release might, and leave the record as it is."""
        with self._writer() as writer:
            writer.commit(msgspec.json.encode(kind)[1:-1], writer.store.records[record_id])

    def write(self, count: int, mix: Mix = "all", words: int = 50, **shape: Any) -> list[str]:
        """Add exactly `count` events, and give each one's record id. `shape` is as in Workload."""
        workload = Workload(mix, words, **shape)
        written: list[str] = []
        while len(written) < count:
            with self._writer() as writer:
                turn = min(WRITES_PER_TURN, count - len(written))
                written += [workload.step(writer).id for _ in range(turn)]
        return written

    def prepare_scan(self) -> None:
        """Sort the ids now, so that a benchmark's first query does not pay for it."""
        with self._store() as store:
            store.sorted_ids()

    @contextmanager
    def _store(self) -> Iterator[Store]:
        with self._server.lock:
            yield self._server.state.store(self._address, self._server.random)

    @contextmanager
    def _writer(self) -> Iterator[Writer]:
        with self._store() as store:
            yield Writer(store, self._server.random, self._author, self._server.now_millis())


def payload_json(
    text: str,
    now: int,
    *,
    tags: Sequence[str] = (),
    episode_type: str | Mapping[str, str] = "Observation",
    valid_until_millis: int | None = None,
    event_time_millis: int | None = None,
    secondary: str | None = None,
    context: str | None = None,
    data: object = None,
    embedding: Sequence[float] | None = None,
    metadata: object = None,
) -> bytes:
    """Nothing is checked, and a msgspec.Raw value is stored byte for byte, so tests can be awkward."""
    content = {
        "primary": text,
        "secondary": secondary,
        "context": context,
        "data": data,
        "embedding": embedding,
    }
    payload = {
        "episode_type": episode_type,
        "content": content,
        "event_time_millis": now if event_time_millis is None else event_time_millis,
        "valid_until_millis": valid_until_millis,
        "tags": tags,
        "metadata": {} if metadata is None else metadata,
    }
    return msgspec.json.encode(payload)
