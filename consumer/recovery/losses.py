"""Finds what a restore has lost, which is what a reconcile keeps.

Lost ends are found first, from the mirror's removal marks, because a record that is visible again must be dealt with
before the reconcile installs it. Lost rows are found afterwards, as the source's listing is compared with the mirror.
"""

from collections.abc import AsyncIterator, Collection, Mapping
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from consumer.base.runtime import monotonic
from consumer.engine.load import Classified
from consumer.engine.scan import Part
from consumer.engine.stream import Stream
from consumer.errors import Diverged
from consumer.losses import KIND_OF, Family, Kept
from consumer.model import Record, Removal, Step, Witness
from consumer.ports import ResumePoint
from consumer.sources.qilbeedb import causes, provenance, surviving
from consumer.sources.qilbeedb.source import Qilbee
from consumer.sources.qilbeedb.surviving import Current, Fork, RowOrigin, SurvivingHistory
from consumer.sources.qilbeedb.wire import Position
from consumer.store import kept, log, streams
from consumer.store.records import Records
from consumer.store.transaction import Transaction

CHUNK = 500


class Removed(NamedTuple):
    """A record that the mirror has removed, or hides because it has expired."""

    origin: RowOrigin
    at_millis: int  # when it ended at the latest, by the source's clock
    family: Family


async def keep_all_as_unknown(stream: Stream, part: Part) -> Classified:
    """Keeps every difference, for a source whose feed cannot tell what was lost."""
    actions = actions_in(part)
    texts = await stream.records(lambda mirror: mirror.texts(actions))
    return Classified([Kept(key, action, "unknown", texts.get(key)) for key, action in actions.items()], {})


