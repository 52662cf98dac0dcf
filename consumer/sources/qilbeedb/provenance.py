"""Encodes a record's provenance: its last event and the ones before it. Each row and each mark stores it as text.

After a restore, a reconcile looks for the last event in the server's feed. If it is gone, so is the mirror's version.
"""

from collections.abc import Sequence
from typing import NamedTuple

from consumer.model import Change

CREATED, UPDATED, REVIEWED, DELETED, SCANNED, OTHER = "curdso"
KINDS = {"created": CREATED, "derived": CREATED, "updated": UPDATED, "reviewed": REVIEWED, "deleted": DELETED}
LEAVES_RECORD_ALONE = "embedding_attached"
DIGITS = 4  # how many digits of an event's digest are stored
DIGESTS = 64  # how many of a record's latest events have their digits stored
BEFORE_SCAN, UNKNOWN = 0, -1  # in place of the position of an event that we did not see


class Provenance(NamedTuple):
    kind: str
    revision: int
    position: int  # for a scan, the horizon that covered the row
    born: int  # the position of the record's creation
    digests: str  # of this event and the record's ones before it, which show where two histories part
    at_millis: int = 0  # only for a review or a delete, which may leave no row to tell the time
    written: int = 0  # only for a review: the position of the content that it reviewed

    def digest_of(self, revision: int) -> str:
        """Returns the stored digits of the event that made this revision, or "" if they are not stored."""
        start = (self.revision - revision) * DIGITS
        return self.digests[start : start + DIGITS] if start >= 0 else ""


def decode(text: str | None) -> Provenance | None:
    if not text:
        return None
    kind, revision, position, born, digests, *more = text.split(" ")
    return Provenance(kind, int(revision), int(position), int(born), digests, *map(int, more))


def is_delete(text: str | None) -> bool:
    return text is not None and text.startswith(DELETED)


def scanned(horizon: int) -> str:
    """Returns the provenance for a row that came from a listing, and not from an event."""
    return f"{SCANNED} 0 {horizon} {BEFORE_SCAN} "


def created(position: int, digest: str) -> str:
    return f"{CREATED} 1 {position} {position} {digest[:DIGITS]}"


def following(before: str | None, kind: str, revision: int, position: int, digest: str, at_millis: int) -> str:
    """Returns the provenance after one more event. `before` is None for a record of which the mirror has no trace."""
    born = written = UNKNOWN if before == "" else BEFORE_SCAN
    digests = digest[:DIGITS]
    if last := decode(before):
        born = last.born
        if last.revision == revision - 1:
            written = last.written if last.kind == REVIEWED else last.position
            digests += last.digests[: DIGITS * (DIGESTS - 1)]
    text = f"{kind} {revision} {position} {born} {digests}"
    return text if kind == UPDATED else f"{text} {at_millis} {written}" if kind == REVIEWED else f"{text} {at_millis}"


def note_events(changes: Sequence[Change], end: int, stored: dict[str, str], noted: dict[str, str]) -> None:
    """Adds a page that ends at position `end` to `noted`. `stored` has "" for a row from before provenance was kept."""
    for position, change in enumerate(changes, end - len(changes) + 1):
        key, kind = change.record_id, KINDS.get(change.kind)
        if kind == CREATED:  # This is the common case.
            noted[key] = created(position, change.id)
        elif kind:
            before = noted.get(key) or stored.get(key)
            noted[key] = following(before, kind, change.revision, position, change.id, change.at_millis)
