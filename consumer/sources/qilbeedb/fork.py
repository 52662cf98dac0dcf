"""Finds where a restored history leaves the one that the mirror applied."""

from collections.abc import Sequence
from typing import Any

from consumer.base.text import timestamp
from consumer.model import Witness
from consumer.sources.qilbeedb.client import Client
from consumer.sources.qilbeedb.wire import Cursor, Position


async def holds(client: Client, cursor: Cursor) -> bool:
    return (await client.diagnose(cursor))[0].witness_status == "compatible"


async def count_surviving(client: Client, cursors: Sequence[Cursor]) -> int:
    """A cursor vouches for all before it, so a trail is compatible up to one point, and never after."""
    low, high = 0, len(cursors)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if await holds(client, cursors[middle]) else (low, middle)
    return low


async def find_fork(
    client: Client, applied: Cursor, tip: Cursor | None, trail: Sequence[tuple[int, Witness]]
) -> dict[str, Any]:
    cursors = [Position.of(witness).applied for _, witness in trail] + [applied]
    low = await count_surviving(client, cursors)
    survivor = cursors[low - 1].sequence if low else None
    may_survive = cursors[low].sequence - 1 if low < len(cursors) else applied.sequence
    same_journal = tip and (tip.journal_id, tip.generation) == (applied.journal_id, applied.generation)
    may_survive = min(may_survive, tip.sequence) if tip and same_journal else 0
    return {
        "survives": survivor,
        "survives_at": timestamp(trail[min(low, len(trail)) - 1][0]) if low and trail else None,
        "lost_at_least": applied.sequence - max(may_survive, survivor or 0),
        "lost_at_most": applied.sequence - (survivor or 0),
    }
