"""The pages in a feed's pipeline, and their batch reads. One read may serve several pages."""

from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, field

from consumer.base.runtime import Condition
from consumer.model import Change
from consumer.sources.qilbeedb.client import Answer, Client
from consumer.sources.qilbeedb.horizon import Horizon
from consumer.sources.qilbeedb.pacer import READS_IN_FLIGHT_MAX
from consumer.sources.qilbeedb.unsettled import Unsettled
from consumer.sources.qilbeedb.wire import Cursor

HELD_BYTES_MAX = 5 * 2**20

Event = tuple[int, Change]  # with its position


@dataclass(slots=True, eq=False)
class Call:
    """One batch read."""

    ids: list[str] = field(default_factory=list)
    before: int | None = None  # the tip diagnosed before it was sent
    answer: Answer | None = None
    owners: int = 0  # the pages that asked for it and are not yet applied

    def covers(self, sequence: int) -> bool:
        """Whether it shows the state at or after that event."""
        return self.before is None or self.before >= sequence


@dataclass(slots=True, eq=False)
class Page:
    """A page of the feed or, with no changes, a round of second reads and reads for expiry."""

    end: Cursor | None = None
    changes: Sequence[Change] = ()
    events: dict[str, Event] = field(default_factory=dict)  # the last one that changes each record
    revised: Collection[str] = ()  # the records whose last event is not their creation
    rechecks: dict[str, Unsettled | None] = field(default_factory=dict)  # None: for expiry
    reads: dict[str, Call] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)  # those it asked for; others it shares with earlier pages
    horizon: Cursor | None = None  # set by its diagnose

    def answered(self) -> bool:
        return all(call.answer for call in self.calls)


class Reads:
    """Fills batch reads with ids and sends them, within the memory allowed for answers."""

    def __init__(
        self,
        client: Client,
        horizon: Horizon,
        signal: Condition,
        urgent: Callable[[Call], bool],
        at_tip: Callable[[], bool],
    ) -> None:
        """An `urgent` call goes out however much is held, since nothing can be applied without it.

        While the feed is `at_tip`, no more ids are coming to fill a call.
        """
        self._client, self._horizon, self._budget = client, horizon, client.api.budget
        self._signal, self._urgent, self._at_tip = signal, urgent, at_tip
        self.latest: dict[str, Call] = {}  # for each id, its newest read that is not yet applied
        self._unsent: list[Call] = []
        self._in_flight = self._bytes_held = 0

    def want(self, page: Page, ids: list[str]) -> None:
        size = self._client.ids_per_read()
        while ids:
            if not self._unsent or len(self._unsent[-1].ids) >= size:
                self._unsent.append(Call())
            call = self._unsent[-1]
            room = size - len(call.ids)
            taken, ids = dict.fromkeys(ids[:room], call), ids[room:]
            call.ids.extend(taken)
            call.owners += 1
            page.calls.append(call)
            page.reads.update(taken)
            self.latest.update(taken)

    def workers(self) -> list[Coroutine[None, None, None]]:
        return [self._work() for _ in range((self._client.api.read_concurrency or READS_IN_FLIGHT_MAX) + 1)]

    async def _work(self) -> None:
        while True:
            await self._signal.until(self._sendable)
            call = self._unsent.pop(0)
            call.before = self._horizon.tip.sequence
            self._in_flight += 1
            call.answer = await self._client.read(call.ids)
            self._in_flight -= 1
            self._hold(call.answer.size)
            self._signal.notify()

    def release(self, page: Page) -> None:
        """Frees the answers that only this applied page still needed."""
        for call in page.calls:
            call.owners -= 1
            if call.answer and not call.owners:
                self._hold(-call.answer.size)
                for record_id in call.ids:
                    if self.latest.get(record_id) is call:
                        del self.latest[record_id]

    def stalled(self) -> bool:
        """Whether reads wait for memory that only applying can free."""
        return not self._in_flight and self._budget.bytes_held >= HELD_BYTES_MAX

    def close(self) -> None:
        self._hold(-self._bytes_held)

    def _sendable(self) -> bool:
        width = self._client.api.read_concurrency or self._budget.pacer.width
        if not self._unsent or self._in_flight > width:  # one more than may be sent waits its turn
            return False
        call = self._unsent[0]
        filled = len(self._unsent) > 1 or len(call.ids) >= self._client.ids_per_read()
        room = self._budget.bytes_held < HELD_BYTES_MAX or self._urgent(call)
        return room and (filled or not self._in_flight or self._at_tip())

    def _hold(self, size: int) -> None:
        self._bytes_held += size
        self._budget.bytes_held += size
