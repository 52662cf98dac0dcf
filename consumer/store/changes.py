"""A stream's log as applications see it: the rows of the `changes` view."""

from typing import Literal

from msgspec import Struct

from consumer.base.text import timestamp
from consumer.model import RemovalReason
from consumer.store import log
from consumer.store.database import Sql
from consumer.store.streams import StreamRow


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
