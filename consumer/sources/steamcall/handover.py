"""The first load and each recovery: checkpoint C, then the listing, then a check that events can follow C."""

from collections.abc import AsyncIterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from consumer.base.runtime import monotonic
from consumer.base.text import timestamp
from consumer.errors import Halt
from consumer.model import Gap, Record, ScanPage
from consumer.sources.steamcall import wire
from consumer.sources.steamcall.client import Client, Refused, noticed
from consumer.sources.steamcall.cursor import checked_gaps
from consumer.sources.steamcall.position import Position
from consumer.sources.steamcall.refreshes import as_record
from consumer.sources.steamcall.settings import SteamCallStream

ATTEMPTS_MAX = 3
REACH_SLACK_SECONDS = 60


class Bookmark(Struct, frozen=True):
    """How far a handover has come. It is stored with each page."""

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


class Handover:
    """Lists refreshes page by page. Its time budget and its count of refusals survive retries, but not a restart."""

    def __init__(self, settings: SteamCallStream, client: Client) -> None:
        self._settings, self._client = settings, client
        self._refusals = 0
        self._deadline: float | None = None

    async def pages(self, resume: str | None) -> AsyncIterator[ScanPage]:
        if resume:
            mark = msgspec.json.decode(resume, type=Bookmark)
        else:
            mark = await self._begin()
            yield mark.scan_page([], [])
        while True:
            try:
                if mark.listed:
                    gaps = await checked_gaps(self._client, mark.checkpoint.cursor)
                    break
                mark, page = await self._list(mark)
            except Refused as refused:
                self._count(refused)
                lost, mark = mark.checkpoint, await self._begin()
                page = mark.scan_page([], [Gap("handover_repeated", lost.as_of, mark.checkpoint.as_of)])
            yield page
        self._refusals, self._deadline = 0, None
        yield ScanPage(Position.at_checkpoint(mark.checkpoint).witness, None, gaps=gaps)

    async def _begin(self) -> Bookmark:
        """C comes first: taken after the listing, it would skip whatever was committed meanwhile."""
        checkpoint, self._deadline = await self._client.checkpoint(), None
        # By the server's clock, and far enough inside the seven days to be valid on the last page too.
        reach = wire.LISTING_REACH_SECONDS - self._settings.listing_seconds - REACH_SLACK_SECONDS
        return Bookmark(checkpoint, timestamp(wire.millis(checkpoint.as_of) - int(reach * 1000)))

    async def _list(self, mark: Bookmark) -> tuple[Bookmark, ScanPage]:
        self._deadline = self._deadline or monotonic() + self._settings.listing_seconds
        listing = await self._client.listing(mark.updated_since, mark.page)
        following, pages, gaps = listing.next_cursor, mark.pages + 1, []
        if listing.notice or not listing.complete:
            gaps.append(mark.gap(noticed(listing.notice or "history_unavailable")))
        spent = pages >= self._settings.listing_pages or monotonic() > self._deadline or following == mark.page
        if following and spent:
            gaps.append(mark.gap("listing_cut_short"))
        mark = replace(mark, page=following, pages=pages, listed=spent or not following)
        by_id = {refresh.refresh_id: refresh for refresh in listing.items}
        return mark, mark.scan_page([as_record(by_id[key]) for key in sorted(by_id)], gaps)

    def _count(self, refused: Refused) -> None:
        self._refusals += 1
        if self._refusals >= ATTEMPTS_MAX:
            self._refusals = 0
            raise Halt(refused.reason, f"{refused.message} The handover has failed {ATTEMPTS_MAX} times.") from None
