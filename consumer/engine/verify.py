"""Compares mirror and source by content, with no false alarm from writes in flight.

A record that differs in the listing is only a suspect. It is read again, and each of the two answers is
compared with the mirror once the mirror has reached that answer's horizon.
"""

import asyncio
import logging
import math
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from consumer.base.files import IdSet
from consumer.base.logs import LogOnce, log, shows_text
from consumer.base.runtime import Backoff, monotonic, off_loop, retry
from consumer.engine.scan import Part, scan
from consumer.engine.stream import Stream, require_healthy
from consumer.errors import ConsumerError, Diverged, Halt, Refetch, Retryable
from consumer.model import Gap, Reading, Record, StoredRow, Witness, same_content
from consumer.reasons import Reason, State
from consumer.store import derived, streams
from consumer.store.records import Records
from consumer.store.transaction import Transaction

KINDS = ("added", "changed", "removed")
SAMPLES = 5
SAMPLE_CHARACTERS = 80


@dataclass
class Findings:
    """Counts and samples the differences.

    Each kind says what the mirror needs, so only the mirror has `removed` rows.
    """

    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    samples: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    gaps: dict[Gap, None] = field(default_factory=dict)
    causes: Counter[str] = field(default_factory=Counter)  # The causes of the rows that a reconcile would keep.
    compared: int = 0
    left_out: int = 0  # These differ, but events that are not yet applied may explain it.
    unchecked: int = 0  # No event announces the present state of these.

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def room(self, kind: str) -> int:
        """Returns how many more samples of this kind are wanted."""
        return SAMPLES - len(self.samples[kind])

    def sample(self, kind: str, record_id: str, ours: Record | None, theirs: Record | None) -> None:
        if self.room(kind):
            self.samples[kind].append({"record_id": record_id, "mirror": brief(ours), "server": brief(theirs)})

    def as_json(self) -> dict[str, Any]:
        gaps = [gap.as_json() for gap in self.gaps]
        return {**self.counts, "compared": self.compared, "samples": self.samples, "coverage_gaps": gaps}


class ResumableFindings:
    """Saves findings together with the scan's position, so that a retry counts nothing twice.

    `current` holds everything found so far. `saved` is a copy of it, taken when the scan reached `resume`.
    """

    def __init__(self, resume: str | None = None) -> None:
        self.resume, self.saved, self.current = resume, Findings(), Findings()

    def save(self, resume: str | None) -> None:
        self.resume, self.saved = resume, deepcopy(self.current)

    async def scan(self, stream: Stream, take: Callable[[Part], Awaitable[None]]) -> None:
        """Continues the scan from the last save, and forgets what was found after that."""
        self.current = deepcopy(self.saved)
        await scan(stream, self.resume, take)


def brief(record: Record | None) -> dict[str, Any] | None:
    """Describes a record for a sample. Its text is left out unless text may be shown."""
    if record is None:
        return None
    return {"revision": record.revision, "text": record.text[:SAMPLE_CHARACTERS] if shows_text(sys.stdout) else None}


SUSPECTS_MAX = 300
SUSPECT_BYTES_MAX = 2 * 2**20
WRITER_POLL_SECONDS = 0.05
WRITER_PATIENCE_SECONDS = 60
SAVE_SECONDS = 1
HORIZON_CHECK_SECONDS = 2


async def verify_after_scan(stream: Stream) -> None:
    """Runs the worker's verify after a scan, and raises a halt if it finds drift.

    It retries by itself, so that its errors do not hold up following.
    """
    log_once = LogOnce()

    async def attempt(verification: Verification, backoff: Backoff) -> None:
        try:
            await verification.run()
        except Retryable as error:
            if backoff.failures or not isinstance(error, Refetch):  # A first refetch is routine.
                log_once(
                    logging.WARNING, "verify_retrying", f"The verify must retry. {error.message}", stream=stream.name
                )
            raise

    while True:
        verification = Verification(stream, stream.progress.verify_resume)
        backoff = Backoff(stream.destination.runtime.random, partial(getattr, verification.findings, "resume"))
        try:
            await retry(partial(attempt, verification, backoff), backoff, math.inf)
        except Diverged:
            stream.hurry()  # If the mirror's own position is lost too, the feed's next diagnose halts the stream.
            await stream.write(partial(Transaction.update, verify_resume=None))
            continue
        await stream.write(partial(Transaction.update, verify_due=False, verify_resume=None))
        log(logging.INFO, "verified", "the mirror's content matches the server's", stream=stream.name)
        return


