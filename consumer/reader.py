"""Reads a mirror from an application, without the worker's config or key. It never writes."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Self

import msgspec

from consumer.base.globs import is_glob, matching
from consumer.base.text import listed, millis_of
from consumer.errors import Blocked, ConsumerError, Halt, Misconfigured
from consumer.model import Record
from consumer.ops.status import stored_statuses
from consumer.reasons import Reason, State
from consumer.sources import registry
from consumer.store import changes, open_database, schema, search, streams, visible
from consumer.store.changes import Applied
from consumer.store.database import Database, Sql, storable
from consumer.store.search import Hit
from consumer.store.sqlite import late_reports
from consumer.store.streams import StreamRow

__all__ = ["Applied", "Hit", "Mirror", "Stale", "Status"]

PAGE_RECORDS = 200
HITS_MAX = 1000


class Stale(ConsumerError):
    """The mirror may not equal its source. `reason` is a halt's or a block's, or starts with `not_`."""

    def __init__(self, message: str, reason: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.reason, self.exit_code = reason, exit_code


class Status(msgspec.Struct, frozen=True):
    """One stream, as `consumer status --json` gives it, with its scope."""

    name: str
    source: str
    state: str
    reason: str | None
    message: str | None
    pending_positions: int | None
    verified_at: str | None
    epoch: int
    records: int
    position: int
    source_position: int | None
    coverage_gaps: int
    scope: dict[str, str | None]


class Mirror:
    """A mirror, by its SQLite path or PostgreSQL URL. Safe to share between threads.

    Each read raises `Stale` if its stream is halted, blocked or not yet loaded, unless `allow_stale`.
    With `verified_within`, it also does if the last clean check is older than that many seconds.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        schema: str | None = None,
        allow_stale: bool = False,
        verified_within: float | None = None,
    ) -> None:
        self._database = open_database(os.fspath(url), "read", schema)
        self._allow_stale, self._verified_within = allow_stale, verified_within

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def get(self, stream: str, record_id: str) -> Record | None:
        with self._snapshot(stream) as (sql, row, now):
            return next(iter(visible.in_order(sql, row.id, now, "=", record_id, 1)), None)

    def records(self, stream: str) -> Iterator[Record]:
        """Every record, in id order. Each page has a snapshot of its own, so a slow loop holds nothing open."""
        after, epoch = "", None
        while True:
            with self._snapshot(stream) as (sql, row, now):
                if epoch not in (None, row.progress.epoch) and not self._allow_stale:
                    raise Stale(f"{stream} was reconciled while it was being read. Read it again.", Reason.RECONCILING)
                page, epoch = visible.in_order(sql, row.id, now, ">", after, PAGE_RECORDS), row.progress.epoch
            yield from page
            if len(page) < PAGE_RECORDS:
                return
            after = page[-1].record_id

    def changes(self, stream: str, after: int = 0) -> Iterator[Applied]:
        """Each record's latest put or removal, if its position is past `after`, in order and to the log's end."""
        while True:
            with self._snapshot(stream) as (sql, row, _):
                if not changes.is_known(sql, row, after):
                    raise Stale(
                        f"The mirror of {stream} was restored, rebuilt or dropped since position {after}, so it may "
                        "have forgotten removals. Empty your copy, and read from 0.",
                        "not_continuous",
                    )
                page = changes.after(sql, row, after, PAGE_RECORDS)
            yield from page
            if len(page) < PAGE_RECORDS:
                return
            after = page[-1].position

    def search(
        self,
        stream: str,
        text: str = "",
        *,
        tags: Sequence[str] = (),
        kind: str | None = None,
        limit: int = 20,
        any: bool = False,
        since: datetime | int | None = None,
        until: datetime | int | None = None,
        where: Mapping[str, str | float | bool | None] | None = None,
        private: bool = False,
    ) -> list[Hit]:
        """Records with every term of `text`, or with `any` of them, that pass every filter. The best come first.

        `stream` may be a glob, which takes in private streams only with `private`. `kind` is an episode type. `since`
        and `until` bound the event time, as Unix milliseconds or as datetimes, which are UTC unless they say otherwise.
        `where` has the values of top-level keys of the metadata.
        """
        if not 1 <= limit <= HITS_MAX:
            raise Misconfigured(f"A search's limit must be from 1 to {HITS_MAX:,}.")
        values = {key: it if isinstance(it, str) else json.dumps(it) for key, it in (where or {}).items()}
        times = [millis_of(it) if isinstance(it, datetime) else it for it in (since, until)]
        query = search.Query(
            text, any, [tags] if isinstance(tags, str) else tags, kind, times[0], times[1], values, limit
        )
        with self._database.read() as sql:
            now = int(time.time() * 1000)
            rows = searched_by(sql, stream, now, private) if is_glob(stream) else [stored_row(sql, stream, now)]
            for row in rows:
                self._require_readable(row, now)
                require_indexed(row)
            return search.search(sql, [row for row in rows if row.progress.loaded], query, now)

    def streams(self) -> list[Status]:
        """Every stream, by name, stale ones too."""
        with self._database.read() as sql:
            schema.require_current(sql)
            return statuses_of(self._database, sql, int(time.time() * 1000))

    def status(self, stream: str) -> Status:
        """It answers for a stale stream too."""
        with self._database.read() as sql:
            now = int(time.time() * 1000)
            stored_row(sql, stream, now)
            return next(status for status in statuses_of(self._database, sql, now) if status.name == stream)

    @contextlib.contextmanager
    def _snapshot(self, stream: str) -> Iterator[tuple[Sql, StreamRow, int]]:
        """The check and the read see the same moment, so a halt cannot fall between them."""
        with self._database.read() as sql:
            now = int(time.time() * 1000)
            row = stored_row(sql, stream, now)
            self._require_readable(row, now)
            yield sql, row, now

    def _require_readable(self, row: StreamRow, now_millis: int) -> None:
        if not self._allow_stale:
            require_sound(row)
        if self._verified_within is not None:
            require_verified(row, now_millis, self._verified_within)


