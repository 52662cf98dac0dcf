"""The routes that write records."""

import msgspec
from msgspec import Raw

from . import wire
from .errors import require
from .records import Record
from .state import Call, receipt
from .store import Writer

CALENDAR_MILLIS = 8_210_000_000_000_000  # about 260,000 years each way; the real bound is not published
FLOAT32_MAX = 3.4028235e38
ACTIONS = {wire.Create: "created", wire.Derive: "derived", wire.Update: "updated", wire.Delete: "deleted"}


def command(call: Call, request: wire.CommandRequest) -> bytes:
    wire.check_identifier(request.idempotency_key)

    def perform() -> bytes:
        writer = call.writer()
        record = apply(writer, request.operation)
        return receipt(
            1,
            request.idempotency_key,
            sealed=False,
            record_id=record.id,
            revision=record.revision,
            action=ACTIONS[type(request.operation)],
            committed_at_millis=call.now,
            author=Raw(writer.author),
        )

    return call.once(call.state.receipts, request.idempotency_key, request, perform)


def review(call: Call, request: wire.ReviewRequest) -> bytes:
    asked = request.command
    wire.check_identifier(asked.idempotency_key)
    wire.check_identifier(asked.evidence_ref, 2048)
    require(asked.expected_revision >= 1)

    def perform() -> bytes:
        writer = call.writer()
        old = call.store.writable(asked.record_id, asked.expected_revision)
        record = writer.review(old, asked.disposition, asked.evidence_ref)
        verdict = Raw(writer.review_json(asked.disposition, asked.evidence_ref))
        return receipt(1, asked.idempotency_key, record_id=record.id, revision=record.revision, review=verdict)

    return call.once(call.state.receipts, asked.idempotency_key, asked, perform)


def apply(writer: Writer, operation: wire.Create | wire.Derive | wire.Update | wire.Delete) -> Record:
    if isinstance(operation, wire.Delete):
        return writer.delete(writer.store.writable(operation.record_id, operation.expected_revision))
    check_payload(operation.record)
    payload, valid_until = msgspec.json.encode(operation.record), operation.record.valid_until_millis
    if isinstance(operation, wire.Update):
        old = writer.store.writable(operation.record_id, operation.expected_revision)
        return writer.update(old, payload, valid_until)
    if isinstance(operation, wire.Derive):
        check_derivation(operation.derivation)
        return writer.create(payload, valid_until, operation.derivation)
    return writer.create(payload, valid_until)


def check_payload(payload: wire.Payload) -> None:
    require(max(abs(payload.event_time_millis), abs(payload.valid_until_millis or 0)) <= CALENDAR_MILLIS)
    require(all(abs(number) <= FLOAT32_MAX for number in payload.content.embedding or ()))


def check_derivation(derivation: wire.Derivation) -> None:
    sources = derivation.sources
    require(1 <= len(sources) <= 16 and len({source.record_id for source in sources}) == len(sources))
    require(all(source.revision >= 1 for source in sources))
    wire.check_identifier(derivation.method)
    wire.check_identifier(derivation.method_revision)
    wire.check_identifier(derivation.evidence_ref, 2048)
