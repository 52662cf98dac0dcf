"""Implements QilbeeDB's routes. The table that maps each path to its handler is near the end."""

import re
from bisect import bisect_right
from collections.abc import Callable
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import msgspec
from msgspec import Raw

from ..service import Request
from . import wire
from .state import (
    CHECKPOINT,
    READ,
    REVIEW,
    WRITE,
    Address,
    Call,
    Checkpoint,
    ConsumerAddress,
    State,
    digest_of,
    receipt,
)
from .store import Journal, Record, Writer
from .wire import refusal, require, too_large, wrong_shape

# The change feed.


INACTIVE = {"active": False, "complete": True, "baseline": None, "high_watermark": None}


def changes(call: Call, request: wire.ChangesRequest) -> bytes:
    journal = checked_journal(call, request.query)
    if journal is None:
        return call.answer(2, page=INACTIVE | {"changes": [], "next_cursor": None})
    start, end, page = page_bounds(journal, request.query)
    page["changes"] = Raw(b"[%b]" % b",".join(journal.entries(start, end)))
    page["next_cursor"] = Raw(journal.cursor(end))
    return call.answer(2, page=page)


def audit(call: Call, request: wire.ChangesRequest) -> bytes:
    journal = checked_journal(call, request.query)
    if journal is None:
        nothing = {"links_checked": 0, "checked_after": None, "checked_through": None}
        return call.answer(2, audit=INACTIVE | nothing)
    start, end, report = page_bounds(journal, request.query)
    report["links_checked"] = end - start
    report["checked_after"] = Raw(journal.cursor(start))
    report["checked_through"] = Raw(journal.cursor(end))
    return call.answer(2, audit=report)


def activate(call: Call, _: wire.Scoped) -> bytes:
    return call.answer(2, baseline=Raw(call.store.activate().baseline_cursor))


def checked_journal(call: Call, query: wire.ChangesQuery) -> Journal | None:
    """Returns the partition's journal, if it has one. Refuses a bad limit, or a cursor from another history."""
    journal = call.store.journal
    cursors = [cursor for cursor in (query.after, query.through) if cursor]
    require(1 <= query.limit <= 256)
    for cursor in cursors:
        cursor.check()
    require(all(journal and journal.holds(cursor) for cursor in cursors), "journal_history_conflict")
    return journal


def page_bounds(journal: Journal, query: wire.ChangesQuery) -> tuple[int, int, dict[str, Any]]:
    """Returns where a page starts (exclusive) and ends, and the members that a page and an audit share."""
    start = query.after.sequence if query.after else journal.baseline
    fence = query.through.sequence if query.through else journal.tip
    require(start <= fence)
    end = min(start + query.limit, fence)
    shared = {
        "active": True,
        "complete": end == fence,
        "baseline": Raw(journal.baseline_cursor),
        "high_watermark": Raw(journal.cursor(fence)),
    }
    return start, end, shared


# Storing, moving and diagnosing a consumer's checkpoint.


def diagnose(call: Call, request: wire.DiagnoseRequest) -> bytes:
    checkpoint = call.state.progress.checkpoints.get(consumer_of(call, request.consumer_id))
    journal, witness = call.store.journal, request.witness
    if witness:
        witness.check()
    pending = relative = None
    if journal and checkpoint and journal.holds(checkpoint.cursor):
        pending = journal.tip - checkpoint.cursor.sequence
        if witness and journal.holds(witness):
            lead = checkpoint.cursor.sequence - witness.sequence
            relative = "before" if lead < 0 else "after" if lead > 0 else "equal"
    diagnostics = {
        "consumer_id": request.consumer_id,
        "active": journal is not None,
        "baseline": Raw(journal.baseline_cursor) if journal else None,
        "high_watermark": Raw(journal.cursor(journal.tip)) if journal else None,
        "checkpoint": checkpoint,
        "checkpoint_status": status_of(call, checkpoint.cursor) if checkpoint else "missing",
        "pending_positions": pending,
        "witness_status": status_of(call, witness) if witness else "not_provided",
        "checkpoint_relative_to_witness": relative,
    }
    return call.answer(2, diagnostics=diagnostics)


def read_checkpoint(call: Call, request: wire.CheckpointRequest) -> bytes:
    checkpoint = call.state.progress.checkpoints.get(consumer_of(call, request.consumer_id))
    if checkpoint is None:
        raise refusal("checkpoint_not_found")
    require(in_history(call, checkpoint.cursor), "storage_inconsistency")
    return call.answer(2, checkpoint=checkpoint)


