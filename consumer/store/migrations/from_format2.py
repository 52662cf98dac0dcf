"""Brings an older mirror to the current format. One of format 1 first goes through `from_format1`."""

import contextlib
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from consumer.base.logs import log as log_event
from consumer.base.runtime import long_job
from consumer.store import log, schema
from consumer.store.database import Sql, u64
from consumer.store.migrations import from_format1
from consumer.store.migrations.tables import Editor, add_missing, paged
from consumer.store.search import SPECIAL_LETTER

LOG_SECONDS = 2
CREATE_KEY = re.compile(r'"idempotency_key":"(put-back:\w+)"')


def upgrade(editor: Editor, version: int, put_views: Callable[[], None]) -> None:
    """Converts a mirror of an earlier format, and logs its progress."""
    with reporting() as note:
        editor.exclude_writers()  # An older worker finishes its write first, and its next write sees the new version.
        if version == 1:
            from_format1.convert(editor, note)
        add_missing(editor)
        editor.track_deleted_text()
        convert_obstacles(editor.sql)
        convert_kept_rows(editor.sql)
        fold_more_letters(editor.sql)
        editor.sql.run("UPDATE witness_schema SET version = ?", [schema.VERSION])
        put_views()
        note("all records are copied and indexed; finishing")
        for table in from_format1.RETIRED if version == 1 else ():
            editor.sql.run(f"DROP TABLE {table}")
    log_event(logging.INFO, "migrated", f"Migrated the mirror from format {version} to {schema.VERSION}.")


@contextlib.contextmanager
def reporting() -> Iterator[Callable[[str], None]]:
    """Keeps logging what a migration is doing, even inside one long statement. The caller notes each new step."""
    notes, done, started = ["preparing"], threading.Event(), time.monotonic()

    def report() -> None:
        said = f"Migrating to format {schema.VERSION}, {time.monotonic() - started:.0f} s so far: {notes[-1]}."
        log_event(logging.INFO, "migrating", said)

    def repeat() -> None:
        while not done.wait(LOG_SECONDS):
            report()

    report()
    threading.Thread(target=repeat, daemon=True).start()
    try:
        with long_job():
            yield notes.append
        report()
    finally:
        done.set()


def convert_kept_rows(sql: Sql) -> None:
    """Gives each kept row an outcome, and lists the copies. Of a row's commands only the key of its create stays."""
    sql.run("DROP INDEX IF EXISTS witness_displaced_sent")
    sql.run(
        """UPDATE witness_displaced SET cause = coalesce(cause, 'unknown'), listed = 1, new_event = '',
        outcome = CASE WHEN new_revision IS NULL THEN 'kept' ELSE 'put_back' END,
        written_at_millis = coalesce(written_at_millis, CASE WHEN revision IS NOT NULL THEN at_millis END)"""
    )
    origins: dict[tuple[int, str], str] = {}
    for stream_id, old, new in sql.rows(
        "SELECT stream_id, record_id, new_id FROM witness_displaced WHERE new_id <> record_id ORDER BY id"
    ):
        origins[stream_id, new] = origins.get((stream_id, old), old)
    sql.insert("witness_copies", ("stream_id", "record_id", "origin"), [(*key, it) for key, it in origins.items()])
    for (key,) in sql.rows("SELECT id FROM witness_displaced WHERE writes IS NOT NULL"):
        [(sender, text)] = sql.rows("SELECT sender, writes FROM witness_displaced WHERE id = ?", [key])
        first, last = json.loads(text)[0], json.loads(text)[-1]
        create_key = CREATE_KEY.search(first["command"]) if first["kind"] == "creates" else None
        written = [last["record_id"], u64(last["revision"])] if last["last"] and last["record_id"] else [None, None]
        sql.run(
            "UPDATE witness_displaced SET writes = ?, sender = ?, new_id = ?, new_revision = ? WHERE id = ?",
            [create_key and create_key[1], sender if create_key and not first["record_id"] else None, *written, key],
        )


def fold_more_letters(sql: Sql) -> None:
    """Indexes again each record that holds a letter such as ł or ø, which search now takes for its plain one."""
    size = sql.dialect.byte_size.format(text="search_text")
    query = f"""SELECT id, search_text, {sql.dialect.record_text}, coalesce(more_text, '') FROM witness_records r
        WHERE id <= ? AND id > ? AND {size} > length(search_text) ORDER BY id LIMIT 200"""
    for stream_id, progress in sql.rows("SELECT id, progress FROM witness_streams"):
        indexing = json.loads(progress).get("indexing", "words")
        for key, words, text, more in paged(sql, query, [log.key_of(stream_id, log.END)], log.key_of(stream_id, 0)):
            if SPECIAL_LETTER.search(words):
                sql.set_search_texts({key: sql.search_text(indexing, text, more)})


def convert_obstacles(sql: Sql) -> None:
    """Stores each stream's block and why its readers are refused, and parts each message from its advice."""

    def parted(message: str) -> dict[str, Any]:
        seen, mark, advice = message.rpartition(" Next: ")
        return {"message": seen, "advice": advice.removesuffix(".")} if mark else {"message": message}

    query = "SELECT id, halted, state, reason, heartbeat_millis, loaded, progress, report FROM witness_streams"
    for number, halted, state, reason, at_millis, loaded, progress_json, report_json in sql.rows(query):
        progress, report = json.loads(progress_json), json.loads(report_json)
        report |= parted(report["message"]) if report.get("message") else {}
        blocked = reason if state == "blocked" and reason != "handler_missing" and not halted else None
        if halt := progress.get("halt"):
            halt |= parted(halt["message"])
        elif blocked:
            progress["block"] = {"at_millis": at_millis, **report}
        only_behind = halted == "handler_failed" and not halt.get("needs_reconcile")
        refusal = blocked or (None if only_behind else halted) or (None if loaded else "not_loaded")
        sql.run(
            """UPDATE witness_streams SET blocked = ?, refusal = ?, progress = ?, report = ?,
            member = (SELECT count(*) FROM witness_members m WHERE m.name = witness_streams.name) WHERE id = ?""",
            [blocked, refusal, json.dumps(progress), json.dumps(report), number],
        )
