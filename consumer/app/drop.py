"""Retires a stream, and empties its handler, webhooks and sinks if asked to."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, NoReturn

from consumer import app, registry
from consumer.base import selection
from consumer.config import Config
from consumer.delivery.commands import deliver_removals
from consumer.delivery.dispatcher import target_of
from consumer.delivery.handler import handler_of
from consumer.delivery.waiting import queue_of
from consumer.engine.commands import takeover
from consumer.engine.destination import Destination
from consumer.engine.stream import Stream
from consumer.errors import ConsumerError, Halt, Misconfigured
from consumer.model import Removal, Step
from consumer.net import Network
from consumer.reasons import Reason
from consumer.store import cursors, members, streams
from consumer.store.database import Sql
from consumer.store.schema import OWNED_TABLES
from consumer.store.streams import Progress, StreamRow
from consumer.store.transaction import Transaction

KEPT_FOR_EFFECTS = ("witness_marks", "witness_skips", "witness_cursors")
MARKS_AT_ONCE = 4000


def holdings(sql: Sql, row: StreamRow) -> dict[str, int]:
    """Counts what a drop would delete."""
    tables = {"displaced_rows": "displaced WHERE listed = 1 AND", "history_entries": "history WHERE"}
    count = "SELECT count(*) FROM witness_{} stream_id = ?"
    others = {what: sql.rows(count.format(table), [row.id])[0][0] for what, table in tables.items()}
    return {"records": row.progress.records, **others}


def leaves_marks(row: StreamRow) -> bool:
    """Returns whether a plain drop may leave a removal mark for each record.

    It may not if the source's listing is incomplete, since a new load could not bring back all that the marks remove.
    """
    return registry.descriptor(row.source).complete_listing


async def drop_stream(
    stream: Stream, on_progress: Callable[[float | None], None], deliver: Callable[[], Awaitable[None]] | None
) -> None:
    """Deletes a stream's rows. With `deliver`, its handler, webhooks and sinks lose the records too.

    `deliver` sends the removals to the webhooks and sinks. Without it they keep their records, and the stream leaves
    its marks and cursors behind, so that a new load under the same name can bring them up to date.
    """
    async with takeover(stream):
        row = await stream.stored()
        await stream.write(lambda transaction: begin(transaction, row.name, everywhere=deliver is not None))
        followers = await stream.destination.read(lambda sql: cursors.find(sql, [row.name]))
        keeping = not deliver and (bool(followers) or stream.progress.handler_left_at is not None)
        marking = bool(deliver) or (keeping and leaves_marks(row))
        while await stream.write(lambda transaction: remove_some(transaction, marking)):
            on_progress(1 - stream.progress.records / max(1, row.progress.records))
        if deliver:
            while stream.progress.backfill:
                await stream.write(lambda transaction: transaction.continue_backfill(no_record, MARKS_AT_ONCE))
            await deliver()
        stream.live.verified_millis = None
        await stream.write(lambda transaction: finish(transaction, row, keeping))


def begin(transaction: Transaction, name: str, *, everywhere: bool) -> None:
    """Halts the stream as `dropping`, so that nothing reads or follows it while it is half deleted."""
    transaction.attach_handler() if everywhere else transaction.detach_handler()
    transaction.update(loaded=False, scan=None, drop_everywhere=everywhere)
    advice = f"if none is running, finish it with `consumer drop {name} --everywhere`" if everywhere else None
    transaction.halt(Halt(Reason.DROPPING, "A drop has begun.", advice=advice, needs_reconcile=True))


def remove_some(transaction: Transaction, marking: bool) -> bool:
    """Removes the next chunk of records, and returns whether there were any. With `marking`, each leaves a mark."""
    texts, _ = transaction.records.between("", None)
    if marking:
        transaction.apply(Step(removals=[Removal(record_id, "dropped") for record_id in texts]))
    else:
        transaction.update(records=transaction.progress.records - len(transaction.records.remove(texts)))
    return bool(texts)


def no_record(text: str) -> NoReturn:
    """Stands in for the source's parser, which is never needed once only removals are left."""
    raise RuntimeError("A stream that has been emptied holds a record.")


