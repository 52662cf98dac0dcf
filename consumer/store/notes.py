"""What a source keeps about a record beside its row or its mark: a reminder, and newer evidence.

They change with each event, and rewriting a wide row would cost a whole page.
"""

from collections.abc import Collection, Mapping

from consumer.model import Note, StoredNote
from consumer.store.database import Sql

COLUMNS = ("stream_id", "record_id", "due", "note", "evidence")
SIGN = 2**63  # subtracted from a position, so that all 64 bits fit a signed column and still sort
NEWEST_EVIDENCE = """coalesce((SELECT n.evidence FROM witness_notes n
    WHERE n.stream_id = m.stream_id AND n.record_id = m.record_id), m.evidence)"""
NOTHING = StoredNote(None, None, None)


def store(
    sql: Sql,
    stream_id: int,
    stored: Mapping[str, StoredNote],
    notes: Mapping[str, Note | None],
    evidence: Mapping[str, str],
    written: Collection[str],
) -> None:
    """The records that were just `written` have their evidence in their rows, so they need only a reminder."""
    changed = sorted(notes.keys() | (evidence.keys() - written) | (stored.keys() & written))
    rows = []
    for key in changed:
        was = stored.get(key, NOTHING)
        due, text, newest = was.due, was.text, evidence.get(key) or was.evidence
        if key in notes:
            due, text = (note.due - SIGN, note.text) if (note := notes[key]) else (None, None)
        if text or (newest and key not in written):
            rows.append((stream_id, key, due, text, newest))
    if changed:
        sql.run("DELETE FROM witness_notes WHERE stream_id = ? AND record_id = ANY(?)", [stream_id, changed])
    sql.insert("witness_notes", COLUMNS, rows)


def due(sql: Sql, stream_id: int, position: int, limit: int) -> dict[str, str]:
    query = "SELECT record_id, note FROM witness_notes WHERE stream_id = ? AND due <= ? ORDER BY due LIMIT ?"
    return dict(sql.rows(query, [stream_id, position - SIGN, limit]))


def any_waiting(sql: Sql, stream_id: int) -> bool:
    return bool(due(sql, stream_id, 2**64 - 1, 1))


def forget_reminders(sql: Sql, stream_id: int) -> None:
    sql.run("UPDATE witness_notes SET due = NULL, note = NULL WHERE stream_id = ? AND due IS NOT NULL", [stream_id])
