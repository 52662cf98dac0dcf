"""Gives each loss its cause, by comparing the mirror's version of a record with the history that survived a restore.

A cause of None means that nothing of ours was lost, and `unknown` means that the facts do not decide. The server's
clock never makes a write safe to overwrite, because a restore may have set it back.
"""

from collections.abc import Sequence
from typing import NamedTuple

from consumer.losses import Cause, Family, Kept, review_of, same_payload
from consumer.model import Record
from consumer.sources.qilbeedb.provenance import (
    BEFORE_SCAN,
    CREATED,
    DELETED,
    OTHER,
    REVIEWED,
    SCANNED,
    UNKNOWN,
    UPDATED,
    Provenance,
    decode,
)
from consumer.sources.qilbeedb.surviving import Fork, ServerEvent, fork_cursor, is_lost


class Surviving(NamedTuple):
    """What the server says of one record. Its events are those after the fork's `start`."""

    listed: Record | None
    last: ServerEvent | None
    own: ServerEvent | None  # the event that made the revision which we hold
    now_millis: int
    first_at_millis: int | None  # the time of the first event on any record
    kept: Sequence[Kept] = ()  # the versions of its family that were kept earlier, and are no newer than ours


def is_earlier(event: ServerEvent | None, shared: int, kept: Sequence[Kept]) -> bool:
    """Returns whether the event is surely no client's write that is newer than a lost version.

    `shared` is a position up to which the event's history is also that version's.
    """
    return event is None or event.kind == CREATED or event.position <= shared or is_known(event, kept)


def is_known(event: ServerEvent | None, kept: Sequence[Kept]) -> bool:
    """Returns whether the event led up to one of these kept versions, or put one back.

    We store only a few digits of each digest. A later write could match those by chance, so its time must fit too.
    """
    if event is None:
        return False
    digests = [
        known.digest_of(event.revision)
        for row in kept
        if (known := decode(row.provenance)) and event.at_millis <= (row.written_at_millis or 0)
    ]
    return event.digest in digests + [row.new_event for row in kept if row.new_revision == event.revision]


def adds_nothing(ours: Record | None, provenance: Provenance | None, family: Family) -> bool:
    """Returns whether the mirror's row, or its removal, is only what a reconcile installed or a put-back wrote."""
    if (wanted := family.wanted) is None:
        return False
    if ours and wanted.record and review_of(ours.json) is None and same_payload(ours.json, wanted.record):
        return True  # A put-back wrote the payload, and was killed before it wrote the review.
    at_millis = (ours.modified_at_millis if ours else provenance and provenance.at_millis) or 0
    # We saw no event for this version, so only its revision and its time can be compared.
    if provenance is None or (ours and ours.revision != provenance.revision):
        return bool(ours and ours.revision < (wanted.revision or 0) and at_millis <= (wanted.written_at_millis or 0))
    event = ServerEvent(
        provenance.position, provenance.kind, provenance.revision, provenance.digest_of(provenance.revision), at_millis
    )
    return is_earlier(event, fork_cursor(wanted.fork).sequence, family.rows)


def of_row(ours: Record, provenance: Provenance | None, seen: Surviving, fork: Fork) -> Cause | None:
    """Returns the cause for a row that the server lists differently, or not at all."""
    last, listed = seen.last, seen.listed
    # A client has deleted the record, so its text is not kept even if our version was lost.
    if last and last.kind == DELETED:
        return None
    survived = survives(ours, provenance, seen, fork)
    if survived:
        return None if moved_on(ours, seen) else "unknown"
    if not (last or listed):
        if never_existed(ours, provenance, seen, fork):
            return "lost_create"
        if provenance is None or provenance.born == UNKNOWN or fork.whole:
            return "unknown"
    if survived is None:
        return "unknown"
    if last and not is_earlier(last, fork.shared.sequence, seen.kept):
        is_later = last.revision >= ours.revision or last.position >= fork.parted
        is_later |= last.at_millis > (ours.modified_at_millis or 0)
        return "conflict" if is_later and last.kind != OTHER else "unknown"
    if listed and listed.revision >= ours.revision and not is_known(last, seen.kept):
        return "unknown"
    return "lost_update" if content_lost(ours, provenance, seen, fork) else "lost_review"


