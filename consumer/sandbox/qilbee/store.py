"""Stores one partition: its records, its hash-chained journal, and the writes that change them."""

import sys
from bisect import insort
from collections.abc import Mapping
from copy import copy
from hashlib import blake2b
from random import Random

import msgspec

from ..service import new_hex, new_uuid
from .wire import Cursor, Derivation, Source, refusal, require

MAX_DEPTH = 8
MAX_ANCESTORS = 64


class Record(msgspec.Struct, frozen=True, gc=False):
    """One revision of a record.

    It is immutable, so that backups can share it. The garbage collector does not track it, since there may be millions.
    """

    id: str
    revision: int
    created_at: int
    json: bytes
    valid_until: int | None = None
    sources: tuple[Source, ...] = ()
    rejected: bool = False
    deleted: bool = False

    def is_live(self, now: int) -> bool:
        """Returns whether it is neither deleted, rejected nor expired. Its sources are not checked."""
        return not (self.deleted or self.rejected) and (self.valid_until is None or now < self.valid_until)


class Eligibility:
    """Decides which records the read routes show at one moment.

    A derived record is shown only while its sources are unchanged and shown too. The request is refused if looking
    them up passes `max_lookups` or `max_bytes`.
    """

    def __init__(
        self,
        records: Mapping[str, Record],
        now: int,
        max_lookups: int = sys.maxsize,
        max_bytes: int = sys.maxsize,
    ) -> None:
        self._records = records
        self._now = now
        self._max_lookups = max_lookups
        self._max_bytes = max_bytes
        self._examined: set[str] = set()
        self._bytes_examined = 0
        self._intact: dict[Source, bool] = {}

    @property
    def work(self) -> bytes:
        """Returns the `dependency_work` member of an answer, as JSON."""
        return b'{"records_examined":%d,"bytes_examined":%d}' % (len(self._examined), self._bytes_examined)

    def allows(self, record: Record) -> bool:
        return record.is_live(self._now) and (not record.sources or all(map(self._is_intact, record.sources)))

    def _is_intact(self, source: Source) -> bool:
        if source not in self._intact:
            record = self._records[source.record_id]
            if record.id not in self._examined:
                self._examined.add(record.id)
                self._bytes_examined += len(record.json)
                require(len(self._examined) <= self._max_lookups and self._bytes_examined <= self._max_bytes)
            self._intact[source] = record.revision == source.revision and self.allows(record)
        return self._intact[source]


def check_sources(records: Mapping[str, Record], sources: tuple[Source, ...], now: int) -> None:
    """Refuses a new derivation if a source is missing or has changed, or if its graph is too large.

    A graph never changes, so reads need not check its size again.
    """
    depths: dict[Source, int] = {}

    def visit(source: Source, depth: int) -> None:
        if depths.get(source, 0) >= depth:
            return
        record = records.get(source.record_id)
        if record is None:
            raise refusal("record_not_found")
        require(record.revision == source.revision and record.is_live(now), "revision_conflict")
        depths[source] = depth
        require(depth <= MAX_DEPTH and len(depths) <= MAX_ANCESTORS)
        for ancestor in record.sources:
            visit(ancestor, depth + 1)

    for source in sources:
        visit(source, 1)


ENTRY_START = b'{"cursor":'


class Journal:
    """A partition's hash-chained history. Each entry is stored as the JSON that the feed sends."""

    def __init__(self, random: Random, baseline: int = 0) -> None:
        journal_id, generation = new_uuid(random).encode(), new_uuid(random).encode()
        cursor = b'{"version":2,"journal_id":"%b","generation":"%b",' % (journal_id, generation)
        cursor += b'"sequence":%d,"prefix_digest":"%b"}'
        self._template = (
            ENTRY_START
            + cursor
            + b',"change":{"schema_version":1,"cursor":{"journal_id":"%b",' % journal_id
            + b'"sequence":%d},%b,"change_digest":"%b"}}'
        )
        self._random = random
        self._digest = new_hex(random, 64).encode()
        self._entries: list[bytes] = []
        self.baseline = self.tip = baseline
        self.baseline_cursor = cursor % (baseline, self._digest)

    def copy(self) -> "Journal":
        """Returns a copy that shares the random generator, so that writes after a restore get new nonces."""
        duplicate = copy(self)
        duplicate._entries = self._entries.copy()
        return duplicate

    def append(self, kind: bytes, record_id: str, revision: int, author: bytes, now: int) -> None:
        change = b'"kind":"%b","record_id":"%b","record_revision":%d,"author":%b,"committed_at_millis":%d' % (
            kind,
            record_id.encode(),
            revision,
            author,
            now,
        )
        nonce = b"%x" % self._random.getrandbits(60)
        # One 512-bit hash is long enough for both of an entry's digests.
        digests = blake2b(self._digest + nonce + change).hexdigest().encode()
        self._digest = digests[:64]
        self.tip += 1
        self._entries.append(self._template % (self.tip, self._digest, self.tip, change, digests[64:]))

    def cursor(self, sequence: int) -> bytes:
        if sequence == self.baseline:
            return self.baseline_cursor
        entry = self._entries[sequence - self.baseline - 1]
        return entry[len(ENTRY_START) : entry.index(b"}") + 1]

    def entries(self, after: int, through: int) -> list[bytes]:
        return self._entries[after - self.baseline : through - self.baseline]

    def holds(self, cursor: Cursor) -> bool:
        """Returns whether the cursor is a position in this history."""
        in_range = self.baseline <= cursor.sequence <= self.tip
        return in_range and self.cursor(cursor.sequence) == msgspec.json.encode(cursor)


