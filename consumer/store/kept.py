"""Stores the rows that a reconcile keeps, the copies that a put-back makes, and what kept rows were derived from.

A kept row is never deleted, because a later restore and the incident's report both need it. Only its text is erased.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from consumer.losses import CAUSES, ORIGIN, Family, Kept, Outcome, same_payload, same_version
from consumer.model import Record, Step
from consumer.store.database import Sql, u64

TEXT_ROWS = 200  # how many rows are read at a time when they carry text
CHUNK = 2000
COLUMNS = """record_id, action, cause, {record}, CAST(revision AS text), written_at_millis, evidence, last_event,
    outcome, epoch, at_millis, id, new_id, CAST(new_revision AS text), new_event, sender, writes"""
OPEN = "stream_id = ? AND outcome = 'kept'"
ENDS = "action IN ('added', 'none')"
DOUBT = "cause = 'unknown', sender = NULL"
INSERT_LINEAGE = "INSERT INTO witness_lineage (stream_id, record_id, source_id)"


class Tally(NamedTuple):
    """The number of kept rows that are alike, and the times of the first and the last write among them."""

    epoch: int
    action: str
    cause: str
    outcome: Outcome
    listed: int  # 1 if they appear in an export
    rows: int
    first_millis: int | None
    last_millis: int | None


def keep(sql: Sql, stream_id: int, epoch: int, at_millis: int, rows: Sequence[Kept]) -> None:
    """Stores new rows. A new end replaces the record's earlier one, unless an earlier reconcile left that `unknown`."""
    # A create that went unanswered may have succeeded, and a client may have changed that copy before we read it. If
    # the source has now lost a changed record that we cannot place, sending the create again could revive or double it.
    vanished = [row for row in rows if row.cause == "lost_create" or row.outcome == "absent"]
    changed = {row.record_id for row in vanished if (row.revision or 0) > 1}
    if changed and changed - families(sql, stream_id, changed, text=False).keys():
        change(sql, stream_id, DOUBT, "sender IS NOT NULL")
    if ended := [row.record_id for row in rows if row.is_end]:
        close(
            sql,
            stream_id,
            "absent",
            f"{ENDS} AND (cause <> 'unknown' OR epoch = ?) AND record_id = ANY(?)",
            epoch,
            ended,
        )
    columns = ("record_id", "action", "cause", "record", "revision", "written_at_millis", "evidence", "last_event")
    values = [
        (
            *(it.record_id, it.action, it.cause, it.record, it.revision and u64(it.revision), it.written_at_millis),
            *(it.fork, it.provenance, it.outcome, int(it.outcome == "kept"), stream_id, epoch, at_millis),
        )
        for it in rows
    ]
    sql.insert("witness_displaced", (*columns, "outcome", "listed", "stream_id", "epoch", "at_millis"), values)


def select(sql: Sql, stream_id: int, condition: str, *params: object, text: bool = True) -> list[Kept]:
    columns = COLUMNS.format(record="record" if text else "NULL")
    query = f"SELECT {columns} FROM witness_displaced WHERE stream_id = ? AND {condition}"
    return msgspec.convert(sql.rows(query, [stream_id, *params]), list[Kept], strict=False)


def every(sql: Sql, stream_id: int, condition: str, *params: object, text: bool = True) -> Iterator[Kept]:
    """Yields the rows that meet the condition, the oldest first. It holds only a few in memory."""
    after, rest = 0, f"AND id > ? ORDER BY id LIMIT {TEXT_ROWS if text else CHUNK}"
    while found := select(sql, stream_id, f"{condition} {rest}", *params, after, text=text):
        yield from found
        after = found[-1].id


def any_stored(sql: Sql, stream_id: int) -> bool:
    return bool(sql.rows("SELECT 1 FROM witness_displaced WHERE stream_id = ? LIMIT 1", [stream_id]))


def distinct(sql: Sql, stream_id: int, column: str, condition: str) -> list[Any]:
    query = f"SELECT DISTINCT {column} FROM witness_displaced WHERE stream_id = ? AND {condition} ORDER BY 1"
    return [value for (value,) in sql.rows(query, [stream_id]) if value is not None]


