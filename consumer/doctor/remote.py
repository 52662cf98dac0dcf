"""The checks that ask a stream's server. A server or a key that fails ends them."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from consumer.doctor.chart import Chart
from consumer.engine.backoff import Backoff, persist
from consumer.engine.examine import examine
from consumer.engine.seat import Site
from consumer.engine.stream import Stream
from consumer.errors import Blocked, Halt, Problem, Trouble, Waiting
from consumer.network import Network
from consumer.ports import Place, Source
from consumer.sources.qilbeedb import setup
from consumer.sources.qilbeedb.source import Qilbee
from consumer.sources.steamcall.source import SteamCall
from consumer.store import streams
from consumer.text import timestamp

T = TypeVar("T")
TRIES = 3
SKEW_SECONDS_NOTED = 2
SKEW_SECONDS_MAX = 60
EXPIRY_NOTICE_SECONDS = 14 * 24 * 3600


class Visit:
    def __init__(self, chart: Chart, name: str, source: Source, site: Site | None, network: Network) -> None:
        self._chart, self._name, self._source, self._site, self._network = chart, name, source, site, network

    async def check(self, *, streamed: bool) -> None:
        chart, source = self._chart, self._source
        if isinstance(source, Qilbee):
            for check, step in (("routes", self._routes), ("identity", self._identity)):
                with chart.checking(check):
                    await step(source)
                if chart.checks[-1].result == "failed":
                    return
            with chart.checking("clock"):
                await self._clock(source)
        with chart.checking("position"):
            await self._position()
        if isinstance(source, SteamCall) and streamed and not chart.failed:
            with chart.checking("events"):
                await self._events(source)

    async def _events(self, source: SteamCall) -> None:
        try:
            async with source.client.stream((await source.client.checkpoint()).cursor):
                self._chart.passed("events", "The event stream opens.")
        except Trouble as trouble:
            raise Problem(f'{trouble.message} If a proxy stops event streams, set follow = "replay".') from None

    async def _routes(self, source: Qilbee) -> None:
        try:
            missing = await self._once("routes", lambda: setup.missing_routes(source.client.api))
        except (Blocked, Halt):  # a proxy may hide the list, and the next checks show what matters most
            self._chart.warn("routes", "The server lists no routes. Let /openapi.json through, to have them checked.")
            return
        if missing:
            raise Blocked("unsupported_server", f"{source.server} lacks {', '.join(missing)}.")
        self._chart.passed("routes", f"{source.server} has every route that we use.")

    async def _identity(self, source: Qilbee) -> None:
        credential, chart = await source.identify(), self._chart
        said = f"The key is of tenant {credential.tenant_id!r}, subject {credential.spec.subject_id!r}."
        expiry = credential.spec.expires_at_millis
        if expiry is not None and expiry / 1000 < self._network.runtime.now() + EXPIRY_NOTICE_SECONDS:
            chart.warn("identity", f"{said} It expires at {timestamp(expiry)}: put a new one in its place.")
        else:
            chart.passed("identity", said)
        if lacks := setup.lacking(credential, setup.TO_FOLLOW):
            chart.fail("capabilities", f"The key lacks {lacks}. Have one issued with {' and '.join(setup.TO_FOLLOW)}.")
            return
        with chart.checking("capabilities"):
            await source.client.diagnose(None)
            chart.passed("capabilities", f"It has {' and '.join(setup.TO_FOLLOW)} in this scope.")

    async def _clock(self, source: Qilbee) -> None:
        try:
            skew = await self._once("clock", lambda: setup.clock_skew(source.client))
        except Trouble as trouble:  # the server's read slots may all be taken
            self._chart.warn("clock", f"{trouble.message} The clocks were not compared: try again.")
            return
        if abs(skew) <= SKEW_SECONDS_NOTED:
            self._chart.passed("clock", f"The server's clock is within {SKEW_SECONDS_NOTED} s of ours.")
            return
        (self._chart.warn if abs(skew) <= SKEW_SECONDS_MAX else self._chart.fail)(
            "clock",
            f"The server's clock is {abs(skew):,.0f} s {'ahead of' if skew > 0 else 'behind'} ours, so records "
            "expire here at the wrong time. Synchronise both machines with NTP.",
        )

    async def _position(self) -> None:
        site, name = self._site, self._name
        try:
            if site is not None and await site.read(lambda sql: streams.named(sql, name, 0)) is not None:
                found = await examine(stream := Stream(site, name, self._source))
                if halt := stream.progress.halt:
                    raise Problem(f"The stream is halted ({halt.reason}). {halt.message}")
                if found:
                    raise found
                if stream.progress.witness:
                    self._chart.passed("position", "The server accepts the key and the mirror's witness.")
                    return
            await self._source.check(Place(None, None))
            self._chart.passed("position", "The server accepts the key, and nothing hinders a first load.")
        except Waiting as waiting:
            self._chart.warn("position", f"{waiting.message} Write a record, or run `consumer activate {name}`.")
        except Halt as halt:
            if halt.reason != "witness_missing":
                raise
            raise Problem(
                f"{halt.message} If it is another worker's, give this stream another consumer_id. If this mirror "
                f"was lost, run `consumer run --once`, which halts, and then `consumer reconcile {name}`."
            ) from None

    async def _once(self, what: str, ask: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """One answer serves all the streams of a server."""
        job = self._network.shared(
            ("doctor", what, self._source.server),
            lambda: asyncio.ensure_future(persist(ask, Backoff(self._network.runtime.random), TRIES)),
        )
        return await job
