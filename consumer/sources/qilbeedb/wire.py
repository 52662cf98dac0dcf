"""Defines the fields that we use in QilbeeDB's answers, and the checks that those answers must pass."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from consumer.base import jsontext
from consumer.errors import Halt
from consumer.model import Record
from consumer.reasons import Reason
from consumer.sources import JsonPosition

Count = Annotated[int, Meta(ge=0)]
Millis = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class Scope(Struct, frozen=True):
    project_id: str
    mission_id: str | None
    agent_id: str
    visibility: str


class Cursor(Struct, frozen=True, gc=False):
    version: Literal[2]
    journal_id: str
    generation: str
    sequence: Count
    prefix_digest: str


class Position(JsonPosition, frozen=True):
    """The witness of a stream.

    A read shows a record's current state, which can be newer than `applied`, so `horizon` is a tip that covers every
    read.
    """

    applied: Cursor
    horizon: Cursor


class Error(Struct):
    code: str


class ErrorAnswer(Struct):
    error: Error


class Spec(Struct):
    subject_id: str
    capabilities: list[str]
    grants: list[Scope]
    expires_at_millis: Millis | None = None
    scope_policy: dict[str, object] | None = None


class Credential(Struct):
    tenant_id: str
    spec: Spec


class Identity(Struct):
    credential: Credential


class Scoped(Struct):
    scope: Scope


class JournalChange(Struct, gc=False):
    kind: str
    record_id: str
    record_revision: Count
    committed_at_millis: Millis


class FeedEntry(Struct, gc=False):
    cursor: Cursor
    change: JournalChange


class ChangesPage(Struct):
    active: bool
    complete: bool
    changes: list[FeedEntry]
    next_cursor: Cursor | None
    high_watermark: Cursor | None


class Changes(Scoped):
    page: ChangesPage


class Activation(Scoped):
    baseline: Cursor


class AuditPage(Struct):
    active: bool
    links_checked: Count
    checked_after: Cursor | None
    checked_through: Cursor | None
    high_watermark: Cursor | None


class Audit(Scoped):
    audit: AuditPage


class Checkpoint(Struct, frozen=True):
    consumer_id: str
    revision: Count
    cursor: Cursor
    checkpoint_digest: str
    updated_at_millis: Millis


class Diagnostics(Struct):
    consumer_id: str
    active: bool
    baseline: Cursor | None
    high_watermark: Cursor | None
    checkpoint: Checkpoint | None
    checkpoint_status: Literal["missing", "compatible", "history_incompatible"]
    pending_positions: Count | None
    witness_status: Literal["not_provided", "compatible", "history_incompatible"]


class Diagnosis(Scoped):
    diagnostics: Diagnostics


class Receipt(Struct):
    checkpoint: Checkpoint
    evidence_ref: str | None = None


class ReceiptAnswer(Struct):
    receipt: Receipt


class BatchEntry(Struct, gc=False):
    record_id: str
    record: Raw


class BatchBody(Struct):
    evaluated_at_millis: Millis
    entries: list[BatchEntry]


class Batch(Scoped):
    batch: BatchBody


class QueryPage(Struct):
    next_after: str | None
    records: list[Raw]


class Query(Scoped):
    page: QueryPage


class Content(Struct, gc=False):
    primary: str
    secondary: str | None = None
    context: str | None = None


class Custom(Struct, gc=False):
    name: str = msgspec.field(name="Custom")


class Payload(Struct, gc=False):
    episode_type: str | Custom
    content: Content
    event_time_millis: Millis
    valid_until_millis: Millis | None
    tags: list[str]
    metadata: Raw = Raw(b"{}")


class SourceRef(Struct, gc=False):
    record_id: str
    revision: Count


class Derivation(Struct, gc=False):
    sources: list[SourceRef]


class Named(Struct, gc=False):
    record_id: str


class Memory(Named, gc=False):
    revision: Count
    created_at_millis: Millis
    modified_at_millis: Millis
    payload: Payload
    derivation: Derivation | None = None


def parse(text: str) -> Record:
    """Returns the record for the server's JSON. The JSON itself is kept unchanged, beside the fields read from it."""
    memory = jsontext.decode(text, Memory)
    payload = memory.payload
    if memory.revision >> 64 or (memory.derivation and any(it.revision >> 64 for it in memory.derivation.sources)):
        raise msgspec.ValidationError("a revision has more than 64 bits")
    content, kind = payload.content, payload.episode_type
    more = content.secondary or content.context or ""
    return Record(
        memory.record_id,
        memory.revision,
        text,
        kind if isinstance(kind, str) else kind.name,
        content.primary,
        f"{more}\n{content.context}" if content.secondary and content.context else more,
        payload.tags,
        memory.created_at_millis,
        memory.modified_at_millis,
        payload.event_time_millis,
        payload.valid_until_millis,
        list({cited.record_id: cited.revision for cited in memory.derivation.sources}.items())
        if memory.derivation
        else (),
        str(payload.metadata, "utf-8"),
    )


