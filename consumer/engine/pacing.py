"""When to commit. A server may keep every commit for ever, so a trickle of writes must not make one a second."""

import math

from consumer.base.runtime import monotonic

GAP_SECONDS = 1
TRICKLE_SECONDS = 10
SAVED_MAX = 5


class CommitPace:
    """A full page may be committed once a second. Less takes a token, of which one accrues every 10 s."""

    def __init__(self, stated_seconds: float | None) -> None:
        self._stated = stated_seconds
        self._tried_at = self._refilled_at = -math.inf  # the second is when all tokens are back

    def trying(self) -> None:
        self._tried_at = monotonic()

    def committed(self, *, full_page: bool) -> None:
        if self._stated is None and not full_page:
            self._refilled_at = max(self._refilled_at, self._tried_at) + TRICKLE_SECONDS

    def seconds_of_gap(self) -> float:
        """What is left of the least time between two tries."""
        return max(0, self._tried_at + (GAP_SECONDS if self._stated is None else self._stated) - monotonic())

    def seconds_to_token(self) -> float:
        return max(0, self._refilled_at - (SAVED_MAX - 1) * TRICKLE_SECONDS - monotonic())
