"""Follows SteamCall, which sends a Project's events about inventory refreshes from an opaque cursor."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from consumer.errors import ConsumerError, Misconfigured, Retryable
from consumer.model import Record
from consumer.ports import Column, View
from consumer.registry import Asked, Descriptor, Table

if TYPE_CHECKING:
    from consumer.doctor import Results
    from consumer.net import Network
    from consumer.sources.steamcall.settings import SteamCallStream
    from consumer.sources.steamcall.source import SteamCall

VIEW = View(
    "refreshes",
    [
        Column("refresh_id", field="record_id"),
        *(Column(name, "json") for name in ("state", "outcome", "created_at", "updated_at", "completed_at")),
        Column("history_available", "json_flag"),
        Column("record", field="json"),
        Column("project_id", "binding"),
    ],
)


class SteamCallDescriptor(Descriptor["SteamCallStream", "SteamCall"]):
    view = VIEW
    limits = ("SteamCall lists only the last seven days, so older refreshes may be missing.",)
    history_window_seconds = 7 * 24 * 3600

    def settings(self) -> type[SteamCallStream]:
        from consumer.sources.steamcall.settings import SteamCallStream

        return SteamCallStream

    def factory(self) -> type[SteamCall]:
        from consumer.sources.steamcall.source import SteamCall

        return SteamCall

    async def discover(self, network: Network, connection: Table, asked: Asked) -> list[tuple[str, Table]]:
        """Returns the one stream of the named Project.

        SteamCall has no identity route, so a read checks that the key is that Project's.
        """
        if {field for field, value in asked.items() if value is not None} != {"project_id"}:
            raise Misconfigured(
                "For SteamCall give --project prj_..., and none of --agent, --mission and --visibility."
            )
        table = connection | {"project_id": asked["project_id"]}
        settings = self.settings().from_options(table)
        await self.open(settings, network).client.checkpoint()
        return [("inventory", table | {"url": settings.url})]

    async def doctor(
        self, source: SteamCall, network: Network, results: Results, check_position: Callable[[], Awaitable[None]]
    ) -> None:
        await check_position()
        if source.settings.follow == "sse" and not results.failed:
            with results.checking("events"):
                try:
                    async with source.client.stream((await source.client.checkpoint()).cursor):
                        results.passed("events", "The event stream opens.")
                except Retryable as error:
                    advice = 'If a proxy stops event streams, set follow = "replay".'
                    raise ConsumerError(f"{error.message} {advice}") from None

    def parser(self) -> Callable[[str], Record]:
        from consumer.sources.steamcall.wire import parse

        return parse


DESCRIPTOR = SteamCallDescriptor()