def families(sql: Sql, stream_id: int, ids: Collection[str], *, text: bool = True) -> dict[str, Family]:
    """Returns, by record id, the family of each of these records that has a kept row or is a copy."""
    copies = "SELECT record_id, origin FROM witness_copies WHERE stream_id = ? AND {} = ANY(?) ORDER BY record_id"
    origins = dict(sql.rows(copies.format("record_id"), [stream_id, [*ids]]))
    origins |= sql.rows(copies.format("origin"), [stream_id, [origins.get(key, key) for key in ids]])
    members, rows = defaultdict[str, list[str]](list), defaultdict[str, list[Kept]](list)
    for copy, origin in origins.items():
        members[origin].append(copy)
    related = [*ids, *origins, *members]
    for row in sorted(select(sql, stream_id, "record_id = ANY(?)", related, text=text), key=lambda row: row.id):
        rows[origins.get(row.record_id, row.record_id)].append(row)
    found = [Family([origin, *members[origin]], rows[origin]) for origin in rows]
    return {key: family for family in found for key in family.ids}


def tallies(sql: Sql, stream_id: int) -> list[Tally]:
    query = """SELECT epoch, action, cause, outcome, listed, count(*), min(written_at_millis), max(written_at_millis)
        FROM witness_displaced WHERE stream_id = ? GROUP BY 1, 2, 3, 4, 5"""
    return [Tally(*row) for row in sql.rows(query, [stream_id])]


def open_counts(sql: Sql) -> dict[str, dict[str, int]]:
    """Counts the rows that are neither put back nor pruned, by the name of their stream and then by cause."""
    query = """SELECT s.name, cause, count(*) FROM witness_displaced d JOIN witness_streams s ON s.id = d.stream_id
        WHERE outcome = 'kept' GROUP BY 1, 2"""
    counts = defaultdict[str, dict[str, int]](dict)
    for name, cause, count in sorted(sql.rows(query), key=lambda row: CAUSES.index(row[1])):
        counts[name][cause] = count
    return dict(counts)


def by_cause(found: Collection[Tally]) -> dict[str, int]:
    return {cause: sum(it.rows for it in found if it.cause == cause) for cause in CAUSES}


def change(sql: Sql, stream_id: int, assignments: str, condition: str, *params: object) -> int:
    """Updates the open rows that meet the condition, and returns how many there were."""
    query = f"UPDATE witness_displaced SET {assignments} WHERE {condition} AND {OPEN}"
    return sql.run(query, [*params, stream_id])


def close(sql: Sql, stream_id: int, outcome: Outcome, condition: str, *params: object) -> int:
    """Gives open rows their outcome, and erases their text. Only a row that is back stays in the export."""
    assignments = f"outcome = '{outcome}', listed = {int(outcome == 'put_back')}, record = NULL, sender = NULL"
    return change(sql, stream_id, assignments, condition, *params)


def prune(sql: Sql, stream_id: int, ids: list[int]) -> int:
    """Takes rows out of the export, and erases their text. A row that was put back keeps that outcome."""
    query = "UPDATE witness_displaced SET listed = 0 WHERE stream_id = ? AND listed = 1 AND id = ANY(?)"
    return close(sql, stream_id, "pruned", "id = ANY(?)", ids) + sql.run(query, [stream_id, ids])


def move_fork(sql: Sql, stream_id: int, old: str, new: str) -> None:
    sql.run("UPDATE witness_displaced SET evidence = ? WHERE stream_id = ? AND evidence = ?", [new, stream_id, old])


def note_copy(sql: Sql, stream_id: int, row: Kept, origin: str, copy: str) -> None:
    """Records that `copy` was created for this row, so that no create of it is unanswered any more."""
    query = "INSERT INTO witness_copies (stream_id, record_id, origin) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    sql.run(query, [stream_id, copy, origin])
    change(sql, stream_id, "sender = NULL", "id = ?", row.id)


def revived_among(sql: Sql, stream_id: int, puts: Sequence[Record]) -> list[str]:
    """Returns the ids of the records whose end still stands, and which no client has written since that end."""
    found = families(sql, stream_id, [put.record_id for put in puts], text=False)
    ends = [(put, found[put.record_id].standing_end) for put in puts if put.record_id in found]
    return [put.record_id for put, end in ends if end and (put.modified_at_millis or 0) <= (end.written_at_millis or 0)]


def note_version(sql: Sql, stream_id: int, row: Kept, record_id: str, revision: int, digest: str | None) -> None:
    """Records the version by which the source has the row again."""
    assignments = "new_id = ?, new_revision = ?, new_event = ?"
    change(sql, stream_id, assignments, "id = ?", record_id, u64(revision), digest, row.id)


