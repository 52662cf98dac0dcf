"""Asks the server about positions: its tip, its checkpoint, and whether its history still holds ours."""

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec

from consumer.base.runtime import monotonic, off_loop
from consumer.errors import Diverged, Halt, Refetch, Waiting
from consumer.model import Witness
from consumer.net import Response
from consumer.reasons import Reason
from consumer.sources.qilbeedb.client import Client, ReadTimes
from consumer.sources.qilbeedb.wire import Checkpoint, Cursor, Diagnostics, Position
from consumer.text import timestamp

LATE_SECONDS = 3
LATE_ROUND_TRIPS = 8  # These are added, since a page takes several requests however slow the network is.
KEY_SECONDS = 0.25  # how often the key is checked for a change


def tip_of(seen: Diagnostics) -> Cursor:
    """Returns the tip that a diagnose reported. Raises `Waiting` if the journal has not been activated."""
    if seen.high_watermark is None:
        raise Waiting("The server has no journal for this scope yet.")
    return seen.high_watermark


class Horizon:
    """Tracks `tip`, the newest position that the server has confirmed.

    Diagnoses go one at a time, and each presents the tip that the last one reported.
    """

    def __init__(self, client: Client, tip: Cursor) -> None:
        self._client, self.tip = client, tip
        self._key_due = 0.0
        self._lock = asyncio.Lock()

    @classmethod
    async def at_tip(cls, client: Client) -> "Horizon":
        return cls(client, tip_of((await client.diagnose(None))[0]))

    async def advance(self, reads: Sequence[ReadTimes] = ()) -> Diagnostics:
        """Diagnoses `tip` and moves it to the server's present tip, which then covers all that these reads showed."""
        async with self._lock:
            if monotonic() >= self._key_due:
                self._key_due = monotonic() + KEY_SECONDS
                if await off_loop(self._client.api.runtime, self._client.api.key.changed, self._client.api.key.folder):
                    raise Refetch("The key has changed, so its identity is checked again.")
            seen, response = await self._client.diagnose(self.tip)
            if seen.witness_status != "compatible":
                raise Diverged(
                    f"The server no longer holds position {self.tip.sequence}, which it reported as its tip.",
                    halt_as=Reason.PROTOCOL_VIOLATION,
                )
            if reads:
                self._require_no_restart(reads, response)
            self.tip = tip_of(seen)
            return seen

    def _require_no_restart(self, reads: Sequence[ReadTimes], response: Response) -> None:
        """Raises `Refetch` if the server may have restarted between these reads and their diagnose.

        A restore restarts the server, so a new connection, a proxy's 503 or a long pause may hide one.

        After one discard, such signs are ignored until a diagnose comes without any. Otherwise a slow peer, or one that
        closes every connection, would stop us for ever. Second reads and `verify` still protect the rows from such a
        peer.
        """
        sign = self._sign_of_restart(reads, response)
        was_strict, self._client.strict = self._client.strict, not sign
        if was_strict and sign:
            raise Refetch(f"A diagnose {sign}.")

    def _sign_of_restart(self, reads: Sequence[ReadTimes], response: Response) -> str | None:
        """Describes what suggests a restart since the reads, if anything does.

        A 503 with `retrieval_busy` does not count, because only a running server sends it.
        """
        api, asked_at = self._client.api, min(span.asked_at for span in reads)
        if response.reopened_at > asked_at:
            return "came on a new connection after its reads"
        if api.unavailable_at > asked_at:
            return "followed a 503 that may hide a restart"
        waited = response.answered_at - min(span.answered_at for span in reads)
        if waited > LATE_SECONDS + LATE_ROUND_TRIPS * api.budget.round_trip:
            return "came seconds after its reads"
        return None


def from_receipt(receipt: str | None) -> Checkpoint | None:
    return msgspec.json.decode(receipt, type=Checkpoint) if receipt else None


def as_receipt(checkpoint: Checkpoint) -> str:
    return msgspec.json.encode(checkpoint).decode()


class ServerCheckpoint:
    """Tracks the checkpoint that the server stores for this consumer, and moves it."""

    def __init__(self, client: Client, current: Checkpoint | None) -> None:
        self._client, self.current = client, current
        self.commit_phase = 0  # counts the start and the end of each commit, so it is odd during one

    def behind(self, applied: Cursor) -> bool:
        return self.current is None or self.current.cursor.sequence < applied.sequence

    def saw(self, checkpoint: Checkpoint | None, phase_when_asked: int) -> None:
        """Adopts the checkpoint that a diagnose reported, unless one of our commits may have outdated it meanwhile."""
        if self.commit_phase == phase_when_asked and self.commit_phase % 2 == 0:
            self.current = checkpoint

    async def commit(self, applied: Cursor) -> None:
        """Moves the checkpoint to `applied`.

        If this fails, the checkpoint may or may not have moved, so the caller must diagnose again.
        """
        self.commit_phase += 1
        self.current, _ = await self._client.move_checkpoint(self._client.command(self.current, applied))
        self.commit_phase += 1


def halt_for(seen: Diagnostics, position: Position | None, receipt: Checkpoint | None) -> Halt | None:
    """Returns the halt that a diagnose calls for, or None if the stream may go on.

    `seen` is the diagnose of the position's horizon. `receipt` is the last commit that the server acknowledged before
    that diagnose was sent.
    """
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


async def holds(client: Client, cursor: Cursor) -> bool:
    """Asks whether the server's history holds this cursor."""
    return (await client.diagnose(cursor))[0].witness_status == "compatible"


async def count_surviving(client: Client, cursors: Sequence[Cursor]) -> int:
    """Returns how many of these cursors, oldest first, the server's history still holds.

    A cursor covers everything before it, so the surviving ones come first and a binary search finds the last.
    """
    low, high = 0, len(cursors)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if await holds(client, cursors[middle]) else (low, middle)
    return low


async def find_fork(
    client: Client, applied: Cursor, tip: Cursor | None, trail: Sequence[tuple[int, Witness]]
) -> dict[str, Any]:
    """Returns the last position of `trail` that survives on the server, and bounds on the number that were lost."""
    cursors = [Position.of(witness).applied for _, witness in trail] + [applied]
    low = await count_surviving(client, cursors)
    survivor = cursors[low - 1].sequence if low else None
    may_survive = cursors[low].sequence - 1 if low < len(cursors) else applied.sequence
    same_journal = tip and (tip.journal_id, tip.generation) == (applied.journal_id, applied.generation)
    may_survive = min(may_survive, tip.sequence) if tip and same_journal else 0
    return {
        "survives": survivor,
        "survives_at": timestamp(trail[min(low, len(trail)) - 1][0]) if low and trail else None,
        "lost_at_least": applied.sequence - max(may_survive, survivor or 0),
        "lost_at_most": applied.sequence - (survivor or 0),
    }
