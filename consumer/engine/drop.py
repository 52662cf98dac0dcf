"""Retires a stream. It goes in small transactions, so that the other streams keep writing."""

from consumer.engine.seat import Seat
from consumer.engine.takeover import takeover
from consumer.reasons import explain
from consumer.store.records import Records
from consumer.store.schema import OWNED_TABLES
from consumer.store.transaction import Transaction


async def drop(seat: Seat) -> None:
    def begin(transaction: Transaction) -> None:
        transaction.update(loaded=False, scan=None)
        transaction.halt("dropping", explain(seat.name, "dropping", "A drop has begun."), needs_reconcile=True)

    def finish(transaction: Transaction) -> None:
        for table in OWNED_TABLES:
            transaction.records.clear(table.name)
        transaction.sql.run("DELETE FROM witness_streams WHERE id = ?", [seat.id])

    async with takeover(seat):
        await seat.write(begin)
        while await seat.write(lambda transaction: remove_some(transaction.records)):
            pass
        await seat.write(finish)


def remove_some(records: Records) -> list[str]:
    texts, _ = records.between("", None)
    return records.remove(texts)