def note_applied(sql: Sql, stream_id: int, step: Step) -> None:
    """Closes the rows that are back, and erases those that are deleted, as the mirror applies a step.

    A row is back once the mirror holds the same content, or applies the event of the write that put it back.
    """
    recognise_copies(sql, stream_id, step.puts)
    applied = {(it.record_id, it.revision): it.id for it in step.changes}
    written = select(sql, stream_id, "outcome = 'kept' AND new_id = ANY(?)", [key for key, _ in applied], text=False)
    events = [(row, applied.get((row.new_id or "", row.new_revision or 0))) for row in written]
    back = {row.id for row, event in events if event and event.startswith(row.new_event or "")}
    found = families(sql, stream_id, [put.record_id for put in step.puts], text=False)
    for put in step.puts if found else ():
        row = found[put.record_id].wanted if put.record_id in found else None
        for it in select(sql, stream_id, "id = ?", row.id) if row and row.id not in back else ():
            if it.record and same_version(it.record, put.json):
                note_version(sql, stream_id, it, put.record_id, put.revision, "")
                back.add(it.id)
    if back:
        close(sql, stream_id, "put_back", "id = ANY(?)", sorted(back))
    erase_deleted(sql, stream_id, [it.record_id for it in step.removals if it.reason == "deleted"])


def recognise_copies(sql: Sql, stream_id: int, puts: Sequence[Record]) -> None:
    """Finds copies whose receipt we never stored, because of a kill or because the mirror was restored.

    An application may use the same metadata key. So the key alone counts only while our create is unanswered.
    """
    origins = {put.record_id: found[1] for put in puts if (found := ORIGIN.search(put.metadata_json))}
    known = families(sql, stream_id, [*origins, *origins.values()], text=False) if origins else {}
    for put in puts if known else ():
        if put.record_id not in known and (family := known.get(origins.get(put.record_id, ""))):
            for row in select(sql, stream_id, "record IS NOT NULL AND record_id = ?", origins[put.record_id]):
                if row.sender or (row.cause == "lost_create" and same_payload(row.record or "", put.json)):
                    note_copy(sql, stream_id, row, family.ids[0], put.record_id)


def erase_deleted(sql: Sql, stream_id: int, ids: Collection[str]) -> Collection[str]:
    """Erases what is kept of deleted records, of their copies, and of all that derives from either.

    Returns the ids in the families that it found.
    """
    found = families(sql, stream_id, ids, text=False) if ids else {}
    if found:
        close(sql, stream_id, "put_back", "cause = 'lost_delete' AND record_id = ANY(?)", [*found])
        erase(sql, stream_id, "record_id = ANY(?)", [*found])
    # Only rows with text are closed, since a lost delete must still be put back.
    for descendants in take_descendants(sql, stream_id, [*ids, *found]):
        erase(sql, stream_id, "record IS NOT NULL AND record_id = ANY(?)", descendants)
    return found


def erase(sql: Sql, stream_id: int, condition: str, ids: list[str]) -> None:
    close(sql, stream_id, "put_back", f"new_id IS NOT NULL AND {condition}", ids)
    close(sql, stream_id, "deleted", condition, ids)


def copy_links(sql: Sql, stream_id: int) -> None:
    """Copies the mirror's links between derived records and their sources, before a reconcile removes any row."""
    query = "SELECT stream_id, record_id, source_id FROM witness_links WHERE stream_id = ?"
    sql.run(f"{INSERT_LINEAGE} {query} ON CONFLICT DO NOTHING", [stream_id])


def trim_links(sql: Sql, stream_id: int) -> None:
    """Deletes the copied links, except those of rows that still have text, and those of their ancestors."""
    sql.run(
        """DELETE FROM witness_lineage WHERE stream_id = ? AND record_id IN (
            WITH RECURSIVE needed (id) AS (
                SELECT record_id FROM witness_displaced WHERE stream_id = ? AND record IS NOT NULL
                UNION SELECT source_id FROM needed CROSS JOIN witness_lineage WHERE stream_id = ? AND record_id = id)
            SELECT record_id FROM witness_lineage WHERE stream_id = ? EXCEPT SELECT id FROM needed)""",
        [stream_id] * 4,
    )


def take_descendants(sql: Sql, stream_id: int, ids: list[str]) -> Iterator[list[str]]:
    """Yields every generation of what derives from these records, a chunk at a time, and deletes their links."""
    query = f"SELECT record_id FROM witness_lineage WHERE stream_id = ? AND source_id = ANY(?) LIMIT {CHUNK}"
    work = [ids] if ids else []
    while work:
        if found := [key for (key,) in sql.rows(query, [stream_id, work[-1]])]:
            sql.run("DELETE FROM witness_lineage WHERE stream_id = ? AND record_id = ANY(?)", [stream_id, found])
            work.append(found)
            yield found
        else:
            work.pop()
