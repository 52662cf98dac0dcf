"""Builds the commands that write a kept row back, and sends them with a writer's key."""

import struct
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct

from consumer.base import jsontext
from consumer.errors import Blocked, Misconfigured
from consumer.losses import RESTORED_FROM, Kind, Review
from consumer.model import Record
from consumer.sources.qilbeedb import wire
from consumer.sources.qilbeedb.api import WriteRefused
from consumer.sources.qilbeedb.client import credential_of
from consumer.sources.qilbeedb.setup import lacking
from consumer.sources.qilbeedb.source import Qilbee

T = TypeVar("T")
BODY_BYTES_MAX = 65_536
FLOAT32_MAX = 3.4028235e38
LOST_REJECTION = Review("rejected", "put-back: a rejection that a restore lost")  # we never read the real reference
NEEDS: Mapping[Kind, tuple[str, ...]] = {
    "creates": ("memory_read", "memory_write"),  # To derive a record, the server reads its sources.
    "updates": ("memory_write",),
    "reviews": ("memory_review",),
    "deletes": ("memory_write",),
}

Refusal = Literal["changed", "source_changed", "already_sent", "too_large", "refused"]

encode = msgspec.json.Encoder(decimal_format="number").encode
exact = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode


class Version(NamedTuple):
    """One revision of a record in the server's present history."""

    record_id: str
    revision: int
    digest: str | None = None  # this and the position are those of the event that made it, if we have read that
    position: int = 0


class Write(NamedTuple):
    kind: Kind
    command: bytes
    record_id: str | None = None  # the record that it changes, unless it creates one
    then_review: Review | None = None  # what must follow it, since a create or an update leaves a record unreviewed


class Parts(Struct):
    payload: dict[str, Raw]
    derivation: dict[str, Any] | None = None


class Receipt(Struct):
    record_id: str
    revision: wire.Count


class ReceiptAnswer(Struct):
    receipt: Receipt


class ReviewState(Struct):
    revision: wire.Count
    deleted: bool


class StateAnswer(Struct):
    state: ReviewState


def create(scope: wire.Scope, key: str, lost: Record, sources: Sequence[Version], review: Review | None) -> Write:
    """Creates a copy of a lost record. A derived record is derived again, or its copy would outlive its sources."""
    operation: dict[str, Any] = {"type": "create"}
    if derivation := jsontext.decode(lost.json, Parts).derivation:
        cited = [{"record_id": source.record_id, "revision": source.revision} for source in sources]
        operation = {"type": "derive", "derivation": derivation | {"sources": cited}}
    return Write("creates", with_payload(scope, key, operation, payload_of(lost, marked=True)), None, review)


def update(scope: wire.Scope, target: Version, payload: dict[str, Raw], review: Review | None) -> Write:
    operation = {"type": "update", "record_id": target.record_id, "expected_revision": target.revision}
    return Write("updates", with_payload(scope, key_for(target), operation, payload), target.record_id, review)


def delete(scope: wire.Scope, target: Version) -> Write:
    operation = {"type": "delete", "record_id": target.record_id, "expected_revision": target.revision}
    return Write("deletes", envelope(scope, key_for(target), operation), target.record_id)


def review(scope: wire.Scope, target: Version, verdict: Review) -> Write:
    command = {
        "contract_version": 1,
        "idempotency_key": key_for(target),
        "record_id": target.record_id,
        "expected_revision": target.revision,
        **msgspec.structs.asdict(verdict),
    }
    return Write("reviews", encode({"scope": scope, "command": command}), target.record_id)


def key_for(target: Version) -> str:
    """Returns the idempotency key of a change. Only one change of a given revision can ever succeed."""
    return f"put-back:{target.record_id}:{target.revision}"


def payload_of(record: Record, *, marked: bool) -> dict[str, Raw]:
    """Returns a record's payload with each value as it was written. If `marked`, its metadata names the record."""
    payload = jsontext.decode(record.json, Parts).payload
    if marked:
        payload["metadata"] = Raw(encode({**members(payload.get("metadata", b"{}")), RESTORED_FROM: record.record_id}))
    return payload


