"""The rows that a reconcile keeps after a restore, and the rules that reconciling and putting back share.

1. A record and the copies that we made of it are one record. `Family` holds them together.
2. Only a client's write is a version. What a reconcile installs never replaces a kept loss.
3. An end that we saw, which is a delete, a rejection or an expiry, stands for the whole family. It stands until the
   operator prunes its kept row, or a client writes the record again.
4. Where the facts do not decide, we write nothing and list the row.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from msgspec import Struct

from consumer.base import jsontext

Cause = Literal["lost_create", "lost_update", "lost_review", "lost_delete", "conflict", "unknown"]
CAUSES: tuple[Cause, ...] = get_args(Cause)
Kind = Literal["creates", "updates", "reviews", "deletes"]
KIND_OF: Mapping[str, Kind] = dict(zip(CAUSES, get_args(Kind), strict=False))
"""The kind of write that each cause has lost. Rows with any other cause are never put back."""

Outcome = Literal["kept", "put_back", "deleted", "pruned", "absent"]
"""What has become of a kept row. Only `kept` leaves its incident open.

`deleted` means that a client deleted the record, so its text was erased. `absent` is a lost end that needs no write,
because the restored source does not serve the record either. It is remembered in case a later restore does.
"""

RESTORED_FROM = "restored_from"  # the metadata key under which a copy carries the id of the lost record
# Finds that id. It is a pattern because metadata may be too deeply nested to parse.
ORIGIN = re.compile(rf'"{RESTORED_FROM}"\s*:\s*"([0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}})"')
FLOAT_TOLERANCE = 1e-15  # a review makes the server parse and encode a record, which can change a float's last digit


class Kept(Struct, frozen=True, array_like=True):
    """A version of a record that the mirror had and the source has lost. If that version is an end, it has no text."""

    record_id: str
    action: str  # what the reconcile did to the mirror's row: added, changed, removed or none
    cause: Cause
    record: str | None = None
    revision: int | None = None
    written_at_millis: int | None = None  # by the source's clock
    fork: str | None = None  # a place in the source's history; no event before it is newer than this version
    provenance: str | None = None  # The events that led to this version, as the mirror stored them.
    outcome: Outcome = "kept"
    epoch: int = 0  # of the reconcile that kept it
    at_millis: int = 0
    id: int = 0  # 0 until it is stored
    new_id: str | None = None  # this and the next two name the event by which the source has the version again
    new_revision: int | None = None
    new_event: str | None = None
    sender: str | None = None  # the subject whose create may have reached the server, and got no answer
    create_key: str | None = None  # the idempotency key of that create, if it was sent before format 3

    @property
    def is_end(self) -> bool:
        return self.action in ("added", "none") and self.revision is not None


class Family(NamedTuple):
    """A record together with every copy that a put-back has made of it."""

    ids: Sequence[str]  # the original comes first
    rows: Sequence[Kept] = ()  # the oldest comes first

    @property
    def wanted(self) -> Kept | None:
        """The newest version that a client wrote, if it is still kept or is an end that still stands."""
        newest = self.rows[-1] if self.rows else None
        if newest and newest.is_end:
            return newest if newest.cause != "conflict" and newest.outcome != "pruned" else None
        return newest if newest and newest.outcome == "kept" and newest.cause in KIND_OF else None

    @property
    def standing_end(self) -> Kept | None:
        return self.wanted if self.wanted and self.wanted.is_end else None


class Review(Struct):
    disposition: str
    evidence_ref: str


class Reviewed(Struct):
    review: Review | None = None


def review_of(text: str) -> Review | None:
    return jsontext.decode(text, Reviewed).review


def same_version(one: str, other: str) -> bool:
    return review_of(one) == review_of(other) and same_payload(one, other)


def same_payload(one: str, other: str) -> bool:
    """Compares the payloads of two records, given their JSON. A copy equals the record that it was made from."""
    records = [jsontext.parse(text) for text in (one, other)]
    if records[0]["record_id"] != records[1]["record_id"]:
        for record in records:
            record["payload"].setdefault("metadata", {}).pop(RESTORED_FROM, None)
    pairs: list[tuple[Any, Any]] = [(records[0]["payload"], records[1]["payload"])]
    while pairs:  # This is a loop and not a recursion, because a payload may be nested to any depth.
        ours, theirs = pairs.pop()
        if type(ours) is not type(theirs):
            return False
        if isinstance(ours, dict) and ours.keys() == theirs.keys():
            pairs += [(value, theirs[key]) for key, value in ours.items()]
        elif isinstance(ours, list) and len(ours) == len(theirs):
            pairs += zip(ours, theirs, strict=True)
        elif isinstance(ours, dict | list) or not same_scalar(ours, theirs):
            return False
    return True


def same_scalar(ours: Any, theirs: Any) -> bool:
    return math.isclose(ours, theirs, rel_tol=FLOAT_TOLERANCE) if isinstance(ours, float) else bool(ours == theirs)
