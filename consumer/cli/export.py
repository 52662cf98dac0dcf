"""The rows that reconciling displaced: writing them out as JSON Lines, and deleting them."""

import json
import re
from collections.abc import Callable
from typing import IO

from consumer.base.text import UNPRINTABLE, timestamp
from consumer.sources import registry
from consumer.store import kept
from consumer.store.database import Database, Sql
from consumer.store.streams import StreamRow


def export(sql: Sql, stream: StreamRow, file: IO[str], on_row: Callable[[], None], *, scoped: bool) -> int:
    """Returns the number of lines. Each `record` is the stored text, so its numbers stay exact."""
    lines, scope = 0, {"scope": scope_of(stream)} if scoped else {}
    for row in kept.every(sql, stream.id):
        head: dict[str, object] = {
            "stream": stream.name,
            **scope,
            "record_id": row.record_id,
            "action": row.action,
            "epoch": row.epoch,
        }
        written_at = row.loss.written_at_millis
        head |= {"cause": row.loss.cause, "displaced_at": timestamp(row.at_millis)}
        head |= {"written_at": timestamp(written_at) if written_at else None, "new_record_id": row.new_id}
        file.write(f'{json.dumps(head)[:-1]}, "record": {UNPRINTABLE.sub(respelt, row.record or "null")}}}\n')
        lines += 1
        on_row()
    return lines


def scope_of(stream: StreamRow) -> dict[str, str | None]:
    """The part of its binding that its source's view shows."""
    binding, view = stream.progress.binding or {}, registry.descriptor(stream.source).view
    return {it.name: binding.get(it.field or it.name) for it in view.columns if it.kind == "binding"}


def respelt(found: re.Match[str]) -> str:
    """The same JSON on one harmless line. Raw white space is only ever outside a string, and the rest inside."""
    return " " if found[0] in "\t\r\n" else f"\\u{ord(found[0]):04x}"


def prune(database: Database, stream_id: int, mark: kept.Mark, record_id: str | None) -> int:
    """In small transactions, so that a worker keeps writing."""
    pruned = 0
    while True:
        with database.write() as sql:
            deleted = kept.prune(sql, stream_id, mark, record_id)
        if not deleted:
            return pruned
        pruned += deleted
