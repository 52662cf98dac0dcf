"""Has the server check each link of its journal, from the baseline to the tip at the start."""

from collections.abc import Callable
from typing import Any

from consumer.errors import ConsumerError, Diverged, Retryable, Waiting
from consumer.reasons import Reason
from consumer.sources.qilbeedb.checks import require
from consumer.sources.qilbeedb.client import Client
from consumer.sources.qilbeedb.wire import AuditPage, Cursor


class Audit:
    def __init__(self, client: Client, on_page: Callable[[float | None], None]) -> None:
        self._client, self._on_page = client, on_page
        self._baseline: Cursor | None = None
        self._reached: Cursor | None = None
        self._tip: Cursor | None = None
        self.links = 0

    async def run(self) -> dict[str, Any]:
        """After an error, running it again goes on from the last page."""
        try:
            while self._tip is None or self._reached != self._tip:
                self._take(await self._client.audit(self._reached, self._tip))
        except Diverged:
            raise ConsumerError("The server's history changed during the audit. Run it again.") from None
        except Retryable as error:
            if error.halt_as != Reason.STORAGE_INCONSISTENCY:
                raise
        ends = {"checked_after": self._baseline, "checked_through": self._reached, "tip": self._tip}
        intact = self._tip is not None and self._reached == self._tip
        return {"intact": intact, "links_checked": self.links} | {k: v and v.sequence for k, v in ends.items()}

    def _take(self, page: AuditPage) -> None:
        start, end, tip = page.checked_after, page.checked_through, page.high_watermark
        if not (page.active and start and end and tip):
            raise Waiting("The server has no journal for this scope yet.")
        require(self._reached in (None, start) and self._tip in (None, tip), "an audit answers for another range")
        require(page.links_checked == end.sequence - start.sequence, "an audit miscounts its links")
        require(end == tip or start.sequence < end.sequence < tip.sequence, "an audit does not advance to its tip")
        self._baseline, self._reached, self._tip = self._baseline or start, end, tip
        self.links += page.links_checked
        self._on_page(self.links / max(1, tip.sequence - self._baseline.sequence))
