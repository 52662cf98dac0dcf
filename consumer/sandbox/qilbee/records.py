"""A stored record, and the rules that decide whether the read routes show it."""

import sys
from collections.abc import Mapping

import msgspec

from .errors import refusal, require
from .wire import Source

MAX_DEPTH = 8
MAX_ANCESTORS = 64


class Record(msgspec.Struct, frozen=True, gc=False):
    """Immutable, so that backups share it; untracked, so that a million cost the collector nothing."""

    id: str
    revision: int
    created_at: int
    json: bytes
    valid_until: int | None = None
    sources: tuple[Source, ...] = ()
    rejected: bool = False
    deleted: bool = False

    def stands(self, now: int) -> bool:
        """Whether it is eligible, leaving its sources aside."""
        return not (self.deleted or self.rejected) and (self.valid_until is None or now < self.valid_until)


class Eligibility:
    """Judges records at one moment, and charges each source that it looks up to one budget."""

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
        self._verdicts: dict[Source, bool] = {}

    @property
    def work(self) -> bytes:
        return b'{"records_examined":%d,"bytes_examined":%d}' % (len(self._examined), self._bytes_examined)

    def allows(self, record: Record) -> bool:
        return record.stands(self._now) and (not record.sources or all(map(self._is_intact, record.sources)))

    def _is_intact(self, source: Source) -> bool:
        if source not in self._verdicts:
            record = self._records[source.record_id]
            if record.id not in self._examined:
                self._examined.add(record.id)
                self._bytes_examined += len(record.json)
                require(len(self._examined) <= self._max_lookups and self._bytes_examined <= self._max_bytes)
            self._verdicts[source] = record.revision == source.revision and self.allows(record)
        return self._verdicts[source]


def check_sources(records: Mapping[str, Record], sources: tuple[Source, ...], now: int) -> None:
    """Refuse a new derivation. Graphs never change, so reads need not check their size again."""
    depths: dict[Source, int] = {}

    def visit(source: Source, depth: int) -> None:
        if depths.get(source, 0) >= depth:
            return
        record = records.get(source.record_id)
        if record is None:
            raise refusal("record_not_found")
        require(record.revision == source.revision and record.stands(now), "revision_conflict")
        depths[source] = depth
        require(depth <= MAX_DEPTH and len(depths) <= MAX_ANCESTORS)
        for ancestor in record.sources:
            visit(ancestor, depth + 1)

    for source in sources:
        visit(source, 1)