RECORD = (
    b'{"schema_version":1,"record_id":"%b","revision":%d,"created_at_millis":%d,"modified_at_millis":%d,'
    b'"author":%b,"payload":%b%b}'
)
FEW_NEW_IDS = 256  # Up to this many new ids, inserting each is faster than sorting again.


class KeptByReview(msgspec.Struct):
    """The members of a record that a review leaves unchanged."""

    author: msgspec.Raw
    payload: msgspec.Raw
    derivation: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class Store:
    def __init__(self, random: Random) -> None:
        self.records: dict[str, Record] = {}
        self.ids: list[str] = []  # oldest first, deleted ones too
        self.journal: Journal | None = None
        self.journaling = True
        self._sorted_ids: list[str] = []
        self._random = random

    def copy(self) -> "Store":
        duplicate = copy(self)
        duplicate.records, duplicate.ids = self.records.copy(), self.ids.copy()
        duplicate._sorted_ids = self._sorted_ids.copy()
        duplicate.journal = self.journal.copy() if self.journal else None
        duplicate.journaling = True
        return duplicate

    def sorted_ids(self) -> list[str]:
        new = self.ids[len(self._sorted_ids) :]
        if len(new) > FEW_NEW_IDS:
            self._sorted_ids += new
            self._sorted_ids.sort()
        else:
            for record_id in new:
                insort(self._sorted_ids, record_id)
        return self._sorted_ids

    def activate(self, baseline: int = 0) -> Journal:
        if self.journal is None:
            self.journal = Journal(self._random, baseline)
        return self.journal

    def writable(self, record_id: str, expected_revision: int | None = None) -> Record:
        """Returns the record, or refuses if it is missing, deleted or at another revision."""
        record = self.records.get(record_id)
        if record is None:
            raise refusal("record_not_found")
        require(expected_revision in (None, record.revision), "revision_conflict")
        require(not record.deleted, "record_not_found")
        return record


class Writer:
    """Writes to a store as one author at one moment. Payloads are passed in as JSON."""

    def __init__(self, store: Store, random: Random, author: bytes, now: int) -> None:
        self.store = store
        self.random = random
        self.author = author
        self.now = now

    def create(self, payload: bytes, valid_until: int | None, derivation: Derivation | None = None) -> Record:
        sources = derivation.sources if derivation else ()
        extra = b""
        if derivation:
            check_sources(self.store.records, sources, self.now)
            extra = b',"derivation":' + msgspec.json.encode(derivation)
        record_id = new_uuid(self.random)
        json = RECORD % (record_id.encode(), 1, self.now, self.now, self.author, payload, extra)
        self.store.ids.append(record_id)
        record = Record(record_id, 1, self.now, json, valid_until, sources)
        return self.commit(b"derived" if derivation else b"created", record)

    def update(self, old: Record, payload: bytes, valid_until: int | None) -> Record:
        require(not old.sources, "idempotency_conflict")
        json = self._next_revision(old, self.author, payload)
        return self.commit(b"updated", Record(old.id, old.revision + 1, old.created_at, json, valid_until))

    def delete(self, old: Record) -> Record:
        json = self._next_revision(old, self.author, b"null")
        return self.commit(b"deleted", Record(old.id, old.revision + 1, old.created_at, json, deleted=True))

    def review(self, old: Record, disposition: str, evidence_ref: str) -> Record:
        kept = msgspec.json.decode(old.json, type=KeptByReview)
        extra = b',"review":' + self.review_json(disposition, evidence_ref)
        if old.sources:
            extra += b',"derivation":' + bytes(kept.derivation)
        json = self._next_revision(old, bytes(kept.author), bytes(kept.payload), extra)
        rejected = disposition == "rejected"
        record = msgspec.structs.replace(old, revision=old.revision + 1, json=json, rejected=rejected)
        return self.commit(b"reviewed", record)

    def review_json(self, disposition: str, evidence_ref: str) -> bytes:
        review = {
            "disposition": disposition,
            "evidence_ref": evidence_ref,
            "author": msgspec.Raw(self.author),
            "reviewed_at_millis": self.now,
        }
        return msgspec.json.encode(review)

    def attach_embedding(self, record: Record) -> Record:
        return self.commit(b"embedding_attached", record)

    def commit(self, kind: bytes, record: Record) -> Record:
        """Stores the record and adds its event to the journal."""
        store = self.store
        store.records[record.id] = record
        if store.journaling:
            journal = store.journal or store.activate()
            journal.append(kind, record.id, record.revision, self.author, self.now)
        return record

    def _next_revision(self, old: Record, author: bytes, payload: bytes, extra: bytes = b"") -> bytes:
        return RECORD % (old.id.encode(), old.revision + 1, old.created_at, self.now, author, payload, extra)