class LossFinder:
    """Tells a loss from a later change by QilbeeDB's feed. It outlasts retries, so that the feed is read only once."""

    def __init__(self, stream: Stream, source: Qilbee, lost: ResumePoint, installs_revived: bool) -> None:
        self._stream, self._source, self._installs_revived = stream, source, installs_revived
        scan = stream.progress.scan
        stored = msgspec.json.decode(scan.fork, type=Fork) if scan and scan.fork else None
        self.history = SurvivingHistory(source.client, lost, stored)
        self._suspects: list[str] | None = None  # the removed records that a restore may have brought back
        self._expired: dict[str, int] = {}  # the rows that are still stored, each with the expiry that has passed
        self._revived: set[str] = set()
        self._skew_millis = self._checked = 0

    @property
    def fork(self) -> str:
        """The fork, in the form in which this reconcile stores it with each kept row."""
        return surviving.fork_text(self.history.fork.shared)

    async def prepare(self) -> None:
        """Finds the fork, reads the surviving feed, and picks the removals to look at. It changes nothing."""
        stream = self._stream
        if not self.history.begun:
            trail = await stream.destination.read(partial(streams.trail, stream_id=stream.id))
            asked_at = monotonic()
            self._skew_millis = await self._source.now_millis() - int(asked_at * 1000)
            await self.history.begin([witness for _, witness in trail])

        async def look(ids: Collection[str]) -> Mapping[str, RowOrigin]:
            stream.advances += 1
            return await stream.records(partial(origins, ids))

        any_kept = await stream.destination.read(partial(kept.any_stored, stream_id=stream.id))
        await self.history.find_fork(look, any_kept=any_kept)
        await self._read_through(None)
        if self._suspects is None:
            self._suspects = await self._find_suspects()

    async def ends(self) -> AsyncIterator[Classified]:
        """Yields the lost ends, with new provenance for their marks. An end whose action is `added` is revived."""
        stream, suspects = self._stream, self._suspects or []
        for start in range(0, len(suspects), CHUNK):
            removed = await stream.records(partial(self._removed, suspects[start : start + CHUNK]))
            reading = await self._source.read(sorted({key for it in removed.values() for key in it.family.ids}))
            await self._read_through(reading.witness)
            classified = Classified([], {})
            for key, it in removed.items():
                current = self.history.events.current([key, *it.family.ids], reading.records)
                if end := self._lost_end(key, it, current):
                    classified.kept.append(self._doubted(end))
                    self._revived.update([key] if end.action == "added" else [])
                if key in self._expired:  # An expired record still has its row, so it has no mark to update.
                    continue
                if not reading.records[key] and self.history.events.last(key):
                    classified.provenance[key] = self.history.provenance_for(key, None)
                elif self.history.is_lost(key, provenance.decode(it.origin.provenance)):
                    classified.provenance[key] = provenance.scanned(self.history.events.end.sequence)
            # A retry starts from the first chunk, so only a chunk that is new may reset the backoff.
            if start > self._checked:
                self._checked, stream.advances = start, stream.advances + 1
            yield classified

    async def revived(self) -> AsyncIterator[list[Kept]]:
        """Yields the rows of the revived records, a chunk at a time."""
        async for classified in self.ends():
            if rows := [row for row in classified.kept if row.action == "added"]:
                yield rows

    async def keep_ends(self) -> int:
        """Stores the fork, and then the lost ends. Returns how many records are revived."""
        stream, fork, revived = self._stream, self.history.fork, 0

        def store_fork(transaction: Transaction) -> None:
            transaction.update_scan(fork=msgspec.json.encode(fork).decode())
            if fork.forgotten:
                kept.change(transaction.sql, stream.id, kept.DOUBT, "cause <> 'conflict'")

        def store(classified: Classified, transaction: Transaction) -> None:
            transaction.keep(classified.kept)
            transaction.apply(Step(provenance=classified.provenance))

        await stream.write(store_fork)
        async for classified in self.ends():
            await stream.write(partial(store, classified))
            revived += sum(row.action == "added" for row in classified.kept)
        return revived

    async def classify(self, part: Part) -> Classified:
        """Returns the rows to keep from one part of the listing, and the provenance for the rows that replace them."""
        stream, found, actions, classified = self._stream, part.difference, actions_in(part), Classified([], {})
        theirs = {record.record_id: record for record in found.added + found.changed}
        await self._read_through(part.page.witness)

        def look(mirror: Records) -> tuple[dict[str, RowOrigin], dict[str, str], dict[str, Family], dict[str, Removed]]:
            families = kept.families(mirror.sql, mirror.stream_id, actions)
            ended = [it.record_id for it in found.added if families.get(it.record_id, Family([])).standing_end]
            return origins(actions, mirror), mirror.texts(actions), families, self._removed(ended, mirror)

        known, texts, families, ended = await stream.records(look) if actions else ({}, {}, {}, {})
        for key, it in {} if self._installs_revived else ended.items():
            end = self._lost_end(key, it, self.history.events.current([key], theirs))
            if end and end.action == "added":
                raise Diverged("Another restore has brought back a record during the reconcile.")
        for key, action in actions.items():
            if key in texts and key not in self._revived:
                family = families.get(key, Family([key]))
                row = self._lost_row(self._source.parse(texts[key]), known[key], theirs.get(key), action, family)
                classified.kept.extend([self._doubted(row)] if row else [])
            elif key not in known and key not in families and stream.progress.loaded:  # The mirror never had it.
                is_news = causes.is_news(self.history.events.last(key), self.history.fork)
                classified.kept.extend([] if is_news else [Kept(key, action, "unknown", fork=self.fork)])
            classified.provenance[key] = self.history.provenance_for(key, theirs.get(key))
        return classified

    async def finish(self) -> None:
        """Brings the rows of earlier reconciles in line with the surviving history, once the mirror equals that."""
        stream, shared = self._stream, self.history.fork.shared

        def erase(ids: list[str], transaction: Transaction) -> None:
            """Erases what is kept of deleted records, and stores each delete with the record's mark.

            A later restore that loses the delete is then noticed. A copy that the mirror never held gets a new mark.
            """
            related, known = kept.erase_deleted(transaction.sql, stream.id, ids), origins(ids, transaction.records)
            unmarked = [key for key in ids if key in related and key not in known]
            marked = [key for key, it in known.items() if it.removed and not provenance.is_delete(it.provenance)]
            deletes = {key: self.history.provenance_for(key, None) for key in unmarked + marked}
            transaction.apply(Step(removals=[Removal(key, "deleted") for key in unmarked], provenance=deletes))

        def move_forks(transaction: Transaction) -> None:
            for text in kept.distinct(transaction.sql, stream.id, "evidence", "1 = 1"):
                cursor = surviving.fork_cursor(text)
                if cursor.sequence > shared.sequence or cursor.generation != shared.generation:
                    kept.move_fork(transaction.sql, stream.id, text, self.fork)

        await self._read_through(stream.progress.point.require_witness())
        for ids in self.history.events.deleted():
            await stream.write(partial(erase, ids))
        await stream.write(move_forks)

    async def _find_suspects(self) -> list[str]:
        """Returns the removed records that have lost an event, have a surviving one, or ended before another restore.

        No other removed record can be visible again, so the server need not be asked about the rest.
        """
        stream, now_millis, after = self._stream, self._now_millis(), ""
        due = await stream.records(lambda mirror: mirror.due(2**64 - 1, now_millis, 2**31))
        ended = await stream.destination.read(lambda sql: kept.distinct(sql, stream.id, "record_id", kept.ENDS))
        self._expired, suspects = due.expired, {*due.expired, *due.notes, *ended}
        while marks := await stream.records(partial(Records.marks_after, record_id=after)):
            last_kinds, after = self.history.events.last_kinds(marks), max(marks)
            for key, mark in marks.items():
                known, last_kind = provenance.decode(mark.provenance), last_kinds.get(key)
                still_deleted = known and known.kind == last_kind == provenance.DELETED
                if self.history.is_lost(key, known) or (last_kind and not still_deleted):
                    suspects.add(key)
        return sorted(suspects)

    def _removed(self, ids: list[str], mirror: Records) -> dict[str, Removed]:
        """Looks up these records, and leaves out those of which the mirror serves any member."""
        families = kept.families(mirror.sql, mirror.stream_id, ids)
        known, times = origins({*ids, *families}, mirror), log.removal_times(mirror.sql, mirror.stream_id, ids)
        known |= {key: RowOrigin(known[key].provenance, "expired") for key in self._expired.keys() & known.keys()}
        found = {
            key: Removed(
                known.get(key, RowOrigin(None, "reconciled")),
                self._expired.get(key) or times.get(key, 0),
                families.get(key, Family([key])),
            )
            for key in ids
        }
        served = {key for key, origin in known.items() if not origin.removed}
        return {key: it for key, it in found.items() if served.isdisjoint(it.family.ids)}

    def _lost_end(self, key: str, removed: Removed, current: Current) -> Kept | None:
        """Returns the row to keep for a removed record. Its action is `added` if the record is revived."""
        fork, known = self.history.fork, provenance.decode(removed.origin.provenance)
        end, is_new = self._end_that_stands(key, removed, current)
        if end is None or current.is_deleted:
            return None
        shared = min(fork.shared.sequence, surviving.fork_cursor(end.fork).sequence)
        cause = causes.of_end(end, current.last, shared, [*removed.family.rows, end])
        row = Kept(key, "none", cause, None, end.revision, end.written_at_millis, self.fork, end.provenance)
        # A derived record that expired with its source needs no write of its own.
        if current.record and not (current.record.sources and end.cause == "lost_update"):
            return replace(row, action="added") if cause != "conflict" else row if is_new else None
        # A put-back's own delete may be the one that is lost. The first delete then says when the record was created.
        first = provenance.decode(end.provenance) or known
        is_undone = (is_new or self.history.is_lost(key, known)) and first and causes.born_before(first, fork)
        if end.cause == "lost_delete" and (current.last or is_undone):
            # The record is hidden, but the server has its text again.
            return row if is_new or (cause != "conflict" and end.outcome != "kept") else None
        return replace(row, cause=end.cause, outcome="absent") if is_new and key not in self._expired else None

    def _end_that_stands(self, key: str, removed: Removed, current: Current) -> tuple[Kept | None, bool]:
        """Returns the last end that we saw of a record, and whether no earlier reconcile has kept it."""
        reason, family = removed.origin.removed or "", removed.family
        known = provenance.decode(removed.origin.provenance)
        cause = causes.end_of(reason, known)
        written_at = known.at_millis if known and known.at_millis and cause != "lost_update" else removed.at_millis
        end = Kept(key, "none", cause or "unknown", None, known.revision if known else 0, written_at, self.fork)
        if cause and self.history.is_lost(key, known) and not causes.adds_nothing(None, known, family):
            return replace(end, provenance=removed.origin.provenance), True
        if family.standing_end and (reason != "source_changed" or family.standing_end.cause == "lost_delete"):
            return family.standing_end, False
        if reason == "deleted":  # A delete is final, so it stands whatever the positions say.
            newest = family.rows[-1] if family.rows else None
            if newest and (newest.cause, newest.outcome) == ("conflict", "kept"):
                # The kept row's fork shows whether the client's later write has survived.
                return replace(newest, cause="lost_delete"), False
            return (None if newest else end), not newest
        # If a read found nothing and no event explained that yet, we cannot tell how to end the record again.
        is_unexplained = reason in ("hidden", "expired") and not causes.is_news(current.last, self.history.fork)
        is_back = is_unexplained and current.record and not (current.record.sources or family.wanted)
        return (replace(end, cause="unknown") if is_back else None), True

    def _lost_row(
        self, ours: Record, origin: RowOrigin, theirs: Record | None, action: str, family: Family
    ) -> Kept | None:
        """Returns the row to keep for a record that differs, if the server has lost the mirror's version of it."""
        key, events, known = ours.record_id, self.history.events, provenance.decode(origin.provenance)
        last = events.last(key)
        own = events.at_revision(key, ours.revision) if last and last.revision >= ours.revision else None
        # A restore may have given the mirror a version that is older than one which it had kept.
        earlier = [row for row in family.rows if (row.written_at_millis or 0) <= (ours.modified_at_millis or 0)]
        seen = causes.Surviving(theirs, last, own, self._now_millis(), events.first_at_millis, earlier)
        cause = causes.of_row(ours, known, seen, self.history.fork)
        if cause is None or causes.adds_nothing(ours, known, family):
            return None
        return Kept(key, action, cause, ours.json, ours.revision, ours.modified_at_millis, self.fork, origin.provenance)

    def _doubted(self, row: Kept) -> Kept:
        """Makes the cause `unknown` if the mirror has forgotten a recovery, since clients may have written after it."""
        is_in_doubt = self.history.fork.forgotten and row.outcome == "kept" and row.cause in KIND_OF
        return replace(row, cause="unknown") if is_in_doubt else row

    async def _read_through(self, witness: Witness | None) -> None:
        while await self.history.events.read(Position.of(witness).horizon if witness else None):
            self._stream.advances += 1

    def _now_millis(self) -> int:
        return int(monotonic() * 1000) + self._skew_millis


def actions_in(part: Part) -> dict[str, str]:
    """Returns what the reconcile does to each row of this part that differs."""
    found = part.difference
    actions = {it.record_id: "added" for it in found.added} | {it.record_id: "changed" for it in found.changed}
    return actions | dict.fromkeys(found.removed, "removed")


def origins(ids: Collection[str], mirror: Records) -> dict[str, RowOrigin]:
    rows = {key: RowOrigin(row.provenance) for key, row in mirror.held(ids).items()}
    marks = mirror.marks([key for key in ids if key not in rows])
    return rows | {key: RowOrigin(mark.provenance, mark.reason) for key, mark in marks.items()}
