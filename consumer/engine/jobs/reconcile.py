"""Repairs a mirror, and moves the server's checkpoint to match. Each step is stored, so a kill loses none."""

from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from consumer.base.backoff import persist
from consumer.engine.jobs.diagnose import find_halt
from consumer.engine.jobs.findings import ResumableFindings
from consumer.engine.jobs.losses import Judge
from consumer.engine.jobs.verify import verify
from consumer.engine.load import apply_listing, end_scan
from consumer.engine.scan import Part
from consumer.engine.stream import Stream
from consumer.engine.takeover import takeover
from consumer.errors import FORGETFUL_HALTS, ConsumerError, Diverged, Halt
from consumer.losses import CAUSES
from consumer.model import Step, Witness
from consumer.reasons import Reason
from consumer.store import changes, history, kept, lineage, notes
from consumer.store.streams import Scanning
from consumer.store.transaction import Transaction

STARTS_MAX = 3


async def plan(stream: Stream) -> dict[str, Any]:
    """What a reconcile would change. It writes nothing."""
    backoff, findings, judge = stream.backoff(), ResumableFindings(), Judge(stream)

    async def count(part: Part) -> None:
        found, pending = part.difference, findings.pending
        theirs = {record.record_id: record for record in found.added + found.changed}
        ids = {kind: [r.record_id for r in getattr(found, kind)] for kind in ("added", "changed")}
        for kind, keys in (ids | {"removed": found.removed}).items():
            pending.counts[kind] += len(keys)
            if shown := keys[: findings.saved.room(kind)]:
                ours = await stream.look(lambda mirror: mirror.texts(shown))
                for key in shown:
                    pending.sample(kind, key, stream.source.parse(ours[key]) if key in ours else None, theirs.get(key))
        pending.causes.update(loss.cause for _, _, loss in (await judge.part(part)).kept)
        pending.compared += len(theirs) + len(found.same)
        pending.gaps.update(dict.fromkeys(part.page.gaps))
        if part.ends_page:
            findings.save(part.page.resume)

    await persist(partial(cause_of, stream), backoff)
    await persist(judge.prepare, backoff)
    await persist(partial(findings.scan, stream, count), backoff)
    causes = findings.saved.causes + await persist(partial(judge.hidden, apply=False), backoff)
    return findings.saved.as_json() | {"causes": {cause: causes[cause] for cause in CAUSES}}


async def reconcile(stream: Stream, evidence: str) -> dict[str, Any]:
    """Returns the history's entry for it. Repeated on a mirror that is right, it changes nothing."""
    backoff = stream.backoff()
    await stream.stored()
    stream.require_handler()
    drifted = await drifted_since(stream, evidence)
    async with takeover(stream):
        found = await persist(partial(cause_of, stream), backoff)
        last = await last_entry(stream)
        if not (found or stream.progress.halt or drifted) and last.get("evidence") == evidence:
            return last | {"already_done": True}
        if not stream.progress.halt:
            await stream.halt(found or Halt(Reason.RECONCILING, "An operator has begun a reconcile."))
        await stream.write(partial(begin, evidence, found, await persist(stream.source_millis, backoff)))
        for _ in range(STARTS_MAX):
            try:
                await persist(partial(repair, stream, Judge(stream)), backoff)
                return await last_entry(stream) | {"already_done": False}
            except Diverged as refusal:
                refused = refusal.message
                await stream.write(start_over)
    raise ConsumerError(f"{refused} That happened {STARTS_MAX} times. Stop any restore or other worker, and try again.")


async def drifted_since(stream: Stream, evidence: str) -> bool:
    """Whether a repair with this evidence has finished, and the mirror differs all the same."""
    if stream.progress.halt or not stream.verifier or (await last_entry(stream)).get("evidence") != evidence:
        return False
    try:
        return any((await verify(stream)).counts.values())
    except Halt:
        return True


