"""Retires a stream. It goes in small transactions, so that the other streams keep writing."""

from collections.abc import Callable

from consumer.engine.handle import StreamHandle
from consumer.engine.takeover import takeover
from consumer.reasons import Reason, explain
from consumer.store.database import Sql
from consumer.store.schema import OWNED_TABLES
from consumer.store.streams import StreamRow
from consumer.store.transaction import Transaction


def holdings(sql: Sql, row: StreamRow) -> dict[str, int]:
    """What a drop would delete."""
    tables = {"displaced_rows": "displaced", "history_entries": "history", "undelivered_messages": "outbox"}
    count = "SELECT count(*) FROM witness_{} WHERE stream_id = ?"
    others = {what: sql.rows(count.format(table), [row.id])[0][0] for what, table in tables.items()}
    return {"records": row.progress.records, **others}


async def drop(handle: StreamHandle, on_progress: Callable[[float | None], None]) -> None:
    def begin(transaction: Transaction) -> None:
        transaction.update(loaded=False, scan=None)
        transaction.halt(
            Reason.DROPPING, explain(handle.name, Reason.DROPPING, "A drop has begun."), needs_reconcile=True
        )

    def finish(transaction: Transaction) -> None:
        for table in OWNED_TABLES:
            transaction.records.clear(table.name)
        transaction.sql.run("DELETE FROM witness_streams WHERE id = ?", [handle.id])

    async with takeover(handle):
        await handle.write(begin)
        total = handle.progress.records
        while await handle.write(remove_some):
            on_progress(1 - handle.progress.records / max(1, total))
        await handle.write(finish)


def remove_some(transaction: Transaction) -> int:
    texts, _ = transaction.records.between("", None)
    removed = len(transaction.records.remove(texts))
    transaction.update(records=transaction.progress.records - removed)
    return removed
