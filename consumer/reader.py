"""Reads a mirror from an application, without the worker's config or key. It never writes."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Self

import msgspec

from consumer.base.text import listed
from consumer.errors import Blocked, ConsumerError, Halt, Misconfigured
from consumer.model import Record
from consumer.ops.status import stored_statuses
from consumer.store import open_database, schema, search, streams, visible
from consumer.store.database import Sql, storable
from consumer.store.search import Hit
from consumer.store.streams import StreamRow

__all__ = ["Hit", "Mirror", "Stale", "Status"]

PAGE_RECORDS = 200
HITS_MAX = 1000


class Stale(ConsumerError):
    """The mirror may not equal its source. `reason` is a halt's or a block's, `not_loaded` or `not_verified`."""

    def __init__(self, message: str, reason: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.reason, self.exit_code = reason, exit_code


class Status(msgspec.Struct, frozen=True):
    """One stream, as `consumer status --json` gives it."""

    name: str
    source: str
    state: str
    reason: str | None
    message: str | None
    pending_positions: int | None
    verified_at: str | None
    epoch: int
    records: int
    coverage_gaps: int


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
                    raise Stale(f"{stream} was reconciled while it was being read. Read it again.", "reconciling")
                page, epoch = visible.in_order(sql, row.id, now, ">", after, PAGE_RECORDS), row.progress.epoch
            yield from page
            if len(page) < PAGE_RECORDS:
                return
            after = page[-1].record_id

    def search(
        self, stream: str, text: str, *, tags: Sequence[str] = (), kind: str | None = None, limit: int = 20
    ) -> list[Hit]:
        """Records with every term of `text` and every one of `tags`, the best first. `kind` is an episode type."""
        if not 1 <= limit <= HITS_MAX:
            raise Misconfigured(f"A search's limit must be from 1 to {HITS_MAX:,}.")
        tags = [tags] if isinstance(tags, str) else tags
        with self._snapshot(stream) as (sql, row, now):
            return search.search(sql, row.id, now, text, tags=tags, kind=kind, limit=limit)

    def status(self, stream: str) -> Status:
        """It answers for a stale stream too."""
        with self._database.read() as sql:
            now = int(time.time() * 1000)
            stored_row(sql, stream, now)
            return msgspec.convert(stored_statuses(sql, now)[stream], Status)

    @contextlib.contextmanager
    def _snapshot(self, stream: str) -> Iterator[tuple[Sql, StreamRow, int]]:
        """The check and the read see the same moment, so a halt cannot fall between them."""
        with self._database.read() as sql:
            now = int(time.time() * 1000)
            row = stored_row(sql, stream, now)
            if not self._allow_stale:
                require_sound(row)
            if self._verified_within is not None:
                require_verified(row, now, self._verified_within)
            yield sql, row, now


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
    if row.state == "blocked":
        said = f"{row.name} is blocked ({report.reason}), so its rows may be out of date."
        raise Stale(said, report.reason or "blocked", Blocked.exit_code)
    if not progress.loaded:
        raise Stale(f"{row.name} has not finished its first load, so it shows no rows yet.", "not_loaded")


def require_verified(row: StreamRow, now_millis: int, seconds: float) -> None:
    verified = row.report.verified_millis
    if verified is None or abs(now_millis - verified) > seconds * 1000:
        raise Stale(f"{row.name} has not been verified within the last {seconds:g} s.", "not_verified")
