"""What this process knows of a stream right now. Other threads may read it at any time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from consumer.base.logs import log
from consumer.reasons import Reason, State
from consumer.store.streams import Progress, Report

LEVELS = {
    State.HALTED: logging.ERROR,
    State.BLOCKED: logging.ERROR,
    State.RETRYING: logging.WARNING,
    State.WAITING: logging.WARNING,
}
WORKING = (State.LOADING, State.FOLLOWING)


@dataclass
class LiveStatus:
    name: str
    source: str = ""
    server: str = ""
    state: State = State.STARTING
    reason: Reason | None = None
    message: str | None = None
    verified_millis: int | None = None
    pending: int | None = None
    lag_seconds: float | None = None
    load_fraction: float | None = None
    progress: Progress = field(default_factory=Progress)
    changes_applied: int = 0  # by this process
    commits: int = 0
    targets: tuple[str, ...] = ()  # the webhooks that this process sends it to
    on_change: Callable[["LiveStatus"], None] = lambda live: None

    def enter(self, state: State, reason: Reason | None = None, message: str | None = None) -> None:
        if (state, reason, message) == (self.state, self.reason, self.message):
            return
        self.state, self.reason, self.message = state, reason, message
        said = state + (f" ({reason})" if reason else "") + (f": {message}" if message else "")
        log(LEVELS.get(state, logging.INFO), state, said, stream=self.name, reason=reason)
        self.on_change(self)

    def report(self) -> Report:
        """Unknown is not zero: a stream that is not working has no figures."""
        figures = (self.pending, self.lag_seconds) if self.state in WORKING else (None, None)
        return Report(
            self.state, self.reason, self.message, self.verified_millis, *figures, self.load_fraction, self.targets
        )
