"""Compares what a sink holds with the mirror, beside a running worker. It changes neither."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from consumer.base.runtime import off_loop
from consumer.base.scratch import IdSet
from consumer.delivery.sinks import Put
from consumer.delivery.sinks.target import SinkTarget, bounded
from consumer.engine.handle import Destination
from consumer.errors import ConsumerError, Misconfigured
from consumer.model import same_content
from consumer.sources import registry
from consumer.store import cursors, log
from consumer.store.database import Sql, storable
from consumer.store.streams import StreamRow

KINDS = ("missing", "changed", "extra")
PAGE_RECORDS = 200
SAMPLES = 5
CLOCK_MARGIN_MILLIS = 5000  # the sink expires records by its own clock


@dataclass
class Drift:
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    samples: dict[str, list[str]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    compared: int = 0
    left_out: int = 0  # changes that have yet to be sent

    def note(self, kind: str, record_id: str) -> None:
        self.counts[kind] += 1
        self.samples[kind] = [*self.samples[kind], record_id][:SAMPLES]

    def as_json(self) -> dict[str, Any]:
        return {**self.counts, "compared": self.compared, "left_out": self.left_out, "samples": self.samples}


async def verify_sink(destination: Destination, stream: str, target: SinkTarget) -> Drift:
    """Only the log up to the cursor is compared. The sink is read first, so any later change shows in the mirror."""
    cursor = await destination.read(lambda sql: cursors.named(sql, stream, target.name))
    if cursor is None or cursor.state.in_full:
        raise ConsumerError(f"Sink {target.name} has yet to be filled with {stream}. See `consumer outbox`.")
    if not await target.call(lambda sink: hasattr(sink, "contents")):
        raise Misconfigured(f"Sink {target.name} cannot list what it holds. Give it a method contents(stream).")
    row, through, drift, seen = cursor.stream, cursor.state.point.position or 0, Drift(), IdSet()

    def unseen(puts: Sequence[Put]) -> list[Put]:
        """A listing may name a record twice."""
        fresh = {it.record_id: it for it in puts if not seen.has_any([it.record_id])}
        seen.add(list(fresh))
        return list(fresh.values())

    def look_for_missing(entries: Sequence[log.Entry]) -> None:
        soon = destination.now_millis() + CLOCK_MARGIN_MILLIS
        for it in entries:
            lasting = it.expires_at_millis is None or it.expires_at_millis > soon
            if lasting and not it.reason and it.position <= through and not seen.has_any([it.record_id]):
                drift.compared += 1
                drift.note("missing", it.record_id)

    held: Iterator[Put] = await target.call(lambda sink: iter(sink.contents(stream)))
    while page := await target.call(lambda _: list(islice(held, PAGE_RECORDS))):
        puts = await off_loop(destination.runtime, partial(unseen, page))
        await destination.read(partial(compare, row, through, puts, drift))
    after = 0
    while after < through and (
        entries := await destination.read(partial(log.page, stream_id=row.id, after=after, limit=PAGE_RECORDS))
    ):
        await off_loop(destination.runtime, partial(look_for_missing, entries))
        after = entries[-1].position
    drift.left_out = await destination.read(lambda sql: log.count(sql, row.id, through))
    return drift


def compare(row: StreamRow, through: int, puts: Sequence[Put], drift: Drift, sql: Sql) -> None:
    of_these, params = "WHERE stream_id = ? AND record_id = ANY(?)", [row.id, [storable(it.record_id) for it in puts]]
    rows = sql.rows(f"SELECT record_id, id, record, expires_at_millis FROM witness_records {of_these}", params)
    marks = sql.rows(f"SELECT record_id, id FROM witness_marks {of_these}", params)
    later = {it[0] for it in (*rows, *marks) if it[1] > log.key_of(row.id, through)}
    ours = {record_id: (text, bounded(expiry)) for record_id, _, text, expiry in rows}
    for put in (it for it in puts if it.record_id not in later):
        drift.compared += 1
        if put.record_id in ours:
            if not equal(put, *ours[put.record_id]):
                drift.note("changed", put.record_id)
        elif registry.descriptor(row.source).complete_listing:  # or the sink may hold older history
            drift.note("extra", put.record_id)


def equal(put: Put, text: str, expiry: int | None) -> bool:
    try:
        return put.expires_at_millis == expiry and same_content(text, put.json)
    except (ValueError, RecursionError):
        return False
