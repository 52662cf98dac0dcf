"""The pipeline: pages are fetched, read and diagnosed ahead, while earlier ones are applied."""

import asyncio
from collections import deque
from functools import partial

from consumer.base.runtime import AdaptiveSize, Condition, monotonic, race
from consumer.errors import Refetch
from consumer.model import Verdict
from consumer.ports import Confirmed, Due, Follower
from consumer.sources.freshness import Freshness
from consumer.sources.qilbeedb import settle
from consumer.sources.qilbeedb.budget import ServerBudget
from consumer.sources.qilbeedb.checkpoint import ServerCheckpoint
from consumer.sources.qilbeedb.client import Client
from consumer.sources.qilbeedb.horizon import Horizon
from consumer.sources.qilbeedb.reads import Call, Page, Reads
from consumer.sources.qilbeedb.settings import QilbeeStream
from consumer.sources.qilbeedb.unsettled import from_notes
from consumer.sources.qilbeedb.verdict import halt_for
from consumer.sources.qilbeedb.wire import Cursor, Position

PAGES_AHEAD_MAX = 32
PAGES_AHEAD_MAX_PER_SERVER = 48
PAGE_BYTES = 2 * 2**20
RECHECK_IDS_MAX = 2000
GATHER_SECONDS = 0.2  # in a backlog, how long to wait for more pages to share a transaction
BUSY_POLL_SECONDS = 0.04
CLOCK_SECONDS = 60  # the longest wait that rests on a wall clock, ours or the server's


