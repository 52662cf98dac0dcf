"""Implements `Source` for SteamCall. It lists the refreshes, and then hands over to the feed at a checkpoint."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from consumer.base.files import Key
from consumer.base.runtime import monotonic, off_loop
from consumer.errors import Halt
from consumer.model import Gap, Reading, Record, ScanPage, Verdict, Witness
from consumer.net import Endpoint, Network
from consumer.ports import Diagnosis, Follower, ResumePoint, Source
from consumer.sources.steamcall import wire
from consumer.sources.steamcall.client import AS_OF_SLACK_MILLIS, Client, CursorRefused, notice_text
from consumer.sources.steamcall.feed import Feed
from consumer.sources.steamcall.settings import SteamCallStream
from consumer.sources.steamcall.sse import check_cursor, checked_gaps
from consumer.sources.steamcall.wire import Position, as_record
from consumer.text import timestamp

ATTEMPTS_MAX = 3
REACH_SLACK_SECONDS = 60


class ListingProgress(Struct, frozen=True):
    """Says how far a listing has come. It is stored with each page, so that a restart can continue from there."""

    checkpoint: wire.Checkpoint
    updated_since: str
    page: str | None = None
    pages: int = 0
    listed: bool = False

    def scan_page(self, records: list[Record], gaps: list[Gap]) -> ScanPage:
        witness = Position.at_checkpoint(self.checkpoint, provisional=True).witness
        return ScanPage(witness, msgspec.json.encode(self).decode(), records, gaps=gaps)

    def gap(self, kind: str) -> Gap:
        return Gap(kind, self.updated_since, self.checkpoint.as_of)


class SteamCall(Source):
    """Its scans need no verify, because a restore invalidates every cursor, and a scan checks its own at the end."""

    kind = "steamcall"
    parse, revise = staticmethod(wire.parse), staticmethod(wire.revise)

    def __init__(self, settings: SteamCallStream, endpoint: Endpoint, key: Key, network: Network) -> None:
        self.server, self.binding = endpoint.origin, settings.binding
        self.client = Client(settings, endpoint, key, network)
        self.settings, self.key, self._runtime = settings, key, network.runtime
        # A listing's count of refused cursors and its time limit survive retries, but not a restart.
        self._refusals = 0
        self._deadline: float | None = None

    async def diagnose(self, point: ResumePoint) -> Diagnosis:
        await off_loop(self._runtime, self.key.refresh, self.key.folder)
        if point.witness and not (position := Position.of(point.witness)).provisional:
            await check_cursor(self.client, position.cursor)
        else:
            await self.client.checkpoint()

        def open_feed(follower: Follower, *, once: bool) -> Feed:
            return Feed(self.settings, self.client, follower, Position.of(point.require_witness()), once=once)

        return Diagnosis(Verdict(), open_feed)

    async def now_millis(self) -> int:
        millis = wire.millis((await self.client.checkpoint()).as_of)
        if millis % 1000:
            return millis
        await asyncio.sleep(1)  # The time may have been cut to whole seconds, so wait for the next second.
        return millis + 1000

    async def scan(self, resume: str | None) -> AsyncIterator[ScanPage]:
        """Lists the refreshes page by page, and starts over if the server refuses a cursor."""
        if resume:
            progress = msgspec.json.decode(resume, type=ListingProgress)
        else:
            progress = await self._begin_listing()
            yield progress.scan_page([], [])
        while True:
            try:
                if progress.listed:
                    gaps = await checked_gaps(self.client, progress.checkpoint.cursor)
                    break
                progress, page = await self._list_page(progress)
            except CursorRefused as refused:
                self._count_refusal(refused)
                lost, progress = progress.checkpoint, await self._begin_listing()
                page = progress.scan_page([], [Gap("handover_repeated", lost.as_of, progress.checkpoint.as_of)])
            yield page
        self._refusals, self._deadline = 0, None
        yield ScanPage(Position.at_checkpoint(progress.checkpoint).witness, None, gaps=gaps)

    async def read(self, ids: Sequence[str]) -> Reading:
        """Reads these refreshes.

        One that the server does not know is left out, because absence never removes a refresh.
        """
        found = [refresh for key in ids if (refresh := await self.client.refresh(key))]
        checkpoint = await self.client.checkpoint()  # This also shows that no 404 meant a missing Project.
        records = {refresh.refresh_id: wire.as_record(refresh) for refresh in found}
        return Reading(records, Position.at_checkpoint(checkpoint).witness, wire.millis(checkpoint.as_of))

    async def holds(self, witness: Witness) -> bool:
        try:
            await check_cursor(self.client, Position.of(witness).cursor)
        except CursorRefused:
            return False
        return True

    async def includes(self, witness: Witness, goal: Witness) -> bool:
        """Says whether the mirror has reached `goal`.

        Cursors have no order, so it asks for the next event: there must be none, or it must have occurred after `goal`.
        """
        items = (await self.client.replay(Position.of(witness).cursor)).items
        present = wire.millis(Position.of(goal).at) + AS_OF_SLACK_MILLIS
        return not items or wire.millis(items[0].event.occurred_at) > present

    async def named_since(self, witness: Witness) -> AsyncIterator[tuple[list[str], Witness]]:
        async for page in self.client.replay_to_present(Position.of(witness).cursor):
            if page.items:
                yield [item.event.data.refresh_id for item in page.items], Position.after(page.items[-1]).witness

    def comparable(self, record: Record) -> bool:
        return record.revision == wire.TERMINAL

    def gaps_between(self, lost: Witness, found: Witness) -> list[Gap]:
        """Returns one gap from the old cursor to the new.

        A listing brings back states, but never the events in between.
        """
        return [Gap("recovery", Position.of(lost).at, Position.of(found).at)]

    async def describe(self, point: ResumePoint, trail: Sequence[tuple[int, Witness]]) -> dict[str, Any]:
        if point.witness is None:
            return {"witness": None, "witness_status": "not_provided"}
        status = "compatible" if await self.holds(point.witness) else "recovery_required"
        return {"witness": {"applied": Position.of(point.witness).cursor}, "witness_status": status}

    async def _begin_listing(self) -> ListingProgress:
        """Starts a listing by taking a checkpoint.

        A checkpoint taken after the listing would skip whatever was committed in between.
        """
        checkpoint, self._deadline = await self.client.checkpoint(), None
        # The start is by the server's clock, and far enough inside the seven days to stay valid until the last page.
        reach = wire.LISTING_REACH_SECONDS - self.settings.listing_seconds - REACH_SLACK_SECONDS
        return ListingProgress(checkpoint, timestamp(wire.millis(checkpoint.as_of) - int(reach * 1000)))

    async def _list_page(self, progress: ListingProgress) -> tuple[ListingProgress, ScanPage]:
        """Lists one page. If the listing is incomplete or has reached its limits, the page records a gap."""
        self._deadline = self._deadline or monotonic() + self.settings.listing_seconds
        listing = await self.client.listing(progress.updated_since, progress.page)
        following, pages, gaps = listing.next_cursor, progress.pages + 1, []
        if listing.notice or not listing.complete:
            gaps.append(progress.gap(notice_text(listing.notice or "history_unavailable")))
        spent = pages >= self.settings.listing_pages or monotonic() > self._deadline or following == progress.page
        if following and spent:
            gaps.append(progress.gap("listing_cut_short"))
        progress = replace(progress, page=following, pages=pages, listed=spent or not following)
        by_id = {refresh.refresh_id: refresh for refresh in listing.items}
        return progress, progress.scan_page([as_record(by_id[key]) for key in sorted(by_id)], gaps)

    def _count_refusal(self, refused: CursorRefused) -> None:
        self._refusals += 1
        if self._refusals >= ATTEMPTS_MAX:
            self._refusals = 0
            raise Halt(refused.reason, f"{refused.message} The handover has failed {ATTEMPTS_MAX} times.") from None
