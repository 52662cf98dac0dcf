"""Retires a stream. It goes in small transactions, so that the other streams keep writing."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

from consumer.engine.handle import StreamHandle
from consumer.engine.takeover import takeover
from consumer.model import Removal, Step
from consumer.reasons import Reason, explain
from consumer.sources import registry
from consumer.store import cursors, members
from consumer.store.database import Sql
from consumer.store.schema import OWNED_TABLES
from consumer.store.streams import Progress, StreamRow
from consumer.store.transaction import Transaction

KEPT_FOR_EFFECTS = ("witness_marks", "witness_skips", "witness_cursors")
MARKS_AT_ONCE = 4000


def holdings(sql: Sql, row: StreamRow) -> dict[str, int]:
    """What a drop would delete."""
    tables = {"displaced_rows": "displaced", "history_entries": "history"}
    count = "SELECT count(*) FROM witness_{} WHERE stream_id = ?"
    others = {what: sql.rows(count.format(table), [row.id])[0][0] for what, table in tables.items()}
    return {"records": row.progress.records, **others}


def leaves_marks(row: StreamRow) -> bool:
    """A new load of a source with an incomplete listing could not bring back all that marks would remove."""
    return registry.descriptor(row.source).complete_listing


async def drop(
    handle: StreamHandle, on_progress: Callable[[float | None], None], deliver: Callable[[], Awaitable[None]] | None
) -> None:
    """With `deliver`, which sends the log to every webhook, the handler and the receivers lose the records too.

    Without it they keep them. The stream then leaves its marks and cursors, for a new load under its name.
    """
    async with takeover(handle):
        row = await handle.stored()
        await handle.write(lambda transaction: begin(transaction, row.name, everywhere=deliver is not None))
        followers = await handle.destination.read(lambda sql: cursors.find(sql, [row.name]))
        keeping = not deliver and (bool(followers) or handle.progress.handler_left_at is not None)
        marking = bool(deliver) or (keeping and leaves_marks(row))
        while await handle.write(lambda transaction: remove_some(transaction, marking)):
            on_progress(1 - handle.progress.records / max(1, row.progress.records))
        if deliver:
            while handle.progress.fill:
                await handle.write(lambda transaction: transaction.fill_handler(no_record, MARKS_AT_ONCE))
            await deliver()
        handle.live.verified_millis = None
        await handle.write(lambda transaction: finish(transaction, row, keeping))


def begin(transaction: Transaction, name: str, *, everywhere: bool) -> None:
    transaction.attach_handler() if everywhere else transaction.detach_handler()
    transaction.update(loaded=False, scan=None, drop_everywhere=everywhere)
    message = explain(name, Reason.DROPPING, "A drop has begun.")
    if everywhere:
        message = message.replace(f"drop {name}`", f"drop {name} --everywhere`")
    transaction.halt(Reason.DROPPING, message, needs_reconcile=True)


def remove_some(transaction: Transaction, marking: bool) -> bool:
    texts, _ = transaction.records.between("", None)
    if marking:
        transaction.apply(Step(removals=[Removal(record_id, "dropped") for record_id in texts]))
    else:
        transaction.update(records=transaction.progress.records - len(transaction.records.remove(texts)))
    return bool(texts)


def no_record(text: str) -> NoReturn:
    raise RuntimeError("A stream that has been emptied holds a record.")


def finish(transaction: Transaction, row: StreamRow, keeping: bool) -> None:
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
