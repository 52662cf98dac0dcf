"""Every expected failure. The class says what the worker does about it, and the exit code."""

from collections.abc import Collection

from consumer.base.text import printable
from consumer.reasons import Reason, State

FORGETFUL_HALTS = (Reason.WITNESS_MISSING, Reason.CHECKPOINT_AHEAD)  # the destination was lost or restored


class ConsumerError(Exception):
    """A failure whose message names the cause and the next step. It never holds a secret."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        self.message = printable(message, keep="\n")
        super().__init__(self.message)


class Misconfigured(ConsumerError):
    """Running again cannot help until the arguments, the config or the files that it names change."""

    exit_code = 2


class Retryable(ConsumerError):
    """May pass by itself: drop what is not yet applied, back off, and start again from a diagnose.

    With `halt_as`, meeting it `patience` times with no progress in between halts the stream.
    """

    def __init__(
        self, message: str, *, retry_after: float = 0, halt_as: Reason | None = None, patience: int = 4
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.halt_as = halt_as
        self.patience = patience


class Refetch(Retryable):
    """Nothing failed, but what was fetched cannot be trusted. The first retry is immediate."""


class Diverged(Refetch):
    """The source refused a position. Only the stored witness can say whether that is a halt."""


class TooLarge(Retryable):
    """The answer is over our size cap or the server's work budget. Asking for less may work."""


class Waiting(ConsumerError):
    """The source has no journal to follow yet."""


class Fenced(ConsumerError):
    """Another writer has the stream now, or has asked for it."""


class InvalidDelivery(ConsumerError):
    """A pushed event is refused. The message goes back to the sender, so it quotes nothing."""


class Blocked(ConsumerError):
    """Access or set-up must change first. With no `retry_after`, only a new key or `resume` retries."""

    exit_code = 4

    def __init__(self, reason: Reason, message: str, *, retry_after: float | None = 60) -> None:
        super().__init__(message)
        self.reason = reason
        self.retry_after = retry_after


class Halt(ConsumerError):
    """Going on could make the mirror silently wrong.

    `needs_reconcile`: only a reconcile can clear it. `receivers_unknown`: the destination may have
    forgotten things that it sent on.
    """

    exit_code = 3

    def __init__(
        self, reason: Reason, message: str, *, needs_reconcile: bool = False, receivers_unknown: bool = False
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.needs_reconcile = needs_reconcile
        self.receivers_unknown = receivers_unknown or reason in FORGETFUL_HALTS


def exit_code_of(states: Collection[str]) -> int:
    """For a command that reports on streams in these states."""
    return Halt.exit_code if State.HALTED in states else Blocked.exit_code if State.BLOCKED in states else 0
