"""The chain of diagnoses that confirms reads: each presents the tip that the one before it reported."""

import asyncio
from collections.abc import Sequence

from consumer.base.runtime import monotonic, off_loop
from consumer.errors import Diverged, Refetch, Waiting
from consumer.net.network import Response
from consumer.reasons import Reason
from consumer.sources.qilbeedb.client import Client, Span
from consumer.sources.qilbeedb.wire import Cursor, Diagnostics

LATE_SECONDS = 3
LATE_ROUND_TRIPS = 8  # on top, since a page takes several requests however slow they are
KEY_SECONDS = 0.25


def tip_of(seen: Diagnostics) -> Cursor:
    if seen.high_watermark is None:
        raise Waiting("The server has no journal for this scope yet.")
    return seen.high_watermark


class Horizon:
    """`tip` is the newest position that the server has confirmed. Diagnoses go one at a time."""

    def __init__(self, client: Client, tip: Cursor) -> None:
        self._client, self.tip = client, tip
        self._key_due = 0.0
        self._turn = asyncio.Lock()

    @classmethod
    async def at_tip(cls, client: Client) -> "Horizon":
        return cls(client, tip_of((await client.diagnose(None))[0]))

    async def advance(self, reads: Sequence[Span] = ()) -> Diagnostics:
        """Afterwards `tip` covers what these reads showed."""
        async with self._turn:
            if monotonic() >= self._key_due:
                self._key_due = monotonic() + KEY_SECONDS
                if await off_loop(self._client.api.runtime, self._client.api.key.changed):
                    raise Refetch("The key has changed, so its identity is checked again.")
            seen, response = await self._client.diagnose(self.tip)
            if seen.witness_status != "compatible":
                raise Diverged(
                    f"The server no longer holds position {self.tip.sequence}, which it reported as its tip.",
                    halt_as=Reason.PROTOCOL_VIOLATION,
                )
            if reads:
                self._require_no_gap(reads, response)
            self.tip = tip_of(seen)
            return seen

    def _require_no_gap(self, reads: Sequence[Span], response: Response) -> None:
        """A restore restarts the server, so a new connection, a proxy's 503 or a long pause may hide one.

        After one discard we go on until a diagnose has no gap. Otherwise a slow peer, or one that closes
        every connection, would stop us for ever. Second reads and `verify` still guard such a peer's rows.
        """
        gap = self._gap(reads, response)
        was_strict, self._client.strict = self._client.strict, not gap
        if was_strict and gap:
            raise Refetch(f"A diagnose {gap}.")

    def _gap(self, reads: Sequence[Span], response: Response) -> str | None:
        """`retrieval_busy` is no gap: only a running server says it."""
        api, asked_at = self._client.api, min(span.asked_at for span in reads)
        if response.reopened_at > asked_at:
            return "came on a new connection after its reads"
        if api.unavailable_at > asked_at:
            return "followed a 503 that may hide a restart"
        waited = response.answered_at - min(span.answered_at for span in reads)
        if waited > LATE_SECONDS + LATE_ROUND_TRIPS * api.budget.round_trip:
            return "came seconds after its reads"
        return None
