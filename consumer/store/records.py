"""Stores and reads one stream's records, together with what its source must remember about them.

A source remembers three things here. It keeps a note about a record in a table of its own, because notes change with
each event, and rewriting a wide row would cost a whole page. A source with an incomplete history also keeps its gaps
and the ids of the events that it has seen. Events that were pushed to us wait in the inbox.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from msgspec.json import decode

from consumer.model import Gap, Indexing, Record, Removal, Step, StoredMark, StoredNote, StoredRow
from consumer.ports import Due
from consumer.store import schema
from consumer.store.database import NO_NUL, NUL, Sql, storable, u64
from consumer.store.log import END, key_of
from consumer.store.views import CURRENT_MARK

T = TypeVar("T")
RANGE_ROWS = 250
REINDEXED_ROWS = 1000
RANGE_BYTES = 4 * 2**20
MARK_COLUMNS = ("id", "stream_id", "record_id", "reason", "revision", "applied_at_millis", "evidence")
SEEN_MILLIS = 40 * 24 * 3600 * 1000  # how long the id of an event is remembered

COLUMNS = (
    *("id", "stream_id", "record_id", "revision", "expires_at_millis", "valid_until_millis", "created_at_millis"),
    *("modified_at_millis", "event_time_millis", "applied_at_millis", "evidence", "kind", "text_at", "text_length"),
    *("tags", "metadata", "record", "text", "more_text", "search_text"),
)
NOTE_COLUMNS = ("stream_id", "record_id", "due", "note", "evidence")
SIGN = 2**63  # subtracted from a position, so that all 64 bits fit a signed column and still sort
NEWEST_PROVENANCE = """coalesce((SELECT n.evidence FROM witness_notes n
    WHERE n.stream_id = m.stream_id AND n.record_id = m.record_id), m.evidence)"""
NOTHING = StoredNote(None, None, None)
SHOWN = f"s.id = ? AND r.stream_id = s.id AND {schema.visible('?')}"
READ_COLUMNS = """r.record_id, coalesce(r.revision, 0), r.record, r.kind, r.text, r.text_at, r.text_length, r.more_text,
    r.tags, r.metadata, r.created_at_millis, r.modified_at_millis, r.event_time_millis, r.valid_until_millis"""

NESTING_MAX = 900
MAYBE_REFUSED = re.compile(r"\\u[0dD]|[eE][+-]?\d{4}|\d{1000}")
STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*+')
ESCAPE = re.compile(r"(?i)\\ud[89ab]..\\ud[c-f]..|(\\u0000|\\ud[89a-f]..)|\\.")
HUGE_NUMBER = re.compile(r"[eE][+-]?0*[1-9]\d{3}|\d{1000}")

encode = msgspec.json.Encoder().encode


class Records:
    """Reads and writes one stream's records inside one transaction."""

    def __init__(self, sql: Sql, stream_id: int, now_millis: int = 0) -> None:
        self.sql, self.stream_id, self._now_millis = sql, stream_id, now_millis
        self._known: dict[str, StoredRow | None] = {}  # from `held`, so that a write need not look again
        self._noted: dict[str, StoredNote] = {}  # from `notes`, so that `annotate` need not look again

    def held(self, ids: Collection[str]) -> dict[str, StoredRow]:
        """Returns the revision, expiry and provenance of each of these records that has a row."""
        columns = f"CAST(revision AS text), expires_at_millis, {NEWEST_PROVENANCE}, id"
        rows = self._select(columns, "witness_records", ids, StoredRow)
        self.absent(ids)
        self._known.update(rows)
        return rows

    def absent(self, ids: Iterable[str]) -> None:
        """Notes that these ids are known to have no row, so that a write need not look for them."""
        self._known.update(dict.fromkeys(ids))

    def marks(self, ids: Collection[str]) -> dict[str, StoredMark]:
        """Returns the removal marks of these records. A mark counts only while its record has no row."""
        return self._select(f"reason, {NEWEST_PROVENANCE}", "witness_marks", ids, StoredMark)

    def marks_after(self, record_id: str) -> dict[str, StoredMark]:
        """Returns the next marks after this id, in id order, of records that have no row."""
        found = self.sql.rows(
            f"""SELECT record_id, reason, {NEWEST_PROVENANCE} FROM witness_marks m
            WHERE stream_id = ? AND record_id > ? AND {CURRENT_MARK} ORDER BY record_id LIMIT {RANGE_ROWS * 8}""",
            [self.stream_id, record_id],
        )
        return {key: StoredMark(reason, provenance) for key, reason, provenance in found}

    def texts(self, ids: Collection[str]) -> dict[str, str]:
        """Returns the JSON of each of these records that has a row."""
        return {key: text for key, (text,) in self._select("record", "witness_records", ids, tuple[str]).items()}

    def notes(self, ids: Collection[str]) -> dict[str, StoredNote]:
        """Returns the source's notes about these records, and remembers them for `annotate`."""
        found = self._select("due, note, evidence", "witness_notes", ids, StoredNote)
        self._noted.update(found)
        return found

    def due(self, position: int, expired_by_millis: int, limit: int) -> Due:
        """Returns the records to read again: those whose note is due at this source position, or that expired."""
        noted = self._due_notes(position, limit)
        expiring = """SELECT record_id, expires_at_millis FROM witness_records
            WHERE stream_id = ? AND expires_at_millis {} ? ORDER BY expires_at_millis LIMIT ?"""
        expired = self.sql.rows(expiring.format("<="), [self.stream_id, expired_by_millis, limit - len(noted)])
        later = self.sql.rows(expiring.format(">"), [self.stream_id, expired_by_millis, 1])
        return Due(
            notes=noted,
            expired=dict(expired),
            next_expiry_millis=later[0][1] if later else None,
            any_notes=bool(self._due_notes(2**64 - 1, 1)),
        )

    def between(self, after: str, through: str | None) -> tuple[dict[str, str], bool]:
        """Returns the JSON of the first records in a range of ids, and whether they are all that it has.

        It stops once it has read `RANGE_BYTES`.
        """
        texts: dict[str, str] = {}
        bound, size = ([] if through is None else [through]), 0
        while size < RANGE_BYTES:
            found = self.sql.rows(
                f"""SELECT record_id, record FROM witness_records WHERE stream_id = ? AND record_id > ?
                {"AND record_id <= ?" if bound else ""} ORDER BY record_id LIMIT {RANGE_ROWS}""",
                [self.stream_id, after, *bound],
            )
            texts.update(found)
            if len(found) < RANGE_ROWS:
                return texts, True
            after, size = found[-1][0], size + sum(len(text) for _, text in found)
        return texts, False

    def remove(self, ids: Collection[str]) -> dict[str, StoredRow]:
        """Deletes these records, and returns the rows that they had. It leaves no mark."""
        self.held(set(ids).difference(self._known))
        rows = {record_id: row for record_id in ids if (row := self._known.pop(record_id, None))}
        if rows:
            self.sql.drop_records([row.key for row in rows.values()])
            self.delete("witness_links", rows)
        self.delete("witness_refusals", ids)
        return rows

    def add(
        self, records: Sequence[Record], after: int, provenance: Mapping[str, str], indexing: Indexing = "words"
    ) -> None:
        """Inserts records that have no row, at the positions that follow `after`."""
        if not records:
            return
        # In id order, so that each page of the index is visited once.
        stream_id, records = self.stream_id, sorted(records, key=attrgetter("record_id"))
        ids = range(key_of(stream_id, after + 1), key_of(stream_id, after + 1 + len(records)))
        self.sql.add_records(COLUMNS, self._as_rows(ids.start, records, provenance, indexing), ids)
        links = [(stream_id, r.record_id, source, u64(cited)) for r in records for source, cited in r.sources]
        self.sql.insert("witness_links", ("stream_id", "record_id", "source_id", "revision"), links)

    def reindex(self, after: int, indexing: Indexing) -> int | None:
        """Indexes the next rows again. It returns the position that it has reached, or None at the end."""
        base, sql = key_of(self.stream_id, 0), self.sql
        found = sql.rows(
            f"""SELECT id, {sql.dialect.record_text}, coalesce(more_text, '') FROM witness_records r
            WHERE id > ? AND id <= ? ORDER BY id LIMIT {REINDEXED_ROWS}""",
            [base + after, base + END],
        )
        if found:
            sql.set_search_texts({key: sql.search_text(indexing, text, more_text) for key, text, more_text in found})
        return found[-1][0] - base if len(found) == REINDEXED_ROWS else None

    def mark(
        self, removals: Sequence[Removal], after: int, revisions: Mapping[str, int], provenance: Mapping[str, str]
    ) -> None:
        """Stores a mark for each removal, at the positions that follow `after`."""
        self.delete("witness_marks", [removal.record_id for removal in removals])
        stream_id, now = self.stream_id, self._now_millis
        rows = [
            (
                key,
                stream_id,
                it.record_id,
                it.reason,
                u64(revisions.get(it.record_id, 0)),
                now,
                provenance.get(it.record_id),
            )
            for key, it in enumerate(removals, key_of(stream_id, after + 1))
        ]
        self.sql.insert("witness_marks", MARK_COLUMNS, rows)

    def annotate(self, step: Step) -> None:
        """Stores the step's notes, and the new provenance of each record whose row it did not write.

        A record that `notes` was not asked about counts as having no note. That saves a lookup for each new record.
        """
        written = {it.record_id for moved in (step.puts, step.removals) for it in moved}
        changed = sorted(step.notes.keys() | (step.provenance.keys() - written) | (self._noted.keys() & written))
        rows = []
        for key in changed:
            was = self._noted.get(key, NOTHING)
            due, text, newest = was.due, was.text, step.provenance.get(key) or was.provenance
            if key in step.notes:
                due, text = (note.due - SIGN, note.text) if (note := step.notes[key]) else (None, None)
            if text or (newest and key not in written):  # A row that was just written holds its own provenance.
                rows.append((self.stream_id, key, due, text, newest))
        if changed:
            delete = "DELETE FROM witness_notes WHERE stream_id = ? AND record_id = ANY(?)"
            self.sql.run(delete, [self.stream_id, changed])
        self.sql.insert("witness_notes", NOTE_COLUMNS, rows)
        self._noted, self._known = {}, {}

    def gaps(self) -> list[Gap]:
        """Returns the periods for which the source has said that its history is incomplete."""
        query = "SELECT kind, starts_at, ends_at FROM witness_gaps WHERE stream_id = ? ORDER BY id"
        return [Gap(*row) for row in self.sql.rows(query, [self.stream_id])]

    def add_gaps(self, noticed: Sequence[Gap]) -> int:
        """Stores the gaps that are new, and returns how many there were. A source repeats its notices."""
        known = set(self.gaps())
        new = [gap for gap in dict.fromkeys(noticed) if gap not in known]
        rows = [(self.stream_id, gap.kind, gap.start, gap.end, self._now_millis) for gap in new]
        self.sql.insert("witness_gaps", ("stream_id", "kind", "starts_at", "ends_at", "noted_at_millis"), rows)
        return len(rows)

    def seen(self, event_ids: Collection[str]) -> set[str]:
        """Returns those of these events that have been applied before."""
        return set(self._select("1", "witness_seen", event_ids, tuple[int], "event_id"))

    def add_seen(self, event_ids: Sequence[str]) -> None:
        """Remembers that these events have been applied, and forgets those older than `SEEN_MILLIS`."""
        if event_ids:
            forget = "DELETE FROM witness_seen WHERE stream_id = ? AND at_millis < ?"
            self.sql.run(forget, [self.stream_id, self._now_millis - SEEN_MILLIS])
            rows = [(self.stream_id, event_id, self._now_millis) for event_id in sorted(event_ids)]
            self.sql.insert("witness_seen", ("stream_id", "event_id", "at_millis"), rows)

    def receive(self, event_id: str, digest: str, event: str | None) -> bool:
        """Puts a pushed event in the inbox. It returns False if this id came before with another digest.

        `event` is None for a delivery that has nothing to apply.
        """
        self.sql.run(
            "DELETE FROM witness_inbox WHERE stream_id = ? AND at_millis < ? AND event IS NULL",
            [self.stream_id, self._now_millis - SEEN_MILLIS],
        )
        self.sql.run(
            """INSERT INTO witness_inbox (stream_id, event_id, at_millis, digest, event) VALUES (?, ?, ?, ?, ?)
            ON CONFLICT (stream_id, event_id) DO NOTHING""",
            [self.stream_id, event_id, self._now_millis, digest, event],
        )
        query = "SELECT digest FROM witness_inbox WHERE stream_id = ? AND event_id = ?"
        return self.sql.rows(query, [self.stream_id, event_id]) == [(digest,)]

    def deliveries(self, limit: int) -> dict[str, str]:
        """Returns the events that wait in the inbox, by id and with the oldest first."""
        query = "SELECT event_id, event FROM witness_inbox WHERE stream_id = ? AND event IS NOT NULL"
        return dict(self.sql.rows(f"{query} ORDER BY at_millis LIMIT ?", [self.stream_id, limit]))

    def use_deliveries(self, event_ids: Collection[str]) -> None:
        """Takes these events out of the inbox. Their digests stay, so the same id with another body is refused."""
        if event_ids:
            query = "UPDATE witness_inbox SET event = NULL WHERE stream_id = ? AND event_id = ANY(?)"
            self.sql.run(query, [self.stream_id, list(event_ids)])

    def has_any(self, table: str) -> bool:
        """Returns True if the stream has a row in this table."""
        return bool(self.sql.rows(f"SELECT 1 FROM {table} WHERE stream_id = ? LIMIT 1", [self.stream_id]))

    def delete(self, table: str, ids: Collection[str]) -> None:
        """Deletes these records' rows from one of the smaller tables, which most streams leave empty."""
        if ids and self.has_any(table):
            self.sql.run(f"DELETE FROM {table} WHERE stream_id = ? AND record_id = ANY(?)", [self.stream_id, [*ids]])

    def clear(self, table: str) -> int:
        """Deletes all of the stream's rows from a table, and returns how many there were."""
        return self.sql.run(f"DELETE FROM {table} WHERE stream_id = ?", [self.stream_id])

    def _due_notes(self, position: int, limit: int) -> dict[str, str]:
        query = "SELECT record_id, note FROM witness_notes WHERE stream_id = ? AND due <= ? ORDER BY due LIMIT ?"
        return dict(self.sql.rows(query, [self.stream_id, position - SIGN, limit]))

    def _as_rows(
        self, first_id: int, records: Sequence[Record], provenance: Mapping[str, str], indexing: Indexing
    ) -> Iterator[tuple[Any, ...]]:
        """Yields each record as a row of `COLUMNS`. Its text is stored as a place in its JSON, where it has one."""
        for key, record in enumerate(records, first_id):
            kind, text, tags = record.kind, record.text, encode(record.tags).decode()
            if "\\" in tags:
                tags = encode([tag.replace(NUL, NO_NUL) for tag in record.tags]).decode()
            text_at, text_length = record.json.find(text) + 1, len(text)
            if not text_at and NUL not in text:  # A negative length marks a JSON string, with its quotes and escapes.
                literal = encode(text).decode()
                text_at, text_length = record.json.find(literal) + 1, -len(literal)
            yield (
                key,
                self.stream_id,
                record.record_id,
                u64(record.revision),
                record.valid_until_millis,
                record.valid_until_millis,
                record.created_at_millis,
                record.modified_at_millis,
                record.event_time_millis,
                self._now_millis,
                provenance.get(record.record_id),
                kind and kind.replace(NUL, NO_NUL),
                text_at or None,
                text_length if text_at else None,
                tags,
                None if record.metadata_json == "{}" else jsonb_safe(record.metadata_json),
                record.json,
                None if text_at else text.replace(NUL, NO_NUL),
                record.more_text.replace(NUL, NO_NUL) or None,
                self.sql.search_text(indexing, text, record.more_text),
            )

    def _select(
        self, columns: str, table: str, ids: Collection[str], shape: type[T], key: str = "record_id"
    ) -> dict[str, T]:
        """Returns the columns of each id's row as a `shape`. SQLite sends them as one JSON value, for speed."""
        if not ids:
            return {}
        rest = f"FROM {table} m WHERE stream_id = ? AND {key} = ANY(?)"
        params, by_key = [self.stream_id, sorted(ids)], dict[str, shape]  # type: ignore[valid-type]
        if self.sql.dialect.all_rows:
            [(found,)] = self.sql.rows(f"SELECT json_group_object({key}, json_array({columns})) {rest}", params)
            return msgspec.json.decode(found, type=by_key, strict=False)
        found = self.sql.rows(f"SELECT {key}, {columns} {rest}", params)
        return msgspec.convert({row[0]: row[1:] for row in found}, by_key, strict=False)


