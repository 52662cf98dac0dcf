"""What `doctor` checks on a QilbeeDB server: its routes, the key, and its clock."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from consumer.base.backoff import Backoff, persist
from consumer.base.text import timestamp
from consumer.errors import Blocked, Halt, Retryable
from consumer.net.network import Network
from consumer.reasons import Reason
from consumer.sources.qilbeedb import setup
from consumer.sources.qilbeedb.api import ROUTES
from consumer.sources.qilbeedb.source import Qilbee

if TYPE_CHECKING:
    from consumer.doctor.results import Results

T = TypeVar("T")
TRIES = 3
SKEW_SECONDS_NOTED = 2
SKEW_SECONDS_MAX = 60
EXPIRY_NOTICE_SECONDS = 14 * 24 * 3600


class Paths(msgspec.Struct):
    paths: dict[str, msgspec.Raw]


class ServerChecks:
    def __init__(self, source: Qilbee, network: Network, results: "Results") -> None:
        self._source, self._network, self._results = source, network, results

    async def run(self) -> bool:
        """False if the server or the key fails, so that further checks would only repeat it."""
        for check, step in (("routes", self._routes), ("identity", self._identity)):
            with self._results.checking(check):
                await step()
            if self._results.checks[-1].result == "failed":
                return False
        with self._results.checking("clock"):
            await self._clock()
        return True

    async def _routes(self) -> None:
        try:
            missing = await self._once("routes", self._missing_routes)
        except (Blocked, Halt):  # a proxy may hide the list, and the next checks show what matters most
            self._results.warn("routes", "The server lists no routes. Let /openapi.json through, to have them checked.")
            return
        if missing:
            raise Blocked(Reason.UNSUPPORTED_SERVER, f"{self._source.server} lacks {', '.join(missing)}.")
        self._results.passed("routes", f"{self._source.server} has every route that we use.")

    async def _identity(self) -> None:
        credential, results = await self._source.identify(), self._results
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
            await self._source.client.diagnose(None)
            results.passed("capabilities", f"It has {' and '.join(setup.TO_FOLLOW)} in this scope.")

    async def _clock(self) -> None:
        try:
            skew = await self._once("clock", self._clock_skew)
        except Retryable as error:  # the server's read slots may all be taken
            self._results.warn("clock", f"{error.message} The clocks were not compared: try again.")
            return
        if abs(skew) <= SKEW_SECONDS_NOTED:
            self._results.passed("clock", f"The server's clock is within {SKEW_SECONDS_NOTED} s of ours.")
            return
        (self._results.warn if abs(skew) <= SKEW_SECONDS_MAX else self._results.fail)(
            "clock",
            f"The server's clock is {abs(skew):,.0f} s {'ahead of' if skew > 0 else 'behind'} ours, so records "
            "expire here at the wrong time. Synchronise both machines with NTP.",
        )

    async def _missing_routes(self) -> list[str]:
        """Builds with one version differ in their routes, so only the server's own list can say."""
        listed = (await self._source.client.api.call("openapi", None, Paths))[0].paths
        return [path for route, path in ROUTES.items() if route != "openapi" and path not in listed]

    async def _clock_skew(self) -> float:
        """The seconds by which the server's clock is surely ahead of ours; negative if behind."""
        asked = self._network.runtime.now()
        theirs = await self._source.now_millis() / 1000
        return theirs - min(max(theirs, asked), self._network.runtime.now())

    async def _once(self, what: str, ask: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """One answer serves all the streams of a server."""
        job = self._network.shared(
            ("doctor", what, self._source.server),
            lambda: asyncio.ensure_future(persist(ask, Backoff(self._network.runtime.random), TRIES)),
        )
        return await job