HEX_AS_ZERO = bytes.maketrans(b"123456789abcdef", b"0" * 15)
ID, DIGEST = b"00000000-0000-0000-0000-000000000000", b"0" * 64


def violation(what: str) -> Halt:
    return Halt(Reason.PROTOCOL_VIOLATION, f"The server broke its contract: {what}.")


def require(condition: object, otherwise: str) -> None:
    """Halts the stream for a protocol violation unless the condition holds."""
    if not condition:
        raise violation(otherwise)


def all_like(shape: bytes, values: Sequence[str]) -> bool:
    """Says whether every value has that shape, in which each 0 stands for a lower-case hex digit."""
    return ",".join([*values, ""]).encode().translate(HEX_AS_ZERO) == (shape + b",") * len(values)


def one_history(cursors: Iterable[Cursor]) -> bool:
    return len({(cursor.journal_id, cursor.generation) for cursor in cursors}) == 1


def check_page(page: ChangesPage, after: Cursor, through: Cursor, limit: int) -> None:
    """Checks that a page of the feed holds exactly the events that we asked for, in order and from one journal."""
    where = f"the page after position {after.sequence}"
    cursors = [entry.cursor for entry in page.changes]
    last = min(after.sequence + limit, through.sequence)
    require(page.active and page.high_watermark == through, f"{where} has another fence than we asked for")
    require(
        [cursor.sequence for cursor in cursors] == list(range(after.sequence + 1, last + 1)),
        f"{where} does not hold each position up to {last} once, in order",
    )
    end = cursors[-1] if cursors else after
    require(one_history([after, through, *cursors]), f"{where} mixes journals")
    require(page.next_cursor == end, f"{where} has a next_cursor that is not its last event's")
    require(page.complete == (last == through.sequence) == (end == through), f"{where} misstates its end")
    require(all_like(DIGEST, [cursor.prefix_digest for cursor in cursors]), f"{where} has a malformed digest")
    require(all_like(ID, [entry.change.record_id for entry in page.changes]), f"{where} has a malformed id")


def check_listing(records: Sequence[Record], after: str | None, next_after: str | None) -> None:
    """Checks that a page of a scan has well-formed ids in rising order, and that it moves forward."""
    ids = [record.record_id for record in records]
    where = f"the listing after {after or 'its start'}"
    require(all_like(ID, ids if next_after is None else [*ids, next_after]), f"{where} has a malformed id")
    require(all(low < high for low, high in pairwise([after or "", *ids])), f"{where} is out of order")
    if next_after is not None:
        require(next_after > (after or "") and next_after >= max(ids, default=""), f"{where} does not advance")


def check_diagnostics(seen: Diagnostics, consumer_id: str, witness: Cursor | None) -> None:
    """Checks that a diagnose answers our question and does not contradict itself."""
    tip, checkpoint = seen.high_watermark, seen.checkpoint
    require(seen.consumer_id == consumer_id, "a diagnose speaks of another consumer")
    require(seen.active == (tip is not None) == (seen.baseline is not None), "a diagnose misstates its tip")
    require((checkpoint is None) == (seen.checkpoint_status == "missing"), "a diagnose misstates its checkpoint")
    require((witness is None) == (seen.witness_status == "not_provided"), "a diagnose ignores our witness")
    if tip:
        require(tip.sequence < 2**64 and all_like(DIGEST, [tip.prefix_digest]), "a tip is malformed")
    vouched = [(witness, seen.witness_status), (checkpoint and checkpoint.cursor, seen.checkpoint_status)]
    for cursor, status in vouched:
        if cursor and status == "compatible":
            on_the_way = tip and one_history([cursor, tip]) and (cursor.sequence < tip.sequence or cursor == tip)
            require(
                on_the_way,
                f"a diagnose calls position {cursor.sequence} compatible, though its tip rules it out",
            )