def end_of(reason: str, provenance: Provenance | None) -> Cause | None:
    """Returns the write that ended a record, given why the mirror removed it. An update can only make it expire."""
    kind = provenance and provenance.kind
    if reason == "deleted" or kind == DELETED:
        return "lost_delete"
    # No write to this record ended it. If it is derived, the loss is kept for its source.
    if reason == "source_changed" or kind not in (REVIEWED, UPDATED):
        return None
    return "lost_review" if kind == REVIEWED and reason != "expired" else "lost_update"


def of_end(end: Kept, last: ServerEvent | None, shared: int, kept: Sequence[Kept]) -> Cause:
    """Returns the cause for a lost end, given the last event that the server has for the record."""
    if last is None or is_earlier(last, shared, kept):
        return end.cause
    return "conflict" if last.kind != OTHER and last.at_millis > (end.written_at_millis or 0) else "unknown"


def is_news(last: ServerEvent | None, fork: Fork) -> bool:
    """Returns whether an event that the mirror never applied explains why a record is listed."""
    return last is not None and last.position > min(fork.shared.sequence, fork.applied)


def survives(ours: Record, provenance: Provenance | None, seen: Surviving, fork: Fork) -> bool | None:
    """Returns whether the surviving history holds our version, or None if nothing says."""
    own, last = seen.own, seen.last
    if provenance and provenance.kind != SCANNED and provenance.revision == ours.revision:
        return not is_lost(provenance._replace(at_millis=ours.modified_at_millis or 0), own, fork)
    if not fork.restored or (provenance and provenance.kind == SCANNED and provenance.position <= fork.shared.sequence):
        return True
    # The row's scan was lost, or the row was read ahead of its event, so only revisions are left to go by.
    if any(event and event.kind == OTHER for event in (own, last)):
        return None
    if own:
        if own.kind == CREATED or own.position <= fork.shared.sequence:
            return True
        return False if own.position >= fork.parted or own.at_millis > (ours.modified_at_millis or 0) else None
    if last:
        return last.revision > ours.revision
    return False if seen.listed and seen.listed.revision < ours.revision else None


def moved_on(ours: Record, seen: Surviving) -> bool:
    """Returns whether a later event, an expiry or a source explains why the server no longer shows our version."""
    later = seen.last is not None and seen.last.revision > ours.revision
    if seen.listed:
        return later and seen.listed.revision > ours.revision
    return later or hides_silently(ours, seen)


def hides_silently(ours: Record, seen: Surviving) -> bool:
    """Returns whether the server could hide the record with no event, because it is derived or has expired."""
    return bool(ours.sources) or has_expired(ours, seen.now_millis)


def has_expired(record: Record, now_millis: int) -> bool:
    return record.valid_until_millis is not None and record.valid_until_millis <= now_millis


def never_existed(ours: Record, provenance: Provenance | None, seen: Surviving, fork: Fork) -> bool:
    """Returns whether a record that the server neither lists nor names is unknown to it, and not merely hidden."""
    if provenance and provenance.born > BEFORE_SCAN:
        return not born_before(provenance, fork)
    if fork.anew or (ours.revision == 1 and not hides_silently(ours, seen)):
        return True
    # Only a record that is older than the journal can exist without an event.
    return fork.whole and seen.first_at_millis is not None and (ours.created_at_millis or 0) >= seen.first_at_millis


def born_before(provenance: Provenance, fork: Fork) -> bool:
    """Returns whether the record was created in the part of the history that surely survived."""
    return not fork.whole and BEFORE_SCAN <= provenance.born <= fork.start.sequence


def content_lost(ours: Record, provenance: Provenance | None, seen: Surviving, fork: Fork) -> bool:
    """Returns whether more than a review was lost."""
    if review_of(ours.json) is None:
        return True
    if seen.listed:
        return not same_payload(ours.json, seen.listed.json)
    if ours.sources or (seen.last and seen.last.revision == ours.revision - 1):
        return False
    if provenance and provenance.kind == REVIEWED and provenance.revision == ours.revision:
        return fork.whole if provenance.written == BEFORE_SCAN else not 0 < provenance.written <= fork.shared.sequence
    return True