def finish(transaction: Transaction, row: StreamRow, keeping: bool) -> None:
    """Deletes what is left of the stream. With `keeping`, its row, marks and cursors stay for a new load."""
    sql, now = transaction.sql, transaction.progress
    members.mark_dropped(sql, row.name)
    for table in OWNED_TABLES:
        if not (keeping and table in KEPT_FOR_EFFECTS):
            transaction.records.clear(table)
    if not keeping:
        sql.run("DELETE FROM witness_streams WHERE id = ?", [row.id])
        return
    for cursor in cursors.find(sql, [row.name]):
        cursors.change(sql, cursor, cursors.after_drop(cursor.state, transaction.now_millis))
    transaction.progress = Progress(epoch=now.epoch, position=now.position, handler_left_at=now.handler_left_at)
    sql.run("UPDATE witness_streams SET dropped = 1 WHERE id = ?", [row.id])


CLOCK_SECONDS = 3


class Drop(NamedTuple):
    """Describes what dropping one stream would do."""

    row: StreamRow
    holdings: dict[str, int]  # What would be deleted.
    targets: list[str]  # The webhooks and sinks that may have a copy.
    everywhere: bool

    @property
    def leaves_copies(self) -> bool:
        return not self.everywhere and bool(self.targets or self.row.progress.handler)

    @property
    def can_empty_later(self) -> bool:
        return self.leaves_copies and leaves_marks(self.row)


def plan_drop(sql: Sql, config: Config, row: StreamRow, *, everywhere: bool) -> Drop:
    """Works out what a drop would delete, and which webhooks and sinks may have a copy.

    With `everywhere`, a target that selects the stream counts even if it has no cursor. It may have been detached, or
    filled by a mirror that has since been lost.
    """
    found = cursors.find(sql, [row.name])
    undelivered = sum(queue.messages for it in found if (queue := queue_of(sql, config, it)))
    targets = [it.name for it in found]
    if everywhere:
        private = config.streams[row.name].private if row.name in config.streams else row.progress.private
        selecting = (
            name for name, it in config.targets.items() if selection.admits(it.streams, row.name, private=private)
        )
        targets = sorted({*targets, *selecting})
    return Drop(row, holdings(sql, row) | {"undelivered_messages": undelivered}, targets, everywhere)


def require_reachable(config: Config, drop: Drop, warn: Callable[[str], None]) -> None:
    """Raises unless this config can empty every copy of the stream."""
    row = drop.row
    handler = config.stream(row.name).handler if row.name in config.streams else None
    row.progress.require_handler(row.name, handler)
    if row.dropped and not leaves_marks(row) and (handler or config.webhooks.keys() & drop.targets):
        raise Misconfigured(
            f"{row.name} was dropped before, and its source's listing is incomplete, so no removals were kept. "
            "Empty its handler's tables and its receivers by hand."
        )
    if row.progress.handler_left_at is not None and not handler:
        warn(f"{row.name} once had a handler, which this config lacks, so that keeps its tables.")
    if missing := [name for name in drop.targets if name not in config.targets]:
        raise Misconfigured(
            f"{row.name} was sent to {missing[0]}, which this config lacks. Put it back, or give it up with "
            f"`consumer detach {row.name} {missing[0]}`."
        )


async def carry_out(
    config: Config,
    drop: Drop,
    destination: Destination,
    network: Network,
    on_progress: Callable[[float | None], None],
    warn: Callable[[str], None],
) -> None:
    """Drops the stream as planned."""
    name, handler, deliver = drop.row.name, None, None
    if drop.everywhere:
        targets = [network.shared(it, partial(target_of, config, it, network)) for it in drop.targets]
        handler = handler_of(config, name) if name in config.streams else None
        now_millis = await source_millis(config, name, destination, network) if targets else 0
        if now_millis is None:
            said = "If this mirror was restored from a backup, a receiver that keeps no witness may ignore the drop."
            warn(f"The clock of the source of {name} could not be read. {said}")
        deliver = partial(deliver_removals, destination, drop.row, targets, now_millis)
        # A stream that was dropped before needs its row back.
        await destination.write(partial(streams.register, sources={name: drop.row.source}))
    await drop_stream(Stream(destination, name, handler=handler), on_progress, deliver)


async def source_millis(config: Config, name: str, destination: Destination, network: Network) -> int | None:
    """Returns the source's time if it can be had. A stream is often dropped because its server or its key is gone."""
    with contextlib.suppress(ConsumerError, TimeoutError):
        async with asyncio.timeout(CLOCK_SECONDS):
            return await app.stream_of(config, name, destination, network, handler=False).source_millis()
    return None
