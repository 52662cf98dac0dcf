"""The commands that write a kept row back. The same row always gives the same command and key. No I/O."""

import hashlib
import struct
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw, Struct

from consumer.base import jsontext
from consumer.losses import RESTORED_FROM, Kind, Task, Version
from consumer.model import Record
from consumer.sources.qilbeedb.wire import Scope

BODY_BYTES_MAX = 65_536
FLOAT32_MAX = 3.4028235e38
LOST_REJECTION = "put-back: a rejection that a restore lost"

encode = msgspec.json.Encoder(decimal_format="number").encode
exact = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode


class Review(Struct):
    disposition: str
    evidence_ref: str


class Stored(Struct):
    payload: dict[str, Raw]
    review: Review | None = None
    derivation: dict[str, Any] | None = None


def parts(record: Record) -> Stored:
    return jsontext.decode(record.json, Stored)


def members(text: Raw | bytes) -> dict[str, Raw]:
    """Each value stays as it was written."""
    return jsontext.decode(bytes(text), dict[str, Raw])


def create(scope: Scope, record: Record, stored: Stored, sources: Sequence[Version]) -> str:
    """A derived record is derived again, or it would outlive its sources."""
    metadata = members(stored.payload.get("metadata", b"{}"))
    # A copy that is lost in its turn shares the key of its original, so the two can never both be made.
    origin = bytes(metadata.get(RESTORED_FROM, b"")) or encode(record.record_id)
    named = hashlib.sha256(origin + encode([record.event_time_millis, record.text])).hexdigest()
    payload = stored.payload | {"metadata": Raw(encode({**metadata, RESTORED_FROM: record.record_id}))}
    operation: dict[str, Any] = {"type": "create"}
    if stored.derivation:
        cited = [{"record_id": source.record_id, "revision": source.revision} for source in sources]
        operation = {"type": "derive", "derivation": stored.derivation | {"sources": cited}}
    return with_payload(scope, f"put-back:{named}", operation, payload)


def update(scope: Scope, task: Task, target: Version, stored: Stored) -> str:
    operation = {"type": "update", "record_id": target.record_id, "expected_revision": target.revision}
    return with_payload(scope, key_for(task, "updates"), operation, stored.payload)


def delete(scope: Scope, task: Task, target: Version) -> str:
    operation = {"type": "delete", "record_id": target.record_id, "expected_revision": target.revision}
    return envelope(scope, key_for(task, "deletes"), operation).decode()


def review(scope: Scope, task: Task, target: Version, kept: Review | None) -> str:
    """A rejected record is never read, so a rejection's own reference is not known."""
    command = {
        "contract_version": 1,
        "idempotency_key": key_for(task, "reviews"),
        "record_id": target.record_id,
        "expected_revision": target.revision,
        **msgspec.structs.asdict(kept or Review("rejected", LOST_REJECTION)),
    }
    return encode({"scope": scope, "command": command}).decode()


def key_for(task: Task, kind: Kind) -> str:
    """It names the lost version and nothing of the mirror's, which may itself be restored."""
    return f"put-back:{task.record_id}:{task.loss.revision}:{task.loss.written_at_millis}:{kind}"


def envelope(scope: Scope, key: str, operation: dict[str, Any]) -> bytes:
    return encode({"contract_version": 1, "scope": scope, "idempotency_key": key, "operation": operation})


def with_payload(scope: Scope, key: str, operation: dict[str, Any], payload: dict[str, Raw]) -> str:
    body = envelope(scope, key, operation | {"record": payload})
    if len(body) > BODY_BYTES_MAX:
        body = envelope(scope, key, operation | {"record": shrunk(payload)})
    return body.decode()


def shrunk(payload: dict[str, Raw]) -> dict[str, Any]:
    """The same payload in fewer bytes. The server may have sent it wider than it was written."""
    content: dict[str, Any] = {name: it for name, it in members(payload["content"]).items() if bytes(it) != b"null"}
    if "embedding" in content:
        numbers = msgspec.json.decode(content["embedding"], type=list[float])
        content["embedding"] = [shortest_float32(number) for number in numbers]
    return exact(encode(payload | {"content": content}))


def shortest_float32(number: float) -> float:
    packed = struct.pack("f", number)
    spellings = (float(f"{number:.{digits}g}") for digits in range(1, 10))
    return next((it for it in spellings if abs(it) <= FLOAT32_MAX and struct.pack("f", it) == packed), number)
