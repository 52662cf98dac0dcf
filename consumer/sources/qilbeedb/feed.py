"""Fetches pages of the feed, reads their records, and diagnoses each page before it is applied.

1. Fetch gets its events.
2. Read gets the records that they name.
3. Diagnose checks that the server's history still holds all that was read.
4. The writer takes it, and `settle` decides what it changes.

Second reads and reads for expiry join at stage 2, as a page with no events.
"""

import asyncio
import math
from collections.abc import Iterable
from functools import partial

from consumer import ports
from consumer.base.runtime import AdaptiveSize, Condition, monotonic, race
from consumer.errors import Refetch
from consumer.model import Verdict
from consumer.ports import Confirmed, Due, Follower, Linger
from consumer.sources import Freshness
from consumer.sources.qilbeedb.api import ServerBudget
from consumer.sources.qilbeedb.client import Client, ReadTimes
from consumer.sources.qilbeedb.positions import Horizon, ServerCheckpoint, halt_for
from consumer.sources.qilbeedb.settings import QilbeeStream
from consumer.sources.qilbeedb.settle import REVISING, Page, Read, decode, page_of, settle
from consumer.sources.qilbeedb.wire import Cursor, Position

HELD_BYTES_MAX = 8 * 2**20  # for all the streams of one server
EVENT_BYTES = 450  # what one event takes in memory


class Window:
    """Holds a feed's pages from their fetch until their commit, and charges their memory to the server's budget."""

    def __init__(self, budget: ServerBudget, signal: Condition) -> None:
        self.pages: list[Page] = []  # in the order of the feed
        self._budget, self._signal = budget, signal

    def has_room(self, page: Page | None = None) -> bool:
        """Says whether that page may take more memory or, with no page, whether a new one may be fetched.

        The oldest page that is not yet written always may. Otherwise other streams could stop this one for good.
        """
        return self._budget.bytes_held < HELD_BYTES_MAX or page is next((it for it in self.pages if it.size), None)

    def add(self, page: Page) -> None:
        self.pages.append(page)
        self.charge(page, EVENT_BYTES * (len(page.changes) + len(page.rechecks)))

    def charge(self, page: Page, size: int) -> None:
        page.size += size
        self._budget.bytes_held += size

    def release(self, written: Iterable[Page]) -> None:
        """Frees pages that the open transaction has written. Each keeps its first change, which tells the lag."""
        for page in written:
            self.charge(page, -page.size)
            page.changes, page.events, page.reads = page.changes[:1], {}, {}
        self._signal.notify()

    def close(self) -> None:
        for page in self.pages:
            self.charge(page, -page.size)


UNREAD_PAGES_MAX = 6  # fetched ahead of the reads, so that those are full
FILL_SECONDS = 0.01  # how long a read that is not full waits for the next pages of a backlog
REMEMBERED_MAX = 40_000  # reads that are ahead of their events, for all the streams of one server; about 170 bytes each


