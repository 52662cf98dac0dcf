"""Writes to a partition and inspects it without HTTP, and generates records for demos, tests and benchmarks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate, product
from random import Random
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from ..service import Refusal
from .routes import check_derivation
from .state import Address
from .store import Eligibility, Record, Store, Writer
from .wire import Derivation, Disposition, Source

if TYPE_CHECKING:
    from . import Qilbee


# Generated text and workloads.


SAMPLE_LENGTH = 1 << 17
VOCABULARY_SIZE = 8000
COMMON_WORDS = """
the of and to a in is for on with was at by from that not order customer stock tea coffee delivery price
asked today sold refund supplier shelf invoice late payment returned green box new week store discount
wants parcel morning checked damaged kettle receipt address warehouse changed weekend cancelled milk sugar
honey bread reminder complaint voucher courier ginger lemon cocoa teapot jasmine biscuit cinnamon oolong
"""


class Sample:
    """A long generated text, from which records take slices. That is much faster than generating each record."""

    def __init__(self, pieces: Sequence[str], separator: str) -> None:
        self._separator = separator.encode()
        encoded = [piece.encode() + self._separator for piece in pieces]
        self._text = b"".join(encoded)
        self._offsets = [0, *accumulate(map(len, encoded))]

    def cut(self, random: Random, count: int) -> bytes:
        """Returns `count` consecutive pieces, or the whole sample if it is shorter. They need no escaping in JSON."""
        count = min(count, SAMPLE_LENGTH)
        first = int(random.random() * (SAMPLE_LENGTH - count))
        return self._text[self._offsets[first] : self._offsets[first + count]].removesuffix(self._separator)


def skewed(vocabulary: Sequence[str]) -> list[str]:
    """Returns words drawn by Zipf's law, which gives a search index a realistic load."""
    weights = [1 / rank for rank in range(1, len(vocabulary) + 1)]
    return Random(0).choices(vocabulary, weights, k=SAMPLE_LENGTH)


@cache
def english() -> Sample:
    syllables = ["".join(letters) for letters in product("bdfghklmnprstvz", "aeiou")]
    random = Random(0)
    invented = ["".join(random.choices(syllables, k=random.randint(2, 4))) for _ in range(VOCABULARY_SIZE)]
    return Sample(skewed(COMMON_WORDS.split() + invented), " ")


@cache
def chinese_text() -> Sample:
    characters = [chr(0x4E00 + offset) for offset in range(3000)]
    random = Random(0)
    words = ["".join(random.choices(characters, k=random.randint(1, 3))) for _ in range(VOCABULARY_SIZE)]
    return Sample(skewed(words), "")


@cache
def numbers() -> Sample:
    random = Random(0)
    return Sample([f"{random.uniform(-1, 1):.7f}" for _ in range(SAMPLE_LENGTH)], ",")


Mix = Literal["all", "creates", "mixed", "hot", "derived", "deleted"]

PAYLOAD = (
    b'{"episode_type":%b,"content":{"primary":"%b","secondary":null,"context":null,"data":null,'
    b'"embedding":%b},"event_time_millis":%d,"valid_until_millis":%b,"tags":%b,"metadata":{}}'
)
EPISODE_TYPES = (b'"Observation"', b'"Conversation"', b'"TaskExecution"', b'"Decision"', b'"Error"')
TAGS = (b"[]", b'["stock"]', b'["orders"]', b'["support"]', b'["orders","urgent"]', b'["billing"]')
LABELS = [(episode, tags) for episode in (*EPISODE_TYPES, b'{"Custom":"note"}') for tags in TAGS]
RECENT = 12  # Picking among this many of the newest records builds chains of derived records, and breaks them.