def members(text: Raw | bytes) -> dict[str, Raw]:
    return jsontext.decode(bytes(text), dict[str, Raw])


def envelope(scope: wire.Scope, key: str, operation: dict[str, Any]) -> bytes:
    return encode({"contract_version": 1, "scope": scope, "idempotency_key": key, "operation": operation})


def with_payload(scope: wire.Scope, key: str, operation: dict[str, Any], payload: dict[str, Raw]) -> bytes:
    body = envelope(scope, key, operation | {"record": payload})
    return body if len(body) <= BODY_BYTES_MAX else envelope(scope, key, operation | {"record": shrunk(payload)})


def shrunk(payload: dict[str, Raw]) -> dict[str, Any]:
    """Returns the same payload in fewer bytes. The server may send an embedding with more digits than it was given."""
    content: dict[str, Any] = {name: it for name, it in members(payload["content"]).items() if bytes(it) != b"null"}
    if "embedding" in content:
        numbers = msgspec.json.decode(content["embedding"], type=list[float])
        content["embedding"] = [shortest_float32(number) for number in numbers]
    return exact(encode(payload | {"content": content}))


def shortest_float32(number: float) -> float:
    packed = struct.pack("f", number)
    spellings = (float(f"{number:.{digits}g}") for digits in range(1, 10))
    return next((it for it in spellings if abs(it) <= FLOAT32_MAX and struct.pack("f", it) == packed), number)


async def own_credential(source: Qilbee) -> wire.Credential:
    """Returns the key's credential. Another tenant's key, or for a private scope another subject's, is refused.

    Such a key would write to some other partition.
    """
    credential, binding = await credential_of(source.client.api), source.binding
    owner = {"tenant_id": credential.tenant_id}
    owner |= {"subject_id": credential.spec.subject_id} if binding["visibility"] == "private" else {}
    for field, theirs in owner.items():
        if theirs != binding[field]:
            raise Misconfigured(
                f"The key has {field} {theirs!r}, and the stream {binding[field]!r}. Name another with --key-file."
            )
    return credential


class WriteClient:
    """Calls the routes that need a writer's key. `source` must have been opened with that key."""

    def __init__(self, source: Qilbee) -> None:
        self._source, self.subject = source, ""
        self.lacks: dict[Kind, str] = {}  # for each kind of write that the key cannot make, the missing capabilities

    async def identify(self) -> None:
        try:
            credential = await own_credential(self._source)
        except Blocked as blocked:
            raise unusable(blocked) from None
        self.subject = credential.spec.subject_id
        self.lacks = {kind: names for kind, needed in NEEDS.items() if (names := lacking(credential, needed))}

    async def send(self, write: Write) -> Version | Refusal:
        """Returns the version that the write made, or why the server refused it. A repeat changes nothing."""
        route = "review" if write.kind == "reviews" else "command"
        try:
            receipt = (await self._call(route, Raw(write.command), ReceiptAnswer)).receipt
        except WriteRefused as refusal:
            if refusal.code in ("revision_conflict", "record_not_found"):
                return "changed" if write.record_id else "source_changed"
            if refusal.code == "idempotency_conflict":
                return "already_sent"
            return "too_large" if refusal.status == 413 else "refused"
        return Version(receipt.record_id, receipt.revision)

    async def state_of(self, record_id: str) -> ReviewState | None:
        """Returns the state of any stored record, even a hidden one, or None if there is none. Needs memory_review."""
        body = {"contract_version": 1, "scope": self._source.client.scope, "record_id": record_id}
        try:
            return (await self._call("review_state", body, StateAnswer)).state
        except WriteRefused:
            return None

    async def _call(self, route: str, body: object, answer: type[T]) -> T:
        try:
            return (await self._source.client.api.call(route, body, answer))[0]
        except Blocked as blocked:
            raise unusable(blocked) from None


def unusable(blocked: Blocked) -> Misconfigured:
    """Rewords a refusal of the writer's key, since the advice for a blocked stream is about the stream's own key."""
    return Misconfigured(f"{blocked.seen} Name a writer's key for this scope with --key-file or --key-env.")
