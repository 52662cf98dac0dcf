"""Why the mirror and the server differ on one record. No I/O.

Each function returns None where nothing of ours was lost, and `unknown` wherever the evidence does not say.
"""

from typing import NamedTuple

from msgspec import Raw, Struct

from consumer.base import jsontext
from consumer.losses import Cause
from consumer.model import Record, same_content
from consumer.sources.qilbeedb.events import Event
from consumer.sources.qilbeedb.evidence import (
    BEFORE_SCAN,
    CREATED,
    DELETED,
    OTHER,
    REVIEWED,
    SCANNED,
    UNKNOWN,
    Evidence,
)
from consumer.sources.qilbeedb.wire import Cursor


class Fork(Struct, frozen=True):
    """Where the mirror's history and the server's part: after `shared`, and at `parted` or before."""

    start: Cursor  # the surviving feed is read from here
    whole: bool  # `start` is the baseline, since nothing in the trail survives
    shared: Cursor
    parted: int
    applied: int
    restored: bool  # False: the server still holds all that the mirror has seen
    anew: bool = False  # the backup had no journal for the scope, and the server has begun another


class Surviving(NamedTuple):
    """What the server says of one record. The events are those after the fork's `start`."""

    listed: Record | None
    last: Event | None
    own: Event | None  # the one that made the revision which we hold
    now_millis: int
    first_at_millis: int | None  # of the first event on any record


class Parts(Struct):
    payload: Raw
    review: Raw = Raw(b"null")


def of_row(ours: Record, evidence: Evidence | None, seen: Surviving, fork: Fork) -> Cause | None:
    last, listed = seen.last, seen.listed
    if last and last.kind == DELETED:  # even if our version was lost: its owner wants the text gone
        return None
    survived = survives(ours, evidence, seen, fork)
    if survived:
        return None if moved_on(ours, seen) else "unknown"
    if not (last or listed):
        if never_existed(ours, evidence, seen, fork):
            return "lost_create"
        if evidence is None or evidence.born == UNKNOWN or fork.whole:
            return "unknown"
    if survived is None:
        return "unknown"
    if last and not before_fork(last, fork):
        return conflict_with(last, ours.revision, ours.modified_at_millis or 0, fork)
    if listed and listed.revision >= ours.revision:
        return "unknown"
    return "lost_update" if content_lost(ours, evidence, seen, fork) else "lost_review"


def of_removal(reason: str | None, evidence: Evidence | None, seen: Surviving, fork: Fork) -> Cause | None:
    """For a record that has no row. `reason` is None if we never removed one."""
    last = seen.last
    if (last and last.kind == DELETED) or reason == "source_changed":  # what befell its source is the loss
        return None
    if evidence is None or not is_lost(evidence, seen.own, fork):
        is_news = last and last.position > min(fork.shared.sequence, fork.applied)
        is_derived = evidence and fork.restored and seen.listed and seen.listed.sources  # back with its source
        return "unknown" if seen.listed and not (is_news or is_derived) else None
    if not seen.listed and not (evidence.kind == DELETED and (last or born_before(evidence, fork))):
        return None  # hidden on both sides; only a deleted record's text must not be there at all
    if last and not before_fork(last, fork):
        return conflict_with(last, evidence.revision, evidence.at_millis, fork) if evidence.at_millis else "unknown"
    if evidence.kind == DELETED:
        return "lost_delete"
    return "lost_review" if evidence.kind == REVIEWED and reason != "expired" else "lost_update"


def is_lost(evidence: Evidence, own: Event | None, fork: Fork) -> bool:
    """Whether it names an event that the surviving history lacks."""
    if evidence.kind == SCANNED or not fork.restored or (not fork.whole and evidence.position <= fork.start.sequence):
        return False
    if not (own and own.position == evidence.position and own.digest == evidence.digest_of(own.revision)):
        return True
    # Past the fork a few digits could agree by chance. With the same time, it is an event that this reconcile applied.
    return own.position >= fork.parted and own.at_millis != evidence.at_millis


def survives(ours: Record, evidence: Evidence | None, seen: Surviving, fork: Fork) -> bool | None:
    """Whether the surviving history holds our version. None: nothing says."""
    own, last = seen.own, seen.last
    if not fork.restored:
        return True
    if evidence and evidence.kind != SCANNED and evidence.revision == ours.revision:
        return not is_lost(evidence._replace(at_millis=ours.modified_at_millis or 0), own, fork)
    if evidence and evidence.kind == SCANNED and evidence.position <= fork.shared.sequence:
        return True
    # The row's scan was lost, or it was read ahead of its event, so only revisions are left to go by.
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
    """Whether an event, an expiry or a source explains why the server no longer shows our version."""
    later = seen.last is not None and seen.last.revision > ours.revision
    if seen.listed:
        return later and seen.listed.revision > ours.revision
    return later or hides_silently(ours, seen)


def hides_silently(ours: Record, seen: Surviving) -> bool:
    return bool(ours.sources) or (ours.valid_until_millis is not None and ours.valid_until_millis <= seen.now_millis)


def never_existed(ours: Record, evidence: Evidence | None, seen: Surviving, fork: Fork) -> bool:
    """For a record that the server neither lists nor names: it may only be hidden."""
    if evidence and evidence.born > BEFORE_SCAN:
        return not born_before(evidence, fork)
    if fork.anew or (ours.revision == 1 and not hides_silently(ours, seen)):
        return True
    # Only a record that is older than the journal can exist without an event.
    return fork.whole and seen.first_at_millis is not None and (ours.created_at_millis or 0) >= seen.first_at_millis


def born_before(evidence: Evidence, fork: Fork) -> bool:
    return not fork.whole and BEFORE_SCAN <= evidence.born <= fork.start.sequence


def before_fork(event: Event, fork: Fork) -> bool:
    """Whether a surviving event surely led up to our lost version. A clock may step back, so it is no proof."""
    return event.kind == CREATED or event.position <= fork.shared.sequence


def conflict_with(event: Event, lost_revision: int, lost_at_millis: int, fork: Fork) -> Cause:
    """For a surviving event that may have come after the restore. Put-back leaves the row alone either way."""
    is_later = event.revision >= lost_revision or event.position >= fork.parted or event.at_millis > lost_at_millis
    return "conflict" if is_later and event.kind != OTHER else "unknown"


def content_lost(ours: Record, evidence: Evidence | None, seen: Surviving, fork: Fork) -> bool:
    """Whether more than a review was lost."""
    if bytes(jsontext.decode(ours.json, Parts).review) == b"null":
        return True
    if seen.listed:
        return not same_payload(ours, seen.listed)
    if ours.sources or (seen.last and seen.last.revision == ours.revision - 1):
        return False
    if evidence and evidence.kind == REVIEWED and evidence.revision == ours.revision:
        return fork.whole if evidence.written == BEFORE_SCAN else not 0 < evidence.written <= fork.shared.sequence
    return True


def same_payload(one: Record, other: Record) -> bool:
    ours, theirs = (str(jsontext.decode(record.json, Parts).payload, "utf-8") for record in (one, other))
    return same_content(ours, theirs)
