"""The Source port on SteamCall. The server keeps no checkpoint for us, so there is nothing to commit."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

from consumer.base.runtime import off_loop
from consumer.base.secrets import Key
from consumer.model import Gap, Reading, Record, ScanPage, Verdict, Witness
from consumer.net.network import Endpoint, Network
from consumer.ports import Diagnosis, Follower, ResumePoint, Source, Verifiable
from consumer.sources.steamcall import refreshes, wire
from consumer.sources.steamcall.client import Client, Refused
from consumer.sources.steamcall.cursor import check_cursor
from consumer.sources.steamcall.feed import Feed
from consumer.sources.steamcall.handover import Handover
from consumer.sources.steamcall.position import Position
from consumer.sources.steamcall.settings import SteamCallStream


class SteamCall(Source, Verifiable):
    kind = "steamcall"
    scan_needs_verify = False  # a restore ends every cursor, and a handover tries its own last

    def __init__(self, settings: SteamCallStream, endpoint: Endpoint, key: Key, network: Network) -> None:
        self.server, self.binding = endpoint.origin, settings.binding
        self.client = Client(settings, endpoint, key, network)
        self.settings, self.key, self._runtime = settings, key, network.runtime
        self._handover = Handover(settings, self.client)

    async def diagnose(self, point: ResumePoint) -> Diagnosis:
        await off_loop(self._runtime, self.key.refresh)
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
        await asyncio.sleep(1)  # it may be cut to whole seconds, so let the next one come
        return millis + 1000

    def scan(self, resume: str | None) -> AsyncIterator[ScanPage]:
        return self._handover.pages(resume)

    def revise(self, listed: Record, stored: str | None) -> Record:
        return refreshes.revise(listed, stored)

    def parse(self, text: str) -> Record:
        return refreshes.parse(text)

    async def read(self, ids: Sequence[str]) -> Reading:
        """A refresh that the server does not know is left out, since nothing is removed for being absent."""
        found = [refresh for key in ids if (refresh := await self.client.refresh(key))]
        checkpoint = await self.client.checkpoint()  # which also shows that no 404 was about the Project
        records = {refresh.refresh_id: refreshes.as_record(refresh) for refresh in found}
        return Reading(records, Position.at_checkpoint(checkpoint).witness, wire.millis(checkpoint.as_of))

    async def holds(self, witness: Witness) -> bool:
        try:
            await check_cursor(self.client, Position.of(witness).cursor)
        except Refused:
            return False
        return True

    async def named_since(self, witness: Witness) -> AsyncIterator[tuple[list[str], Witness]]:
        async for page in self.client.replay_to_present(Position.of(witness).cursor):
            if page.items:
                yield [item.event.data.refresh_id for item in page.items], Position.after(page.items[-1]).witness

    def comparable(self, record: Record) -> bool:
        return record.revision == refreshes.TERMINAL

    def gaps_between(self, lost: Witness, found: Witness) -> list[Gap]:
        """The listing brings back states, but never the events between the old cursor and the new."""
        return [Gap("recovery", Position.of(lost).at, Position.of(found).at)]

    async def describe(self, point: ResumePoint, trail: Sequence[tuple[int, Witness]]) -> dict[str, Any]:
        if point.witness is None:
            return {"witness": None, "witness_status": "not_provided"}
        status = "compatible" if await self.holds(point.witness) else "recovery_required"
        return {"witness": {"applied": Position.of(point.witness).cursor}, "witness_status": status}
