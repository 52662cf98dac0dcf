"""Works out a stream's `verified_at`: the last time at which the source had nothing that the mirror lacks now."""

from consumer.ports import Follower


class Freshness:
    """For one feed, which numbers its positions."""

    def __init__(self, follower: Follower, applied: int) -> None:
        self._follower, self._applied = follower, applied
        self._tips: list[tuple[int, int]] = []  # of those not yet applied, the oldest and the newest

    def saw(self, tip: int, at_millis: int) -> None:
        """At that time the source had nothing past `tip`."""
        self._tips[1:] = [(tip, at_millis)]
        self.applied(self._applied)

    def applied(self, position: int) -> None:
        self._applied = position
        while self._tips and self._tips[0][0] <= position:
            self._follower.caught_up(self._tips.pop(0)[1])
