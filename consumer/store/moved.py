"""The note that `consumer move` leaves in each of its two mirrors, and what that tells whoever comes to use one."""

from typing import Literal

from msgspec import Struct

from consumer.errors import Misconfigured


class Move(Struct, frozen=True):
    """The old mirror is `leaving`, and then `retired`. Only after that does the new one stop `arriving`."""

    stage: Literal["leaving", "retired", "arriving"]
    id: str  # of one copy
    other: str  # where the other mirror is, with no secret

    @property
    def message(self) -> str:
        if self.stage == "retired":
            return f"This mirror has moved to {self.other}. Point [destination] and every reader there."
        if self.stage == "leaving":
            return (
                f"This mirror is being moved to {self.other}, and takes no writes. If that was interrupted, "
                "run the same command again, or `consumer move --cancel`."
            )
        return (
            f"This is an unfinished copy of the mirror at {self.other}. To finish it, run the same move again, "
            "with that mirror as [destination]."
        )


class Moved(Misconfigured):
    def __init__(self, move: Move) -> None:
        super().__init__(move.message)
        self.move = move
