"""The checks that ask a stream's server. A server or a key that fails ends them."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from consumer.base.backoff import Backoff, persist
from consumer.base.text import timestamp
from consumer.doctor.results import Results
from consumer.engine.handle import Destination
from consumer.engine.jobs.diagnose import examine
from consumer.engine.stream import Stream
from consumer.errors import Blocked, ConsumerError, Halt, Retryable, Waiting
from consumer.net.network import Network
from consumer.ports import ResumePoint, Source
from consumer.sources.qilbeedb import setup
from consumer.sources.qilbeedb.source import Qilbee
from consumer.sources.steamcall.source import SteamCall
from consumer.store import streams

T = TypeVar("T")
TRIES = 3
SKEW_SECONDS_NOTED = 2
SKEW_SECONDS_MAX = 60
EXPIRY_NOTICE_SECONDS = 14 * 24 * 3600


class RemoteChecks:
    def __init__(
        self, results: Results, name: str, source: Source, destination: Destination | None, network: Network
    ) -> None:
        self._results, self._name, self._source, self._destination, self._network = (
            results,
            name,
            source,
            destination,
            network,
        )

    async def check(self, *, streamed: bool) -> None:
        results, source = self._results, self._source
        if isinstance(source, Qilbee):
            for check, step in (("routes", self._routes), ("identity", self._identity)):
                with results.checking(check):
                    await step(source)
                if results.checks[-1].result == "failed":
                    return
            with results.checking("clock"):
                await self._clock(source)
        with results.checking("position"):
            await self._position()
        if isinstance(source, SteamCall) and streamed and not results.failed:
            with results.checking("events"):
                await self._events(source)

    async def _events(self, source: SteamCall) -> None:
        try:
            async with source.client.stream((await source.client.checkpoint()).cursor):
                self._results.passed("events", "The event stream opens.")
        except Retryable as trouble:
            raise ConsumerError(f'{trouble.message} If a proxy stops event streams, set follow = "replay".') from None

    async def _routes(self, source: Qilbee) -> None:
        try:
            missing = await self._once("routes", lambda: setup.missing_routes(source.client.api))
        except (Blocked, Halt):  # a proxy may hide the list, and the next checks show what matters most
            self._results.warn("routes", "The server lists no routes. Let /openapi.json through, to have them checked.")
            return
        if missing:
            raise Blocked("unsupported_server", f"{source.server} lacks {', '.join(missing)}.")
        self._results.passed("routes", f"{source.server} has every route that we use.")

    async def _identity(self, source: Qilbee) -> None:
        credential, results = await source.identify(), self._results
        said = f"The key is of tenant {credential.tenant_id!r}, subject {credential.spec.subject_id!r}."
        expiry = credential.spec.expires_at_millis
        if expiry is not None and expiry / 1000 < self._network.runtime.now() + EXPIRY_NOTICE_SECONDS:
            results.warn("identity", f"{said} It expires at {timestamp(expiry)}: put a new one in its place.")
        else:
            results.passed("identity", said)
        if lacks := setup.lacking(credential, setup.TO_FOLLOW):
            results.fail(
                "capabilities", f"The key lacks {lacks}. Have one issued with {' and '.join(setup.TO_FOLLOW)}."
            )
            return
        with results.checking("capabilities"):
            await source.client.diagnose(None)
            results.passed("capabilities", f"It has {' and '.join(setup.TO_FOLLOW)} in this scope.")

    async def _clock(self, source: Qilbee) -> None:
        try:
            skew = await self._once("clock", lambda: setup.clock_skew(source.client))
        except Retryable as trouble:  # the server's read slots may all be taken
            self._results.warn("clock", f"{trouble.message} The clocks were not compared: try again.")
            return
        if abs(skew) <= SKEW_SECONDS_NOTED:
            self._results.passed("clock", f"The server's clock is within {SKEW_SECONDS_NOTED} s of ours.")
            return
        (self._results.warn if abs(skew) <= SKEW_SECONDS_MAX else self._results.fail)(
            "clock",
            f"The server's clock is {abs(skew):,.0f} s {'ahead of' if skew > 0 else 'behind'} ours, so records "
            "expire here at the wrong time. Synchronise both machines with NTP.",
        )

    async def _position(self) -> None:
        destination, name = self._destination, self._name
        try:
            if destination is not None and await destination.read(lambda sql: streams.named(sql, name, 0)) is not None:
                found = await examine(stream := Stream(destination, name, self._source))
                if halt := stream.progress.halt:
                    raise ConsumerError(f"The stream is halted ({halt.reason}). {halt.message}")
                if found:
                    raise found
                if stream.progress.witness:
                    self._results.passed("position", "The server accepts the key and the mirror's witness.")
                    return
            await self._source.check(ResumePoint(None, None))
            self._results.passed("position", "The server accepts the key, and nothing hinders a first load.")
        except Waiting as waiting:
            self._results.warn("position", f"{waiting.message} Write a record, or run `consumer activate {name}`.")
        except Halt as halt:
            if halt.reason != "witness_missing":
                raise
            raise ConsumerError(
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