class Workload:
    """Generates writes. Each step adds one event, and creates a record if it finds none to act on. The mixes are:

    all: every kind of change, with rejections, expiries within five seconds and derived chains
    mixed: 70% creates, 25% updates, 5% deletes
    hot: one record, then updates of it
    derived: one record, then records derived from it
    deleted: creates and deletes, leaving one key in ten alive
    """

    def __init__(
        self,
        mix: Mix,
        words: int,
        embedding: int = 0,
        chinese: bool = False,
        valid_until_millis: int | None = None,
    ) -> None:
        steps: dict[Mix, Callable[[Writer], Record]] = {
            "all": self._any_kind,
            "creates": self._create,
            "mixed": self._mixed,
            "hot": self._update_first,
            "derived": self._derive_from_first,
            "deleted": self._mostly_delete,
        }
        self.step = steps[mix]
        self._words = words
        self._embedding = embedding
        self._prose = chinese_text() if chinese else english()
        self._valid_until = valid_until_millis
        self._target_id = ""  # the record that the mixes hot, derived and deleted act on

    def _payload(self, writer: Writer, valid_until: int | None) -> bytes:
        random = writer.random
        episode_type, tags = LABELS[int(random.random() * len(LABELS))]
        embedding = b"[%b]" % numbers().cut(random, self._embedding) if self._embedding else b"null"
        expiry = b"null" if valid_until is None else b"%d" % valid_until
        text = self._prose.cut(random, self._words)
        return PAYLOAD % (episode_type, text, embedding, writer.now, expiry, tags)

    def _create(self, writer: Writer) -> Record:
        return writer.create(self._payload(writer, self._valid_until), self._valid_until)

    def _update(self, writer: Writer, record: Record) -> Record:
        return writer.update(record, self._payload(writer, self._valid_until), self._valid_until)

    def _derive(self, writer: Writer, records: list[Record]) -> Record:
        sources = tuple(dict.fromkeys(Source(record.id, record.revision) for record in records))
        derivation = Derivation(sources, "summary", "1", "sandbox")
        return writer.create(self._payload(writer, self._valid_until), self._valid_until, derivation)

    def _mixed(self, writer: Writer) -> Record:
        roll = writer.random.random()
        record = pick(writer) if roll >= 0.70 else None
        if record is None or record.sources:
            return self._create(writer)
        return self._update(writer, record) if roll < 0.95 else writer.delete(record)

    def _any_kind(self, writer: Writer) -> Record:
        random = writer.random
        roll = random.random()
        if roll < 0.05:
            valid_until = writer.now + random.randint(-500, 5000)
            return writer.create(self._payload(writer, valid_until), valid_until)
        if roll < 0.45 or (record := pick(writer, RECENT if random.random() < 0.5 else None)) is None:
            return self._create(writer)
        if roll < 0.60:
            others = (pick(writer, RECENT) for _ in range(random.randrange(3)))
            with suppress(Refusal):  # a source is hidden, or the graph is full
                return self._derive(writer, [record, *filter(None, others)])
        elif roll < 0.68:
            return writer.delete(record)
        elif roll < 0.78:
            return writer.review(record, random.choice(("approved", "rejected", "unreviewed")), "sandbox")
        elif roll < 0.84:
            return writer.attach_embedding(record)
        elif not record.sources:
            return self._update(writer, record)
        return self._create(writer)

    def _update_first(self, writer: Writer) -> Record:
        record = self._target(writer)
        return self._update(writer, record) if record else self._create_target(writer)

    def _derive_from_first(self, writer: Writer) -> Record:
        record = self._target(writer)
        return self._derive(writer, [record]) if record else self._create_target(writer)

    def _mostly_delete(self, writer: Writer) -> Record:
        record = self._target(writer)
        return writer.delete(record) if record and writer.random.random() < 0.9 else self._create_target(writer)

    def _target(self, writer: Writer) -> Record | None:
        record = writer.store.records.get(self._target_id)
        return record if record and record.is_live(writer.now) else None

    def _create_target(self, writer: Writer) -> Record:
        record = self._create(writer)
        self._target_id = record.id
        return record


def pick(writer: Writer, newest: int | None = None) -> Record | None:
    """Returns a random record that is not deleted, or None if four tries find none."""
    ids = writer.store.ids
    span = min(newest or len(ids), len(ids))
    for _ in range(4 if ids else 0):
        record = writer.store.records[ids[-1 - int(writer.random.random() * span)]]
        if not record.deleted:
            return record
    return None


# Direct access to a partition.


WRITES_PER_LOCK = 500  # a long workload releases the lock this often, so that requests get answered


class Partition:
    """Gives direct access to one partition, and stays valid across restores.

    A write that the server would refuse raises `Refusal`. `fields` are the keywords of `payload_json`.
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
        """Returns the cursor at a sequence, or at the tip, as it appears on the wire."""
        with self._store() as store:
            journal = store.journal
            if journal is None or not (sequence is None or journal.baseline <= sequence <= journal.tip):
                raise LookupError(f"the journal has no position {sequence}")
            return msgspec.json.decode(journal.cursor(journal.tip if sequence is None else sequence), type=dict)

    def visible(self) -> dict[str, str]:
        """Returns the JSON text of each record that the read routes would return now, in order of id."""
        with self._store() as store:
            eligibility = Eligibility(store.records, self._server.now_millis())
            records = (store.records[record_id] for record_id in store.sorted_ids())
            return {record.id: record.json.decode() for record in records if eligibility.allows(record)}

    def checkpoint(self, consumer_id: str) -> dict[str, Any] | None:
        with self._server.lock:
            stored = self._server.state.progress.checkpoints.get((self._address, self._subject, consumer_id))
        return msgspec.json.decode(msgspec.json.encode(stored), type=dict) if stored else None

    def recoveries(self, consumer_id: str) -> list[dict[str, Any]]:
        """Returns the receipts of a consumer's recoveries, oldest first."""
        with self._server.lock:
            return [
                msgspec.json.decode(answer)["receipt"]
                for (consumer, _), answer in self._server.state.progress.recoveries.items()
                if consumer == (self._address, self._subject, consumer_id)
            ]

    def activate(self, baseline: int = 0) -> None:
        """Starts the journal, unless there is one."""
        with self._store() as store:
            store.activate(baseline)

    @contextmanager
    def unjournaled(self) -> Iterator[None]:
        """Makes the writes inside the block add no events.

        Before a journal exists, they imitate records that are older than its baseline. Afterwards they imitate drift.
        """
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
        """Adds an event of any kind, as a later release might, and leaves the record unchanged."""
        with self._writer() as writer:
            writer.commit(msgspec.json.encode(kind)[1:-1], writer.store.records[record_id])

    def write(self, count: int, mix: Mix = "all", words: int = 50, **shape: Any) -> list[str]:
        """Adds exactly `count` events, and returns each one's record id. `shape` is passed to `Workload`."""
        workload = Workload(mix, words, **shape)
        written: list[str] = []
        while len(written) < count:
            with self._writer() as writer:
                steps = min(WRITES_PER_LOCK, count - len(written))
                written += [workload.step(writer).id for _ in range(steps)]
        return written

    def prepare_scan(self) -> None:
        """Sorts the ids now, so that a benchmark's first query does not pay for it."""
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
    """Returns a payload as JSON.

    Nothing is checked, and a `msgspec.Raw` value is stored byte for byte, so that tests can store unusual records.
    """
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
