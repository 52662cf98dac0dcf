"""The rows that a reconcile displaced and kept, and the commands that write them back.

A row's commands are stored in the row, so whatever erases its text erases them too.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from consumer.losses import CAUSES, RESTORED_FROM, Loss, Write
from consumer.model import Change, Record
from consumer.store import lineage
from consumer.store.database import Sql, u64
from consumer.store.streams import as_json

TEXT_ROWS = 200
PRUNE_ROWS = 2000
COLUMNS = """id, record_id, epoch, at_millis, action, {record}, {writes}, new_id, new_revision,
    coalesce(cause, 'unknown'), revision, written_at_millis, evidence"""
PENDING = "stream_id = ? AND new_revision IS NULL"
ONE_PENDING = f"{PENDING} AND id = ? AND record_id = ?"  # SQLite gives a deleted row's id to the next
ORIGIN = re.compile(rf'"{RESTORED_FROM}"\s*:\s*"([\w-]+)"')

decode_writes = msgspec.json.Decoder(list[Write]).decode


class Kept(NamedTuple):
    id: int
    record_id: str
    epoch: int
    at_millis: int
    action: str  # what reconciling did to the mirror: added, changed, removed or none
    record: str | None  # the row as it was before
    writes: list[Write]
    new_id: str | None  # the record that was last written for it
    new_revision: int | None  # set once the mirror has applied that, and the text is erased
    loss: Loss


class Mark(NamedTuple):
    """How far the kept rows go. An id alone would not do: SQLite gives a deleted row's to the next."""

    id: int
    epoch: int
    at_millis: int


class Summary(NamedTuple):
    actions: dict[str, int]
    causes: dict[str, int]
    put_back: int  # these have no text any more, and count under neither of the others


def keep(
    sql: Sql, stream_id: int, epoch: int, at_millis: int, rows: Sequence[tuple[str, str, str | None, Loss]]
) -> None:
    """Each is a record's id, the action, the text and the loss."""
    columns = ("stream_id", "epoch", "at_millis", "record_id", "action", "record", *Loss._fields)
    values = [
        (stream_id, epoch, at_millis, key, action, text, cause, revision and u64(revision), written_at, evidence)
        for key, action, text, (cause, revision, written_at, evidence) in rows
    ]
    sql.insert("witness_displaced", columns, values)


def select(sql: Sql, stream_id: int, condition: str, *params: object, text: bool = True) -> list[Kept]:
    columns = COLUMNS.format(record="record" if text else "NULL", writes="writes" if text else "NULL")
    found = sql.rows(
        f"SELECT {columns} FROM witness_displaced WHERE stream_id = ? AND {condition}", [stream_id, *params]
    )
    return [as_kept(row) for row in found]


def select_any(sql: Sql, stream_id: int, condition: str, ids: Collection[str]) -> Iterator[Kept]:
    """The condition ends in the column that holds these ids. Rows carry text, so few are read at a time."""
    keys = list(ids)
    for start in range(0, len(keys), TEXT_ROWS):
        yield from select(sql, stream_id, f"{condition} = ANY(?)", keys[start : start + TEXT_ROWS])


def as_kept(row: Sequence[Any]) -> Kept:
    *head, writes, new_id, new_revision, cause, revision, written_at, evidence = row
    loss = Loss(cause, revision and int(revision), written_at, evidence)
    return Kept._make([*head, decode_writes(writes or "[]"), new_id, new_revision and int(new_revision), loss])


def every(sql: Sql, stream_id: int) -> Iterator[Kept]:
    after = 0
    while found := select(sql, stream_id, f"id > ? ORDER BY id LIMIT {TEXT_ROWS}", after):
        yield from found
        after = found[-1].id


def summary(sql: Sql, stream_id: int, epoch: int | None = None) -> Summary:
    actions, put_back = {"added": 0, "changed": 0, "removed": 0}, 0
    causes: dict[str, int] = dict.fromkeys(CAUSES, 0)
    for action, cause, done, count in sql.rows(
        f"""SELECT action, coalesce(cause, 'unknown'), count(new_revision), count(*) FROM witness_displaced
        WHERE stream_id = ? {"AND epoch = ?" if epoch else ""} GROUP BY 1, 2""",
        [stream_id, epoch] if epoch else [stream_id],
    ):
        actions[action] = actions.get(action, 0) + count - done
        causes[cause] += count - done
        put_back += done
    return Summary(actions, causes, put_back)


def mark(sql: Sql, stream_id: int) -> Mark:
    query = "SELECT max(id), max(epoch), max(at_millis) FROM witness_displaced WHERE stream_id = ?"
    return Mark(*(latest or 0 for latest in sql.rows(query, [stream_id])[0]))


def prune(sql: Sql, stream_id: int, through: Mark, record_id: str | None = None) -> int:
    """Deletes some of the rows that were there at the mark, and returns how many."""
    one = [] if record_id is None else [record_id]
    return sql.run(
        f"""DELETE FROM witness_displaced WHERE id IN (SELECT id FROM witness_displaced
        WHERE stream_id = ? AND id <= ? AND epoch <= ? AND at_millis <= ? {"AND record_id = ?" if one else ""}
        LIMIT {PRUNE_ROWS})""",
        [stream_id, *through, *one],
    )


def pending_ids(sql: Sql, stream_id: int, after: int) -> list[int]:
    query = f"SELECT id FROM witness_displaced WHERE {PENDING} AND id > ? ORDER BY id LIMIT {PRUNE_ROWS}"
    return [key for (key,) in sql.rows(query, [stream_id, after])]


