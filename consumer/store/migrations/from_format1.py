"""Converts what format 1 stored. In later formats the mirror is a log, and a webhook is a cursor in it."""

import time
from collections.abc import Callable

import msgspec
from msgspec.json import decode

from consumer.sources.qilbeedb.wire import parse
from consumer.store import kept
from consumer.store.database import POSITION_BITS, Sql
from consumer.store.migrations.tables import Editor, Table, add_missing, indexes_deferred, paged
from consumer.store.records import jsonb_safe
from consumer.store.streams import as_json

OLD_RECORDS = "witness_records_1"
RETIRED = (OLD_RECORDS, *(f"witness_{it}" for it in ("unsettled", "queues", "outbox", "backfills", "metadata_1")))
QUEUE = "FROM witness_outbox WHERE stream_id = ? AND webhook = ?"
NEXT_MESSAGES = f"{QUEUE} AND urgent = 0 AND sequence > ? ORDER BY sequence LIMIT 20"
ROWS_AT_ONCE = 20_000


def convert(editor: Editor, note: Callable[[str], None]) -> None:
    """Moves the rows to the current tables. The caller drops the `RETIRED` ones, once no view depends on them."""
    sql = editor.sql
    editor.rename_table("witness_records", OLD_RECORDS)
    add_missing(editor)
    for name in ("witness_records", "witness_marks", "witness_skips"):  # The typed reader needs these.
        editor.copy_grants(name, [OLD_RECORDS])
    sql.run("INSERT INTO witness_notes (stream_id, record_id, due, note) SELECT * FROM witness_unsettled")
    note_lineage(sql)
    note("converting the messages that wait")
    convert_queues(sql)
    for index in ("by_id", "by_expiry"):
        sql.run(f"DROP INDEX witness_records_{index}")
    editor.create_table(Table("witness_metadata_1", "id serial, metadata text"))
    with indexes_deferred(editor, "witness_records"):
        copy_records(sql, note)
        note("every record is copied; building the indexes")
    note("every record is copied; building the search index")
    editor.create_search_index()


def copy_records(sql: Sql, note: Callable[[str], None]) -> None:
    """Copies the records in parts, deleting each old part. Old ids rose with each write, so they give the order."""
    [(total,)] = sql.rows(f"SELECT count(*) FROM {OLD_RECORDS}")
    after = copied = 0
    literal = sql.dialect.json_quote.format(text="o.text")
    found = sql.dialect.find.format(text="o.record", part=literal)
    same = """stream_id, record_id, revision, expires_at_millis, valid_until_millis, created_at_millis,
        modified_at_millis, event_time_millis, kind, tags, record, more_text, search_text"""
    while copied < total:
        note(f"{copied:,} of {total:,} records")
        part = f"SELECT id FROM {OLD_RECORDS} WHERE id > ? ORDER BY id LIMIT {ROWS_AT_ONCE}"
        [(through,)] = sql.rows(f"SELECT max(id) FROM ({part}) part", [after])
        note_metadata(sql, after, through)
        # The OFFSET keeps the subquery apart, so that each text is looked for only once.
        copied += sql.run(
            f"""INSERT INTO witness_records (id, applied_at_millis, text_at, text_length, text, metadata, {same})
            SELECT (stream_id << {POSITION_BITS}) + id, ?, nullif(at, 0), CASE WHEN at > 0 THEN -size END,
            CASE WHEN at = 0 THEN text END, metadata, {same}
            FROM (SELECT o.*, m.metadata, {found} AS at, length({literal}) AS size FROM {OLD_RECORDS} o
                LEFT JOIN witness_metadata_1 m ON m.id = o.id WHERE o.id > ? AND o.id <= ?
                LIMIT {ROWS_AT_ONCE} OFFSET 0) part""",
            [int(time.time() * 1000), after, through],
        )
        sql.run("DELETE FROM witness_metadata_1 WHERE id > ?", [after])
        sql.discard(OLD_RECORDS, through)
        after = through


def note_metadata(sql: Sql, after: int, through: int) -> None:
    """Stores the metadata of these records for the copy. Neither database's JSON functions can parse every record."""
    has_some = sql.dialect.find.format(text="""replace(o.record, '"metadata":{}', '')""", part="""'"metadata"'""")
    query = f"""SELECT o.id, s.source, o.record FROM {OLD_RECORDS} o CROSS JOIN witness_streams s
        WHERE s.id = o.stream_id AND o.id > ? AND o.id <= ? AND {has_some} > 0 ORDER BY o.id LIMIT 500"""
    while found := sql.rows(query, [after, through]):
        rows = [
            (key, jsonb_safe(parse(text).metadata_json) if source == "qilbeedb" else "{}")
            for key, source, text in found
        ]
        sql.insert("witness_metadata_1", ("id", "metadata"), rows)
        after = found[-1][0]


