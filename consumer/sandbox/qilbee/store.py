"""One partition's records and journal, and the writes that change them."""

from bisect import insort
from copy import copy
from random import Random

import msgspec

from ..chance import new_uuid
from .errors import refusal, require
from .journal import Journal
from .records import Record, check_sources
from .wire import Derivation

RECORD = (
    b'{"schema_version":1,"record_id":"%b","revision":%d,"created_at_millis":%d,"modified_at_millis":%d,'
    b'"author":%b,"payload":%b%b}'
)
FEW_NEW_IDS = 256  # up to here, inserting them one by one beats sorting again


class KeptByReview(msgspec.Struct):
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
        twin = copy(self)
        twin.records, twin.ids = self.records.copy(), self.ids.copy()
        twin._sorted_ids = self._sorted_ids.copy()
        twin.journal = self.journal.copy() if self.journal else None
        twin.journaling = True
        return twin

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
        record = self.records.get(record_id)
        if record is None:
            raise refusal("record_not_found")
        require(expected_revision in (None, record.revision), "revision_conflict")
        require(not record.deleted, "record_not_found")
        return record


class Writer:
    """Writes to a store as one author at one moment. Payloads are JSON already."""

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
        store = self.store
        store.records[record.id] = record
        if store.journaling:
            journal = store.journal or store.activate()
            journal.append(kind, record.id, record.revision, self.author, self.now)
        return record

    def _next_revision(self, old: Record, author: bytes, payload: bytes, extra: bytes = b"") -> bytes:
        return RECORD % (old.id.encode(), old.revision + 1, old.created_at, self.now, author, payload, extra)
