"""A stretch of the server's feed, kept on disk so that it can be looked up by record."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from consumer.base.scratch import Scratch
from consumer.errors import Diverged
from consumer.sources.qilbeedb.client import PAGE_EVENTS_MAX, Client
from consumer.sources.qilbeedb.evidence import DELETED, DIGITS, KINDS, LEAVES_RECORD_ALONE, OTHER
from consumer.sources.qilbeedb.wire import Cursor, Entry

# Positions count from the start, and revisions are text, so that all 64 bits of each fit.
COLUMNS = "record_id TEXT, position INTEGER, kind TEXT, revision TEXT, digest TEXT, at_millis INTEGER"
TABLES = f"""CREATE TABLE events ({COLUMNS}, PRIMARY KEY (record_id, position)) WITHOUT ROWID;
    CREATE TABLE unsorted ({COLUMNS})"""
UNSORTED_MAX = 100_000  # ids are random, so filing them one by one would read and write a page for each
CHUNK = 1000


class Event(NamedTuple):
    position: int
    kind: str
    revision: int
    digest: str
    at_millis: int


class Events:
    def __init__(self, client: Client, start: Cursor) -> None:
        self._client, self._start, self.end = client, start.sequence, start
        self._scratch = Scratch(TABLES)
        self._unsorted = 0
        self.first_at_millis: int | None = None

    async def read(self, tip: Cursor | None, inspect: Callable[[list[Entry]], Awaitable[None]] | None = None) -> bool:
        """Reads one more page, or returns False at the tip. If `inspect` fails, the same page comes again.

        With no `tip` it reads towards the server's own, and returns False once it is there.
        """
        if tip == self.end:
            return False
        if tip and tip.sequence <= self.end.sequence:
            raise Diverged(f"The server no longer holds position {self.end.sequence}.")
        entries = await self._client.changes(self.end, tip, PAGE_EVENTS_MAX)
        if inspect:
            await inspect(entries)
        if entries:
            self._keep(entries)
        return tip is not None or len(entries) == PAGE_EVENTS_MAX

    def last(self, record_id: str) -> Event | None:
        return self._one("ORDER BY position DESC", record_id)

    def at_revision(self, record_id: str, revision: int) -> Event | None:
        return self._one("AND revision = ? ORDER BY position", record_id, str(revision))

    def deleted(self) -> Iterator[list[str]]:
        query, after = f"SELECT record_id FROM events WHERE record_id > ? AND kind = ? ORDER BY 1 LIMIT {CHUNK}", ""
        while ids := [key for (key,) in self._rows(query, after, DELETED)]:
            yield ids
            after = ids[-1]

    def _keep(self, entries: list[Entry]) -> None:
        rows = [
            (
                change.record_id,
                entry.cursor.sequence - self._start,
                KINDS.get(change.kind, OTHER),
                str(change.record_revision),
                entry.cursor.prefix_digest[:DIGITS],
                change.committed_at_millis,
            )
            for entry in entries
            if (change := entry.change).kind != LEAVES_RECORD_ALONE
        ]
        self._scratch.put("unsorted", rows)
        self._unsorted += len(entries)
        if self._unsorted >= UNSORTED_MAX:
            self._sort()
        self.end = entries[-1].cursor
        if self.first_at_millis is None:
            self.first_at_millis = entries[0].change.committed_at_millis

    def _sort(self) -> None:
        if self._unsorted:
            self._scratch.rows("REPLACE INTO events SELECT * FROM unsorted ORDER BY record_id")
            self._scratch.rows("DELETE FROM unsorted")
            self._unsorted = 0

    def _rows(self, query: str, *params: str) -> list[Any]:
        self._sort()
        return self._scratch.rows(query, *params)

    def _one(self, rest: str, *params: str) -> Event | None:
        query = f"SELECT position, kind, revision, digest, at_millis FROM events WHERE record_id = ? {rest} LIMIT 1"
        for position, kind, revision, digest, at_millis in self._rows(query, *params):
            return Event(position + self._start, kind, int(revision), digest, at_millis)
        return None
