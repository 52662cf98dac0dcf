"""Implements `Source` for QilbeeDB."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec

from consumer.base.files import Key
from consumer.base.runtime import off_loop
from consumer.errors import ConsumerError, Diverged, Halt, Refetch, Retryable
from consumer.model import Reading, Record, ScanPage, Verdict, Witness
from consumer.net import Endpoint, Network
from consumer.ports import Checkpointed, Diagnosis, Follower, ResumePoint, Source
from consumer.reasons import Reason
from consumer.sources.qilbeedb import wire
from consumer.sources.qilbeedb.api import Api
from consumer.sources.qilbeedb.client import PAGE_EVENTS_MAX, Client, checked_credential
from consumer.sources.qilbeedb.feed import Feed
from consumer.sources.qilbeedb.positions import (
    Horizon,
    ServerCheckpoint,
    as_receipt,
    find_fork,
    from_receipt,
    halt_for,
    holds,
    tip_of,
)
from consumer.sources.qilbeedb.provenance import scanned
from consumer.sources.qilbeedb.settings import QilbeeStream
from consumer.sources.qilbeedb.wire import Checkpoint, Position

NO_RECORD = "00000000-0000-4000-8000-000000000000"


class Qilbee(Source, Checkpointed):
    kind = "qilbeedb"
    scan_needs_verify = True
    parse = staticmethod(wire.parse)

    def __init__(self, settings: QilbeeStream, endpoint: Endpoint, key: Key, network: Network) -> None:
        api = Api(
            network,
            endpoint,
            key,
            read_concurrency=settings.read_concurrency,
            seconds=settings.timeout_seconds,
        )
        self.server, self.binding = endpoint.origin, settings.binding
        self.client = Client(api, wire.Scope(**settings.scope.model_dump()), settings.consumer_id)
        self.key, self.commit_seconds = key, settings.commit_seconds
        self._settings, self._runtime = settings, network.runtime
        self._checkpoint = ServerCheckpoint(self.client, None)

    async def identify(self) -> wire.Credential:
        """Rereads the key and checks whose it is.

        Another tenant's key would see an empty scope, which must not be mistaken for a restore.
        """
        await off_loop(self._runtime, self.key.refresh, self.key.folder)
        return await checked_credential(self.client.api, self._settings)

    async def diagnose(self, point: ResumePoint) -> Diagnosis:
        await self.identify()
        asked = int(self._runtime.now() * 1000)
        position = Position.of(point.witness) if point.witness else None
        try:
            seen, _ = await self.client.diagnose(position.horizon if position else None)
        except Retryable as error:
            if error.halt_as == Reason.STORAGE_INCONSISTENCY:
                raise Halt(error.halt_as, error.message) from None
            raise
        if halt := halt_for(seen, position, from_receipt(point.receipt)):
            raise await self._with_receipt(halt, seen.checkpoint)
        tip = tip_of(seen)
        self._checkpoint = checkpoint = ServerCheckpoint(self.client, seen.checkpoint)

        def open_feed(follower: Follower, *, once: bool) -> Feed:
            start = Position.of(point.require_witness())
            return Feed(self._settings, self.client, checkpoint, follower, start, tip, asked, once=once)

        return Diagnosis(Verdict(seen.pending_positions), open_feed)

    async def now_millis(self) -> int:
        """Returns the server's time, which it states in its answer to any read."""
        return (await self.client.read([NO_RECORD])).evaluated_at_millis

    async def is_empty(self) -> bool:
        records, more, _ = await self.client.query(None)
        return not (records or more)

    def uncommitted(self, point: ResumePoint) -> bool:
        if point.witness is None:
            return False
        behind = self._checkpoint.behind(Position.of(point.witness).applied)
        return behind or self._checkpoint.current != from_receipt(point.receipt)

    def page_behind(self, point: ResumePoint) -> bool:
        current, applied = self._checkpoint.current, Position.of(point.require_witness()).applied
        return current is None or applied.sequence - current.cursor.sequence >= self._settings.page_size

    async def commit(self, point: ResumePoint) -> str | None:
        if point.witness and self._checkpoint.behind(applied := Position.of(point.witness).applied):
            await self._checkpoint.commit(applied)
        return as_receipt(self._checkpoint.current) if self._checkpoint.current else None

    async def scan(self, resume: str | None) -> AsyncIterator[ScanPage]:
        """Lists the records, and diagnoses after each page.

        The pages are not one snapshot, so the feed is later replayed from the tip that was taken before the scan.
        """
        await self._adopt_new_key()
        if resume:
            position, after = msgspec.json.decode(resume, type=tuple[Position, str | None])
            horizon = Horizon(self.client, position.horizon)
            await horizon.advance()
        else:
            horizon = await Horizon.at_tip(self.client)
            position, after = Position(horizon.tip, horizon.tip), None
            yield ScanPage(position.witness, msgspec.json.encode([position, None]).decode(), fraction=0)
        while True:
            records, through, span = await self.client.query(after)
            await horizon.advance([span])
            position = Position(position.applied, horizon.tip)
            resume = through and msgspec.json.encode([position, through]).decode()
            fraction = int(through[:8], 16) / 16**8 if through else 1  # ids are random, so evenly spread
            provenance = scanned(horizon.tip.sequence)
            yield ScanPage(
                position.witness, resume, records, True, after or "", through, fraction, provenance=provenance
            )
            if (after := through) is None:
                return

    async def read(self, ids: Sequence[str]) -> Reading:
        await self._adopt_new_key()
        horizon, left = await Horizon.at_tip(self.client), list(ids)
        records: dict[str, Record | None] = {}
        evaluated_at = 0
        while left:
            size = self.client.ids_per_read()
            answer, left = await self.client.read(left[:size]), left[size:]
            await horizon.advance([answer.span])
            records.update(answer.records)
            evaluated_at = max(evaluated_at, answer.evaluated_at_millis)
        return Reading(records, Position(horizon.tip, horizon.tip).witness, evaluated_at)

    async def holds(self, witness: Witness) -> bool:
        return await holds(self.client, Position.of(witness).horizon)

    def reached(self, witness: Witness, other: Witness) -> bool:
        return Position.of(witness).applied.sequence >= Position.of(other).horizon.sequence

    async def includes(self, witness: Witness, goal: Witness) -> bool:
        """Says whether the mirror has reached `goal` in the server's present history.

        After a restore, a position may be high enough and yet belong to the history that was lost.
        """
        return self.reached(witness, goal) and await self.holds(witness)

    async def named_since(self, witness: Witness) -> AsyncIterator[tuple[list[str], Witness]]:
        after, tip = Position.of(witness).applied, (await Horizon.at_tip(self.client)).tip
        while after.sequence < tip.sequence:
            entries = await self.client.changes(after, tip, PAGE_EVENTS_MAX)
            after = entries[-1].cursor
            yield [entry.change.record_id for entry in entries], Position(after, tip).witness

    async def recovery_command(self, witness: Witness, evidence: str) -> str:
        await self._adopt_new_key()
        position = Position.of(witness)
        current = (await Horizon(self.client, position.horizon).advance()).checkpoint
        more = {"evidence_ref": evidence} if current else {}  # with no checkpoint, an ordinary create
        return msgspec.json.encode(self.client.command(current, position.applied, **more)).decode()

    async def recover(self, command: str) -> tuple[str, dict[str, Any]]:
        try:
            moved, response = await self.client.move_checkpoint(msgspec.json.decode(command))
        except Refetch as refusal:
            raise Diverged(refusal.message) from None
        return as_receipt(moved), msgspec.json.decode(response.body)["receipt"]

    async def accept_rewind(self, point: ResumePoint) -> ResumePoint:
        await self.identify()
        checkpoint = (await self.client.diagnose(None))[0].checkpoint
        return ResumePoint(point.witness, as_receipt(checkpoint)) if checkpoint else point

    async def describe(self, point: ResumePoint, trail: Sequence[tuple[int, Witness]]) -> dict[str, Any]:
        position = Position.of(point.witness) if point.witness else None
        seen, _ = await self.client.diagnose(position.horizon if position else None)
        lost = position and seen.witness_status != "compatible"
        return {
            "witness": position and {"applied": position.applied.sequence, "horizon": position.horizon.sequence},
            "witness_status": seen.witness_status,
            "checkpoint": seen.checkpoint
            and {"position": seen.checkpoint.cursor.sequence, "revision": seen.checkpoint.revision},
            "checkpoint_status": seen.checkpoint_status,
            "baseline": seen.baseline and seen.baseline.sequence,
            "tip": seen.high_watermark and seen.high_watermark.sequence,
            "pending_positions": seen.pending_positions,
            "fork": await find_fork(self.client, position.applied, seen.high_watermark, trail)
            if position and lost
            else None,
        }

    async def _adopt_new_key(self) -> None:
        """Checks and adopts the key if it has changed. Jobs that are retried without a diagnose call this."""
        if await off_loop(self._runtime, self.key.changed, self.key.folder):
            known = self.key.value
            try:
                await self.identify()
            except Retryable:
                self.key.value = known  # This makes the next try check the new key again.
                raise

    async def _with_receipt(self, halt: Halt, checkpoint: Checkpoint | None) -> Halt:
        """Adds the evidence that a recovery cited to the halt for a rewound checkpoint, if the server has it."""
        if halt.reason == Reason.CHECKPOINT_REWOUND and checkpoint:
            with contextlib.suppress(ConsumerError):  # There is no receipt if a commit has followed the rewind.
                receipt = await self.client.recovery_receipt(checkpoint.revision)
                said = f"The recovery receipt for revision {checkpoint.revision} cites {receipt.evidence_ref!r}."
                return Halt(halt.reason, f"{halt.message} {said}")
        return halt
