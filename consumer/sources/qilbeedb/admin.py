"""Makes the requests of the `activate`, `audit` and `doctor` commands."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from consumer.base.files import Key
from consumer.base.runtime import Backoff, retry
from consumer.errors import Blocked, ConsumerError, Diverged, Halt, Misconfigured, Retryable, Waiting
from consumer.net import Network
from consumer.reasons import Reason
from consumer.sources.qilbeedb import DESCRIPTOR
from consumer.sources.qilbeedb.api import ROUTES
from consumer.sources.qilbeedb.settings import QilbeeStream
from consumer.sources.qilbeedb.setup import TO_ACTIVATE, TO_FOLLOW, lacking
from consumer.sources.qilbeedb.source import Qilbee
from consumer.sources.qilbeedb.wire import AuditPage, Cursor, require
from consumer.sources.qilbeedb.writes import own_credential
from consumer.text import timestamp

if TYPE_CHECKING:
    from consumer.doctor import Results


async def activate(settings: QilbeeStream, network: Network, key: Key | None) -> tuple[int, bool]:
    """Starts the scope's journal. Returns its first position, and whether it was already active."""
    source = DESCRIPTOR.open(settings, network, key)
    if lacks := lacking(await own_credential(source), TO_ACTIVATE):
        raise Misconfigured(f"The key lacks {lacks}. Name a writer's key with --key-file or --key-env.")
    was_active = (await source.client.audit(None, None)).active
    return (await source.client.activate()).sequence, was_active


async def audit(
    settings: QilbeeStream, network: Network, on_progress: Callable[[float | None], None]
) -> dict[str, Any]:
    """Has the server check the journal's links, up to its tip or the first broken one. Returns the command's JSON."""
    source = DESCRIPTOR.open(settings, network)
    await retry(source.identify, Backoff(network.runtime.random))
    baseline = reached = tip = None
    links = 0
    try:
        while tip is None or reached != tip:
            page = await retry(partial(source.client.audit, reached, tip), Backoff(network.runtime.random))
            start, reached, tip = audited_range(page, reached, tip)
            baseline = baseline or start
            links += page.links_checked
            on_progress(links / max(1, tip.sequence - baseline.sequence))
    except Diverged:
        raise ConsumerError("The server's history changed during the audit. Run it again.") from None
    except Retryable as error:
        if error.halt_as != Reason.STORAGE_INCONSISTENCY:  # The server reports a broken link with that error.
            raise
    ends = {"checked_after": baseline, "checked_through": reached, "tip": tip}
    intact = tip is not None and reached == tip
    return {"intact": intact, "links_checked": links} | {name: it and it.sequence for name, it in ends.items()}


def audited_range(page: AuditPage, after: Cursor | None, through: Cursor | None) -> tuple[Cursor, Cursor, Cursor]:
    """Checks that a page of an audit is the one that we asked for, and returns its start, its end and the tip."""
    start, end, tip = page.checked_after, page.checked_through, page.high_watermark
    if not (page.active and start and end and tip):
        raise Waiting("The server has no journal for this scope yet.")
    require(after in (None, start) and through in (None, tip), "an audit answers for another range")
    require(page.links_checked == end.sequence - start.sequence, "an audit miscounts its links")
    require(end == tip or start.sequence < end.sequence < tip.sequence, "an audit does not advance to its tip")
    return start, end, tip


T = TypeVar("T")
TRIES = 3
SKEW_SECONDS_NOTED = 2
SKEW_SECONDS_MAX = 60
EXPIRY_NOTICE_SECONDS = 14 * 24 * 3600


class Paths(msgspec.Struct):
    paths: dict[str, msgspec.Raw]


class ServerChecks:
    """Makes `doctor`'s checks of a server: its routes, the key's identity and capabilities, and its clock."""

    def __init__(self, source: Qilbee, network: Network, results: "Results") -> None:
        self._source, self._network, self._results = source, network, results

    async def run(self) -> bool:
        """Runs the checks.

        Returns False if the server or the key fails, since any further check would fail for the same reason.
        """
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
        except (Blocked, Halt):  # A proxy may hide the list. The next checks still use the main routes.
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
        if lacks := lacking(credential, TO_FOLLOW):
            results.fail("capabilities", f"The key lacks {lacks}. Have one issued with {' and '.join(TO_FOLLOW)}.")
            return
        with results.checking("capabilities"):
            await self._source.client.diagnose(None)
            results.passed("capabilities", f"It has {' and '.join(TO_FOLLOW)} in this scope.")

    async def _clock(self) -> None:
        try:
            skew = await self._once("clock", self._clock_skew)
        except Retryable as error:  # The server's read slots may all be taken.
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
        """Returns the routes that we use and the server does not list.

        Its version cannot tell us, because builds of one version differ in their routes.
        """
        listed = (await self._source.client.api.call("openapi", None, Paths))[0].paths
        return [path for route, path in ROUTES.items() if route != "openapi" and path not in listed]

    async def _clock_skew(self) -> float:
        """Returns the seconds by which the server's clock is surely ahead of ours, or behind it if negative."""
        asked = self._network.runtime.now()
        theirs = await self._source.now_millis() / 1000
        return theirs - min(max(theirs, asked), self._network.runtime.now())

    async def _once(self, what: str, ask: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Calls `ask` once for each server, and shares the answer among its streams."""
        job = self._network.shared(
            ("doctor", what, self._source.server),
            lambda: asyncio.ensure_future(retry(ask, Backoff(self._network.runtime.random), TRIES)),
        )
        return await job
