"""What this package needs of the daemon."""

from collections import Counter
from collections.abc import Iterable
from typing import Protocol

from consumer.delivery.waiting import Queue
from consumer.engine.live import LiveStatus
from consumer.reasons import STATES


class Worker(Protocol):
    """Any thread may ask. Only `sizes` can block."""

    reload_failures: int

    def live_statuses(self) -> list[LiveStatus]:
        """Empty until the destination has been reached once."""

    def queues(self) -> list[Queue]: ...

    def sizes(self) -> dict[str, int]:
        """Bytes by "database" and "wal". It may query the destination, and raise a `ConsumerError`."""

    def ready(self) -> bool: ...

    def destination_error(self) -> str | None:
        """Why the destination cannot be opened or reached, while that is so."""

    def responsive(self) -> bool: ...


def tally(states: Iterable[str]) -> dict[str, int]:
    """How many streams are in each state, trouble first."""
    counts = Counter(states)
    return {state: counts[state] for state in STATES if state in counts}
