"""One partition's hash-chained history, kept as the JSON that the feed sends."""

from copy import copy
from hashlib import blake2b
from random import Random

import msgspec

from ..chance import new_hex, new_uuid
from .wire import Cursor

ENTRY_START = b'{"cursor":'


class Journal:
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
        """The copy shares the generator, so what is written after a restore gets new nonces."""
        twin = copy(self)
        twin._entries = self._entries.copy()
        return twin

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
        in_range = self.baseline <= cursor.sequence <= self.tip
        return in_range and self.cursor(cursor.sequence) == msgspec.json.encode(cursor)
