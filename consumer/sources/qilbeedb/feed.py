"""The pipeline: pages are fetched, read and diagnosed ahead, while earlier ones are applied."""

import asyncio
from collections.abc import Coroutine
from functools import partial

from consumer.base.on_demand import on_demand
from consumer.base.runtime import Condition, monotonic, race
from consumer.errors import Refetch, Retryable
from consumer.model import Verdict
from consumer.ports import Confirmed, Due, Follower
from consumer.sources.freshness import Freshness
from consumer.sources.qilbeedb import settle
from consumer.sources.qilbeedb.checkpoint import ServerCheckpoint
from consumer.sources.qilbeedb.client import Client
from consumer.sources.qilbeedb.horizon import Horizon
from consumer.sources.qilbeedb.plan import CLOCK_SECONDS, early_by_seconds, ids_to_read, noted_reads
from consumer.sources.qilbeedb.reads import Call, Page, Reads
from consumer.sources.qilbeedb.settings import QilbeeStream
from consumer.sources.qilbeedb.unsettled import decode
from consumer.sources.qilbeedb.verdict import halt_for
from consumer.sources.qilbeedb.window import Window
from consumer.sources.qilbeedb.wire import Cursor, Position

PAGES_PER_LOOKUP = 6
PAGE_BYTES = 2 * 2**20
PARTS_MAX = 4
RECHECK_IDS_MAX = 2000
GATHER_SECONDS = 0.2  # in a backlog, how long to wait for more pages to share a diagnose and a transaction
SHARE_SECONDS = 0.02  # while a write is under way, how long pages wait for others to share a lookup
BUSY_POLL_SECONDS = 0.04