def forget_reminders(sql: Sql, stream_id: int) -> None:
    """Cancels every second read that the stream's notes ask for. The provenance in them stays."""
    sql.run("UPDATE witness_notes SET due = NULL, note = NULL WHERE stream_id = ? AND due IS NOT NULL", [stream_id])


def visible_records(
    sql: Sql, stream_id: int, now_millis: int, comparison: str, record_id: str, limit: int
) -> list[Record]:
    """Returns what the views show of one record ("="), or of the records that follow it in id order (">")."""
    rows = sql.rows(
        f"""SELECT {READ_COLUMNS} FROM witness_streams s CROSS JOIN witness_records r
        WHERE {SHOWN} AND r.stream_id = ? AND r.record_id {comparison} ? ORDER BY r.record_id LIMIT ?""",
        [stream_id, now_millis, stream_id, storable(record_id), limit],
    )
    return as_records(sql, stream_id, rows)


def records_at(sql: Sql, stream_id: int, keys: list[int]) -> list[Record]:
    """Returns the records whose rows have these keys, in that order."""
    rows = {
        row[0]: row[1:]
        for row in sql.rows(f"SELECT id, {READ_COLUMNS} FROM witness_records r WHERE id = ANY(?)", [keys])
    }
    return as_records(sql, stream_id, [rows[key] for key in keys])


