"""Compares a kept row with what the server has now, and chooses the write that brings it back.

The choice rests only on the server's present state, so it is right after a kill, and after any number of restores. It
never overwrites or ends what a client has written since the row was lost.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Literal

from msgspec import Raw

from consumer.base.files import Scratch
from consumer.losses import ORIGIN, Family, Kept, review_of, same_payload
from consumer.model import Record
from consumer.sources import UNDECODABLE
from consumer.sources.qilbeedb import causes, provenance, surviving, writes
from consumer.sources.qilbeedb.positions import holds, tip_of
from consumer.sources.qilbeedb.source import Qilbee
from consumer.sources.qilbeedb.surviving import Current, Events
from consumer.sources.qilbeedb.wire import Cursor, FeedEntry, Position
from consumer.sources.qilbeedb.writes import Refusal, Version, Write, WriteClient

CITED = "CREATE TABLE cited (record_id TEXT PRIMARY KEY, position TEXT) WITHOUT ROWID"
PLANNED = "planned"  # stands for the digest of a write that a plan only supposes

Why = (
    Refusal
    | Literal["conflict", "unknown", "superseded", "not_selected", "too_recent", "expired", "ends_derived", "hidden"]
)
"""Why a kept row is left alone."""

Decision = Write | Version | Why
"""A write to send, or the version by which the server already has the row, or why the row is left alone."""


class Planner:
    """Reads with the stream's own key, so that a plan needs no other.

    `ended_before` returns those of some derived records that the mirror has already seen end with their sources.
    """

    _events: Events
    _baseline: Cursor

    def __init__(
        self,
        source: Qilbee,
        writer: WriteClient | None,
        ended_before: Callable[[Collection[str]], Awaitable[Collection[str]]],
    ) -> None:
        self._source, self._client, self._writer, self._ended_before = source, source.client, writer, ended_before
        self._forks: dict[str | None, Cursor] = {}
        self._cited = Scratch(CITED)  # for each record, the position of the last derived record that needs it
        self._records: Mapping[str, Record | None] = {}
        self._now_millis = 0

    async def begin(self, forks: Collection[str]) -> None:
        """Starts at the earliest of these forks. Only the whole feed will do for a fork that the server has lost."""
        seen, _ = await self._client.diagnose(None)
        self._baseline = seen.baseline or tip_of(seen)
        for text in forks:
            cursor = surviving.fork_cursor(text)
            self._forks[text] = cursor if await holds(self._client, cursor) else self._baseline
        self._events = Events(self._client, min([*self._forks.values(), tip_of(seen)], key=lambda it: it.sequence))

    async def read_feed(self, tip: Cursor | None = None) -> None:
        """Reads up to `tip`, or to the server's own. Raises `Diverged` if the server has lost what was read before."""
        while await self._events.read(tip, self._note_derived):
            pass

    async def read(self, ids: Sequence[str]) -> None:
        """Reads the records that the next decisions are about, and then every event that they could show."""
        reading = await self._source.read(ids)
        await self.read_feed(Position.of(reading.witness).horizon)
        self._records, self._now_millis = reading.records, reading.evaluated_at_millis

    def in_feed(self, record_id: str, revision: int) -> Version:
        """Returns that version, with the digest and the position of its event if we have read one."""
        event = self._events.at_revision(record_id, revision)
        return Version(record_id, revision, event.digest, event.position) if event else Version(record_id, revision)

    def written(self, row: Kept) -> Version | None:
        """Returns the version that an earlier put-back wrote for the row, unless a restore has lost that too."""
        version = self.in_feed(row.new_id, row.new_revision or 0) if row.new_id else None
        return version if version and version.digest and version.digest == row.new_event else None

    async def decide(self, row: Kept, family: Family, sources: Sequence[Version] | None) -> Decision:
        """`sources` are the present versions of what the lost record was derived from, or None if one is gone."""
        current = self._events.current([row.record_id, *family.ids], self._records)
        try:
            if row.record:
                decision = await self._restore(row, self._source.parse(row.record), family, current, sources)
            else:
                decision = await self._end(row, family, current)
        except (*UNDECODABLE, OverflowError):  # JSON that we can store, but that no server would take
            return "refused"
        if isinstance(decision, Write) and len(decision.command) > writes.BODY_BYTES_MAX:
            return "too_large"
        return "ends_derived" if isinstance(decision, Write) and self.ends_derived(row, decision) else decision

    def ends_derived(self, row: Kept, write: Write) -> bool:
        """Returns whether the write would end a derived record that a client may have made since the row was lost.

        The server refuses to overwrite a later write, but it ends derived records without a word.
        """
        found = self._cited.rows("SELECT position FROM cited WHERE record_id = ?", write.record_id)
        return any(int(position) > self._forks[row.fork].sequence for (position,) in found)

    async def _end(self, row: Kept, family: Family, current: Current) -> Decision:
        """Chooses the write that deletes, rejects or expires a record again."""
        scope, record = self._client.scope, current.record
        if current.is_deleted or not (record or row.cause == "lost_delete"):
            # A client may have ended it. With its digest, that write would later be taken for ours.
            return self._as_it_is(current)._replace(digest=None)
        if not self._is_untouched(row, family, current):
            return "changed"
        target = await self._target(row, current)
        if not isinstance(target, Version):
            return target or self._as_it_is(current)
        # The lost expiry was removed with the row, so another time in the past takes its place.
        if record and row.cause == "lost_update":
            expiry = Raw(writes.encode(min(record.modified_at_millis or 0, self._now_millis)))
            payload = writes.payload_of(record, marked=False) | {"valid_until_millis": expiry}
            return writes.update(scope, target, payload, None)
        is_delete = row.cause == "lost_delete"
        return writes.delete(scope, target) if is_delete else writes.review(scope, target, writes.LOST_REJECTION)

    async def _restore(
        self, row: Kept, lost: Record, family: Family, current: Current, sources: Sequence[Version] | None
    ) -> Decision:
        """Chooses the next write that gives the server a lost version again."""
        scope, record, review = self._client.scope, current.record, review_of(lost.json)
        has_payload = record is not None and same_payload(lost.json, record.json)
        has_expired = causes.has_expired(lost, self._now_millis)
        if record and has_payload and review_of(record.json) == review:
            return self._as_it_is(current)
        half_done = record and has_payload and review_of(record.json) is None  # by a put-back that was killed
        if current.is_deleted or not (half_done or self._is_untouched(row, family, current)):
            return self._as_it_is(current) if has_expired and not record else "changed"
        target = await self._target(row, current)
        if isinstance(target, str):
            return target
        if target is None:
            if has_expired and not row.sender:
                return "expired"
            if sources is None or not all(self._is_intact(row, source) for source in sources):
                return "source_changed"
            if await self._has_forgotten_original(lost, family):
                return "unknown"
            # All versions of a family share one key, so the server itself refuses to create it twice.
            return writes.create(scope, row.create_key or f"put-back:{family.ids[0]}", lost, sources, review)
        if review and (has_payload or lost.sources or (row.cause == "lost_review" and not record)):
            return writes.review(scope, target, review)
        if lost.sources:  # A derived record cannot be updated.
            return "source_changed"
        is_copy = target.record_id not in (lost.record_id, family.ids[0])
        return writes.update(scope, target, writes.payload_of(lost, marked=is_copy), review)

    async def _target(self, row: Kept, current: Current) -> Version | Why | None:
        """Returns the version to write over, or None if the server's history does not have the record."""
        if known := current.record or current.last:
            return Version(current.record_id, known.revision)
        fork, is_create = self._forks[row.fork], row.cause == "lost_create"
        born = ours.born if (ours := provenance.decode(row.provenance)) else provenance.UNKNOWN
        if born > provenance.BEFORE_SCAN and (born > fork.sequence or fork == self._baseline):
            return None
        # A backup from before the journal may hold a hidden version of the record, with no event to name it.
        if is_create and not (fork == self._baseline and (row.revision or 0) > 1):
            return None
        if self._writer is None:  # A plan has no key with which to ask, so it supposes that the cause is right.
            return None if is_create else Version(row.record_id, 0)
        if "reviews" in self._writer.lacks:
            return "unknown" if is_create else "hidden"
        state = await self._writer.state_of(row.record_id)
        await self.read_feed()  # A client may have just written that revision, and the feed would show it.
        if state and (state.deleted or self._events.last(row.record_id)):
            return "changed"
        return None if state is None else "unknown" if is_create else Version(row.record_id, state.revision)

    async def _has_forgotten_original(self, lost: Record, family: Family) -> bool:
        """Returns whether the lost record calls itself a copy of one that the server has, and that we do not know.

        A restore of the mirror can forget a put-back. Creating the copy again would then double the original.
        """
        if not (found := ORIGIN.search(lost.metadata_json)) or found[1] in family.ids:
            return False
        return bool(self._events.last(found[1]) or (await self._source.read([found[1]])).records[found[1]])

    def _as_it_is(self, current: Current) -> Version:
        known = current.record or current.last
        return self.in_feed(current.record_id, known.revision if known else 0)

    def _is_untouched(self, row: Kept, family: Family, current: Current) -> bool:
        return causes.is_earlier(current.last, self._forks[row.fork].sequence, family.rows)

    def _is_intact(self, row: Kept, source: Version) -> bool:
        """Returns whether a source is still what the row cited. After a restore, one revision can name two bodies."""
        record, last = self._records.get(source.record_id), self._events.last(source.record_id)
        if source.digest == PLANNED or not (record and record.revision == source.revision):
            return source.digest == PLANNED
        is_ours = last is not None and source.digest is not None and last.digest.startswith(source.digest)
        return is_ours or causes.is_earlier(last, self._forks[row.fork].sequence, ())

    async def _note_derived(self, entries: list[FeedEntry]) -> None:
        """Notes what each new derived record needs. It ends with any of its ancestors, so each generation is read."""
        made = {entry.change.record_id: entry.cursor.sequence for entry in entries if entry.change.kind == "derived"}
        for key in await self._ended_before(made) if made else ():
            del made[key]
        needed: dict[str, int] = {}
        while made:
            keys = list(made)[: self._client.ids_per_read()]
            records = (await self._client.read(keys)).records
            for record, position in [(records[key], made.pop(key)) for key in keys]:
                for source, _ in record.sources if record else ():
                    if needed.get(source, -1) < position:
                        needed[source] = made[source] = position
        self._cited.put("cited", ((key, str(position)) for key, position in needed.items()))