class Feed:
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
        self._settings, self._client, self._budget = settings, client, client.api.budget
        self._checkpoint, self._follower = checkpoint, follower
        self._horizon, self._signal = Horizon(client, tip), Condition()
        self._reads = Reads(client, self._horizon, self._signal, self._urgent, self._at_tip)
        self._window = Window(self._budget, follower.short_of_memory, after_error=client.feed_interrupted)
        self._fetched = position.applied
        self._taken = self._stored = position
        self._goal = tip if once else None
        self._freshness = Freshness(follower, position.applied.sequence)
        self._freshness.saw(tip.sequence, tip_at_millis)
        self._extended = self._finished = False
        self._expiry_paused_until = 0.0

    async def run(self) -> None:
        try:
            await race(
                self._fetch(), self._recheck(), on_demand(self._signal, self._window.unconfirmed, self._read_pages)
            )
        except Retryable:
            self._client.feed_interrupted = True
            raise
        finally:
            self._window.close()
            self._reads.close()

    async def confirmed(self) -> Confirmed | None:
        self._retire()
        await self._signal.until(lambda: self._window.confirmed or self._finished)
        if self._finished:
            return None
        pages = self._window.take()
        applied = next((page.end for page in reversed(pages) if page.end), self._stored.applied)
        self._taken = Position(applied, pages[-1].horizon or applied)
        return partial(settle.settle, pages, self._taken)

    async def _fetch(self) -> None:
        delay = BUSY_POLL_SECONDS * 2
        while True:
            await self._signal.until(lambda: self._window.has_room() and self._fetched != self._goal)
            through = self._goal or self._horizon.tip
            if self._fetched != through:
                await self._fetch_page(through)
                delay = BUSY_POLL_SECONDS
            if self._fetched == through and not self._goal:
                await asyncio.sleep(min(delay, self._settings.poll_seconds))
                if delay > BUSY_POLL_SECONDS:
                    await self._budget.idle_turn()
                await self._diagnose([])
                delay = min(delay * 2, 3600)

    async def _fetch_page(self, through: Cursor) -> None:
        """Where records are large, or their size is not known yet, it is applied in parts."""
        part = self._client.reads.records(PAGE_BYTES)
        entries = await self._client.changes(self._fetched, through, min(self._settings.page_size, part * PARTS_MAX))
        pages = [settle.page_of(entries[start : start + part]) for start in range(0, len(entries), part)]
        self._fetched = entries[-1].cursor
        self._window.unplanned += pages
        self._window.admit(pages)
        self._signal.notify()

    def _read_pages(self) -> list[Coroutine[None, None, None]]:
        return [self._plan(), self._confirm(), *self._reads.workers()]

    async def _plan(self) -> None:
        """A stage of its own, since it may wait for the mirror, and the next fetch should not."""
        while True:
            await self._signal.until(lambda: self._window.unplanned)
            await self._signal.until(self._worth_a_lookup, SHARE_SECONDS)
            pages = list(self._window.unplanned)
            noted = await noted_reads(pages, self._reads.latest, self._follower)
            for page in pages:
                ids = await ids_to_read(page, self._reads.latest, noted, self._signal)
                self._queue(self._window.unplanned.pop(0), ids)

    async def _confirm(self) -> None:
        """One diagnose confirms all the pages whose reads were answered before it was sent."""
        while True:
            await self._signal.until(lambda: self._window.reading and self._window.reading[0].answered())
            await self._signal.until(self._gathered, GATHER_SECONDS)
            pages = self._window.answered()
            horizon = await self._diagnose([call for page in pages for call in page.calls])
            for page in pages:
                page.horizon = horizon
                self._window.confirmed.append(self._window.reading.pop(0))
            self._signal.notify()

    async def _diagnose(self, calls: list[Call]) -> Cursor:
        receipt, edges = self._checkpoint.current, self._checkpoint.edges
        asked_millis = self._follower.now_millis()
        seen = await self._horizon.advance([call.answer.span for call in calls if call.answer])
        if halt := halt_for(seen, self._taken, receipt):
            raise Refetch(halt.message)  # a check with nothing in flight decides
        self._checkpoint.saw(seen.checkpoint, edges)
        self._freshness.saw(self._horizon.tip.sequence, asked_millis)
        waiting = (page.changes for pages in self._window.stages() for page in pages)
        oldest = next((changes[0].at_millis for changes in waiting if changes), None)
        lag = 0 if oldest is None else max(0, self._client.api.now() - oldest / 1000)
        idle = not self._window.held() and self._fetched == self._horizon.tip
        self._follower.diagnosed(Verdict(seen.pending_positions, lag, idle))
        return self._horizon.tip

    async def _recheck(self) -> None:
        """Makes the second reads that have fallen due, and the reads of rows that have expired."""
        started = self._client.api.now()
        while True:
            stored, drained = self._stored, not self._window.held()
            due = await self._due(stored.applied, self._expired_by(started))
            wanted = dict.fromkeys(due.expired) | {key: decode(text) for key, text in due.notes.items()}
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
        self._window.admit([page])
        self._queue(page, list(page.rechecks))
        await self._signal.until(partial(self._window.lacks, page))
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
        self._window.reading.append(page)
        self._signal.notify()

    def _retire(self) -> None:
        if self._window.applying:
            for page in (pages := self._window.retire()):
                self._reads.release(page)
            # In place, since the engine still holds the list; and soon, so that the next write starts first.
            asyncio.get_running_loop().call_soon(pages.clear)
            self._stored = self._taken
            self._freshness.applied(self._stored.applied.sequence)
            self._signal.notify()

    def _worth_a_lookup(self) -> bool:
        window = self._window
        return not (window.applying and self._is_fetching()) or len(window.unplanned) >= PAGES_PER_LOOKUP

    def _gathered(self) -> bool:
        window, answered = self._window, len(self._window.answered())
        more_coming = answered < window.unconfirmed() or self._is_fetching()
        return answered >= window.pages_per_write or not more_coming or self._reads.stalled()

    def _urgent(self, call: Call) -> bool:
        window = self._window
        return not (window.confirmed or window.applying) and call in window.reading[0].calls

    def _is_fetching(self) -> bool:
        return self._window.has_room() and not self._has_fetched_all()

    def _at_tip(self) -> bool:
        return not self._window.unplanned and self._has_fetched_all()

    def _has_fetched_all(self) -> bool:
        return self._fetched == (self._goal or self._horizon.tip)

    def _has_moved(self, since: Position) -> bool:
        return self._stored is not since
