"""Decides which rows a reconcile keeps, and why. A source with no evidence keeps them all, as `unknown`."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial

from consumer.base.scratch import IdSet
from consumer.engine.load import Judged
from consumer.engine.scan import Part
from consumer.engine.stream import Stream
from consumer.losses import Loss, Survey, Surveyable, Trace
from consumer.model import Step, Witness
from consumer.store import history, kept
from consumer.store.records import Records
from consumer.store.transaction import Transaction


class Judge:
    """One reconcile's, or one plan's. It outlasts their retries, so the surviving feed is read once."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._survey: Survey | None = None
        self._listed = IdSet()  # removed records that are back, since a plan leaves their marks in place

    async def prepare(self) -> str | None:
        """Returns the fork, which must be stored before the mirror changes."""
        stream, scan = self._stream, self._stream.progress.scan
        lost = scan.lost.witness if scan and scan.purpose == "reconcile" else stream.progress.witness
        if not isinstance(stream.source, Surveyable) or lost is None:
            return None
        if self._survey is None:
            trail = await stream.destination.read(partial(history.trail, stream_id=stream.id))
            self._survey = stream.source.survey(lost, [witness for _, witness in trail], scan.fork if scan else None)

        async def look(ids: Collection[str]) -> Mapping[str, Trace]:
            found = await stream.records(partial(traces, ids=ids))
            stream.advances += 1
            return found

        return await self._survey.find_fork(look)

    async def part(self, part: Part) -> Judged:
        stream, survey, found, judged = self._stream, self._survey, part.difference, Judged([], {})
        theirs = {record.record_id: record for record in found.added + found.changed}
        added = {record.record_id for record in found.added}
        actions = {key: "added" if key in added else "changed" for key in theirs}
        actions |= dict.fromkeys(found.removed, "removed")
        if not isinstance(stream.source, Surveyable):
            return Judged([(key, action, Loss("unknown")) for key, action in actions.items()], {})
        await self.read_through(part.page.witness)
        if survey is None or not actions:
            return judged
        known, texts = await stream.records(
            lambda mirror: (traces(mirror, actions), mirror.texts(actions.keys() - added))
        )
        self._listed.add([key for key in added if key in known])
        for key, action in actions.items():
            if key in known or stream.progress.loaded:  # else the first load had not reached it
                ours = stream.source.parse(texts[key]) if key in texts else None
                if loss := survey.judge(key, known.get(key), ours, theirs.get(key)):
                    judged.kept.append((key, action, loss))
            judged.evidence[key] = survey.evidence(key, theirs.get(key))
        return judged

    async def hidden(self, *, apply: bool) -> Counter[str]:
        """After the listing: a delete is lost too where the record is back but hidden, and so is not listed."""
        stream, survey, after, causes = self._stream, self._survey, "", Counter[str]()
        while survey and (marks := await stream.records(partial(Records.marks_after, record_id=after))):
            judged, after = Judged([], {}), max(marks)
            for key, mark in marks.items():
                if mark.evidence and survey.is_stale(key, mark.evidence) and not self._listed.has_any([key]):
                    if loss := survey.judge(key, Trace(mark.evidence, mark.reason), None, None):
                        judged.kept.append((key, "none", loss))
                    judged.evidence[key] = survey.evidence(key, None)
            vanished = judged.evidence.keys() - {key for key, _, _ in judged.kept}
            if apply and any(marks[key].reason == "deleted" for key in vanished):
                await stream.destination.write(partial(kept.doubt_unanswered, stream_id=stream.id))
            causes.update(loss.cause for _, _, loss in judged.kept)
            if apply and judged.evidence:
                await stream.write(partial(keep, judged))
                stream.advanced()
        return causes

    async def erase_deleted(self) -> None:
        """What an earlier reconcile kept, of records that were deleted while the stream was halted."""
        stream = self._stream
        any_kept = await stream.records(lambda mirror: mirror.has_any("witness_displaced"))
        if self._survey and any_kept:
            for ids in self._survey.deleted():
                await stream.write(partial(erase, stream.id, ids))

    async def read_through(self, witness: Witness) -> None:
        if self._survey:
            async for _ in self._survey.read_through(witness):
                self._stream.advances += 1


def traces(mirror: Records, ids: Collection[str]) -> dict[str, Trace]:
    rows = {key: Trace(row.evidence) for key, row in mirror.held(ids).items()}
    marks = mirror.marks([key for key in ids if key not in rows])
    return rows | {key: Trace(mark.evidence, mark.reason) for key, mark in marks.items()}


def keep(judged: Judged, transaction: Transaction) -> None:
    transaction.keep(judged.kept)
    transaction.apply(Step(evidence=judged.evidence))


def erase(stream_id: int, ids: list[str], transaction: Transaction) -> None:
    kept.erase_deleted(transaction.sql, stream_id, ids)
