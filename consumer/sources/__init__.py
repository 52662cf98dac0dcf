"""Holds a folder for each protocol that we follow, and the little code that they share."""

from typing import Self

import msgspec

from consumer.model import Witness
from consumer.ports import Follower

UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class JsonPosition(msgspec.Struct, frozen=True):
    """A position in a source's history. Its JSON is the witness that the mirror stores."""

    @classmethod
    def of(cls, witness: Witness) -> Self:
        return msgspec.json.decode(witness, type=cls)

    @property
    def witness(self) -> Witness:
        return Witness(msgspec.json.encode(self).decode())


class Freshness:
    """Tells the engine when the mirror has caught up with what the source held at some earlier time."""

    def __init__(self, follower: Follower, applied: int) -> None:
        self._follower, self._applied = follower, applied
        self._tips: list[tuple[int, int]] = []  # the oldest and the newest tip not yet applied, with their times

    def saw(self, tip: int, at_millis: int) -> None:
        """Notes that the source had nothing past `tip` at that time."""
        self._tips[1:] = [(tip, at_millis)]
        self.applied(self._applied)

    def applied(self, position: int) -> None:
        """Notes how far the mirror has come, and reports each noted tip that it has now reached."""
        self._applied = position
        while self._tips and self._tips[0][0] <= position:
            self._follower.caught_up(self._tips.pop(0)[1])