def note_lineage(sql: Sql) -> None:
    """Stores what the rows that a reconcile kept were derived from, through every generation in the mirror."""
    query = """SELECT d.id, d.stream_id, d.record_id, s.source, d.record FROM witness_displaced d
        CROSS JOIN witness_streams s WHERE s.id = d.stream_id AND d.record IS NOT NULL AND d.id > ?
        ORDER BY d.id LIMIT 500"""
    streams = set()
    for _, stream_id, record_id, source, text in paged(sql, query):
        for cited, _ in parse(text).sources if source == "qilbeedb" else ():
            sql.run(f"{kept.INSERT_LINEAGE} VALUES (?, ?, ?) ON CONFLICT DO NOTHING", [stream_id, record_id, cited])
            streams.add(stream_id)
    for stream_id in streams:
        kept.copy_links(sql, stream_id)
        kept.trim_links(sql, stream_id)


class Removals(msgspec.Struct):
    removals: list[dict[str, str]] = []


class Body(msgspec.Struct):
    data: Removals


def convert_queues(sql: Sql) -> None:
    """Turns the queued messages into marks and cursors. The marks take the positions that follow the records'."""
    [(last_id,)] = sql.rows(f"SELECT coalesce(max(id), 0) FROM {OLD_RECORDS}")
    for stream_id, progress_json, report_json in sql.rows("SELECT id, progress, report FROM witness_streams"):
        progress, head = decode(progress_json), last_id
        queues = sql.rows("SELECT webhook, sequence FROM witness_queues WHERE stream_id = ?", [stream_id])
        resent = {name for (name,) in sql.rows("SELECT target FROM witness_backfills WHERE stream_id = ?", [stream_id])}
        for name, sequence in queues:
            head = add_marks(sql, stream_id, name, head)
            add_cursor(sql, stream_id, name, sequence, progress.get("epoch", 1), last_id, name in resent)
        # Only a handler's name has a colon.
        handler = next((name for name in decode(report_json).get("effects", ()) if ":" in name), None)
        fill = {"position": 0, "marks_after": head} if handler in resent else None
        sql.run(
            "UPDATE witness_streams SET progress = ?, position = ?, dropped = 0, binding = ? WHERE id = ?",
            [
                as_json(progress | {"position": head, "handler": handler, "fill": fill}),
                head,
                as_json(progress.get("binding") or {}),
                stream_id,
            ],
        )
        sql.run("UPDATE witness_history SET position = ? WHERE stream_id = ?", [head, stream_id])


def add_marks(sql: Sql, stream_id: int, name: str, head: int) -> int:
    """Adds a mark for each queued removal, and returns the last position. Other webhooks get it again, harmlessly."""
    for _, at_millis, body in paged(sql, f"SELECT sequence, at_millis, body {NEXT_MESSAGES}", [stream_id, name]):
        for removal in decode(body, type=Body).data.removals:
            head += sql.run(
                """INSERT INTO witness_marks (id, stream_id, record_id, reason, applied_at_millis)
                VALUES (?, ?, ?, ?, ?) ON CONFLICT (stream_id, record_id) DO NOTHING""",
                [
                    (stream_id << POSITION_BITS) + head + 1,
                    stream_id,
                    removal["record_id"],
                    removal["reason"],
                    at_millis,
                ],
            )
    return head


def add_cursor(sql: Sql, stream_id: int, name: str, sequence: int, epoch: int, position: int, resend: bool) -> None:
    """Adds a webhook's cursor. It stands before the oldest row that a waiting message names and each waiting notice."""
    first_put = f"SELECT min(id + 0) FROM {OLD_RECORDS} WHERE stream_id = ? AND record_id = ANY(?)"
    for _, ids in paged(sql, f"SELECT sequence, put_ids {NEXT_MESSAGES}", [stream_id, name]):
        [(oldest,)] = sql.rows(first_put, [stream_id, decode(ids)])
        position = position if oldest is None else min(position, oldest - 1)

    def delivered(comparison: str) -> int:
        [(entry,)] = sql.rows(
            f"""SELECT coalesce(max(id), 0) FROM witness_history WHERE stream_id = ? AND at_millis < coalesce(
            (SELECT min(at_millis) {QUEUE} AND type LIKE 'stream.%' AND type {comparison} 'stream.reconciled'), ?)""",
            [stream_id, stream_id, name, 2**62],
        )
        return int(entry)

    alerts, repairs = delivered("<>"), delivered("=")
    point = {"position": position, "sequence": sequence, "epoch": epoch, "repairs": repairs}
    state = {"point": point, "highest": sequence, "alerts": alerts, "full_due": "backfill" if resend else None}
    sql.insert(
        "witness_cursors",
        ("stream_id", "name", "lease", "version", "position", "alerts", "repairs", "in_full", "state"),
        [(stream_id, name, 0, 0, position, alerts, repairs, int(resend), as_json(state))],
    )