def distinct_evidence(sql: Sql, stream_id: int) -> list[str]:
    """The oldest first."""
    query = (
        f"SELECT evidence FROM witness_displaced WHERE {PENDING} AND evidence IS NOT NULL GROUP BY 1 ORDER BY min(id)"
    )
    return [evidence for (evidence,) in sql.rows(query, [stream_id])]


def senders(sql: Sql, stream_id: int) -> set[str]:
    """The subjects whose commands are unanswered."""
    query = "SELECT DISTINCT sender FROM witness_displaced WHERE stream_id = ? AND writes IS NOT NULL"
    return {sender for (sender,) in sql.rows(query, [stream_id]) if sender is not None}


def store_writes(sql: Sql, stream_id: int, row: Kept, writes: Sequence[Write], sender: str | None) -> bool:
    """False if the row has been erased meanwhile."""
    answered = [write.record_id for write in writes if write.record_id]
    values = [as_json(writes) if writes else None, sender if len(answered) < len(writes) else None]
    return bool(
        sql.run(
            f"UPDATE witness_displaced SET writes = ?, sender = ?, new_id = ? WHERE {ONE_PENDING}",
            [*values, answered[-1] if answered else None, stream_id, row.id, row.record_id],
        )
    )


def doubt_unanswered(sql: Sql, stream_id: int) -> None:
    """A restore has lost a delete, perhaps of a copy that we never read. Its create, sent again, would revive it."""
    sql.run(
        """UPDATE witness_displaced SET cause = 'unknown', writes = NULL, sender = NULL
        WHERE stream_id = ? AND cause = 'lost_create' AND writes IS NOT NULL AND new_id IS NULL""",
        [stream_id],
    )


def finish(sql: Sql, stream_id: int, row: Kept, write: Write) -> None:
    """Leaves only the pair of ids."""
    sql.run(
        f"""UPDATE witness_displaced SET record = NULL, writes = NULL, sender = NULL, new_id = ?, new_revision = ?
        WHERE {ONE_PENDING}""",
        [write.record_id, u64(write.revision), stream_id, row.id, row.record_id],
    )
    lineage.note_copy(sql, stream_id, row.record_id, write.record_id or row.record_id)


def has_writes(sql: Sql, stream_id: int) -> bool:
    query = "SELECT 1 FROM witness_displaced WHERE stream_id = ? AND writes IS NOT NULL LIMIT 1"
    return bool(sql.rows(query, [stream_id]))


def erase_deleted(sql: Sql, stream_id: int, ids: Collection[str]) -> None:
    """Whatever is kept of these records, of those that they were put back for, and of all that derives from either."""
    if ids and sql.rows("SELECT 1 FROM witness_displaced WHERE stream_id = ? LIMIT 1", [stream_id]):
        sql.run("DELETE FROM witness_displaced WHERE stream_id = ? AND record_id = ANY(?)", [stream_id, [*ids]])
        for row in select_any(sql, stream_id, "writes IS NOT NULL AND new_id", ids):
            finish(sql, stream_id, row, last_answered(row))
        for ended in lineage.take_descendants(sql, stream_id, ids):
            text = "record IS NOT NULL AND record_id"  # a lost delete has none, and must still be made again
            for row in select_any(sql, stream_id, f"new_id IS NOT NULL AND {text}", ended):
                finish(sql, stream_id, row, last_answered(row))
            sql.run(f"DELETE FROM witness_displaced WHERE stream_id = ? AND {text} = ANY(?)", [stream_id, ended])


def last_answered(row: Kept) -> Write:
    return [write for write in row.writes if write.record_id][-1]


def erase_applied(sql: Sql, stream_id: int, puts: Sequence[Record], changes: Sequence[Change]) -> None:
    """Erases each row whose last write is among these. A new record's metadata can stand for a lost receipt."""
    if not (puts or changes) or not has_writes(sql, stream_id):
        return
    seen = {(put.record_id, put.revision, put.modified_at_millis) for put in puts}
    seen.update((change.record_id, change.revision, change.at_millis) for change in changes)
    copies = {origin: put.record_id for put in puts if (origin := restored_from(put))}
    for row in select_any(sql, stream_id, "sender IS NOT NULL AND new_id IS NULL AND record_id", copies):
        if row.writes[0].kind == "creates":
            store_writes(
                sql, stream_id, row, [replace(row.writes[0], record_id=copies[row.record_id], revision=1)], None
            )
    for row in select_any(sql, stream_id, "writes IS NOT NULL AND new_id", {key for key, _, _ in seen}):
        write = row.writes[-1]
        if write.last and (write.kind == "creates" or (write.record_id, write.revision, write.at_millis) in seen):
            finish(sql, stream_id, row, write)


def restored_from(record: Record) -> str | None:
    """Found by its spelling, since metadata may be too deep to parse."""
    found = ORIGIN.search(record.metadata_json)
    return found[1] if found else None


def newest(sql: Sql, stream_id: int, ids: Collection[str]) -> dict[str, int]:
    """Of each record's kept rows. A second restore can leave it two."""
    query = "SELECT record_id, max(id) FROM witness_displaced WHERE stream_id = ? AND record_id = ANY(?) GROUP BY 1"
    return dict(sql.rows(query, [stream_id, [*ids]]))
