"""Seeded streams of writes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from ..reply import Refusal
from . import prose
from .records import Record
from .store import Writer
from .wire import Derivation, Source

Mix = Literal["all", "creates", "mixed", "hot", "derived", "deleted"]

PAYLOAD = (
    b'{"episode_type":%b,"content":{"primary":"%b","secondary":null,"context":null,"data":null,'
    b'"embedding":%b},"event_time_millis":%d,"valid_until_millis":%b,"tags":%b,"metadata":{}}'
)
EPISODE_TYPES = (b'"Observation"', b'"Conversation"', b'"TaskExecution"', b'"Decision"', b'"Error"')
TAGS = (b"[]", b'["stock"]', b'["orders"]', b'["support"]', b'["orders","urgent"]', b'["billing"]')
LABELS = [(episode, tags) for episode in (*EPISODE_TYPES, b'{"Custom":"note"}') for tags in TAGS]
RECENT = 12  # picking among the newest few makes chains, and changes that break them


class Workload:
    """Each step adds one event. One that finds no record to act on creates a record.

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
        self._prose = prose.chinese() if chinese else prose.english()
        self._valid_until = valid_until_millis
        self._subject_id = ""  # the record that a mix keeps coming back to

    def _payload(self, writer: Writer, valid_until: int | None) -> bytes:
        random = writer.random
        episode_type, tags = LABELS[int(random.random() * len(LABELS))]
        embedding = b"[%b]" % prose.numbers().cut(random, self._embedding) if self._embedding else b"null"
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
        record = self._subject(writer)
        return self._update(writer, record) if record else self._create_subject(writer)

    def _derive_from_first(self, writer: Writer) -> Record:
        record = self._subject(writer)
        return self._derive(writer, [record]) if record else self._create_subject(writer)

    def _mostly_delete(self, writer: Writer) -> Record:
        record = self._subject(writer)
        return writer.delete(record) if record and writer.random.random() < 0.9 else self._create_subject(writer)

    def _subject(self, writer: Writer) -> Record | None:
        record = writer.store.records.get(self._subject_id)
        return record if record and record.stands(writer.now) else None

    def _create_subject(self, writer: Writer) -> Record:
        record = self._create(writer)
        self._subject_id = record.id
        return record


def pick(writer: Writer, newest: int | None = None) -> Record | None:
    """A record that is not deleted, if a few tries find one."""
    ids = writer.store.ids
    span = min(newest or len(ids), len(ids))
    for _ in range(4 if ids else 0):
        record = writer.store.records[ids[-1 - int(writer.random.random() * span)]]
        if not record.deleted:
            return record
    return None
