"""The fields of QilbeeDB's answers that we use. Any others are ignored."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from consumer.base import jsontext
from consumer.model import Record, Witness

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


class Position(Struct, frozen=True):
    """The witness. A read shows current state, so it can be newer than `applied`; `horizon` covers it."""

    applied: Cursor
    horizon: Cursor

    @classmethod
    def of(cls, witness: Witness) -> "Position":
        return msgspec.json.decode(witness, type=cls)

    @property
    def witness(self) -> Witness:
        return Witness(msgspec.json.encode(self).decode())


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


class Event(Struct, gc=False):
    kind: str
    record_id: str
    record_revision: Count
    committed_at_millis: Millis


class Entry(Struct, gc=False):
    cursor: Cursor
    change: Event


class ChangesPage(Struct):
    active: bool
    complete: bool
    changes: list[Entry]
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
    """Keeps the server's JSON untouched, beside the fields that are read out of it."""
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