class Verification:
    """Makes one pass over the source's listing, which can be run again to continue after an error."""

    def __init__(self, stream: Stream, resume: str | None) -> None:
        self._stream, self._source = stream, stream.source
        self.findings = ResumableFindings(resume)
        self._suspects: dict[str, str | None] = {}  # Each id has the text that the listing showed.
        self._saved_at = monotonic()
        self._named = IdSet()
        self._named_through: Witness | None = None

    async def run(self) -> None:
        self._suspects = {}
        await self.findings.scan(self._stream, self._take)

    async def _take(self, part: Part) -> None:
        """Collects the records that differ as suspects, and checks them once there are enough or it is time to save."""
        found, page = part.difference, part.page
        differing = [record for record in found.added + found.changed if self._source.comparable(record)]
        self.findings.current.compared += len(differing) + len(found.same)
        self.findings.current.unchecked += len(found.added) + len(found.changed) - len(differing)
        self._suspects.update(dict.fromkeys(found.removed))
        self._suspects.update((record.record_id, record.json) for record in differing)
        self.findings.current.gaps.update(dict.fromkeys(page.gaps))
        size = sum(len(text) for text in self._suspects.values() if text)
        full = len(self._suspects) >= SUSPECTS_MAX or size > SUSPECT_BYTES_MAX
        saving = part.ends_page and (full or not page.resume or monotonic() - self._saved_at > SAVE_SECONDS)
        while self._suspects and (full or saving):
            ids = list(self._suspects)[:SUSPECTS_MAX]
            await self._read_again({key: self._suspects.pop(key) for key in ids}, page.witness)
        if saving:
            await self._save(page.resume)

    async def _save(self, resume: str | None) -> None:
        self.findings.save(resume)
        self._saved_at = monotonic()
        if self._stream.writer and resume and resume != self._stream.progress.verify_resume:
            await self._stream.write(partial(Transaction.update, verify_resume=resume))
            self._stream.moves += 1

    async def _read_again(self, suspects: dict[str, str | None], listed_at: Witness) -> None:
        """Reads the suspects by id, and counts as drift those that still differ with no event to explain it."""
        reached = await self._mirror_reaches(listed_at)
        first, _, witness = await self._stream.records(partial(self._rows, list(suspects)))
        ids = [key for key, listed in suspects.items() if not same_content(first.get(key), listed)]
        if not ids:
            return
        reading = await self._source.read(ids)
        reached &= await self._mirror_reaches(reading.witness)
        second, held, _ = await self._stream.records(partial(self._rows, ids))
        differing = [
            key
            for key in ids
            if first.get(key) == second.get(key)
            and self._differs(second.get(key), held.get(key), suspects[key], reading, key)
        ]
        drifted = differing if reached else await self._unexplained(differing, second, reading, witness)
        self.findings.current.left_out += len(differing) - len(drifted)
        if drifted:  # A restore would explain it, if that has lost the read or what the mirror has applied.
            await self._require_history(reading.witness)
            await self._require_history(witness or reading.witness)
        for key in drifted:
            ours, theirs = self._source.parse(second[key]) if key in second else None, reading.records[key]
            kind = "added" if ours is None else "removed" if theirs is None else "changed"
            self.findings.current.counts[kind] += 1
            self.findings.current.sample(kind, key, ours, theirs)
        if drifted and self._stream.writer:
            raise Halt(
                Reason.DRIFT_FOUND,
                f"The check that follows each scan found that record {drifted[0]} differs from the server's, "
                "with no event to explain it.",
                needs_reconcile=True,
            )

    async def _require_history(self, witness: Witness) -> None:
        if not await self._source.holds(witness):
            raise Diverged("The server's history changed during the verify.")

    def _rows(self, ids: list[str], mirror: Records) -> tuple[dict[str, str], dict[str, StoredRow], Witness | None]:
        row = streams.named(mirror.sql, self._stream.name, 0)
        return mirror.texts(ids), mirror.held(ids), row.progress.witness if row else None

    def _differs(
        self, ours: str | None, held: StoredRow | None, listed: str | None, reading: Reading, key: str
    ) -> bool:
        """Returns whether a row differs from the second read. The row must not have changed since before that read."""
        if key not in reading.records:
            return False
        if (theirs := reading.records[key]) is None:
            expiry = held.expires_at_millis if held else None
            return ours is not None and (expiry is None or expiry > reading.evaluated_at_millis)
        wanted = self._source.revise(theirs, ours).json
        # With no row, the record may have come and gone again, unless both answers show the same text.
        return same_content(listed, wanted) if ours is None else not same_content(ours, wanted)

    async def _mirror_reaches(self, horizon: Witness) -> bool:
        """Waits until the mirror has reached `horizon`.

        Returns False if it has no writer, or the positions cannot be compared.
        """
        stream = self._stream

        def reached() -> bool | None:
            return self._source.reached(stream.progress.witness or horizon, horizon)

        while stream.writer:
            await stream.changed.until(reached, HORIZON_CHECK_SECONDS)
            if reached():
                return True
            await self._require_history(horizon)  # A restore may have put the horizon out of reach.
        witness, deadline = None, math.inf
        while True:
            row = await stream.stored()
            if (there := reached()) is not False or row.state == State.STOPPED:
                return bool(there)
            if row.state in (State.HALTED, State.BLOCKED):
                await require_healthy(stream)
            if witness != stream.progress.witness:
                witness, deadline = stream.progress.witness, monotonic() + WRITER_PATIENCE_SECONDS
            if monotonic() > deadline:
                raise ConsumerError(f"The worker on {stream.name} has not moved for a minute. See `consumer status`.")
            await asyncio.sleep(WRITER_POLL_SECONDS)

    async def _unexplained(
        self, ids: list[str], texts: dict[str, str], reading: Reading, applied: Witness | None
    ) -> list[str]:
        """Returns the ids that no event after `applied` names, directly or through a record that they derive from."""
        if not (ids and applied):
            return ids
        named = self._named
        async for found, through in self._source.named_since(self._named_through or applied):
            await off_loop(self._stream.destination.runtime, partial(named.add, found))
            self._named_through = through

        def unexplained(mirror: Records) -> list[str]:
            now = mirror.texts(ids)  # A worker may have started since, and removed a row with its links.
            kept = [key for key in ids if now.get(key) == texts.get(key)]
            cited = {key: [source for source, _ in r.sources] if (r := reading.records[key]) else [] for key in kept}
            return [key for key in kept if not named.has_any(derived.ancestry(mirror, [key, *cited[key]]))]

        return await self._stream.records(unexplained)