class Feed:
    def __init__(
        self,
        settings: QilbeeStream,
        client: Client,
        budget: ServerBudget,
        checkpoint: ServerCheckpoint,
        follower: Follower,
        position: Position,
        tip: Cursor,
        tip_at_millis: int,
        *,
        once: bool,
    ) -> None:
        self._settings, self._client, self._budget = settings, client, budget
        self._checkpoint, self._follower = checkpoint, follower
        self._horizon, self._signal = Horizon(client, tip), Condition()
        self._reads = Reads(client, self._horizon, budget, self._signal, self._urgent)
        self._reading: deque[Page] = deque()
        self._confirmed: deque[Page] = deque()
        self._applying: list[Page] = []
        self._fetched = position.applied
        self._taken = self._stored = position
        self._taken_at = 0.0
        self._window = AdaptiveSize(2, PAGES_AHEAD_MAX)  # starts small, so a flaky server still lets pages through
        self._goal = tip if once else None
        self._freshness = Freshness(follower, position.applied.sequence)
        self._freshness.saw(tip.sequence, tip_at_millis)
        self._extended = self._finished = False
        self._expiry_paused_until = 0.0

    async def run(self) -> None:
        readers = [self._reads.work() for _ in range(self._settings.read_concurrency + 1)]  # one waits its turn
        try:
            await race(self._fetch(), self._recheck(), self._confirm(), *readers)
        finally:
            self._budget.pages_held -= self._held()
            self._reads.close()

    async def confirmed(self) -> Confirmed | None:
        self._retire()
        await self._signal.until(lambda: self._confirmed or self._finished)
        if self._finished:
            return None
        await self._signal.until(self._gathered, GATHER_SECONDS)
        count = min(len(self._confirmed), self._window.size // 2)
        self._applying = pages = [self._confirmed.popleft() for _ in range(count)]
        applied = next((page.end for page in reversed(pages) if page.end), self._stored.applied)
        self._taken, self._taken_at = Position(applied, pages[-1].horizon or applied), monotonic()
        return partial(settle.settle, pages, self._taken)

    async def _fetch(self) -> None:
        delay = BUSY_POLL_SECONDS * 2
        while True:
            await self._signal.until(lambda: self._has_room() and self._fetched != self._goal)
            through = self._goal or self._horizon.tip
            if self._fetched != through:
                limit = min(self._settings.page_size, self._client.reads.records(PAGE_BYTES))
                page = settle.page_of(await self._client.changes(self._fetched, through, limit))
                await self._plan(page)
                self._fetched, delay = page.end or self._fetched, BUSY_POLL_SECONDS
            if self._fetched == through and not self._goal:
                await asyncio.sleep(min(delay, self._settings.poll_seconds))
                if delay > BUSY_POLL_SECONDS:
                    await self._budget.idle_turn()
                await self._diagnose([])
                delay = min(delay * 2, 3600)

    async def _plan(self, page: Page) -> None:
        """Queues a page, with a read for each record that no earlier read shows at or after its event."""
        latest, events = self._reads.latest, page.events
        shown: set[str] = set()
        if ids := [key for key, (_, change) in events.items() if change.kind in settle.REVISING and key not in latest]:
            notes = await self._follower.look(lambda mirror: from_notes(mirror.notes(ids)))
            shown = {key for key, note in notes.items() if note.before >= events[key][0]}
        # Two reads of one record are never in flight together, so they are applied in the order made.
        stale = [latest[key] for key in events.keys() & latest.keys() if not latest[key].covers(events[key][0])]
        await self._signal.until(lambda: all(call.answer for call in stale))
        wanted = []
        for key, (at, change) in events.items():
            call = latest.get(key)
            if change.kind == "deleted" or (key in shown and not call):
                continue
            if call and call.covers(at):
                page.reads[key] = call
            else:
                wanted.append(key)
        self._queue(page, wanted)

    async def _confirm(self) -> None:
        while True:
            await self._signal.until(lambda: self._reading and self._reading[0].answered())
            self._reading[0].horizon = await self._diagnose(self._reading[0].calls)
            self._confirmed.append(self._reading.popleft())
            self._signal.notify()

    async def _diagnose(self, calls: list[Call]) -> Cursor:
        receipt, edges = self._checkpoint.current, self._checkpoint.edges
        asked_millis = self._follower.now_millis()
        seen = await self._horizon.advance([call.answer.span for call in calls if call.answer])
        if halt := halt_for(seen, self._taken, receipt):
            raise Refetch(halt.message)  # a check with nothing in flight decides
        self._checkpoint.saw(seen.checkpoint, edges)
        self._freshness.saw(self._horizon.tip.sequence, asked_millis)
        waiting = (page.changes for pages in (self._applying, self._confirmed, self._reading) for page in pages)
        oldest = next((changes[0].at_millis for changes in waiting if changes), None)
        lag = 0 if oldest is None else max(0, self._client.api.now() - oldest / 1000)
        idle = not self._held() and self._fetched == self._horizon.tip
        self._follower.diagnosed(Verdict(seen.pending_positions, lag, idle))
        return self._horizon.tip

    async def _recheck(self) -> None:
        """Makes the second reads that have fallen due, and the reads of rows that have expired."""
        started = self._client.api.now()
        while True:
            stored, drained = self._stored, not self._held()
            due = await self._due(stored.applied, self._expired_by(started))
            wanted = dict.fromkeys(due.expired) | from_notes(due.notes)
            page = Page(rechecks={key: note for key, note in wanted.items() if key not in self._reads.latest})
            if page.rechecks:
                await self._read_again(page, due)
            elif drained and stored is self._stored and stored.applied == self._goal:
                await self._finish_or_extend(due)
            else:
                await self._signal.until(partial(self._has_moved, stored), self._seconds_to_next_expiry(due))

    def _expired_by(self, started: float) -> int:
        """`run --once` leaves out what expires while it runs, so that it ends."""
        if monotonic() < self._expiry_paused_until:
            return -(2**63)
        return int((started if self._goal else self._client.api.now()) * 1000)

    async def _read_again(self, page: Page, due: Due) -> None:
        self._queue(page, list(page.rechecks))
        await self._signal.until(partial(self._is_applied, page))
        if pause := early_by_seconds(page, due):
            self._expiry_paused_until = monotonic() + (CLOCK_SECONDS if self._goal else pause)

    async def _finish_or_extend(self, due: Due) -> None:
        """At the goal of `run --once`. It moves once, just far enough for every unsettled read to fall due."""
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

    async def _due(self, applied: Cursor, expired_by: int) -> Due:
        limit = min(RECHECK_IDS_MAX, self._client.reads.records(PAGE_BYTES))
        return await self._follower.look(lambda mirror: mirror.due(applied.sequence, expired_by, limit))

    def _queue(self, page: Page, ids: list[str]) -> None:
        self._reads.want(page, ids)
        self._reading.append(page)
        self._budget.pages_held += 1
        self._signal.notify()

    def _retire(self) -> None:
        if self._applying:
            self._window.took(monotonic() - self._taken_at)
            for page in self._applying:
                self._reads.release(page)
            self._budget.pages_held -= len(self._applying)
            # In place, since the engine still holds the list; and soon, so that the next write starts first.
            asyncio.get_running_loop().call_soon(self._applying.clear)
            self._applying, self._stored = [], self._taken
            self._freshness.applied(self._stored.applied.sequence)
            self._signal.notify()

    def _held(self) -> int:
        return len(self._reading) + len(self._confirmed) + len(self._applying)

    def _has_room(self) -> bool:
        held = self._held()
        return not held or (held < self._window.size and self._budget.pages_held < PAGES_AHEAD_MAX_PER_SERVER)

    def _gathered(self) -> bool:
        more_coming = self._reading and not self._reads.stalled()
        return not more_coming or len(self._confirmed) >= self._window.size // 2

    def _urgent(self, call: Call) -> bool:
        return not (self._confirmed or self._applying) and call in self._reading[0].calls

    def _is_applied(self, page: Page) -> bool:
        return page not in self._reading and page not in self._confirmed and page not in self._applying

    def _has_moved(self, since: Position) -> bool:
        return self._stored is not since


def early_by_seconds(page: Page, due: Due) -> float:
    """If our clock runs ahead of the server's, how long to wait before asking about expiry again."""
    for key, expiry in due.expired.items():
        answer = page.reads[key].answer if key in page.reads else None
        record = answer.records[key] if answer else None
        if answer and record and (record.sources or record.valid_until_millis == expiry):
            return min(max(1, (expiry - answer.evaluated_at_millis) / 1000), CLOCK_SECONDS)
    return 0