def commit_checkpoint(call: Call, request: wire.CommitRequest) -> bytes:
    command, progress = request.command, call.state.progress
    consumer = consumer_of(call, command.consumer_id)
    wire.check_identifier(command.idempotency_key)
    require((command.expected_revision == 0) == (command.expected_checkpoint_digest is None))

    def perform() -> bytes:
        stored = progress.checkpoints.get(consumer)
        require(stored is None or in_history(call, stored.cursor), "storage_inconsistency")
        check_expectation(stored, command)
        command.cursor.check()
        require(in_history(call, command.cursor), "journal_history_conflict")
        require(stored is None or stored.cursor.sequence <= command.cursor.sequence, "checkpoint_regression")
        return receipt(2, command.idempotency_key, checkpoint=move_checkpoint(call, consumer, command))

    return call.perform_once(progress.receipts, command.idempotency_key, command, perform)


def recover_checkpoint(call: Call, request: wire.RecoverRequest) -> bytes:
    command, progress = request.command, call.state.progress
    consumer = consumer_of(call, command.consumer_id)
    wire.check_identifier(command.idempotency_key)
    wire.check_identifier(command.evidence_ref, 2048)
    require(command.expected_revision >= 1 and wire.DIGEST.fullmatch(command.expected_checkpoint_digest))
    command.cursor.check()

    def perform() -> bytes:
        previous = progress.checkpoints.get(consumer)
        check_expectation(previous, command)
        require(call.store.journal, "storage_inconsistency")
        require(in_history(call, command.cursor), "journal_history_conflict")
        moved = move_checkpoint(call, consumer, command)
        answer = receipt(
            2, command.idempotency_key, evidence_ref=command.evidence_ref, previous=previous, checkpoint=moved
        )
        progress.recoveries[consumer, moved.revision] = answer
        return answer

    return call.perform_once(progress.receipts, command.idempotency_key, command, perform)


def read_recovery(call: Call, request: wire.RecoveryRequest) -> bytes:
    consumer = consumer_of(call, request.consumer_id)
    require(request.revision >= 1)
    recoveries = call.state.progress.recoveries
    require((consumer, request.revision) in recoveries, "recovery_not_found")
    return recoveries[consumer, request.revision]


def consumer_of(call: Call, consumer_id: str) -> ConsumerAddress:
    wire.check_identifier(consumer_id, 128)
    return call.address, call.credential.subject, consumer_id


def in_history(call: Call, cursor: wire.Cursor) -> bool:
    return call.store.journal is not None and call.store.journal.holds(cursor)


def status_of(call: Call, cursor: wire.Cursor) -> str:
    return "compatible" if in_history(call, cursor) else "history_incompatible"


def check_expectation(stored: Checkpoint | None, command: wire.Commit | wire.Recover) -> None:
    """Refuses a command that expects another checkpoint than the stored one."""
    current = (stored.revision, stored.checkpoint_digest) if stored else (0, None)
    require(current == (command.expected_revision, command.expected_checkpoint_digest), "revision_conflict")


def move_checkpoint(call: Call, consumer: ConsumerAddress, command: wire.Commit | wire.Recover) -> Checkpoint:
    author = Raw(call.credential.author)
    fields = (2, command.consumer_id, command.expected_revision + 1, command.cursor, author, call.now)
    checkpoint = call.state.progress.checkpoints[consumer] = Checkpoint(*fields, digest_of(fields))
    return checkpoint


# Reading records and listing workspaces.


class RecordPayload(msgspec.Struct):
    payload: wire.Payload


class RecordReview(msgspec.Struct):
    review: Raw = Raw(b"null")


def query_records(call: Call, request: wire.QueryRequest) -> bytes:
    wanted = request.filter
    require(1 <= wanted.limit <= 1000 and 1 <= wanted.scan_limit <= 10_000)
    filtered = (wanted.tag, wanted.episode_type, wanted.text_contains) != (None, None, None)
    ids, records, eligibility = call.store.sorted_ids(), call.store.records, call.eligibility()
    start = bisect_right(ids, wanted.after or "")
    found: list[bytes] = []
    scanned, next_after = 0, None
    for index in range(start, len(ids)):
        record = records[ids[index]]
        scanned += 1
        if eligibility.allows(record) and (not filtered or matches(record, wanted)):
            found.append(record.json)
        if len(found) == wanted.limit or scanned == wanted.scan_limit:
            next_after = record.id
            break
    page = {
        "next_after": next_after,
        "scanned_records": scanned,
        "dependency_work": Raw(eligibility.work),
        "records": Raw(b"[%b]" % b",".join(found)),
    }
    return call.answer(1, page=page)


