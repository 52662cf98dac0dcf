"""The routes that store, move and diagnose a consumer's checkpoint."""

from msgspec import Raw

from . import wire
from .errors import refusal, require
from .state import Call, Checkpoint, ConsumerAddress, digest_of, receipt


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


def read(call: Call, request: wire.CheckpointRequest) -> bytes:
    checkpoint = call.state.progress.checkpoints.get(consumer_of(call, request.consumer_id))
    if checkpoint is None:
        raise refusal("checkpoint_not_found")
    require(in_history(call, checkpoint.cursor), "storage_inconsistency")
    return call.answer(2, checkpoint=checkpoint)


def commit(call: Call, request: wire.CommitRequest) -> bytes:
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
        return receipt(2, command.idempotency_key, checkpoint=move(call, consumer, command))

    return call.once(progress.receipts, command.idempotency_key, command, perform)


def recover(call: Call, request: wire.RecoverRequest) -> bytes:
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
        moved = move(call, consumer, command)
        answer = receipt(
            2, command.idempotency_key, evidence_ref=command.evidence_ref, previous=previous, checkpoint=moved
        )
        progress.recoveries[consumer, moved.revision] = answer
        return answer

    return call.once(progress.receipts, command.idempotency_key, command, perform)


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
    current = (stored.revision, stored.checkpoint_digest) if stored else (0, None)
    require(current == (command.expected_revision, command.expected_checkpoint_digest), "revision_conflict")


def move(call: Call, consumer: ConsumerAddress, command: wire.Commit | wire.Recover) -> Checkpoint:
    author = Raw(call.credential.author)
    fields = (2, command.consumer_id, command.expected_revision + 1, command.cursor, author, call.now)
    checkpoint = call.state.progress.checkpoints[consumer] = Checkpoint(*fields, digest_of(fields))
    return checkpoint