async def cause_of(stream: Stream) -> Halt | None:
    """What a diagnose finds now. Raises if a reconcile cannot begin."""
    found = await find_halt(stream)
    for halt in (found, stream.progress.halt):
        if halt and halt.reason in (*stream.descriptor.halts_barring_reconcile, Reason.DROPPING):
            raise Halt(halt.reason, f"{stream.name} cannot be reconciled while it has this halt.")
    await anext(stream.source.scan(None))  # refuses an inactive journal
    return found


async def last_entry(stream: Stream) -> dict[str, Any]:
    entries = await stream.destination.read(partial(history.entries, stream_id=stream.id))
    return entries[-1].detail if entries else {}


def begin(evidence: str, found: Halt | None, source_millis: int, transaction: Transaction) -> None:
    now, forgetful = transaction.progress, bool(found and found.receivers_unknown)
    if now.halt is None:
        return
    changes.skip_to(source_millis, transaction)
    lineage.copy_links(transaction.sql, transaction.records.stream_id)
    if now.scan and now.scan.purpose == "reconcile":
        if forgetful and now.scan.command is None:  # the destination was restored to the middle of one
            transaction.update_scan(full=True)
        return
    full = forgetful or now.halt.reason in FORGETFUL_HALTS
    # A destination that was lost or restored has forgotten its epochs, but the source's clock has moved on.
    epoch = max(now.epoch + 1, source_millis if full else 0)
    scanning = Scanning("reconcile", epoch, evidence=evidence, cause=now.halt.reason, full=full, lost=now.point)
    transaction.update(scan=scanning, halt=replace(now.halt, needs_reconcile=True))


def start_over(transaction: Transaction) -> None:
    """After another restore, which may have lost rows that this reconcile has put."""
    lineage.copy_links(transaction.sql, transaction.records.stream_id)
    transaction.update_scan(resume=None, listed=False, command=None)


async def repair(stream: Stream, judge: Judge) -> None:
    await stream.reread()
    if stream.progress.scan is None:  # its last commit landed after all
        return
    if stream.progress.scan.command is None:
        if (fork := await judge.prepare()) != stream.progress.scan.fork:
            await stream.write(partial(Transaction.update_scan, fork=fork))
        await apply_listing(stream, judge.part)
        await judge.read_through(stream.progress.point.require_witness())
        await judge.hidden(apply=True)
        await judge.erase_deleted()
    scanning, witness = stream.progress.scan, stream.progress.point.require_witness()
    if not await stream.source.holds(witness):
        raise Diverged("The server's history changed during the reconcile.")
    receipt, shown = await move_checkpoint(stream, scanning, witness)
    gaps = stream.source.gaps_between(scanning.lost.witness, witness) if scanning.lost.witness else []

    def finish(transaction: Transaction) -> None:
        transaction.apply(Step(gaps=gaps))
        notes.forget_reminders(transaction.sql, stream.id)
        lineage.trim(transaction.sql, stream.id)
        transaction.records.clear("witness_trail")
        transaction.update(receipt=receipt, epoch=scanning.epoch, halt=None)
        end_scan(stream, transaction)
        detail = {
            "evidence": scanning.evidence,
            "reason": scanning.cause,
            "full": scanning.full,
            "receipt": shown,
            "causes": kept.summary(transaction.sql, stream.id, scanning.epoch).causes,
        }
        transaction.announce("reconciled", **detail, **asdict(scanning.counts))

    await stream.write(finish)


async def move_checkpoint(stream: Stream, scanning: Scanning, witness: Witness) -> tuple[str | None, object]:
    """Stores the command before sending it, so that a kill cannot lead to a second one."""
    if stream.checkpoint is None:
        return None, None
    if (command := scanning.command) is None:
        command = await stream.checkpoint.recovery_command(witness, scanning.evidence)
        await stream.write(partial(Transaction.update_scan, command=command))
    return await stream.checkpoint.recover(command)
