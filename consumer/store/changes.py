"""A stream's log as applications see it: the rows of the `changes` view."""

from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from consumer.base.text import timestamp
from consumer.model import RemovalReason
from consumer.store import log
from consumer.store.database import Sql
from consumer.store.streams import StreamRow

if TYPE_CHECKING:  # a reader never writes
    from consumer.store.transaction import Transaction


class Applied(Struct, frozen=True):
    """A record's latest put or removal. `reason` is a removal's."""

    stream: str
    position: int
    record_id: str
    action: Literal["put", "removal"]
    applied_at: str
    reason: RemovalReason | None


def after(sql: Sql, stream: StreamRow, position: int, limit: int) -> list[Applied]:
    return [
        Applied(
            stream.name,
            it.position,
            it.record_id,
            "removal" if it.reason else "put",
            timestamp(it.applied_at_millis),
            it.reason,
        )
        for it in log.page(sql, stream.id, max(0, min(position, log.END)), limit)
    ]


def is_known(sql: Sql, stream: StreamRow, position: int) -> bool:
    """False for one from before the mirror was restored, rebuilt or dropped: removals since then may have no mark."""
    query = "SELECT 1 FROM witness_skips WHERE stream_id = ? AND lowest <= ? AND highest >= ?"
    return position <= 0 or (position <= stream.progress.position and not sql.rows(query, [stream.id, *[position] * 2]))


def skip_to(source_millis: int, transaction: "Transaction") -> None:
    """As a load or a reconcile begins. Whoever holds a position in between got it from a log that is gone."""
    last, floor = transaction.progress.position, log.floor_at(source_millis)
    if floor > last + 1:
        row = (transaction.records.stream_id, last + 1, floor - 1)
        transaction.sql.insert("witness_skips", ("stream_id", "lowest", "highest"), [row])
        transaction.update(position=floor)
