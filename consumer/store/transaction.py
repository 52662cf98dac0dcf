"""One write by a stream's writer: records, search index, effects and witness, together or not at all."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from consumer.model import Batch, BatchReason, Change, Record, Removal, Step
from consumer.store import coverage, derived, history
from consumer.store.database import Sql
from consumer.store.records import Records
from consumer.store.streams import Counts, Halted, Progress


class Effect(Protocol):
    """Something that happens in the same transaction as the mirror's own writes."""

    name: str
    sends_records: bool  # out of the database, to where they would outlast its loss

    def admit(self, sql: Sql, stream_id: int) -> None:
        """Raises `Blocked` while there is no room for another batch."""

    def apply(self, sql: Sql, stream_id: int, batch: Batch, now_millis: int) -> None: ...

    def restate(self, sql: Sql, stream_id: int, batch: Batch, now_millis: int) -> None:
        """What did not change in the mirror, for whoever outside the database may not know it."""

    def announce(
        self, sql: Sql, stream_id: int, stream: str, kind: str, detail: Mapping[str, Any], now_millis: int
    ) -> None:
        """`kind` is halted, resumed or reconciled."""


class Transaction:
    def __init__(
        self,
        sql: Sql,
        stream_id: int,
        name: str,
        progress: Progress,
        effects: Sequence[Effect],
        now_millis: int,
    ) -> None:
        self.sql, self.progress, self.now_millis = sql, progress, now_millis
        self.records = Records(sql, stream_id, now_millis)
        self._id, self._name, self._effects = stream_id, name, effects
        self._admitted = False

    def update(self, **fields: Any) -> None:
        self.progress = replace(self.progress, **fields)

    def update_scan(self, **fields: Any) -> None:
        if self.progress.scan:
            self.update(scan=replace(self.progress.scan, **fields))

    def apply(self, step: Step) -> None:
        """In a scan a derived record may come before its sources, so their rule waits for its end."""
        held = self.records.held([removal.record_id for removal in step.removals])
        moved = self._write(step.puts, [it for it in step.removals if it.record_id in held], step.changes)
        if not self.progress.scan:
            self.enforce_derived([put.record_id for put in step.puts if put.sources], moved)
        # Before the destination was restored to this point, it may have sent these on.
        self.restate((), [it for it in step.removals if it.record_id not in held])
        self.records.delete("witness_displaced", [it.record_id for it in step.removals if it.reason == "deleted"])
        if step.gaps:
            self.update(gaps=self.progress.gaps + coverage.add_gaps(self.sql, self._id, step.gaps, self.now_millis))
        if step.witness and step.witness != self.progress.witness:
            self.update(witness=step.witness)
            if not self.progress.scan:
                self.extend_trail()

    def enforce_derived(self, ids: list[str], moved: Sequence[str] = ()) -> None:
        for orphans in derived.orphans(self.records, list(moved), ids):
            self._write((), [Removal(record_id, "source_changed") for record_id in orphans], ())

    def restate(self, records: Sequence[Record], removals: Sequence[Removal] = ()) -> None:
        for effect in self._effects if records or removals else ():
            effect.restate(self.sql, self._id, self._batch(records, removals, ()), self.now_millis)

    def extend_trail(self) -> None:
        if self.progress.witness:
            self.update(steps=self.progress.steps + 1)
            history.extend_trail(self.sql, self._id, self.progress.steps, self.progress.witness, self.now_millis)

    def halt(self, reason: str, message: str, *, needs_reconcile: bool = False) -> None:
        self.update(halt=Halted(reason, message, self.now_millis, needs_reconcile))
        self.announce("halted", reason=reason, message=message)

    def announce(self, kind: str, **detail: Any) -> None:
        detail = {"epoch": self.progress.epoch, **detail}
        history.record(self.sql, self._id, kind, detail, self.now_millis)
        for effect in self._effects:
            effect.announce(self.sql, self._id, self._name, kind, detail, self.now_millis)

    def _write(self, puts: Sequence[Record], removals: Sequence[Removal], changes: Sequence[Change]) -> list[str]:
        """Returns the ids whose rows it replaced or removed."""
        if not (puts or removals or changes):
            return []
        batch = self._batch(puts, removals, changes)
        put_ids, removed_ids = [put.record_id for put in puts], [removal.record_id for removal in removals]
        if batch.reason == "correction":
            history.displace(self.sql, self._id, batch.epoch, self.now_millis, puts=put_ids, removals=removed_ids)
        elif not self._admitted:  # once, or a page that reaches the bound could refuse its own later batches
            self._admitted = True
            for effect in self._effects:
                effect.admit(self.sql, self._id)
        moved = self.records.remove(put_ids + removed_ids)
        self.records.add(puts)
        self._count(len(puts), len(removals), len(moved), len(changes))
        for effect in self._effects:
            effect.apply(self.sql, self._id, batch, self.now_millis)
        return moved

    def _count(self, puts: int, removals: int, moved: int, changes: int) -> None:
        self.update(records=self.progress.records + puts - moved, changes=self.progress.changes + changes)
        if scan := self.progress.scan:
            was, changed = scan.counts, moved - removals
            self.update_scan(counts=Counts(was.added + puts - changed, was.changed + changed, was.removed + removals))

    def _batch(self, puts: Sequence[Record], removals: Sequence[Removal], changes: Sequence[Change]) -> Batch:
        scan = self.progress.scan
        reason: BatchReason = "change" if not scan else "load" if scan.purpose == "load" else "correction"
        return Batch(self._name, reason, scan.epoch if scan else self.progress.epoch, puts, removals, changes)
