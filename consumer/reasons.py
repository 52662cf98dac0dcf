"""A stream's states, the reasons why it halts or is blocked, and the advice that goes with each reason.

Advice is a clause in our own words, with each command in backticks. It is kept apart from what was seen, which may
quote a server, so that only our own commands are ever offered to be run.
"""

import shlex
from collections.abc import Sequence
from enum import StrEnum, auto


class State(StrEnum):
    """What a stream is doing. The members are listed with the most serious first."""

    HALTED = auto()
    BLOCKED = auto()
    RETRYING = auto()
    STOPPED = auto()
    WAITING = auto()
    STARTING = auto()
    LOADING = auto()
    STANDBY = auto()
    FOLLOWING = auto()


class Reason(StrEnum):
    """Why a stream is halted or blocked. Each reason has a section in the runbook."""

    HISTORY_INCOMPATIBLE = auto()
    WITNESS_MISSING = auto()
    CHECKPOINT_MISSING = auto()
    CHECKPOINT_AHEAD = auto()
    CHECKPOINT_REWOUND = auto()
    DRIFT_FOUND = auto()
    RECOVERY_REQUIRED = auto()
    RECONCILING = auto()
    DROPPING = auto()
    PROTOCOL_VIOLATION = auto()
    STORAGE_INCONSISTENCY = auto()
    HANDLER_FAILED = auto()
    UNAUTHORIZED = auto()
    IDENTITY_MISMATCH = auto()
    BINDING_CHANGED = auto()
    UNSUPPORTED_SERVER = auto()
    HANDLER_MISSING = auto()


STATES = tuple(State)
HANDLER_REASONS = (Reason.HANDLER_FAILED, Reason.HANDLER_MISSING)
"""A stream that has stopped for one of these reasons is only behind. Its rows are right, so readers are served."""
NOT_LOADED = "not_loaded"
"""Why readers are refused by a stream that is neither halted nor blocked, but does not have all its records yet."""
NOT_VERIFIED = "not_verified"
"""Why a reader is refused who has asked for a copy that was verified more recently."""

PREVIEW = "run `consumer reconcile {stream}` to preview the repair"
REPAIR = "run `consumer diagnose {stream}`, then " + PREVIEW
RESUME = "run `consumer resume {stream}`"
RECHECK = "check it with `consumer doctor`, then " + RESUME
ACTIVATE = "check the scope's spelling. If it is right, run `consumer activate {stream} --key-file writer.key`"

HALTS: dict[str, str] = {
    Reason.HISTORY_INCOMPATIBLE: REPAIR,
    Reason.WITNESS_MISSING: "check the destination, and that no other worker has this consumer id; then " + PREVIEW,
    Reason.CHECKPOINT_MISSING: REPAIR,
    Reason.CHECKPOINT_AHEAD: "stop any other worker that has this consumer id, then " + PREVIEW,
    Reason.CHECKPOINT_REWOUND: RESUME + " to accept the rewind, or " + PREVIEW,
    Reason.DRIFT_FOUND: PREVIEW,
    Reason.RECOVERY_REQUIRED: PREVIEW,
    Reason.RECONCILING: "if none is running, finish it with `consumer reconcile {stream} --apply --evidence REF`",
    Reason.DROPPING: "if none is running, finish it with `consumer drop {stream}`",
    Reason.PROTOCOL_VIOLATION: "check the server and any proxy before it, then " + RESUME,
    Reason.STORAGE_INCONSISTENCY: "have the server's storage repaired, then " + RESUME,
    Reason.HANDLER_FAILED: "fix the handler, restart the worker, then " + RESUME,
}

BLOCKS: dict[str, str] = {
    Reason.UNAUTHORIZED: "put a valid key in place, " + RECHECK,
    Reason.IDENTITY_MISMATCH: "use this stream's own key, or correct tenant_id and subject_id in the config; "
    + RECHECK,
    Reason.BINDING_CHANGED: "give the stream a new name and consumer id, or put the settings back and " + RESUME,
    Reason.UNSUPPORTED_SERVER: "correct the url or upgrade the server, " + RECHECK,
    Reason.HANDLER_MISSING: "put the handler back in the config, or retire it with `consumer detach {stream} handler`",
}

CLEARED_BY_RECONCILE = (
    Reason.HISTORY_INCOMPATIBLE,
    Reason.WITNESS_MISSING,
    Reason.CHECKPOINT_MISSING,
    Reason.CHECKPOINT_AHEAD,
    Reason.CHECKPOINT_REWOUND,
    Reason.DRIFT_FOUND,
    Reason.RECOVERY_REQUIRED,
    Reason.RECONCILING,
)


def advice_for(stream: str, reason: str) -> str:
    """Returns the usual advice for a stream that is halted or blocked for this reason."""
    return (HALTS | BLOCKS)[reason].format(stream=stream)


def advice_for_all(pattern: str, reasons: Sequence[str]) -> str | None:
    """Returns one piece of advice for several streams that a glob selects, given the reason of each.

    The glob may select healthy streams too. So there is no such advice where the command would harm those.
    """
    if len(reasons) < 2:
        return None
    glob = shlex.quote(pattern)
    if any(reason in CLEARED_BY_RECONCILE for reason in reasons):
        chosen = "--all-halted" if pattern == "*" else f"{glob} --all-halted"
        return f"run `consumer reconcile {chosen}` to preview the repair of every halted stream"
    if Reason.DROPPING in reasons or Reason.HANDLER_MISSING in reasons:
        return None
    return advice_for(glob, reasons[0])


def commands_in(advice: str | None) -> list[str]:
    """Returns the commands that a piece of advice has in backticks."""
    return (advice or "").split("`")[1::2]


def sentence(seen: str, advice: str | None) -> str:
    """Joins what was seen and the advice into one message, for a terminal or a log."""
    return f"{seen} Next: {advice}." if advice else seen


def is_recent(verified_millis: int | None, now_millis: float, seconds: float | None) -> bool:
    """Applies a reader's `verified_within`. None admits everything, and NaN admits nothing."""
    return seconds is None or (verified_millis is not None and abs(now_millis - verified_millis) <= seconds * 1000)
