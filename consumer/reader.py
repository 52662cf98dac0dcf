"""Reads a mirror from an application, without the worker's config or key. It never writes."""

import contextlib
import json
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Self

from consumer import registry
from consumer.base.selection import is_glob, matching, only_stream, shared_scope
from consumer.errors import Misconfigured, NoStream, Stale
from consumer.events import Event, Follower, bookmarks_in
from consumer.model import Record
from consumer.ops.status import Status, stored_statuses
from consumer.reasons import NOT_LOADED, NOT_VERIFIED, Reason, is_recent
from consumer.store import log, open_database, schema, search, streams
from consumer.store.database import Sql, storable
from consumer.store.log import Applied
from consumer.store.records import visible_records
from consumer.store.search import Hit
from consumer.store.streams import StreamRow
from consumer.text import listed, millis_of

__all__ = ["Applied", "Hit", "Mirror", "Stale", "Status"]

PAGE_RECORDS = 200
HITS_MAX = 1000


class Mirror:
    """Reads a mirror, given its SQLite path or PostgreSQL URL. Threads can share it.

    Each read raises `Stale` if its stream is not `readable`, unless `allow_stale` is set. With `verified_within`, it
    also raises `Stale` if the last clean check is older than that many seconds.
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
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections, and ends any `follow` that is waiting."""
        self._closed.set()
        self._database.close()

    def get(self, stream: str, record_id: str) -> Record | None:
        """Returns the record, or None if it does not exist or has expired."""
        with self._snapshot() as (sql, now):
            row = self._readable(stored_row(sql, stream, now), now)
            return next(iter(visible_records(sql, row.id, now, "=", record_id, 1)), None)

    def records(self, stream: str) -> Iterator[Record]:
        """Yields every record in id order. Each page has its own snapshot, so a slow loop holds nothing open."""
        after, epoch = "", None
        while True:
            with self._snapshot() as (sql, now):
                row = self._readable(stored_row(sql, stream, now), now)
                if epoch not in (None, row.progress.epoch) and not self._allow_stale:
                    raise Stale(f"{stream} was reconciled while it was being read. Read it again.", Reason.RECONCILING)
                page, epoch = visible_records(sql, row.id, now, ">", after, PAGE_RECORDS), row.progress.epoch
            yield from page
            if len(page) < PAGE_RECORDS:
                return
            after = page[-1].record_id

    def changes(self, stream: str, after: int = 0) -> Iterator[Applied]:
        """Yields each record's latest put or removal after the position `after`, in order, to the log's end."""
        while True:
            with self._snapshot() as (sql, now):
                row = self._readable(stored_row(sql, stream, now), now)
                if not log.is_known(sql, row.id, row.progress.position, after):
                    raise Stale(
                        f"The mirror of {stream} was restored, rebuilt or dropped since position {after}, so it may "
                        "have forgotten removals. Empty your copy, and read from 0.",
                        "not_continuous",
                    )
                page = log.after(sql, row, after, PAGE_RECORDS)
            yield from page
            if len(page) < PAGE_RECORDS:
                return
            after = page[-1].position

    def follow(
        self,
        streams: str | Sequence[str],
        after: str | None = None,
        timeout: float | None = None,
        *,
        private: bool = False,
    ) -> Iterator[Event]:
        """Yields what happens to the streams that match a name or a glob, and waits for more.

        It starts after the event whose token is `after`, or else from the beginning. It ends after `timeout` seconds
        with no event. A glob takes in private streams only with `private`.
        """
        follower = self._follower(streams, after, private)
        while events := follower.wait(timeout):
            yield from events

    async def afollow(
        self,
        streams: str | Sequence[str],
        after: str | None = None,
        timeout: float | None = None,
        *,
        private: bool = False,
    ) -> AsyncIterator[Event]:
        """Does what `follow` does, without blocking the caller's event loop."""
        from consumer.base.runtime import ThreadExecutor  # It imports asyncio, which other readers do not need.

        follower = self._follower(streams, after, private)
        with contextlib.closing(ThreadExecutor("follow", 1)) as thread:
            try:
                while events := await thread.submit(lambda: follower.wait(timeout)):
                    for event in events:
                        yield event
            finally:
                follower.stopped = lambda: True  # If the caller was cancelled, the thread is still waiting.

    def stream_for(self, *, project_id: str, agent_id: str, mission_id: str | None = None) -> str:
        """Returns the name of the stream that has this shared scope, or raises `NoStream`."""
        scope = shared_scope(project_id, agent_id, mission_id)
        with self._snapshot() as (sql, _):
            rows = sql.rows(  # A member's scope is known before its first load, which stores the binding.
                """SELECT s.name, s.binding, coalesce(m.scope, '{}') FROM witness_streams s
                LEFT JOIN witness_members m ON m.name = s.name WHERE s.dropped = 0"""
            )
        scopes = {name: json.loads(binding) or json.loads(member) for name, binding, member in rows}
        return only_stream([name for name, it in scopes.items() if scope.items() <= it.items()], scope)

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
        """Returns the records that have every term of `text`, or `any` of them, and pass every filter.

        The best come first. `stream` may be a glob, which takes in private streams only with `private`. `kind` is an
        episode type. `since` and `until` bound the event time, as Unix milliseconds or as datetimes, which are UTC
        unless they say otherwise. `where` has the values of top-level keys of the metadata.
        """
        if not 1 <= limit <= HITS_MAX:
            raise Misconfigured(f"A search's limit must be from 1 to {HITS_MAX:,}.")
        values = {key: it if isinstance(it, str) else json.dumps(it) for key, it in (where or {}).items()}
        since_millis, until_millis = (millis_of(it) if isinstance(it, datetime) else it for it in (since, until))
        tags = [tags] if isinstance(tags, str) else tags
        with self._snapshot() as (sql, now):
            rows = searched_by(sql, stream, now, private) if is_glob(stream) else [stored_row(sql, stream, now)]
            for row in rows:
                require_indexed(self._readable(row, now))
            terms = search.terms_of(text)
            filters = search.filters_of(sql.dialect, tags, values, kind, since_millis, until_millis)
            loaded = [row for row in rows if row.progress.loaded]
            return search.search(sql, loaded, terms, filters, any_term=any, limit=limit, now_millis=now)

    def streams(self) -> list[Status]:
        """Returns the status of every stream, sorted by name. It includes the streams that may not be read."""
        with self._snapshot() as (sql, now):
            found = stored_statuses(self._database, sql, now)
            return [found[name] for name in sorted(found)]

    def status(self, stream: str) -> Status:
        """Returns the stream's status, even if the stream may not be read."""
        with self._snapshot() as (sql, now):
            stored_row(sql, stream, now)
            return stored_statuses(self._database, sql, now)[stream]

    def _follower(self, streams: str | Sequence[str], after: str | None, private: bool) -> Follower:
        patterns, bookmarks = [streams] if isinstance(streams, str) else streams, bookmarks_in(after) if after else {}
        return Follower(
            self._database, patterns, bookmarks, private, self._allow_stale, self._verified_within, self._closed.is_set
        )

    @contextlib.contextmanager
    def _snapshot(self) -> Iterator[tuple[Sql, int]]:
        """Opens a snapshot of a mirror that has the current format, and gives the time in Unix milliseconds."""
        with self._database.read() as sql:
            schema.require_current(sql)
            yield sql, int(time.time() * 1000)

    def _readable(self, row: StreamRow, now_millis: int) -> StreamRow:
        """Returns the row, or raises `Stale` if its stream may not be read.

        The row must come from the same snapshot as the records, so that no halt falls between the check and the read.
        """
        refusal = None if self._allow_stale else row.progress.refusal
        if refusal == NOT_LOADED:
            raise Stale(f"{row.name} has not finished its first load, so the answer would be incomplete.", refusal)
        if refusal:
            raise row.stale(refusal, "its rows may be wrong")
        seconds = self._verified_within
        if seconds is not None and not is_recent(row.report.verified_millis, now_millis, seconds):
            raise Stale(f"{row.name} has not been verified within the last {seconds:g} s.", NOT_VERIFIED)
        return row


