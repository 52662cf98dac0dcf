"""Passes a whole mirror to one effect, beside a running worker.

Each part is read and passed on while the stream's row is held. So it falls between two of the worker's
writes, and no version of a record can follow a newer one.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from consumer.base.backoff import Backoff, persist
from consumer.base.runtime import AdaptiveSize, monotonic
from consumer.engine.handle import Destination
from consumer.engine.leases import StaleTimer
from consumer.engine.stream import Stream
from consumer.errors import Blocked, ConsumerError, Halt
from consumer.model import Batch
from consumer.store import backfills, streams, visible
from consumer.store.backfills import Mark
from consumer.store.database import Sql
from consumer.store.streams import StreamRow
from consumer.store.transaction import Effect

T = TypeVar("T")
PART_RECORDS = (100, 4000)
GAP_SECONDS = 0.11  # a writer that waits for SQLite's lock tries ten times a second
POLL_SECONDS = 0.2
RELOAD_SECONDS = 3
FULL_SECONDS = 60

Spare = Callable[[Sql, int], int]
"""How many records the effect has room for."""


class Part(NamedTuple):
    mark: Mark | None  # None when all is done
    records: int
    beside_worker: bool


async def backfill(stream: Stream, effect: Effect, spare: Spare | None, *, restart: bool) -> dict[str, int]:
    """Returns the records that this run passed on, and those that an earlier one had."""
    destination, part_size, timer = stream.destination, AdaptiveSize(*PART_RECORDS), StaleTimer()
    await until_fed(stream, effect)
    earlier, sent = await write(destination, partial(begin, stream, effect, restart)), 0
    while True:
        started = monotonic()
        part = await write(destination, partial(pass_on, stream, effect, spare, part_size.size))
        sent += part.records
        if part.mark is None:
            return {"records": sent, "resumed_after": earlier}
        stream.on_scan(min(1, part.mark.records / max(1, stream.progress.records)))
        if part.records:
            part_size.took(monotonic() - started)
        if timer.seconds(effect, part.mark) > FULL_SECONDS and not part.records:
            raise Blocked("outbox_full", f"Webhook {effect.name} has taken nothing for a minute. Run this again later.")
        if part.beside_worker or not part.records:
            await asyncio.sleep(GAP_SECONDS)
            await until_fed(stream, effect)


async def write(destination: Destination, work: Callable[[Sql], T]) -> T:
    """A worker that takes the stream over ends any transaction that holds it, ours too."""
    return await persist(partial(destination.write, work), Backoff(destination.runtime.random))


async def until_fed(stream: Stream, effect: Effect) -> None:
    """A worker that had not loaded the effect would leave it with stale records for good.

    Only a fresh heartbeat proves that: the worker may be reloading, or dead.
    """
    first, started = await stream.stored(), monotonic()
    row = first
    while has_worker(row) and effect.name not in row.report.effects:
        if row.heartbeat_millis != first.heartbeat_millis and monotonic() - started > RELOAD_SECONDS:
            raise ConsumerError(
                f"The worker on {stream.name} has not loaded {effect.name}, which would miss its later changes. "
                "Reload that worker with SIGHUP, or restart it, and run this again."
            )
        await asyncio.sleep(POLL_SECONDS)
        row = await stream.stored()


def has_worker(row: StreamRow) -> bool:
    return row.owner is not None and row.state not in ("stopped", "halted")


def hold(stream: Stream, sql: Sql) -> StreamRow:
    row = streams.named(sql, stream.name, stream.destination.now_millis(), hold=True)
    if row and (halt := row.progress.halt):
        raise Halt(halt.reason, halt.message)
    if row is None or not row.progress.loaded:
        raise ConsumerError(f"{stream.name} has not finished its first load. Let `consumer run` finish it first.")
    stream.require_binding()
    return row


def begin(stream: Stream, effect: Effect, restart: bool, sql: Sql) -> int:
    row = hold(stream, sql)
    mark = (None if restart else backfills.mark_of(sql, row.id, effect.name)) or Mark("", 0)
    backfills.set_mark(sql, row.id, effect.name, mark)
    return mark.records


def pass_on(stream: Stream, effect: Effect, spare: Spare | None, limit: int, sql: Sql) -> Part:
    row, now_millis = hold(stream, sql), stream.destination.now_millis()
    mark = backfills.mark_of(sql, row.id, effect.name)  # none if a second command has finished the job
    limit = min(limit, spare(sql, row.id)) if spare else limit
    texts = visible.texts(sql, row.id, mark.last_id, max(1, limit), now_millis) if mark else {}
    if not (mark and texts):
        backfills.set_mark(sql, row.id, effect.name, None)
        return Part(None, 0, has_worker(row))
    if limit < 1:
        return Part(mark, 0, has_worker(row))
    puts = [stream.source.parse(text) for text in texts.values()]
    effect.apply(sql, row.id, Batch(stream.name, "backfill", row.progress.epoch, puts), now_millis)
    mark = Mark(max(texts), mark.records + len(texts))
    backfills.set_mark(sql, row.id, effect.name, mark)
    return Part(mark, len(texts), has_worker(row))
