"""A stream's states, why it halts or blocks, and what the operator does next."""

from enum import StrEnum, auto


class State(StrEnum):
    """The most serious first."""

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
    """Each has a section in the runbook."""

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
REPAIR = "run `consumer diagnose {stream}`, then run `consumer reconcile {stream}` to preview the repair"
PREVIEW = "run `consumer reconcile {stream}` to preview the repair"
ACTIVATE = "Next: check how the config spells the scope. If it is right, run `consumer activate {stream}`."

HALTS: dict[str, str] = {
    Reason.HISTORY_INCOMPATIBLE: REPAIR,
    Reason.WITNESS_MISSING: "check the destination, and that no other worker has this consumer id; then " + PREVIEW,
    Reason.CHECKPOINT_MISSING: REPAIR,
    Reason.CHECKPOINT_AHEAD: "stop any other worker that has this consumer id, then " + PREVIEW,
    Reason.CHECKPOINT_REWOUND: "run `consumer resume {stream}` to accept the rewind, or " + PREVIEW,
    Reason.DRIFT_FOUND: PREVIEW,
    Reason.RECOVERY_REQUIRED: PREVIEW,
    Reason.RECONCILING: "if none is running, finish it with `consumer reconcile {stream} --apply --evidence REF`",
    Reason.DROPPING: "if none is running, finish it with `consumer drop {stream}`",
    Reason.PROTOCOL_VIOLATION: "check the server and any proxy before it, then run `consumer resume {stream}`",
    Reason.STORAGE_INCONSISTENCY: "have the server's storage repaired, then run `consumer resume {stream}`",
    Reason.HANDLER_FAILED: "fix the handler, restart the worker, then run `consumer resume {stream}`",
}

BLOCKS: dict[str, str] = {
    Reason.UNAUTHORIZED: "put a valid key in place, and check it with `consumer doctor`",
    Reason.IDENTITY_MISMATCH: "use this stream's own key, or correct tenant_id and subject_id in the config",
    Reason.BINDING_CHANGED: "put the settings back, or give the stream a new name and consumer id",
    Reason.UNSUPPORTED_SERVER: "correct the url or upgrade the server, and check it with `consumer doctor`",
    Reason.HANDLER_MISSING: "put the handler back in the config, or retire it with `consumer detach {stream} handler`",
}


def next_step(stream: str, reason: str) -> str:
    return (HALTS | BLOCKS)[reason].format(stream=stream)


def explain(stream: str, reason: str, seen: str) -> str:
    advice = f" Next: {next_step(stream, reason)}."
    return seen.removesuffix(advice) + advice