def matches(record: Record, wanted: wire.Filter) -> bool:
    payload = msgspec.json.decode(record.json, type=RecordPayload).payload
    texts = (payload.content.primary, payload.content.secondary or "", payload.content.context or "")
    return (
        (wanted.tag is None or wanted.tag in payload.tags)
        and wanted.episode_type in (None, payload.episode_type)
        and any((wanted.text_contains or "").lower() in text.lower() for text in texts)
    )


def read_batch(call: Call, request: wire.BatchRequest) -> bytes:
    ids = request.record_ids
    require(1 <= len(ids) <= 100 and len(set(ids)) == len(ids))
    records, eligibility = call.store.records, call.eligibility()
    entries, record_bytes = [], 0
    for record_id in ids:
        json = b"null"
        if record := records.get(record_id):
            record_bytes += len(record.json)
            if eligibility.allows(record):
                json = record.json
        entries.append(b'{"record_id":"%b","record":%b}' % (record_id.encode(), json))
    require(record_bytes <= call.limits.batch_bytes)
    result = {
        "evaluated_at_millis": call.now,
        "record_bytes": record_bytes,
        "dependency_work": Raw(eligibility.work),
        "entries": Raw(b"[%b]" % b",".join(entries)),
    }
    return call.answer(1, batch=result)


def review_state(call: Call, request: wire.ReviewStateRequest) -> bytes:
    """Returns the state of a record without its content. No other route shows a hidden record."""
    record = call.store.records.get(request.record_id)
    if record is None:
        raise refusal("review_not_found")
    state = {
        "record_id": record.id,
        "revision": record.revision,
        "review": msgspec.json.decode(record.json, type=RecordReview).review,
        "deleted": record.deleted,
        "expired": record.valid_until is not None and call.now >= record.valid_until,
    }
    return call.answer(1, state=state)


def read_record(call: Call, request: wire.RecordRequest) -> bytes:
    require(re.match(wire.UUID_PATTERN, request.record_id))
    record = call.store.records.get(request.record_id)
    if record is None or not call.eligibility().allows(record):
        raise refusal("record_not_found")
    return call.answer(1, record=Raw(record.json))


def list_workspaces(state: State, tenant: str, asked: wire.WorkspacesRequest) -> dict[str, Any]:
    after = asked.after_workspace_id
    require(1 <= asked.limit <= 100 and (after is None or wire.DIGEST.fullmatch(after)))
    named = {
        workspace_id(address): address
        for address, store in state.stores.items()
        if address.tenant == tenant and store.records  # a read or an activation makes no workspace
    }
    ids = sorted(name for name in named if name > (after or ""))
    workspaces = [
        {
            "workspace_id": name,
            "company_id": tenant,
            "scope": named[name].scope,
            "private_subject_id": named[name].owner,
        }
        for name in ids[: asked.limit]
    ]
    next_after = ids[asked.limit - 1] if len(ids) > asked.limit else None
    page = {"workspaces": workspaces, "next_after_workspace_id": next_after}
    return {"contract_version": 1, "company_id": tenant, "page": page}


def workspace_id(address: Address) -> str:
    return sha256(b"qdb:scope:v1:" + msgspec.json.encode(tuple(address))).hexdigest()


# Writing records.


CALENDAR_MILLIS = 8_210_000_000_000_000  # about 260,000 years each way; the real bound is not published
FLOAT32_MAX = 3.4028235e38
ACTIONS = {wire.Create: "created", wire.Derive: "derived", wire.Update: "updated", wire.Delete: "deleted"}


def write_record(call: Call, request: wire.CommandRequest) -> bytes:
    wire.check_identifier(request.idempotency_key)

    def perform() -> bytes:
        writer = call.writer()
        record = apply_operation(writer, request.operation)
        return receipt(
            1,
            request.idempotency_key,
            with_digest=False,
            record_id=record.id,
            revision=record.revision,
            action=ACTIONS[type(request.operation)],
            committed_at_millis=call.now,
            author=Raw(writer.author),
        )

    return call.perform_once(call.state.receipts, request.idempotency_key, request, perform)


