"""What a put-back has decided for each kept row so far, and what the next write of a row depends on."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from consumer.base.scratch import Scratch
from consumer.engine.jobs.losses import traces
from consumer.losses import KIND_OF, Kind, SourceWriter, Task, Version, Why, Write
from consumer.model import Record
from consumer.ports import Source
from consumer.store import kept
from consumer.store.kept import Kept
from consumer.store.records import Records

TABLE = """CREATE TABLE outcomes (id INTEGER PRIMARY KEY, state TEXT, record_id TEXT, cause TEXT, revision TEXT)"""
Waiting = Literal["waiting"]
WAITING: Waiting = "waiting"
DONE = "done"


class Choice(NamedTuple):
    """Which rows the operator wants back."""

    only: Collection[Kind] = ()
    before_millis: int | None = None


class Outcomes:
    """By a kept row's id: it waits, is done, or is left alone for a reason."""

    def __init__(self) -> None:
        self._scratch, self.total, self.decided = Scratch(TABLE), 0, 0

    def add(self, ids: list[int]) -> None:
        self._scratch.put("outcomes", ((key, WAITING, None, None, None) for key in ids))
        self.total += len(ids)

    def waiting(self, after: int, limit: int) -> list[int]:
        query = "SELECT id FROM outcomes WHERE id > ? AND state = ? ORDER BY id LIMIT ?"
        return [key for (key,) in self._scratch.rows(query, after, WAITING, limit)]

    def done(self, key: int, write: Write | None) -> None:
        """With no write, the row was erased or finished by someone else."""
        self._decide(key, DONE, write and write.record_id, None, write and str(write.revision))

    def leave(self, row: Kept, why: Why) -> None:
        self._decide(row.id, why, row.record_id, row.loss.cause, None)

    def version(self, row: Kept) -> Version | Waiting | None:
        """What the row was put back as. None: it was not."""
        if row.new_id and row.new_revision:
            return Version(row.new_id, row.new_revision, put_back=True)
        for state, new_id, revision in self._scratch.rows(
            "SELECT state, record_id, revision FROM outcomes WHERE id = ?", row.id
        ):
            if state == WAITING:
                return WAITING
            if revision:
                return Version(new_id, int(revision), put_back=True)
        return None

    def reasons(self) -> dict[Why, int]:
        return dict(self._scratch.rows("SELECT state, count(*) FROM outcomes WHERE cause NOT NULL GROUP BY 1"))

    def left_alone(self) -> Iterator[dict[str, Any]]:
        query, after = "SELECT id, record_id, cause, state FROM outcomes WHERE id > ? AND cause NOT NULL LIMIT 1000", 0
        while found := self._scratch.rows(query, after):
            yield from ({"record_id": key, "cause": cause, "reason": why} for _, key, cause, why in found)
            after = found[-1][0]

    def _decide(self, *row: object) -> None:
        self._scratch.put("outcomes", [row])
        self.decided += 1


class Tasks(NamedTuple):
    source: Source
    writer: SourceWriter
    choice: Choice
    outcomes: Outcomes

    def prepare(
        self, ids: list[int], written: Mapping[int, Sequence[Write]], mirror: Records
    ) -> list[tuple[Kept, Task | Why | Waiting]]:
        """For those of the rows that are still kept. `written` has what this run knows to be done."""
        sql, stream_id = mirror.sql, mirror.stream_id
        rows = kept.select(sql, stream_id, "id = ANY(?) AND new_revision IS NULL ORDER BY id", ids)
        keys = [row.record_id for row in rows]
        newest = kept.newest(sql, stream_id, {*keys, *(row.new_id for row in rows if row.new_id)})
        records = {row.id: self.source.parse(row.record) for row in rows if row.record}
        cited = {key for record in records.values() for key, _ in record.sources}
        held = {key: row.revision for key, row in mirror.held({*keys, *cited}).items()}
        known = traces(mirror, [row.new_id for row in rows if row.new_id and row.loss.cause == "lost_create"])

        def standing(row: Kept) -> Iterator[Write]:
            """The stored writes that must not be made again."""
            target = row.new_id or row.record_id  # a copy's review, too, may have been made with no receipt
            anew = self._kept_anew(mirror, row, newest.get(target, row.id), records.get(row.id))
            for write in row.writes:
                if write.kept_anew or self.writer.took_effect(write):
                    yield write
                elif write.kind == "creates" and write.record_id in known:
                    yield replace(write, kept_anew=True)
                elif write.revision <= anew:
                    yield replace(write, record_id=target, kept_anew=True)
                else:
                    return

        def task_of(row: Kept, done: Sequence[Write]) -> Task | Why | Waiting:
            record = records.get(row.id)
            unanswered = next((it for it in row.writes[len(done) : len(done) + 1] if not it.record_id), None)
            versions: list[Version | Waiting | None] = []
            if not (done and done[-1].last):
                is_newest = bool(done) or newest[row.record_id] == row.id
                if why := self._why_not(row, is_newest=is_newest, exists=row.record_id in held):
                    return why
                if done:
                    versions = [self._now(mirror, Version(str(done[-1].record_id), done[-1].revision, True), row.id)]
                elif record and row.loss.cause == "lost_create":
                    versions = [self._now(mirror, Version(*source), 0, row.epoch) for source in record.sources]
            if None in versions:
                return "changed" if done else "source_changed"
            found = [version for version in versions if isinstance(version, Version)]
            if len(found) < len(versions):
                return WAITING
            return Task(row.record_id, row.loss, record, done, unanswered, found, held)

        done = {row.id: written.get(row.id) or list(standing(row)) for row in rows}
        rows = [row._replace(writes=[*done[row.id], *row.writes[len(done[row.id]) :]]) for row in rows]
        return [(row, task_of(row, done[row.id])) for row in rows]

    def _kept_anew(self, mirror: Records, row: Kept, newest: int, record: Record | None) -> int:
        """The revision at which a later reconcile kept what this row's commands wrote, or 0."""
        if record and row.writes and newest != row.id:
            [later] = kept.select(mirror.sql, mirror.stream_id, "id = ?", newest)
            if later.record:
                theirs = self.source.parse(later.record)
                is_copy = later.record_id != row.record_id  # whose metadata names its origin, and so differs
                if theirs.text == record.text if is_copy else self.writer.same_payload(record, theirs):
                    return later.loss.revision or 0
        return 0

    def _why_not(self, row: Kept, *, is_newest: bool, exists: bool) -> Why | None:
        cause, written_at, (only, before) = row.loss.cause, row.loss.written_at_millis, self.choice
        if cause == "conflict" or cause == "unknown":
            return cause
        if not is_newest:
            return "superseded"
        if only and KIND_OF[cause] not in only:
            return "not_selected"
        if before is not None and (written_at is None or written_at >= before):
            return "too_recent"
        return "changed" if cause == "lost_create" and exists else None  # a later restore brought it back

    def _now(self, mirror: Records, version: Version, after: int, epoch: int = 0) -> Version | Waiting | None:
        """Follows a version through each restore that lost it and each put-back since. None: it is gone."""
        later = "record_id = ? AND id > ? AND epoch >= ? ORDER BY id"
        for row in kept.select(mirror.sql, mirror.stream_id, later, version.record_id, after, epoch, text=False):
            if version.put_back and (row.loss.revision or 0) < version.revision:
                continue  # a step on the way to it
            now = self.outcomes.version(row) if row.loss.revision == version.revision else None
            return self._now(mirror, now, row.id) if isinstance(now, Version) else now
        return version
