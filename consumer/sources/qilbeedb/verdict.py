"""What a diagnose means for a stream. The first match wins."""

from consumer.errors import Halt
from consumer.reasons import Reason
from consumer.sources.qilbeedb.wire import Checkpoint, Diagnostics, Position


def halt_for(seen: Diagnostics, position: Position | None, receipt: Checkpoint | None) -> Halt | None:
    """`seen` answers for the position's horizon. `receipt` is the last commit acknowledged before asking."""
    checkpoint = seen.checkpoint
    at = f"The server's checkpoint {seen.consumer_id!r} is at position {checkpoint and checkpoint.cursor.sequence}"
    if position is None:
        return Halt(Reason.WITNESS_MISSING, f"{at}, but the destination has no witness for it.") if checkpoint else None
    applied = position.applied.sequence
    # A restore leaves an older checkpoint. A newer one means that the destination was restored too.
    unfamiliar = bool(checkpoint and (not receipt or checkpoint.updated_at_millis > receipt.updated_at_millis))
    if seen.witness_status != "compatible":
        tip = seen.high_watermark
        return Halt(
            Reason.HISTORY_INCOMPATIBLE,
            f"The server's history no longer holds position {position.horizon.sequence}, which the mirror has "
            f"seen (it has applied up to {applied}). "
            + (f"The server's tip is now {tip.sequence}" if tip else "The server now has no journal")
            + ": it was probably restored from a backup.",
            receivers_unknown=unfamiliar,
        )
    if seen.checkpoint_status == "history_incompatible":
        return Halt(
            Reason.HISTORY_INCOMPATIBLE,
            f"{at} of another history than the server's own journal.",
            receivers_unknown=unfamiliar,
        )
    if checkpoint is None:
        if receipt is None:
            return None
        return Halt(
            Reason.CHECKPOINT_MISSING,
            f"The server has no checkpoint {seen.consumer_id!r}, though it acknowledged one at position "
            f"{receipt.cursor.sequence}.",
        )
    if checkpoint.cursor.sequence > applied:
        return Halt(
            Reason.CHECKPOINT_AHEAD,
            f"{at}, past the {applied} that the mirror has applied. Either the destination was restored, "
            "or another worker has this consumer id.",
        )
    if receipt and checkpoint.revision > receipt.revision and checkpoint.cursor.sequence < receipt.cursor.sequence:
        return Halt(Reason.CHECKPOINT_REWOUND, f"{at}: someone moved it back from {receipt.cursor.sequence}.")
    return None