class Reads:
    """Reads the records that pages name, in batches.

    A page enters through `add`. It waits in `unread` until its last read has been sent, and then in `sent`.
    """

    def __init__(self, client: Client, horizon: Horizon, window: Window, signal: Condition) -> None:
        self._client, self._horizon, self._window, self._signal = client, horizon, window, signal
        self.unread: list[Page] = []
        self.sent: list[Page] = []
        self.undiagnosed: list[ReadTimes] = []  # the reads that were answered since the last diagnose was asked for
        self._in_flight: dict[Read, set[str]] = {}  # with their ids
        # A read shows a record's current state, so in a backlog it also covers that record's later events.
        # Each entry has the last position that a read covers, and the revision that it showed, if any.
        self._covered: dict[str, tuple[int, float]] = {}

    def add(self, page: Page) -> None:
        """Queues a page, and lists its ids to read.

        It skips deletions, and changes that an earlier read already covers.
        """
        covered, tip = self._covered, self._horizon.tip
        page.unread = [
            key
            for key, (at, change) in page.events.items()
            if change.kind != "deleted" and not (key in covered and change.kind in REVISING and covered[key][0] >= at)
        ]
        covered.update(dict.fromkeys(page.unread, (tip.sequence, math.inf)))
        if page.end == tip:  # No read so far covers a later event.
            covered.clear()
        page.unread += page.rechecks
        if not page.unread:
            self._client.reads.answered(0, 0)  # Without this, a backlog of deletions would keep to short pages.
        self._window.add(page)
        self.unread.append(page)
        self._signal.notify()

    async def run(self) -> None:
        """Sends reads until it is cancelled, or until one of them fails."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    await self._signal.until(self._may_send)
                    await self._signal.until(self._is_full, FILL_SECONDS)
                    await self._send(tasks)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._client.api.budget.remembered.pop(self, None)

    async def next_answered(self) -> Page:
        """Waits until the first page in `sent` has all its answers, and returns it."""
        await self._signal.until(lambda: self.sent)
        page = self.sent[0]
        reads = set(page.reads.values())
        await self._signal.until(lambda: all(read.records for read in reads))
        self._forget_spent_reads(page)
        return page

    def _forget_spent_reads(self, page: Page) -> None:
        """Forgets the reads of records that have no later events to come.

        Forgetting a read too early only costs another read.
        """
        covered, remembered = self._covered, self._client.api.budget.remembered
        has_room = sum(remembered.values()) < REMEMBERED_MAX
        for key, (_, change) in page.events.items():
            through, revision = covered.pop(key, (0, 0))
            if key in page.reads:
                record = page.reads[key].records[key]
                revision = record.revision if record else math.inf
            if revision > change.revision and change.kind != "deleted" and has_room:
                covered[key] = through, revision
        remembered[self] = len(covered)

    def _may_send(self) -> bool:
        """Says whether another read may be queued.

        Four more than may be in flight are queued, so that the server need not wait for the event loop.
        """
        width = self._client.api.read_concurrency or self._client.api.budget.pacer.width
        return bool(self.unread) and len(self._in_flight) < width + 4 and self._window.has_room(self.unread[0])

    def _is_full(self) -> bool:
        """Says whether the next read has all the ids that it can get."""
        more_to_come = self.unread[-1].in_backlog and len(self.unread) < UNREAD_PAGES_MAX
        return not more_to_come or sum(len(page.unread) for page in self.unread) >= self._client.ids_per_read()

    async def _send(self, tasks: asyncio.TaskGroup) -> None:
        """Fills one read with the next ids, starts it, and passes on the pages that have no ids left."""
        read, room, ids = Read(self._horizon.tip.sequence), self._client.ids_per_read(), list[str]()
        for page in self.unread:
            taken, page.unread = page.unread[: room - len(ids)], page.unread[room - len(ids) :]
            page.reads.update(dict.fromkeys(taken, read))
            ids += taken
            if len(ids) == room:
                break
        # Two reads of one record are never in flight together, so the later page always has the later answer.
        await self._signal.until(lambda: all(sent.isdisjoint(ids) for sent in self._in_flight.values()))
        if ids:
            expected = int(len(ids) * self._client.reads.record_bytes)
            self._window.charge(page, expected)
            self._in_flight[read] = set(ids)
            tasks.create_task(self._receive(read, ids, page, expected))
        while self.unread and not self.unread[0].unread:
            self.sent.append(self.unread.pop(0))
        self._signal.notify()

    async def _receive(self, read: Read, ids: list[str], payer: Page, expected: int) -> None:
        """Waits for the answer. Its memory is charged to `payer`, the last page that uses it."""
        answer = await self._client.read(list(dict.fromkeys(ids)))
        read.records, read.evaluated_at_millis = answer.records, answer.evaluated_at_millis
        del self._in_flight[read]
        self._window.charge(payer, answer.size - expected)
        self.undiagnosed.append(answer.span)
        self._signal.notify()


STEP_PAGES_MAX = 12  # the writer applies this many at once, as one batch for a handler
TRANSACTION_PAGES_MAX = 96  # about 24,000 events
PAGE_BYTES = 2 * 2**20  # of records, since the oldest page is read whatever the budget says
RECHECK_IDS_MAX = 2000
BUSY_POLL_SECONDS = 0.04
CLOCK_SECONDS = 60  # the longest wait that is worked out from a wall clock, ours or the server's


class Feed(ports.Feed):
    """Runs the four stages for one stream, from a diagnosed position."""

    def __init__(
        self,
        settings: QilbeeStream,
        client: Client,
        checkpoint: ServerCheckpoint,
        follower: Follower,
        position: Position,
        tip: Cursor,
        tip_at_millis: int,
        *,
        once: bool,
    ) -> None:
        self._settings, self._client, self._checkpoint, self._follower = settings, client, checkpoint, follower
        self._horizon, self._signal = Horizon(client, tip), Condition()
        self._window = Window(client.api.budget, self._signal)
        self._reads = Reads(client, self._horizon, self._window, self._signal)
        self._loop = asyncio.get_running_loop()
        self._confirmed: list[Page] = []  # diagnosed, and waiting for the writer
        self._step: list[Page] = []  # the pages that the writer took last
        self._step_size, self._step_began = AdaptiveSize(1, STEP_PAGES_MAX), 0
        # Transactions start at one page and then grow, so that one that fails now and then still lets pages through.
        self._transaction_pages, self._transaction_pages_max = 0, 1
        self._fetched = position.applied
        self._taken = self._stored = position
        self._goal = tip if once else None
        self._freshness = Freshness(follower, position.applied.sequence)
        self._freshness.saw(tip.sequence, tip_at_millis)
        self._extended = self._finished = False
        self._expiry_paused_until = 0.0

    async def run(self) -> None:
        try:
            await race(self._fetch(), self._reads.run(), self._confirm(), self._recheck())
        finally:
            self._confirmed = []
            self._window.close()

    # Stage 1: fetch.

    async def _fetch(self) -> None:
        """Fetches up to the diagnosed tip. Once there, it polls for a new tip, less and less often."""
        delay = BUSY_POLL_SECONDS * 2
        while True:
            await self._signal.until(self._may_fetch)
            through = self._goal or self._horizon.tip
            if self._fetched != through:
                await self._fetch_page(through)
                delay = BUSY_POLL_SECONDS
            if self._fetched == through and not self._goal:
                hurried = await self._follower.rest(min(delay, self._settings.poll_seconds))
                if delay > BUSY_POLL_SECONDS and not hurried:
                    await self._follower.rest(self._client.api.budget.reserve_idle_poll())
                await self._diagnose()
                delay = min(delay * 2, 3600)

    def _may_fetch(self) -> bool:
        return self._fetched != self._goal and len(self._reads.unread) < UNREAD_PAGES_MAX and self._window.has_room()

    async def _fetch_page(self, through: Cursor) -> None:
        """Fetches one page. It is a short one where records are large, or their size is not known yet."""
        limit = min(self._settings.page_size, self._client.reads.records(PAGE_BYTES))
        entries = await self._client.changes(self._fetched, through, limit)
        self._fetched = entries[-1].cursor
        self._reads.add(page_of(entries, through))

    # Stage 3: diagnose. Stage 2 is `Reads`.

    async def _confirm(self) -> None:
        """Gives each page a diagnose of its own, which is sent after its reads were answered."""
        while True:
            page = await self._reads.next_answered()
            page.horizon = await self._diagnose()
            self._confirmed.append(self._reads.sent.pop(0))
            self._signal.notify()

    async def _diagnose(self) -> Cursor:
        """Checks the history and the checkpoint, tells the engine how far behind we are, and returns the new tip."""
        receipt, commit_phase = self._checkpoint.current, self._checkpoint.commit_phase
        asked_millis = self._follower.now_millis()
        reads, self._reads.undiagnosed = self._reads.undiagnosed, []
        seen = await self._horizon.advance(reads)
        if halt := halt_for(seen, self._taken, receipt):
            raise Refetch(halt.message)  # Only a diagnose with no page in flight may halt the stream.
        self._checkpoint.saw(seen.checkpoint, commit_phase)
        self._freshness.saw(self._horizon.tip.sequence, asked_millis)
        oldest = next((page.changes[0].at_millis for page in self._window.pages if page.changes), None)
        lag = 0 if oldest is None else max(0, self._client.api.now() - oldest / 1000)
        idle = not self._window.pages and self._fetched == self._horizon.tip
        self._follower.diagnosed(Verdict(seen.pending_positions, lag, idle))
        return self._horizon.tip

    # Stage 4: the writer's side.

    async def confirmed(self) -> Confirmed | None:
        await self._signal.until(lambda: self._confirmed or self._finished)
        return self._take()

    def more(self, linger: Linger) -> Confirmed | None:
        """Frees the pages just written. In a backlog it returns the next ones, until the transaction is full."""
        self._step_size.took((self._follower.now_millis() - self._step_began) / 1000)
        self._loop.call_soon_threadsafe(self._window.release, self._step)
        if self._step[-1].in_backlog and self._transaction_pages < self._transaction_pages_max:
            return self._take() if linger(self._has_step) else None
        return None

    async def committed(self) -> None:
        del self._window.pages[: self._transaction_pages]
        self._transaction_pages, self._stored = 0, self._taken
        self._transaction_pages_max = min(4 * self._transaction_pages_max, TRANSACTION_PAGES_MAX)
        self._freshness.applied(self._stored.applied.sequence)
        self._signal.notify()

    def _has_step(self) -> bool:
        """Says whether a full step of pages is confirmed. If no more pages are being read, one page is enough."""
        return len(self._confirmed) >= (self._step_size.size if self._reads.sent else 1)

    def _take(self) -> Confirmed | None:
        """Takes the next confirmed pages. The writer's thread may call it, while the event loop appends others."""
        confirmed = self._confirmed
        if not (pages := confirmed[: self._step_size.size]):
            return None
        del confirmed[: len(pages)]
        self._step, self._step_began = pages, self._follower.now_millis()
        self._transaction_pages += len(pages)
        applied = next((page.end for page in reversed(pages) if page.end), self._taken.applied)
        self._taken = Position(applied, pages[-1].horizon or applied)
        return partial(settle, pages, self._taken)

    # Second reads, and reads for expiry.

    async def _recheck(self) -> None:
        """Makes the second reads that have fallen due, and the reads of rows that have expired."""
        started = self._client.api.now()
        while True:
            stored, drained = self._stored, not self._window.pages
            due = await self._due(stored.applied, self._expired_by(started))
            if due.expired or due.notes:
                await self._read_again(due)
            elif drained and stored is self._stored and stored.applied == self._goal:
                await self._finish_or_extend(due)
            else:
                await self._signal.until(partial(self._has_moved, stored), self._seconds_to_next_expiry(due))

    async def _due(self, applied: Cursor, expired_by: int) -> Due:
        limit = min(RECHECK_IDS_MAX, self._client.reads.records(PAGE_BYTES))
        return await self._follower.records(lambda mirror: mirror.due(applied.sequence, expired_by, limit))

    def _expired_by(self, started: float) -> int:
        """Returns the time up to which rows count as expired. `run --once` keeps its start, so that it ends."""
        if monotonic() < self._expiry_paused_until:
            return -(2**63)
        return int((started if self._goal else self._client.api.now()) * 1000)

    async def _read_again(self, due: Due) -> None:
        """Sends the due ids through the pipeline as a page with no events, and waits until it is committed."""
        page = Page(rechecks=dict.fromkeys(due.expired) | {key: decode(text) for key, text in due.notes.items()})
        reads = page.reads
        self._reads.add(page)
        await self._signal.until(lambda: page not in self._window.pages)
        if pause := early_by_seconds(reads, due):
            self._expiry_paused_until = monotonic() + (CLOCK_SECONDS if self._goal else pause)

    async def _finish_or_extend(self, due: Due) -> None:
        """Ends `run --once` at its goal. The goal moves once, just far enough for every unsettled read to fall due."""
        if self._extended or not due.any_notes:
            self._finished = True
        else:
            self._goal, self._extended = self._stored.horizon, True
        self._signal.notify()
        await self._signal.until(lambda: not self._finished)

    def _seconds_to_next_expiry(self, due: Due) -> float | None:
        if due.next_expiry_millis is None or self._goal:
            return None
        seconds = max(due.next_expiry_millis / 1000 - self._client.api.now(), self._expiry_paused_until - monotonic())
        return min(max(seconds, BUSY_POLL_SECONDS), CLOCK_SECONDS)

    def _has_moved(self, since: Position) -> bool:
        return self._stored is not since


def early_by_seconds(reads: dict[str, Read], due: Due) -> float:
    """Returns how long to wait before asking about expiry again, if our clock runs ahead of the server's."""
    for key, expiry in due.expired.items():
        record = reads[key].records[key]
        if record and (record.sources or record.valid_until_millis == expiry):
            return min(max(1, (expiry - reads[key].evaluated_at_millis) / 1000), CLOCK_SECONDS)
    return 0
