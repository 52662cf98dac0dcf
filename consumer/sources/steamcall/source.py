"""The Source port on SteamCall. The server keeps no checkpoint for us, so there is nothing to commit."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

from consumer.base.secrets import Key
from consumer.config import SteamCallStream
from consumer.errors import Retryable
from consumer.model import Gap, Reading, Record, ScanPage, Verdict, Witness
from consumer.net.network import Endpoint, Network
from consumer.ports import Follower, ResumePoint
from consumer.sources.steamcall import refreshes, wire
from consumer.sources.steamcall.client import Client, Refused
from consumer.sources.steamcall.feed import Feed
from consumer.sources.steamcall.handover import Handover
from consumer.sources.steamcall.position import Position

READ_PAUSE_SECONDS = (1, 60)


class SteamCall:
    kind = "steamcall"
    scan_needs_verify = False  # a restore ends every cursor, and a handover tries its own last

    def __init__(self, settings: SteamCallStream, endpoint: Endpoint, key: Key, network: Network) -> None:
        self.server, self.binding = endpoint.origin, settings.binding
        self.client = Client(settings, endpoint, key, network)
        self._settings, self._key = settings, key
        self._handover = Handover(settings, self.client)

    def key_changed(self) -> bool:
        return self._key.changed()

    async def check(self, point: ResumePoint) -> Verdict:
        self._key.refresh()
        if point.witness and not (position := Position.of(point.witness)).provisional:
            await self.client.try_cursor(position.cursor)
        else:
            await self.client.checkpoint()
        return Verdict()

    def feed(self, point: ResumePoint, follower: Follower, *, once: bool) -> Feed:
        if point.witness is None:
            raise RuntimeError("A feed needs the cursor of a handover.")
        return Feed(self._settings, self.client, follower, Position.of(point.witness), once=once)

    def uncommitted(self, point: ResumePoint) -> bool:
        return False

    async def commit(self, point: ResumePoint) -> None:
        return None

    def scan(self, resume: str | None) -> AsyncIterator[ScanPage]:
        return self._handover.pages(resume)

    def revise(self, listed: Record, stored: str | None) -> Record:
        return refreshes.revise(listed, stored)

    def parse(self, text: str) -> Record:
        return refreshes.parse(text)

    async def read(self, ids: Sequence[str]) -> Reading:
        """A refresh that the server does not know is left out, since nothing is removed for being absent."""
        found = [refresh for key in ids if (refresh := await self._read_one(key))]
        checkpoint = await self.client.checkpoint()  # which also shows that no 404 was about the Project
        records = {refresh.refresh_id: refreshes.as_record(refresh) for refresh in found}
        return Reading(records, Position.at_checkpoint(checkpoint).witness, wire.millis(checkpoint.as_of))

    async def holds(self, witness: Witness) -> bool:
        try:
            await self.client.try_cursor(Position.of(witness).cursor)
        except Refused:
            return False
        return True

    def reached(self, witness: Witness, other: Witness) -> None:
        return None

    async def named_since(self, witness: Witness) -> AsyncIterator[tuple[list[str], Witness]]:
        async for page in self.client.replay_to_present(Position.of(witness).cursor):
            if page.items:
                yield [item.event.data.refresh_id for item in page.items], Position.after(page.items[-1]).witness

    def comparable(self, record: Record) -> bool:
        return record.revision == refreshes.TERMINAL

    async def recovery(self, lost: ResumePoint, witness: Witness, evidence: str) -> tuple[None, list[Gap]]:
        """The listing brings back states, but never the events between the old cursor and the new."""
        return None, [Gap("recovery", Position.of(lost.witness).at, Position.of(witness).at)] if lost.witness else []

    async def recover(self, command: str) -> tuple[str, dict[str, Any]]:
        raise RuntimeError("SteamCall takes no recovery command.")

    async def accept_rewind(self, point: ResumePoint) -> ResumePoint:
        return point

    async def describe(self, point: ResumePoint, trail: Sequence[tuple[int, Witness]]) -> dict[str, Any]:
        if point.witness is None:
            return {"witness": None, "witness_status": "not_provided"}
        status = "compatible" if await self.holds(point.witness) else "recovery_required"
        return {"witness": {"applied": Position.of(point.witness).cursor}, "witness_status": status}

    async def _read_one(self, refresh_id: str) -> wire.Refresh | None:
        """Waits once by itself: starting over at each 429 would never get past a rate limit."""
        try:
            return await self.client.refresh(refresh_id)
        except Retryable as trouble:
            least, most = READ_PAUSE_SECONDS
            await asyncio.sleep(min(most, max(least, trouble.retry_after)))
        return await self.client.refresh(refresh_id)