def as_records(sql: Sql, stream_id: int, rows: list[tuple[Any, ...]]) -> list[Record]:
    """Turns rows of `READ_COLUMNS` into records. It cuts each text out of its JSON, which SQL does more slowly."""
    cited = defaultdict[str, list[tuple[str, int]]](list)
    links = "SELECT record_id, source_id, revision FROM witness_links WHERE stream_id = ? AND record_id = ANY(?)"
    for key, source_id, revision in sorted(sql.rows(links, [stream_id, [row[0] for row in rows]])):
        cited[key].append((source_id, int(revision)))
    found = []
    for key, revision, json, kind, text, at, length, more, tags, metadata, *times in rows:
        text = text_in(json, at, length) if text is None else text
        record = Record(key, int(revision), json, kind, text, more or "", decode(tags), *times)
        record.sources, record.metadata_json = cited[key], metadata or "{}"
        found.append(record)
    return found


def text_in(json: str, at: int, length: int) -> str:
    """Returns the text that is stored as a place in the JSON. A negative length means that it is still escaped."""
    part = json[at - 1 : at - 1 + abs(length)]
    return part if length >= 0 else msgspec.json.decode(part, type=str)


def jsonb_safe(json: str) -> str:
    """Returns the same JSON without the parts that PostgreSQL's `jsonb` refuses.

    NUL and lone surrogates become U+FFFD. A number with thousands of digits becomes null, and so does a whole value
    that is nested deeper than `NESTING_MAX`.
    """
    if len(json) > 2 * NESTING_MAX:
        brackets = re.findall(r"[\[\]{}]", STRING_OR_NUMBER.sub("", json))
        if max(accumulate(1 if it in "[{" else -1 for it in brackets), default=0) > NESTING_MAX:
            return "null"
    return STRING_OR_NUMBER.sub(safe_token, json) if MAYBE_REFUSED.search(json) else json


def safe_token(token: re.Match[str]) -> str:
    if token[0].startswith('"'):
        return ESCAPE.sub(lambda escape: NO_NUL if escape[1] else escape[0], token[0])
    return "null" if HUGE_NUMBER.search(token[0]) else token[0]
