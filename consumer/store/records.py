"""One stream's records, and the notes kept about them, inside one transaction."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import TypeVar

import msgspec

from consumer.model import Gap, Indexing, Record, Removal, Step, StoredMark, StoredNote, StoredRow
from consumer.ports import Due
from consumer.store import coverage, inbox, notes
from consumer.store.columns import COLUMNS, as_rows
from consumer.store.database import Sql, u64
from consumer.store.log import END, key_of
from consumer.store.notes import NEWEST_EVIDENCE
from consumer.store.views import CURRENT_MARK

T = TypeVar("T")
RANGE_ROWS = 250
REINDEXED_ROWS = 1000
RANGE_BYTES = 4 * 2**20
MARK_COLUMNS = ("id", "stream_id", "record_id", "reason", "revision", "applied_at_millis", "evidence")


class Records:
    def __init__(self, sql: Sql, stream_id: int, now_millis: int = 0) -> None:
        self.sql, self.stream_id, self._now_millis = sql, stream_id, now_millis
        self._known: dict[str, StoredRow | None] = {}  # from `held`, so that a write need not look again
        self._noted: dict[str, StoredNote] = {}  # likewise, from `notes`

    def held(self, ids: Collection[str]) -> dict[str, StoredRow]:
        columns = f"CAST(revision AS text), expires_at_millis, {NEWEST_EVIDENCE}, id"
        rows = self._select(columns, "witness_records", ids, StoredRow)
        self.absent(ids)
        self._known.update(rows)
        return rows

    def absent(self, ids: Iterable[str]) -> None:
        """For ids that are known to have no row, so that a write need not look."""
        self._known.update(dict.fromkeys(ids))

    def marks(self, ids: Collection[str]) -> dict[str, StoredMark]:
        """A mark counts only while its record has no row."""
        return self._select(f"reason, {NEWEST_EVIDENCE}", "witness_marks", ids, StoredMark)

    def marks_after(self, record_id: str) -> dict[str, StoredMark]:
        """The next of those that count, in id order."""
        found = self.sql.rows(
            f"""SELECT record_id, reason, {NEWEST_EVIDENCE} FROM witness_marks m
            WHERE stream_id = ? AND record_id > ? AND {CURRENT_MARK} ORDER BY record_id LIMIT {RANGE_ROWS * 8}""",
            [self.stream_id, record_id],
        )
        return {key: StoredMark(reason, evidence) for key, reason, evidence in found}

    def texts(self, ids: Collection[str]) -> dict[str, str]:
        return {key: text for key, (text,) in self._select("record", "witness_records", ids, tuple[str]).items()}

    def notes(self, ids: Collection[str]) -> dict[str, StoredNote]:
        found = self._select("due, note, evidence", "witness_notes", ids, StoredNote)
        self._noted.update(found)
        return found

    def due(self, position: int, expired_by_millis: int, limit: int) -> Due:
        noted = notes.due(self.sql, self.stream_id, position, limit)
        expiring = """SELECT record_id, expires_at_millis FROM witness_records
            WHERE stream_id = ? AND expires_at_millis {} ? ORDER BY expires_at_millis LIMIT ?"""
        expired = self.sql.rows(expiring.format("<="), [self.stream_id, expired_by_millis, limit - len(noted)])
        later = self.sql.rows(expiring.format(">"), [self.stream_id, expired_by_millis, 1])
        return Due(
            notes=noted,
            expired=dict(expired),
            next_expiry_millis=later[0][1] if later else None,
            any_notes=notes.any_waiting(self.sql, self.stream_id),
        )

    def seen(self, event_ids: Collection[str]) -> set[str]:
        return set(self._select("1", "witness_seen", event_ids, tuple[int], "event_id"))

    def gaps(self) -> list[Gap]:
        return coverage.gaps(self.sql, self.stream_id)

    def deliveries(self, limit: int) -> dict[str, str]:
        return inbox.waiting(self.sql, self.stream_id, limit)

    def between(self, after: str, through: str | None) -> tuple[dict[str, str], bool]:
        """The first texts of an id range, a bounded amount, and whether they are all that it has."""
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
        """Returns the rows that these ids had. It leaves no mark."""
        self.held(set(ids).difference(self._known))
        rows = {record_id: row for record_id in ids if (row := self._known.pop(record_id, None))}
        if rows:
            self.sql.drop_records([row.key for row in rows.values()])
            self.delete("witness_links", rows)
        self.delete("witness_refusals", ids)
        return rows

    def add(
        self, records: Sequence[Record], after: int, evidence: Mapping[str, str], indexing: Indexing = "words"
    ) -> None:
        """Gives them the positions that follow `after`."""
        if not records:
            return
        # In id order, so that each page of the index is visited once.
        stream_id, records = self.stream_id, sorted(records, key=attrgetter("record_id"))
        ids = range(key_of(stream_id, after + 1), key_of(stream_id, after + 1 + len(records)))
        rows = as_rows(
            stream_id, ids.start, records, evidence, self._now_millis, partial(self.sql.search_text, indexing)
        )
        self.sql.add_records(COLUMNS, rows, ids)
        links = [(stream_id, r.record_id, source, u64(cited)) for r in records for source, cited in r.sources]
        self.sql.insert("witness_links", ("stream_id", "record_id", "source_id", "revision"), links)

    def reindex(self, after: int, indexing: Indexing) -> int | None:
        """Indexes the next rows anew. Returns the position that it has reached, or None at the end."""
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
        self, removals: Sequence[Removal], after: int, revisions: Mapping[str, int], evidence: Mapping[str, str]
    ) -> None:
        """Leaves a mark for each, at the positions that follow `after`."""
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
                evidence.get(it.record_id),
            )
            for key, it in enumerate(removals, key_of(stream_id, after + 1))
        ]
        self.sql.insert("witness_marks", MARK_COLUMNS, rows)

    def annotate(self, step: Step) -> None:
        """A record that `notes` was not asked about counts as having none, which spares a lookup for each new one."""
        written = {it.record_id for moved in (step.puts, step.removals) for it in moved}
        notes.store(self.sql, self.stream_id, self._noted, step.notes, step.evidence, written)
        self._noted = {}

    def add_seen(self, event_ids: Sequence[str]) -> None:
        if event_ids:
            coverage.add_seen(self.sql, self.stream_id, event_ids, self._now_millis)

    def use_deliveries(self, event_ids: Collection[str]) -> None:
        inbox.settle(self.sql, self.stream_id, event_ids)

    def has_any(self, table: str) -> bool:
        return bool(self.sql.rows(f"SELECT 1 FROM {table} WHERE stream_id = ? LIMIT 1", [self.stream_id]))

    def delete(self, table: str, ids: Collection[str]) -> None:
        if ids and self.has_any(table):
            self.sql.run(f"DELETE FROM {table} WHERE stream_id = ? AND record_id = ANY(?)", [self.stream_id, [*ids]])

    def clear(self, table: str) -> int:
        return self.sql.run(f"DELETE FROM {table} WHERE stream_id = ?", [self.stream_id])

    def _select(
        self, columns: str, table: str, ids: Collection[str], shape: type[T], key: str = "record_id"
    ) -> dict[str, T]:
        if not ids:
            return {}
        rest = f"FROM {table} m WHERE stream_id = ? AND {key} = ANY(?)"
        params, by_key = [self.stream_id, sorted(ids)], dict[str, shape]  # type: ignore[valid-type]
        if self.sql.dialect.all_rows:
            [(found,)] = self.sql.rows(f"SELECT json_group_object({key}, json_array({columns})) {rest}", params)
            return msgspec.json.decode(found, type=by_key, strict=False)
        found = self.sql.rows(f"SELECT {key}, {columns} {rest}", params)
        return msgspec.convert({row[0]: row[1:] for row in found}, by_key, strict=False)
