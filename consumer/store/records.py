"""One stream's records, and the notes kept about them, inside one transaction."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from consumer.model import Gap, Record, StoredRow
from consumer.ports import Due, Note
from consumer.store import coverage, inbox
from consumer.store.database import NO_NUL, NUL, Sql, u64
from consumer.store.streams import as_json

COLUMNS = (
    *("stream_id", "record_id", "revision", "expires_at_millis", "valid_until_millis", "created_at_millis"),
    *("modified_at_millis", "event_time_millis", "kind", "tags", "record", "text", "more_text"),
)
RANGE_ROWS = 250
RANGE_BYTES = 4 * 2**20
SIGN = 2**63  # subtracted from a position, so that all 64 bits fit a signed column and still sort

encode = msgspec.json.Encoder().encode


class Records:
    def __init__(self, sql: Sql, stream_id: int, now_millis: int = 0) -> None:
        self.sql, self.stream_id, self._now_millis = sql, stream_id, now_millis
        self._keys: dict[str, int | None] = {}  # from `held`, so that a write need not look again

    def held(self, ids: Collection[str]) -> dict[str, StoredRow]:
        found = self._select("record_id, id, revision, expires_at_millis", "witness_records", ids)
        self._keys.update(dict.fromkeys(ids))
        self._keys.update((row[0], row[1]) for row in found)
        return {record_id: StoredRow(int(revision), expiry) for record_id, _, revision, expiry in found}

    def texts(self, ids: Collection[str]) -> dict[str, str]:
        return dict(self._select("record_id, record", "witness_records", ids))

    def notes(self, ids: Collection[str]) -> dict[str, str]:
        return dict(self._select("record_id, note", "witness_unsettled", ids))

    def due(self, position: int, expired_by_millis: int, limit: int) -> Due:
        notes = self.sql.rows(
            "SELECT record_id, note FROM witness_unsettled WHERE stream_id = ? AND due <= ? ORDER BY due LIMIT ?",
            [self.stream_id, position - SIGN, limit],
        )
        expiring = """SELECT record_id, expires_at_millis FROM witness_records
            WHERE stream_id = ? AND expires_at_millis {} ? ORDER BY expires_at_millis LIMIT ?"""
        expired = self.sql.rows(expiring.format("<="), [self.stream_id, expired_by_millis, limit - len(notes)])
        later = self.sql.rows(expiring.format(">"), [self.stream_id, expired_by_millis, 1])
        return Due(
            notes=dict(notes),
            expired=dict(expired),
            next_expiry_millis=later[0][1] if later else None,
            any_notes=self.has_any("witness_unsettled"),
        )

    def seen(self, event_ids: Collection[str]) -> set[str]:
        return {row[0] for row in self._select("event_id", "witness_seen", event_ids, "event_id")}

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

    def remove(self, ids: Collection[str]) -> list[str]:
        """Returns those of the ids that had a row."""
        self.held([record_id for record_id in ids if record_id not in self._keys])
        keys = {record_id: key for record_id in ids if (key := self._keys.pop(record_id, None)) is not None}
        if keys:
            self.sql.drop_records(list(keys.values()))
            self.delete("witness_links", keys)
        return list(keys)

    def add(self, records: Sequence[Record]) -> None:
        if not records:
            return
        # In id order, so that each page of the index is visited once.
        stream_id, records = self.stream_id, sorted(records, key=attrgetter("record_id"))
        self.sql.add_records(COLUMNS, as_rows(stream_id, records))
        links = [(stream_id, r.record_id, source, u64(cited)) for r in records for source, cited in r.sources]
        self.sql.insert("witness_links", ("stream_id", "record_id", "source_id", "revision"), links)

    def set_notes(self, notes: Mapping[str, Note | None]) -> None:
        self.delete("witness_unsettled", notes)
        rows = [(self.stream_id, key, note.due - SIGN, note.text) for key, note in notes.items() if note]
        self.sql.insert("witness_unsettled", ("stream_id", "record_id", "due", "note"), rows)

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

    def _select(self, columns: str, table: str, ids: Collection[str], key: str = "record_id") -> Sequence[Any]:
        rest = f"FROM {table} WHERE stream_id = ? AND {key} = ANY(?)"
        params, all_rows = [self.stream_id, sorted(ids)], self.sql.dialect.all_rows
        if not (ids and all_rows):
            return self.sql.rows(f"SELECT {columns} {rest}", params) if ids else []
        [(found,)] = self.sql.rows(f"SELECT {all_rows.format(columns=columns)} {rest}", params)
        return msgspec.json.decode(found, type=list)


def as_rows(stream_id: int, records: Sequence[Record]) -> Iterator[tuple[Any, ...]]:
    """The JSON is stored whole. The columns read out of it lose NUL."""
    for record in records:
        kind, tags = record.kind, encode(record.tags).decode()
        if "\\" in tags:
            tags = as_json([tag.replace(NUL, NO_NUL) for tag in record.tags])
        yield (
            stream_id,
            record.record_id,
            u64(record.revision),
            record.valid_until_millis,
            record.valid_until_millis,
            record.created_at_millis,
            record.modified_at_millis,
            record.event_time_millis,
            kind and kind.replace(NUL, NO_NUL),
            tags,
            record.json,
            record.text.replace(NUL, NO_NUL),
            record.more_text.replace(NUL, NO_NUL) or None,
        )