def review_record(call: Call, request: wire.ReviewRequest) -> bytes:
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

    return call.perform_once(call.state.receipts, asked.idempotency_key, asked, perform)


def apply_operation(writer: Writer, operation: wire.Create | wire.Derive | wire.Update | wire.Delete) -> Record:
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


# The table of routes, and the parsing of requests.


MAX_BODY_BYTES = 65_536
V1, V2 = "/api/v1/memory", "/api/v2/memory"
HEALTH, OPENAPI, IDENTITY = "/health", "/openapi.json", "/api/v1/identity"
PROFILES, BATCH, RECORD = f"{V1}/ranking-profiles", f"{V1}/records/batch", f"{V1}/records/{{id}}"
WORKSPACES = "/api/v1/company/memory/workspaces"
CONSUME = (READ, CHECKPOINT)


class Route(NamedTuple):
    handler: Callable[[Call, Any], bytes]
    shape: type[wire.Scoped | wire.WithCommand]
    capabilities: tuple[str, ...]


SCOPED = {
    f"{V2}/changes": Route(changes, wire.ChangesRequest, (READ,)),
    f"{V2}/changes/activate": Route(activate, wire.Scoped, (READ, WRITE)),
    f"{V2}/changes/audit": Route(audit, wire.ChangesRequest, (READ,)),
    f"{V2}/consumers/diagnose": Route(diagnose, wire.DiagnoseRequest, CONSUME),
    f"{V2}/checkpoints": Route(commit_checkpoint, wire.CommitRequest, CONSUME),
    f"{V2}/checkpoints/recover": Route(recover_checkpoint, wire.RecoverRequest, CONSUME),
    f"{V2}/checkpoints/read": Route(read_checkpoint, wire.CheckpointRequest, CONSUME),
    f"{V2}/checkpoints/recoveries/read": Route(read_recovery, wire.RecoveryRequest, CONSUME),
    f"{V1}/query": Route(query_records, wire.QueryRequest, (READ,)),
    BATCH: Route(read_batch, wire.BatchRequest, (READ,)),
    RECORD: Route(read_record, wire.RecordRequest, (READ,)),
    f"{V1}/commands": Route(write_record, wire.CommandRequest, (WRITE,)),
    f"{V1}/reviews": Route(review_record, wire.ReviewRequest, (REVIEW,)),
    f"{V1}/reviews/state": Route(review_state, wire.ReviewStateRequest, (REVIEW,)),
}
METHODS = dict.fromkeys(SCOPED, "POST") | dict.fromkeys(
    (HEALTH, OPENAPI, IDENTITY, PROFILES, RECORD, WORKSPACES), "GET"
)


def parse(route: Route, request: Request) -> wire.Scoped | wire.WithCommand:
    try:
        return parse_url(request) if request.method == "GET" else parse_body(route, request)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise wrong_shape() from None


def parse_body(route: Route, request: Request) -> wire.Scoped | wire.WithCommand:
    if len(request.body) > MAX_BODY_BYTES:
        raise too_large()
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise wrong_shape()
    parsed: wire.Scoped | wire.WithCommand = msgspec.json.decode(request.body, type=route.shape)
    return parsed


def parse_url(request: Request) -> wire.RecordRequest:
    scope = parameters(request)
    version = msgspec.json.decode(scope.pop("contract_version", ""), type=int)
    return wire.RecordRequest(version, msgspec.convert(scope, wire.Scope), request.path.rpartition("/")[2])


def parse_workspaces(request: Request) -> wire.WorkspacesRequest:
    try:
        return msgspec.convert(parameters(request), wire.WorkspacesRequest, strict=False)
    except msgspec.ValidationError:
        raise wrong_shape() from None


def parameters(request: Request) -> dict[str, str]:
    pairs = parse_qsl(request.query, keep_blank_values=True)
    if len(dict(pairs)) != len(pairs):
        raise wrong_shape()
    return dict(pairs)


def capabilities_for(route: Route, parsed: object) -> tuple[str, ...]:
    """Returns the capabilities that a request needs. Deriving a record also needs the right to read."""
    derives = isinstance(parsed, wire.CommandRequest) and isinstance(parsed.operation, wire.Derive)
    return (*route.capabilities, READ) if derives else route.capabilities
