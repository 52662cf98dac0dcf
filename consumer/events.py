"""Turns the logs of many streams into one sequence of events, which a single token can resume.

`Mirror.follow` and `consumer tail` are built on this. It reads only the destination, so it works beside any worker.
"""

import base64
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from consumer.base.logs import log as log_event
from consumer.base.selection import is_glob, matching
from consumer.errors import Misconfigured, NoStream, Retryable
from consumer.model import Record
from consumer.reasons import NOT_LOADED, NOT_VERIFIED, is_recent
from consumer.store import log, schema
from consumer.store.database import Database, Denied, NoMirror, Sql
from consumer.store.records import records_at
from consumer.text import listed

POLL_SECONDS = 0.075
RECHECK_MILLIS = 5000  # how often every stream's row is read even though no stream was written
FIRST_ENTRIES, PAGE_ENTRIES = 128, 2000  # of one stream
PAGE_BYTES = 2 * 2**20  # of all streams together
TOKEN_PREFIX = "w1."


class Bookmark(NamedTuple):
    """Says how far a caller has read one stream.

    `end` is where the log ended at the time. A caller who stopped before that has not seen the records that later
    entries replaced. So a mirror that is restored to any point before `end` may have records that the caller lacks.
    """

    position: int = 0
    end: int = 0
    halted: bool = False


@dataclass(slots=True)
class Event:
    """Describes one thing that happened to a stream. Only a put or a removal has a `record_id` and a `position`."""

    stream: str
    action: Literal["put", "removal", "halted", "resumed", "reset"]
    _bookmark: Bookmark = field(repr=False, compare=False)  # of this stream, after this event
    _others: Mapping[str, Bookmark] = field(repr=False, compare=False)  # shared by a page of events, and never changed
    reason: str | None = None
    record_id: str | None = None
    record: Record | None = None
    position: int | None = None
    applied_at_millis: int | None = None

    @property
    def token(self) -> str:
        """Returns the text to pass as `after`, to go on with the next event in all the streams."""
        bookmarks = {**self._others, self.stream: self._bookmark}
        return TOKEN_PREFIX + base64.urlsafe_b64encode(msgspec.msgpack.encode(bookmarks)).decode()


def bookmarks_in(token: str) -> dict[str, Bookmark]:
    """Returns the bookmarks in a token. The error never quotes it, since it may be some other, secret value."""
    try:
        packed = base64.b64decode(token.strip().removeprefix(TOKEN_PREFIX), b"-_", validate=True)
        bookmarks = msgspec.msgpack.decode(packed, type=dict[str, Bookmark])
    except (ValueError, TypeError, AttributeError, msgspec.DecodeError):
        raise Misconfigured(
            "`after` is not the token of an event, or it has been cut short. Store the whole token, as text. "
            "To start again, empty your copy and pass None."
        ) from None
    return {name: bookmark for name, bookmark in bookmarks.items() if any(bookmark)}


class Head(NamedTuple):
    """Holds the part of a stream's row that a follower needs. Reading whole rows is slow with hundreds of streams."""

    name: str
    id: int = 0  # The defaults describe a stream that the mirror no longer has.
    position: int = 0
    loaded: int = 0
    refusal: str | None = NOT_LOADED
    verified_millis: int | None = None
    visibility: str | None = None


