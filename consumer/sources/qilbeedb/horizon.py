"""The chain of diagnoses that confirms reads: each presents the tip that the one before it reported."""

import asyncio
from collections.abc import Sequence

from consumer.base.runtime import monotonic
from consumer.errors import Diverged, Refetch, Waiting
from consumer.net.network import Response
from consumer.sources.qilbeedb.client import Client, Span
from consumer.sources.qilbeedb.wire import Cursor, Diagnostics

LATE_SECONDS = 3
KEY_SECONDS = 0.25


def tip_of(seen: Diagnostics) -> Cursor:
    if seen.high_watermark is None:
        raise Waiting("The server has no journal for this scope yet.")
    return seen.high_watermark


class Horizon:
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
                if self._client.api.key.changed():
                    raise Refetch("The key has changed, so its identity is checked again.")
            seen, response = await self._client.diagnose(self.tip)
            if seen.witness_status != "compatible":
                raise Diverged(
                    f"The server no longer holds position {self.tip.sequence}, which it reported as its tip.",
                    halt_as="protocol_violation",
                )
            if reads:
                self._require_no_gap(reads, response)
            self.tip = tip_of(seen)
            return seen

    def _require_no_gap(self, reads: Sequence[Span], response: Response) -> None:
        """A restore restarts the server, so a new connection or a long pause may hide one.

        After one discard we go on until a diagnose has no gap. Otherwise a slow peer, or one that closes
        every connection, would stop us for ever. Second reads and `verify` still guard such a peer's rows.
        """
        reopened = response.reopened_at > min(span.asked_at for span in reads)
        late = response.answered_at - min(span.answered_at for span in reads) > LATE_SECONDS
        was_strict, self._client.strict = self._client.strict, not (reopened or late)
        if was_strict and (reopened or late):
            raise Refetch(f"A diagnose came {'on a new connection' if reopened else 'seconds'} after its reads.")
