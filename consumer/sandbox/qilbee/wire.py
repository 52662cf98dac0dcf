"""Defines QilbeeDB's error answers and the shapes of its requests.

The shapes do not check ranges. The routes do that, after they have checked access.
"""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..service import Refusal

# Errors. Each cause has one fixed message, which names no field.


ERRORS = {
    "invalid_request": (400, "a value is out of range"),
    "unsupported_contract_version": (400, "this contract version is not supported"),
    "unauthorized": (401, "a valid key is required"),
    "forbidden": (403, "the key does not allow this"),
    "not_found": (404, "there is no such route"),
    "record_not_found": (404, "there is no such record"),
    "review_not_found": (404, "there is no such record to review"),
    "checkpoint_not_found": (404, "there is no such checkpoint"),
    "recovery_not_found": (404, "there is no such recovery"),
    "method_not_allowed": (405, "the route does not take this method"),
    "revision_conflict": (409, "the expected revision is not the current one"),
    "idempotency_conflict": (409, "the command conflicts with an earlier one"),
    "journal_history_conflict": (409, "the cursor is not in this history"),
    "checkpoint_regression": (409, "a commit cannot move backwards"),
    "internal_error": (500, "the request failed"),
    "storage_inconsistency": (500, "stored data is inconsistent"),
    "retrieval_busy": (503, "no read slot is free"),
}


def refusal(code: str) -> Refusal:
    status, message = ERRORS[code]
    return Refusal(status, code, message)


def require(condition: object, code: str = "invalid_request") -> None:
    """Refuses the request with this error code unless the condition is true."""
    if not condition:
        raise refusal(code)


def wrong_shape() -> Refusal:
    return Refusal(400, "invalid_request", "the request is not of the expected shape")


def too_large() -> Refusal:
    return Refusal(413, "invalid_request", "the request body is too large")


# Requests.


UUID_PATTERN = r"^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}\Z"
DIGEST = re.compile(r"[0-9a-f]{64}")
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")

Uuid = Annotated[str, Meta(pattern=UUID_PATTERN)]
Unsigned = Annotated[int, Meta(ge=0)]
Millis = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Visibility = Literal["shared", "private"]
Disposition = Literal["approved", "rejected", "unreviewed"]


def check_identifier(text: str, max_bytes: int = 256) -> None:
    require(text.strip() and len(text.encode()) <= max_bytes and not CONTROL_CHARACTER.search(text))


class Shape(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """The base of every request shape. It refuses an unknown key at any depth."""


class Scope(Shape, kw_only=True, frozen=True):
    project_id: str
    mission_id: str | None = None
    agent_id: str
    visibility: Visibility

    def check(self) -> None:
        for name in (self.project_id, self.mission_id, self.agent_id):
            if name is not None:
                check_identifier(name)


class Cursor(Shape, frozen=True):
    version: Unsigned
    journal_id: Uuid
    generation: Uuid
    sequence: Unsigned
    prefix_digest: str

    def check(self) -> None:
        require(self.version == 2 and self.sequence < 2**64 and DIGEST.fullmatch(self.prefix_digest))


class Scoped(Shape, frozen=True):
    contract_version: Unsigned
    scope: Scope


class ChangesQuery(Shape, frozen=True):
    limit: Unsigned
    after: Cursor | None = None
    through: Cursor | None = None


class ChangesRequest(Scoped, frozen=True):
    query: ChangesQuery


class CheckpointRequest(Scoped, frozen=True):
    consumer_id: str


class DiagnoseRequest(CheckpointRequest, frozen=True):
    witness: Cursor | None = None


class RecoveryRequest(CheckpointRequest, frozen=True):
    revision: Unsigned


class Command(Shape, frozen=True):
    contract_version: Unsigned
    idempotency_key: str
    expected_revision: Unsigned


class WithCommand(Shape, frozen=True):
    """A request that carries its version inside its command."""

    scope: Scope
    command: Command

    @property
    def contract_version(self) -> int:
        return self.command.contract_version


class Commit(Command, frozen=True):
    consumer_id: str
    cursor: Cursor
    expected_checkpoint_digest: str | None = None


class CommitRequest(WithCommand, frozen=True):
    command: Commit


class Recover(Command, frozen=True):
    consumer_id: str
    cursor: Cursor
    expected_checkpoint_digest: str
    evidence_ref: str


class RecoverRequest(WithCommand, frozen=True):
    command: Recover


class Review(Command, frozen=True):
    record_id: Uuid
    disposition: Disposition
    evidence_ref: str


class ReviewRequest(WithCommand, frozen=True):
    command: Review


class CustomEpisode(Shape, frozen=True):
    name: str = msgspec.field(name="Custom")


EpisodeType = Literal["Conversation", "TaskExecution", "Observation", "Decision", "Error"] | CustomEpisode


class Filter(Shape, frozen=True):
    limit: Unsigned
    scan_limit: Unsigned = 10_000
    after: Uuid | None = None
    tag: str | None = None
    episode_type: EpisodeType | None = None
    text_contains: str | None = None


class QueryRequest(Scoped, frozen=True):
    filter: Filter


class BatchRequest(Scoped, frozen=True):
    record_ids: list[Uuid]


class RecordRequest(Scoped, frozen=True):
    record_id: str


class ReviewStateRequest(Scoped, frozen=True):
    record_id: Uuid


class WorkspacesRequest(Shape, frozen=True):
    contract_version: Unsigned
    limit: Unsigned = 25
    after_workspace_id: str | None = None


class Content(Shape, frozen=True):
    primary: str
    secondary: str | None = None
    context: str | None = None
    data: Any = None
    embedding: list[float] | None = None


class Payload(Shape, frozen=True):
    episode_type: EpisodeType
    content: Content
    event_time_millis: Millis
    valid_until_millis: Millis | None = None
    tags: list[str] = msgspec.field(default_factory=list)
    metadata: dict[str, Any] = msgspec.field(default_factory=dict)


class Source(Shape, frozen=True):
    record_id: Uuid
    revision: Unsigned


class Derivation(Shape, frozen=True):
    sources: tuple[Source, ...]
    method: str
    method_revision: str
    evidence_ref: str


class Create(Shape, tag="create", frozen=True):
    record: Payload


class Derive(Shape, tag="derive", frozen=True):
    record: Payload
    derivation: Derivation


class Update(Shape, tag="update", frozen=True):
    record_id: Uuid
    expected_revision: Unsigned
    record: Payload


class Delete(Shape, tag="delete", frozen=True):
    record_id: Uuid
    expected_revision: Unsigned


class CommandRequest(Scoped, frozen=True):
    idempotency_key: str
    operation: Create | Derive | Update | Delete
