"""Defines every expected failure. The class of an error decides what the worker does about it, and the exit code."""

from collections.abc import Collection
from typing import Any, Self

from consumer.reasons import ACTIVATE, Reason, State, advice_for, sentence
from consumer.text import printable

FORGETFUL_HALTS = (Reason.WITNESS_MISSING, Reason.CHECKPOINT_AHEAD)  # The destination was lost or restored.


class ConsumerError(Exception):
    """A failure that says what was seen and what to do next. It never holds a secret.

    `seen` is one or more sentences, and may quote a server. `advice` is a clause in our own words with each command in
    backticks, such as "run `consumer doctor`". `message` joins the two for display.
    """

    exit_code = 1
    reason: str | None = None

    def __init__(self, seen: str, *, advice: str | None = None) -> None:
        self.seen, self.advice = printable(seen, keep="\n"), advice
        super().__init__(self.seen)

    @property
    def message(self) -> str:
        return sentence(self.seen, self.advice)

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the fields. By default the constructor would be called again, with only its first argument."""
        return type(self).__new__, (type(self),), {**vars(self), "args": self.args}

    def about(self, stream: str) -> Self:
        """Notes which stream met this error, so that its advice can name that stream. Returns the error."""
        return self


class Retry(Exception):
    """Raised by a handler when something that it depends on is down, to have the same batch again later.

    The stream retries for as long as it takes, and never halts for it. `after` is the least wait, in seconds.
    """

    def __init__(self, *args: object, after: float = 1) -> None:
        super().__init__(*args)
        self.after = float(after)


class Misconfigured(ConsumerError):
    """Running again cannot help until the arguments, the config or the files that it names change."""

    exit_code = 2


class NoStream(Misconfigured):
    """No stream has the name, the glob or the scope that was asked for."""


class Stale(ConsumerError):
    """A read is refused, because its answer could be wrong. `reason` says why in one word, such as "not_loaded"."""

    reason: str

    def __init__(self, message: str, reason: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.reason, self.exit_code = str(reason), exit_code


class TimedOut(ConsumerError, TimeoutError):
    """A wait has run out of time."""


class Retryable(ConsumerError):
    """The failure may pass by itself. The worker drops what is not yet applied, backs off and diagnoses again.

    With `halt_as`, the stream halts for that reason once it has met the error `patience` times with no progress.
    """

    def __init__(
        self,
        seen: str,
        *,
        advice: str | None = None,
        retry_after: float = 0,
        halt_as: Reason | None = None,
        patience: int = 4,
    ) -> None:
        super().__init__(seen, advice=advice)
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

    def about(self, stream: str) -> Self:
        self.advice = self.advice or ACTIVATE.format(stream=stream)
        return self


class Fenced(ConsumerError):
    """Another writer has the stream now, or has asked for it."""


class InvalidDelivery(ConsumerError):
    """A pushed event is refused. The message goes back to the sender, so it quotes nothing."""


class Obstacle(ConsumerError):
    """Stops a stream until a person acts. Unless it brings advice of its own, it gets the usual one for its reason."""

    state: State
    reason: Reason
    stream: str | None = None

    def __init__(self, reason: Reason, seen: str, *, advice: str | None = None) -> None:
        super().__init__(seen, advice=advice)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.stream}: {self.reason}. {self.message}" if self.stream else self.message

    def about(self, stream: str) -> Self:
        self.stream = self.stream or stream
        self.advice = self.advice or advice_for(self.stream or "STREAM", self.reason)
        return self


class Blocked(Obstacle):
    """Access or set-up must change first. With no `retry_after`, only a new key or `resume` makes the worker retry."""

    exit_code, state = 4, State.BLOCKED

    def __init__(self, reason: Reason, seen: str, *, advice: str | None = None, retry_after: float | None = 60) -> None:
        super().__init__(reason, seen, advice=advice)
        self.retry_after = retry_after


class Halt(Obstacle):
    """Going on could make the mirror silently wrong.

    With `needs_reconcile`, only a reconcile can clear the halt. `receivers_unknown` means that the destination may
    have forgotten things that it sent on to webhooks and sinks.
    """

    exit_code, state = 3, State.HALTED

    def __init__(
        self,
        reason: Reason,
        seen: str,
        *,
        advice: str | None = None,
        needs_reconcile: bool = False,
        receivers_unknown: bool = False,
    ) -> None:
        super().__init__(reason, seen, advice=advice)
        self.needs_reconcile = needs_reconcile
        self.receivers_unknown = receivers_unknown or reason in FORGETFUL_HALTS


def exit_code_of(states: Collection[str]) -> int:
    """Returns the exit code of a command that reports on streams in these states."""
    return Halt.exit_code if State.HALTED in states else Blocked.exit_code if State.BLOCKED in states else 0
