"""Why a stream halts or blocks, and what the operator does next. Each has a section in the runbook."""

REPAIR = "run `consumer diagnose {stream}`, then run `consumer reconcile {stream}` to preview the repair"
PREVIEW = "run `consumer reconcile {stream}` to preview the repair"
ACTIVATE = "Next: check how the config spells the scope. If it is right, run `consumer activate {stream}`."

HALTS = {
    "history_incompatible": REPAIR,
    "witness_missing": "check the destination, and that no other worker has this consumer id; then " + PREVIEW,
    "checkpoint_missing": REPAIR,
    "checkpoint_ahead": "stop any other worker that has this consumer id, then " + PREVIEW,
    "checkpoint_rewound": "run `consumer resume {stream}` to accept the rewind, or " + PREVIEW,
    "drift_found": PREVIEW,
    "recovery_required": PREVIEW,
    "reconciling": "if none is running, finish it with `consumer reconcile {stream} --apply --evidence REF`",
    "dropping": "if none is running, finish it with `consumer drop {stream}`",
    "protocol_violation": "check the server and any proxy before it, then run `consumer resume {stream}`",
    "storage_inconsistency": "have the server's storage repaired, then run `consumer resume {stream}`",
    "handler_failed": "fix the handler, restart the worker, then run `consumer resume {stream}`",
}

BLOCKS = {
    "unauthorized": "put a valid key in place, and check it with `consumer doctor`",
    "identity_mismatch": "use this stream's own key, or correct tenant_id and subject_id in the config",
    "binding_changed": "put the settings back, or give the stream a new name and consumer id",
    "unsupported_server": "correct the url or upgrade the server, and check it with `consumer doctor`",
    "outbox_full": "run `consumer outbox` to see which receiver is failing, and bring it back",
}

HISTORY_WINDOW_SECONDS = {"steamcall": 7 * 24 * 3600}
LIMITS = {"steamcall": ["SteamCall lists only the last seven days, so older refreshes may be missing."]}
"""What a source can never cover."""


def next_step(stream: str, reason: str) -> str:
    return (HALTS | BLOCKS)[reason].format(stream=stream)


def explain(stream: str, reason: str, seen: str) -> str:
    advice = f" Next: {next_step(stream, reason)}."
    return seen.removesuffix(advice) + advice