def searched_by(sql: Sql, pattern: str, now_millis: int, private: bool) -> list[StreamRow]:
    """Returns the streams that a glob searches. It leaves out those with no text or no index, and new members."""
    rows = streams.every(sql, now_millis)
    matched = [
        rows[name] for name in sorted(matching(rows, pattern)) if registry.descriptor(rows[name].source).searchable
    ]
    allowed = [row for row in matched if private or not row.progress.private]
    if chosen := [row for row in allowed if row.progress.indexing != "none"]:
        return [row for row in chosen if not row.left_out]
    if matched:
        unindexed = "have no search index. A worker with search = true builds it while it follows them"
        lack = unindexed if allowed else "are private. Name one, or ask for private streams with --private"
        raise Misconfigured(f"The streams that match {pattern!r} {lack}.")
    raise NoStream(f"No stream with text to search matches {pattern!r}. The mirror holds: {listed(rows)}.")


def require_indexed(row: StreamRow) -> None:
    """Raises unless the stream has text and a complete search index."""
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
    """Returns the stream's row, or raises `NoStream` with the names that the mirror has."""
    if row := streams.named(sql, storable(stream), now_millis):
        return row
    known = listed(streams.every(sql, now_millis))
    raise NoStream(f"The mirror holds no stream {stream!r}. It holds: {known}.")
