"""Writes a stream's records, marks, search index, handler's effects and witness, all together or not at all."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

from consumer.errors import Blocked, Halt
from consumer.model import Batch, BatchReason, Change, Indexing, Record, Removal, Step
from consumer.reasons import Reason
from consumer.store import derived, log, streams
from consumer.store.database import Sql
from consumer.store.records import RANGE_BYTES, Records, records_at
from consumer.store.streams import Counts, HandlerBackfill, Progress, StoredObstacle

if TYPE_CHECKING:  # Only a mirror that has kept rows loads their code.
    from consumer.losses import Kept


class Handler(Protocol):
    """Calls a user's function in the same transaction as the mirror's own writes."""

    name: str

    def apply(self, sql: Sql, batch: Batch) -> None: ...


class Transaction:
    """Collects the changes of one write by the stream's writer."""

    def __init__(
        self, sql: Sql, stream_id: int, name: str, progress: Progress, handler: Handler | None, now_millis: int
    ) -> None:
        self.sql, self.progress, self.now_millis = sql, progress, now_millis
        self.records = Records(sql, stream_id, now_millis)
        self._id, self._name, self._handler = stream_id, name, handler
        self._last_committed = log.key_of(stream_id, progress.position)

    def update(self, **fields: Any) -> None:
        """Changes fields of the stream's `Progress`, which is stored when the transaction commits."""
        self.progress = replace(self.progress, **fields)

    def update_scan(self, **fields: Any) -> None:
        if self.progress.scan:
            self.update(scan=replace(self.progress.scan, **fields))

    def apply(self, step: Step) -> None:
        """Applies one step from the source: its puts, removals, notes, gaps and witness.

        A scan may list a derived record before its sources, so derived records are checked only when the scan ends.
        """
        if step.puts or step.removals:
            source_millis = max(step.at_millis, step.changes[-1].at_millis if step.changes else 0)
            self.update(position=max(self.progress.position, log.floor_at(source_millis)))
        any_kept = self.records.has_any("witness_displaced")
        if any_kept and not self.progress.scan:
            self._refuse_revived(step.puts)
        moved = self._write(step.puts, step.removals, step.changes, step.provenance)
        if self.progress.scan and self.records.has_any("witness_notes"):  # A feed has already read its notes.
            self.records.notes(step.provenance)
        self.records.annotate(step)
        if not self.progress.scan:
            self.enforce_derived([put.record_id for put in step.puts if put.sources], moved)
        if any_kept:
            from consumer.store import kept

            kept.note_applied(self.sql, self._id, step)
        if step.gaps:
            self.update(gaps=self.progress.gaps + self.records.add_gaps(step.gaps))
        if step.witness and step.witness != self.progress.witness:
            self.update(witness=step.witness)
            if not self.progress.scan:
                self.extend_trail()

    def skip_to(self, source_millis: int) -> None:
        """Moves the log's position up to the source's time when a load or a reconcile begins, and stores the jump.

        Whoever holds a position inside the jump got it from a log that is gone.
        """
        last, floor = self.progress.position, log.floor_at(source_millis)
        if floor > last + 1:
            self.sql.insert("witness_skips", ("stream_id", "lowest", "highest"), [(self._id, last + 1, floor - 1)])
            self.update(position=floor)

    def keep(self, rows: Sequence["Kept"]) -> None:
        """Stores what a restore has lost, in the transaction in which a reconcile replaces it."""
        if rows and self.progress.scan:
            from consumer.store import kept

            kept.keep(self.sql, self._id, self.progress.scan.epoch, self.now_millis, rows)

    def enforce_derived(self, ids: list[str], moved: Sequence[str] = ()) -> None:
        """Removes the derived records that have lost a source, and updates inherited expiries."""
        for orphans, expiries in derived.check_descendants(self.records, list(moved), ids):
            self._retime(expiries)
            self._write((), [Removal(record_id, "source_changed") for record_id in orphans], (), {})

    def extend_trail(self) -> None:
        if self.progress.witness:
            self.update(steps=self.progress.steps + 1)
            streams.extend_trail(self.sql, self._id, self.progress.steps, self.progress.witness, self.now_millis)

    def halt(self, halt: Halt) -> None:
        """Stores a halt, in place of any earlier halt or block, and adds it to the history."""
        advice = halt.about(self._name).advice
        stored = StoredObstacle(halt.reason, halt.seen, self.now_millis, halt.needs_reconcile, advice)
        self.update(halt=stored, block=None)
        self.announce("halted", reason=halt.reason, message=halt.seen, next=advice)

    def block(self, blocked: Blocked) -> None:
        advice = blocked.about(self._name).advice
        self.update(block=StoredObstacle(blocked.reason, blocked.seen, self.now_millis, advice=advice))

    def announce(self, kind: str, **detail: Any) -> None:
        """Adds to the history, from which webhooks get their notices. `kind` is halted, resumed or reconciled."""
        detail = {"epoch": self.progress.epoch, **detail}
        streams.add_history(self.sql, self._id, kind, detail, self.now_millis, self.progress.position)

    def reindex(self, wanted: Indexing) -> None:
        """Does the next part of rebuilding the search index as the `wanted` kind, if it is not that already.

        Every write indexes by the stored kind, whatever its own config says.
        """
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
            start = HandlerBackfill(0, now.position if left_at is None else left_at) if now.records or left_at else None
            self.update(handler=self._handler.name, backfill=start, handler_left_at=None)

    def detach_handler(self) -> None:
        """Retires the stream's handler, and remembers the position up to which its tables are right."""
        now = self.progress
        if now.handler:
            left_at = now.backfill.marks_after if now.backfill else now.position
            self.update(handler=None, backfill=None, handler_left_at=left_at)

    def continue_backfill(self, parse: Callable[[str], Record], limit: int) -> None:
        """Gives the handler the next part of the log, if it is behind."""
        self.attach_handler()
        if not (self._handler and (backfill := self.progress.backfill)):
            return
        entries, ended = log.entries(self.sql, self._id, backfill.position, limit, RANGE_BYTES)
        puts = [parse(text) for text in log.texts(self.sql, self._id, entries)]
        removals = [
            Removal(it.record_id, it.reason) for it in entries if it.reason and it.position > backfill.marks_after
        ]
        if puts or removals:
            self._handler.apply(self.sql, Batch(self._name, "backfill", self.progress.epoch, puts, removals))
        sent = backfill.records + len(puts)
        self.update(backfill=None if ended else HandlerBackfill(entries[-1].position, backfill.marks_after, sent))

    def _refuse_revived(self, puts: Sequence[Record]) -> None:
        """Halts if the source serves a record that we saw deleted, rejected or expired.

        After a restore to a newer backup, the positions can agree and this may be the only sign.
        """
        from consumer.store import kept

        ids = kept.revived_among(self.sql, self._id, puts)
        if revived := sorted(set(ids) - self.records.held(ids).keys()):
            seen = f"The server serves record {revived[0]} again, which the mirror saw deleted, rejected or expired."
            raise Halt(Reason.HISTORY_INCOMPATIBLE, f"{seen} It was probably restored again.", needs_reconcile=True)

    def _retime(self, expiries: derived.Expiries) -> None:
        """Stores new expiries. A row that a cursor may have passed takes a new position, so sinks learn of it."""
        query = "SELECT id FROM witness_records WHERE stream_id = ? AND record_id = ANY(?)"
        found = self.sql.rows(query, [self._id, list(expiries)]) if expiries and self.progress.loaded else []
        if passed := [key for (key,) in found if key <= self._last_committed]:
            puts, position = records_at(self.sql, self._id, passed), self.progress.position
            rows = self.records.remove([put.record_id for put in puts])
            provenance = {key: row.provenance for key, row in rows.items() if row.provenance}
            self.records.add(puts, position, provenance, self.progress.indexing)
            self.update(position=position + len(puts))
        derived.set_expiries(self.records, expiries)

    def _write(
        self,
        puts: Sequence[Record],
        removals: Sequence[Removal],
        changes: Sequence[Change],
        provenance: Mapping[str, str],
    ) -> list[str]:
        """Stores the puts and removals, calls the handler, and returns the ids of the rows that they replaced.

        A removal leaves a mark even if it finds no row. A receiver may have had that record before the destination was
        restored.
        """
        put_ids, removed_ids = [put.record_id for put in puts], [removal.record_id for removal in removals]
        if not (puts or removals or changes):
            return []
        self.attach_handler()
        moved, position = self.records.remove(put_ids + removed_ids), self.progress.position
        batch = self._batch(puts, [removal for removal in removals if removal.record_id in moved], changes)
        provenance = {key: row.provenance for key, row in moved.items() if row.provenance} | dict(provenance)
        self.records.add(puts, position, provenance, self.progress.indexing)
        if removals:
            revisions = {key: row.revision for key, row in moved.items()} | {c.record_id: c.revision for c in changes}
            self.records.mark(removals, position + len(puts), revisions, provenance)
        self.update(position=position + len(puts) + len(removals))
        self._count(len(puts), len(batch.removals), len(moved), len(changes))
        if self._handler and not self.progress.backfill and (puts or batch.removals or changes):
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
