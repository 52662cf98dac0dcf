"""One write by a stream's writer: records, marks, search index, handler and witness, together or not at all."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Unpack

from msgspec.structs import replace

from consumer.losses import Loss
from consumer.model import Batch, BatchReason, Change, Indexing, Record, Removal, Step
from consumer.reasons import Reason
from consumer.store import coverage, derived, history, kept, log, visible
from consumer.store.database import Sql
from consumer.store.records import RANGE_BYTES, Records
from consumer.store.streams import Counts, Fill, Halted, Progress, ProgressFields, ScanningFields


class Handler(Protocol):
    """A user's function, which runs in the same transaction as the mirror's own writes."""

    name: str

    def apply(self, sql: Sql, batch: Batch) -> None: ...


class Transaction:
    def __init__(
        self, sql: Sql, stream_id: int, name: str, progress: Progress, handler: Handler | None, now_millis: int
    ) -> None:
        self.sql, self.progress, self.now_millis = sql, progress, now_millis
        self.records = Records(sql, stream_id, now_millis)
        self._id, self._name, self._handler = stream_id, name, handler
        self._last_committed = log.key_of(stream_id, progress.position)

    def update(self, **fields: Unpack[ProgressFields]) -> None:
        self.progress = replace(self.progress, **fields)

    def update_scan(self, **fields: Unpack[ScanningFields]) -> None:
        if self.progress.scan:
            self.update(scan=replace(self.progress.scan, **fields))

    def apply(self, step: Step) -> None:
        """In a scan a derived record may come before its sources, so their rule waits for its end."""
        if step.puts or step.removals:
            source_millis = max(step.at_millis, step.changes[-1].at_millis if step.changes else 0)
            self.update(position=max(self.progress.position, log.floor_at(source_millis)))
        moved = self._write(step.puts, step.removals, step.changes, step.evidence)
        if self.progress.scan and self.records.has_any("witness_notes"):  # a feed has looked up its own
            self.records.notes(step.evidence)
        self.records.annotate(step)
        if not self.progress.scan:
            self.enforce_derived([put.record_id for put in step.puts if put.sources], moved)
        kept.erase_applied(self.sql, self._id, step.puts, step.changes)
        kept.erase_deleted(self.sql, self._id, [it.record_id for it in step.removals if it.reason == "deleted"])
        if step.gaps:
            self.update(gaps=self.progress.gaps + coverage.add_gaps(self.sql, self._id, step.gaps, self.now_millis))
        if step.witness and step.witness != self.progress.witness:
            self.update(witness=step.witness)
            if not self.progress.scan:
                self.extend_trail()

    def keep(self, losses: Sequence[tuple[str, str, Loss]]) -> None:
        """Copies rows before a reconcile replaces them. Each is a record's id, what happens to its row, and why."""
        if losses and self.progress.scan:
            texts = self.records.texts([key for key, _, _ in losses])
            rows = [(key, action, texts.get(key), loss) for key, action, loss in losses]
            kept.keep(self.sql, self._id, self.progress.scan.epoch, self.now_millis, rows)

    def enforce_derived(self, ids: list[str], moved: Sequence[str] = ()) -> None:
        for orphans, expiries in derived.verdicts(self.records, list(moved), ids):
            self._retime(expiries)
            self._write((), [Removal(record_id, "source_changed") for record_id in orphans], (), {})

    def extend_trail(self) -> None:
        if self.progress.witness:
            self.update(steps=self.progress.steps + 1)
            history.extend_trail(self.sql, self._id, self.progress.steps, self.progress.witness, self.now_millis)

    def halt(self, reason: Reason, message: str, *, needs_reconcile: bool = False) -> None:
        self.update(halt=Halted(reason, message, self.now_millis, needs_reconcile))
        self.announce("halted", reason=reason, message=message)

    def announce(self, kind: str, **detail: Any) -> None:
        """Adds to the history, from which webhooks get their notices. `kind` is halted, resumed or reconciled."""
        detail = {"epoch": self.progress.epoch, **detail}
        history.record(self.sql, self._id, kind, detail, self.now_millis, self.progress.position)

    def reindex(self, wanted: Indexing) -> None:
        """One step towards an index of that kind. Every write follows the stored kind, whatever its own config says."""
        now = self.progress
        after = 0 if now.indexing != wanted else now.reindexed
        if after is not None:
            self.update(indexing=wanted, reindexed=self.records.reindex(after, wanted))

    def attach_handler(self) -> None:
        """Makes this writer's handler the stream's own, if it has none. A new one must first read the log."""
        now = self.progress
        now.require_handler(self._name, self._handler.name if self._handler else None)
        if self._handler and not now.handler:
            left_at = now.handler_left_at
            fill = Fill(0, now.position if left_at is None else left_at) if now.records or left_at else None
            self.update(handler=self._handler.name, fill=fill, handler_left_at=None)

    def detach_handler(self) -> None:
        now = self.progress
        if now.handler:
            left_at = now.fill.marks_after if now.fill else now.position
            self.update(handler=None, fill=None, handler_left_at=left_at)

    def fill_handler(self, parse: Callable[[str], Record], limit: int) -> None:
        """Gives the handler the next part of the log, if it is behind."""
        self.attach_handler()
        if not (self._handler and (fill := self.progress.fill)):
            return
        entries, ended = log.entries(self.sql, self._id, fill.position, limit, RANGE_BYTES)
        puts = [parse(text) for text in log.texts(self.sql, self._id, entries)]
        removals = [Removal(it.record_id, it.reason) for it in entries if it.reason and it.position > fill.marks_after]
        if puts or removals:
            self._handler.apply(self.sql, Batch(self._name, "backfill", self.progress.epoch, puts, removals))
        self.update(fill=None if ended else Fill(entries[-1].position, fill.marks_after, fill.records + len(puts)))

    def _retime(self, expiries: derived.Expiries) -> None:
        """A row that a cursor may have passed takes a new position, so that sinks learn its new expiry."""
        query = "SELECT id FROM witness_records WHERE stream_id = ? AND record_id = ANY(?)"
        found = self.sql.rows(query, [self._id, list(expiries)]) if expiries and self.progress.loaded else []
        if passed := [key for (key,) in found if key <= self._last_committed]:
            puts, position = visible.records(self.sql, self._id, passed), self.progress.position
            rows = self.records.remove([put.record_id for put in puts])
            evidence = {key: row.evidence for key, row in rows.items() if row.evidence}
            self.records.add(puts, position, evidence, self.progress.indexing)
            self.update(position=position + len(puts))
        derived.set_expiries(self.records, expiries)

    def _write(
        self,
        puts: Sequence[Record],
        removals: Sequence[Removal],
        changes: Sequence[Change],
        evidence: Mapping[str, str],
    ) -> list[str]:
        """Returns the ids whose rows it replaced or removed.

        A removal with no row leaves a mark too: before a restore of the destination, a receiver may have had it.
        """
        put_ids, removed_ids = [put.record_id for put in puts], [removal.record_id for removal in removals]
        if not (puts or removals or changes):
            return []
        self.attach_handler()
        moved, position = self.records.remove(put_ids + removed_ids), self.progress.position
        batch = self._batch(puts, [removal for removal in removals if removal.record_id in moved], changes)
        evidence = {key: row.evidence for key, row in moved.items() if row.evidence} | dict(evidence)
        self.records.add(puts, position, evidence, self.progress.indexing)
        if removals:
            revisions = {key: row.revision for key, row in moved.items()} | {c.record_id: c.revision for c in changes}
            self.records.mark(removals, position + len(puts), revisions, evidence)
        self.update(position=position + len(puts) + len(removals))
        self._count(len(puts), len(batch.removals), len(moved), len(changes))
        if self._handler and not self.progress.fill and (puts or batch.removals or changes):
            self._handler.apply(self.sql, batch)
        return list(moved)

    def _count(self, puts: int, removals: int, moved: int, changes: int) -> None:
        self.update(records=self.progress.records + puts - moved, changes=self.progress.changes + changes)
        if scan := self.progress.scan:
            was, changed = scan.counts, moved - removals
            self.update_scan(counts=Counts(was.added + puts - changed, was.changed + changed, was.removed + removals))

    def _batch(self, puts: Sequence[Record], removals: Sequence[Removal], changes: Sequence[Change]) -> Batch:
        scan = self.progress.scan
        reason: BatchReason = "change" if not scan else "load" if scan.purpose == "load" else "correction"
        return Batch(self._name, reason, scan.epoch if scan else self.progress.epoch, puts, removals, changes)
