"""The pages that a feed holds, stage by stage, and how many it may hold."""

from collections.abc import Callable, Collection, Sequence
from itertools import takewhile

from consumer.base.runtime import AdaptiveSize, monotonic
from consumer.sources.qilbeedb.budget import ServerBudget
from consumer.sources.qilbeedb.reads import Page

PAGES_AHEAD_AT_FIRST = 16  # enough for fetching to go on while reads open their connections
PAGES_AHEAD_MAX = 24
PAGES_AHEAD_MAX_WHEN_SHORT = 14
PAGES_AHEAD_MAX_PER_SERVER = 48


class Window:
    """Half of its pages share a transaction, while the other half are fetched."""

    def __init__(self, budget: ServerBudget, short_of_memory: Callable[[], bool], *, after_error: bool) -> None:
        """After an error it starts small, so that a flaky server still lets pages through."""
        self.unplanned: list[Page] = []
        self.reading: list[Page] = []
        self.confirmed: list[Page] = []
        self.applying: list[Page] = []
        self._budget, self._size = budget, AdaptiveSize(2, PAGES_AHEAD_MAX)
        self._least = 0 if after_error else PAGES_AHEAD_AT_FIRST
        self._short_of_memory, self._taken_at = short_of_memory, 0.0

    @property
    def pages_per_write(self) -> int:
        return self._allowed(self._size.size) // 2

    def stages(self) -> tuple[Collection[Page], ...]:
        """Every page that is held, the oldest first."""
        return self.applying, self.confirmed, self.reading, self.unplanned

    def held(self) -> int:
        return sum(map(len, self.stages()))

    def lacks(self, page: Page) -> bool:
        return not any(page in pages for pages in self.stages())

    def has_room(self) -> bool:
        held, most = self.held(), self._allowed(max(self._size.size, self._least))
        return not held or (held < most and self._budget.pages_held < PAGES_AHEAD_MAX_PER_SERVER)

    def unconfirmed(self) -> int:
        return len(self.unplanned) + len(self.reading)

    def answered(self) -> list[Page]:
        return list(takewhile(Page.answered, self.reading))

    def admit(self, pages: Sequence[Page]) -> None:
        self._budget.pages_held += len(pages)

    def take(self) -> list[Page]:
        self.applying, self.confirmed = self.confirmed[: self.pages_per_write], self.confirmed[self.pages_per_write :]
        self._taken_at = monotonic()
        return self.applying

    def retire(self) -> list[Page]:
        """The pages that were taken are now durable."""
        self._size.took(monotonic() - self._taken_at)
        self._budget.pages_held -= len(self.applying)
        pages, self.applying = self.applying, []
        return pages

    def close(self) -> None:
        self._budget.pages_held -= self.held()

    def _allowed(self, pages: int) -> int:
        return min(pages, PAGES_AHEAD_MAX_WHEN_SHORT) if self._short_of_memory() else pages