def statuses_of(database: Database, sql: Sql, now_millis: int) -> list[Status]:
    rows = streams.every(sql, now_millis)
    found = stored_statuses(sql, now_millis, late_reports.read(database, now_millis))
    return [msgspec.convert(found[name] | {"scope": scope_of(rows[name])}, Status) for name in sorted(found)]


def scope_of(row: StreamRow) -> dict[str, str | None]:
    """The part of its binding that its view shows."""
    binding, columns = row.progress.binding or {}, registry.descriptor(row.source).view.columns
    return {column.name: binding.get(column.field or column.name) for column in columns if column.kind == "binding"}


def searched_by(sql: Sql, pattern: str, now_millis: int, private: bool) -> list[StreamRow]:
    """A stream that has no text, wants no index, or has no journal yet is left out, unless it is halted or blocked."""
    schema.require_current(sql)
    rows = streams.every(sql, now_millis)
    matched = [
        rows[name] for name in sorted(matching(rows, pattern)) if registry.descriptor(rows[name].source).searchable
    ]
    allowed = [row for row in matched if private or scope_of(row).get("visibility") != "private"]
    if chosen := [row for row in allowed if row.progress.indexing != "none"]:
        return [row for row in chosen if row.progress.binding or row.state in (State.HALTED, State.BLOCKED)]
    if matched:
        unindexed = "have no search index. A worker with search = true builds it while it follows them"
        lack = unindexed if allowed else "are private. Name one, or ask for private streams with --private"
        raise Misconfigured(f"The streams that match {pattern!r} {lack}.")
    raise Misconfigured(f"No stream with text to search matches {pattern!r}. The mirror holds: {listed(rows)}.")


def require_indexed(row: StreamRow) -> None:
    if not registry.descriptor(row.source).searchable:
        raise Misconfigured(f"{row.name} has no text to search. Read it with `records` or `get`.")
    if row.progress.indexing == "none":
        raise Stale(
            f"{row.name} has no search index. A worker with search = true builds it while it follows the stream.",
            "not_indexed",
        )
    if row.progress.reindexed is not None:
        raise Stale(f"The search index of {row.name} is being built.", "not_indexed")


def stored_row(sql: Sql, stream: str, now_millis: int) -> StreamRow:
    schema.require_current(sql)
    if row := streams.named(sql, storable(stream), now_millis):
        return row
    known = listed(streams.every(sql, now_millis))
    raise Misconfigured(f"The mirror holds no stream {stream!r}. It holds: {known}.")


def require_sound(row: StreamRow) -> None:
    progress, report = row.progress, row.report
    if halt := progress.halt:
        raise Stale(f"{row.name} is halted ({halt.reason}), so its rows may be wrong.", halt.reason, Halt.exit_code)
    if row.state == State.BLOCKED:
        said = f"{row.name} is blocked ({report.reason}), so its rows may be out of date."
        raise Stale(said, report.reason or "blocked", Blocked.exit_code)
    if not progress.loaded:
        raise Stale(f"{row.name} has not finished its first load, so it shows no rows yet.", "not_loaded")


def require_verified(row: StreamRow, now_millis: int, seconds: float) -> None:
    verified = row.report.verified_millis
    if verified is None or not abs(now_millis - verified) <= seconds * 1000:  # so that NaN admits nothing
        raise Stale(f"{row.name} has not been verified within the last {seconds:g} s.", "not_verified")