@dataclass
class Follower:
    """Reads the events of the streams that match `patterns`, from `bookmarks` on. One thread uses it at a time."""

    database: Database
    patterns: Sequence[str]
    bookmarks: dict[str, Bookmark]
    private: bool = False
    allow_stale: bool = False
    verified_within: float | None = None
    stopped: Callable[[], bool] = lambda: False
    _idle_at: object = None  # the summary of the streams' rows when there was last nothing to read
    _served_at: dict[str, float] = field(default_factory=dict)

    def wait(self, timeout: float | None) -> list[Event]:
        """Returns the next events. It returns none if there are none within `timeout` seconds, or once it is stopped.

        It waits for a destination that is down or gone. At the timeout it then raises, as it may have missed events.
        Once it has read the mirror, it also waits for a missing privilege, since a restore may be under way.
        """
        deadline, warned = time.monotonic() + (math.inf if timeout is None else timeout), False
        while not self.stopped():
            late = time.monotonic() >= deadline
            try:
                if (events := self._read(waiting=not late)) or late:
                    return events
            except (Retryable, NoMirror, Denied) as error:
                has_read = self._served_at or self._idle_at
                if late or (isinstance(error, Denied) and not has_read):
                    raise
                if not warned:
                    log_event(logging.WARNING, "destination_unreachable", f"{error.message} Trying again.")
                warned = True
            time.sleep(POLL_SECONDS)
        return []

    def _read(self, *, waiting: bool) -> list[Event]:
        """Reads one page in one snapshot. Streams take turns, so that one's backlog does not hold up the others."""
        with self.database.read() as sql:
            schema.require_current(sql)  # Dropping the schema locks this table first, so another order could deadlock.
            now = int(time.time() * 1000)
            written = sql.rows("SELECT count(*), sum(version), sum(position) FROM witness_streams")
            if (summary := (written, now // RECHECK_MILLIS)) == self._idle_at:
                return []
            bookmarks, events, bytes_left = dict(self.bookmarks), list[Event](), PAGE_BYTES
            if not (heads := self.heads(sql)) and waiting and self._idle_at is None:
                log_event(logging.WARNING, "selects_nothing", f"No stream matches {listed(self.patterns)} yet.")
            for head in sorted(heads, key=lambda it: (self._served_at.get(it.name, 0), it.name)):
                if bytes_left > 0:
                    events += self._notices(sql, head, bookmarks, now)
                    bytes_left -= self._add_entries(sql, head, bookmarks, now, bytes_left, events)
        # These change only now, since the read may have failed.
        self.bookmarks, self._idle_at = bookmarks, None if events else summary
        return events

    def heads(self, sql: Sql) -> list[Head]:
        """Returns the streams that match, among those that the mirror has and those that the caller has read."""
        visibility = sql.dialect.json_text.format(column="binding", field="visibility")
        columns = f"name, id, position, loaded, refusal, verified_millis, {visibility}"
        rows = {row[0]: row for row in sql.rows(f"SELECT {columns} FROM witness_streams WHERE dropped = 0")}
        names = rows.keys() | self.bookmarks.keys()
        if unknown := [it for it in self.patterns if not (is_glob(it) or it in names)]:
            raise NoStream(f"The mirror holds no stream {unknown[0]!r}. It holds: {listed(rows)}.")
        heads = [Head(*rows.get(name, [name])) for name in matching(names, *self.patterns)]
        return [it for it in heads if self.private or it.visibility != "private" or it.name in self.patterns]

    def _notices(self, sql: Sql, head: Head, bookmarks: dict[str, Bookmark], now_millis: int) -> Iterator[Event]:
        """Yields each halt, reset and resumption that the caller has not been told of, and moves its bookmark."""

        def notice(
            action: Literal["halted", "resumed", "reset"], bookmark: Bookmark, reason: str | None = None
        ) -> Event:
            bookmarks[head.name] = bookmark
            return Event(head.name, action, bookmark, dict(bookmarks), reason)

        bookmark, refusal = bookmarks.get(head.name, Bookmark()), head.refusal
        if not (refusal or is_recent(head.verified_millis, now_millis, self.verified_within)):
            refusal = NOT_VERIFIED
        if refusal not in (None, NOT_LOADED) and not bookmark.halted:
            yield notice("halted", bookmark := bookmark._replace(halted=True), refusal)
        if bookmark.end != head.position and not log.is_known(sql, head.id, head.position, bookmark.end):
            yield notice("reset", bookmark := Bookmark(halted=bookmark.halted))
        if bookmark.halted and not refusal:
            yield notice("resumed", bookmark._replace(halted=False))

    def _add_entries(
        self,
        sql: Sql,
        head: Head,
        bookmarks: dict[str, Bookmark],
        now_millis: int,
        bytes_left: int,
        events: list[Event],
    ) -> int:
        """Adds the stream's next puts and removals to `events`, and moves its bookmark. Returns their size in bytes."""
        name, (after, _, halted) = head.name, bookmarks.get(head.name, Bookmark())
        if after >= head.position or not head.loaded or (halted and not self.allow_stale):
            return 0
        entries, ended = log.entries(sql, head.id, after, PAGE_ENTRIES, bytes_left, first=FIRST_ENTRIES)
        keys = [log.key_of(head.id, it.position) for it in entries if not it.reason]
        records, others = iter(records_at(sql, head.id, keys)), dict(bookmarks)
        for position, key, _, applied_at, expires_at, removed in entries:
            bookmark, record = Bookmark(position, head.position, halted), None if removed else next(records)
            if record and (expires_at is None or expires_at > now_millis):
                events.append(Event(name, "put", bookmark, others, None, key, record, position, applied_at))
            else:  # The views hide an expired record even while no worker is there to remove it.
                events.append(
                    Event(name, "removal", bookmark, others, removed or "expired", key, None, position, applied_at)
                )
        bookmarks[name] = Bookmark(head.position if ended else entries[-1].position, head.position, halted)
        self._served_at[name] = time.monotonic()
        return sum(it.size for it in entries)
