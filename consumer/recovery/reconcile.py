"""Makes a mirror equal to its source again, and moves the server's checkpoint to match.

Each step is stored before the next begins, so after a kill the same command finishes the job.
"""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from consumer.base.runtime import retry
from consumer.engine.commands import takeover, verify
from consumer.engine.load import Classified, apply_listing, end_scan
from consumer.engine.scan import Part
from consumer.engine.stream import Stream, find_halt
from consumer.engine.verify import ResumableFindings
from consumer.errors import FORGETFUL_HALTS, ConsumerError, Diverged, Halt
from consumer.losses import CAUSES
from consumer.model import Step, Witness
from consumer.reasons import Reason
from consumer.recovery.losses import LossFinder, keep_all_as_unknown
from consumer.recovery.put_back import PutBack
from consumer.sources.qilbeedb.source import Qilbee
from consumer.store import kept, streams
from consumer.store.records import forget_reminders
from consumer.store.streams import Scanning
from consumer.store.transaction import Transaction
from consumer.text import timestamp

STARTS_MAX = 3


class Revived(Halt):
    """A restore has made records visible that we saw deleted, rejected or expired, and a person must decide."""

    def __init__(self, count: int, obstacles: Counter[str] | None = None) -> None:
        records = "1 record that was" if count == 1 else f"{count:,} records that were"
        seen = f"The restore has revived {records} deleted, rejected or expired"
        reasons = ", ".join(f"{rows:,} {why}" for why, rows in (obstacles or {}).items())
        seen += f" and that put-back must leave alone ({reasons})" if reasons else ""
        super().__init__(Reason.HISTORY_INCOMPATIBLE, f"{seen}, so the stream was not reconciled.")


class Recovery(NamedTuple):
    """What the operator has asked for."""

    evidence: str
    allow_revived: bool = False
    put_back: PutBack | None = None  # with it, revived records are ended at the source before the mirror is repaired


async def plan(stream: Stream) -> dict[str, Any]:
    """Returns what a reconcile would change. It writes nothing."""
    backoff, findings = stream.backoff(), ResumableFindings()

    async def count_ends(losses: LossFinder) -> Counter[str]:
        await losses.prepare()
        rows = [row async for classified in losses.ends() for row in classified.kept if row.outcome == "kept"]
        return Counter([*(row.cause for row in rows), *("revived" for row in rows if row.action == "added")])

    async def count(part: Part) -> None:
        found, current = part.difference, findings.current
        theirs = {record.record_id: record for record in found.added + found.changed}
        ids = {kind: [r.record_id for r in getattr(found, kind)] for kind in ("added", "changed")}
        for kind, keys in (ids | {"removed": found.removed}).items():
            current.counts[kind] += len(keys)
            if shown := keys[: current.room(kind)]:
                ours = await stream.records(lambda mirror: mirror.texts(shown))
                for key in shown:
                    current.sample(kind, key, stream.source.parse(ours[key]) if key in ours else None, theirs.get(key))
        current.causes.update(row.cause for row in (await classify(stream, losses, part)).kept)
        current.compared += len(theirs) + len(found.same)
        current.gaps.update(dict.fromkeys(part.page.gaps))
        if part.ends_page:
            findings.save(part.page.resume)

    await retry(partial(cause_of, stream), backoff)
    losses = loss_finder(stream, installs_revived=True)
    ends = await retry(partial(count_ends, losses), backoff) if losses else Counter()
    await retry(partial(findings.scan, stream, count), backoff)
    causes, verified = findings.saved.causes + ends, stream.live.verified_millis
    more = {"revived": ends["revived"], "last_verified_at": timestamp(verified) if verified else None}
    return findings.saved.as_json() | {"causes": {cause: causes[cause] for cause in CAUSES}} | more


async def reconcile(stream: Stream, recovery: Recovery) -> dict[str, Any]:
    """Returns the history's entry for the reconcile. Repeated on a mirror that is right, it changes nothing."""
    backoff = stream.backoff()
    await stream.stored()
    stream.require_handler()
    drifted = await drifted_since(stream, recovery.evidence)
    async with takeover(stream):
        found = await retry(partial(cause_of, stream), backoff)
        last = await last_reconcile(stream)
        if not (found or stream.progress.halt or drifted) and last.get("evidence") == recovery.evidence:
            return last | {"already_done": True}
        for _ in range(STARTS_MAX):
            losses = loss_finder(stream, installs_revived=recovery.allow_revived)
            try:
                if losses:
                    await retry(partial(refuse_revived, losses, recovery), backoff)
                if not stream.progress.halt:
                    await stream.halt(found or Halt(Reason.RECONCILING, "An operator has begun a reconcile."))
                now_millis, verified_millis = await retry(stream.source_millis, backoff), stream.live.verified_millis
                await stream.write(partial(begin, recovery.evidence, found, now_millis, verified_millis))
                await retry(partial(repair, stream, losses, recovery), backoff)
                return await last_reconcile(stream) | {"already_done": False}
            except Diverged as refusal:
                refused = refusal.seen
                await stream.write(partial(Transaction.update_scan, resume=None, listed=False, command=None))
    raise ConsumerError(f"{refused} That happened {STARTS_MAX} times. Stop any restore or other worker, and try again.")


def loss_finder(stream: Stream, *, installs_revived: bool) -> LossFinder | None:
    """Returns None unless the source's feed can tell what was lost, and the mirror has a witness to compare with it."""
    scan = stream.progress.scan
    lost = scan.lost if scan and scan.lost.witness else stream.progress.point
    if isinstance(stream.source, Qilbee) and lost.witness:
        return LossFinder(stream, stream.source, lost, installs_revived)
    return None


async def classify(stream: Stream, losses: LossFinder | None, part: Part) -> Classified:
    """Returns the rows to keep from one part of the listing. A QilbeeDB mirror with no witness has nothing to lose."""
    if losses:
        return await losses.classify(part)
    return Classified([], {}) if isinstance(stream.source, Qilbee) else await keep_all_as_unknown(stream, part)


async def refuse_revived(losses: LossFinder, recovery: Recovery) -> None:
    """Raises, with nothing changed, if the reconcile would install a revived record that was not allowed."""
    await losses.prepare()
    if recovery.put_back:
        obstacles = await recovery.put_back.obstacles(losses.fork, losses.revived())
        if obstacles and not recovery.allow_revived:
            raise Revived(obstacles.total(), obstacles)
    elif not recovery.allow_revived and (count := sum([len(rows) async for rows in losses.revived()])):
        raise Revived(count)


async def drifted_since(stream: Stream, evidence: str) -> bool:
    """Returns whether a reconcile with this evidence has finished, and the mirror differs from the source anyway."""
    if stream.progress.halt or (await last_reconcile(stream)).get("evidence") != evidence:
        return False
    try:
        return any((await verify(stream)).counts.values())
    except Halt:
        return True


async def cause_of(stream: Stream) -> Halt | None:
    """Returns the halt that a diagnose finds now, if any. Raises if a reconcile cannot begin."""
    found = await find_halt(stream)
    for halt in (found, stream.progress.halt):
        if halt and halt.reason in (*stream.descriptor.halts_barring_reconcile, Reason.DROPPING):
            raise Halt(halt.reason, f"{stream.name} cannot be reconciled while it has this halt.", advice=halt.advice)
    await anext(stream.source.scan(None))  # This raises if the journal is not active.
    return found


async def last_reconcile(stream: Stream) -> dict[str, Any]:
    return await stream.destination.read(partial(streams.last_reconcile, stream_id=stream.id))


def begin(
    evidence: str, found: Halt | None, source_millis: int, verified_millis: int | None, transaction: Transaction
) -> None:
    """Stores that a reconcile is under way, unless one already is. From then on only a reconcile clears the halt."""
    now, forgetful = transaction.progress, bool(found and found.receivers_unknown)
    if now.halt is None:
        return
    transaction.skip_to(source_millis)
    kept.copy_links(transaction.sql, transaction.records.stream_id)
    if now.scan and now.scan.purpose == "reconcile":
        # The destination was restored from a backup that was taken during a reconcile.
        if forgetful and now.scan.command is None:
            transaction.update_scan(full=True)
        return
    full = forgetful or now.halt.reason in FORGETFUL_HALTS
    # A destination that was lost or restored has forgotten its epochs, but the source's clock has moved on.
    epoch = max(now.epoch + 1, source_millis if full else 0)
    scanning = Scanning("reconcile", epoch, evidence=evidence, cause=now.halt.reason, full=full, lost=now.point)
    scanning = replace(scanning, verified_millis=verified_millis)
    transaction.update(scan=scanning, halt=replace(now.halt, needs_reconcile=True))


async def repair(stream: Stream, losses: LossFinder | None, recovery: Recovery) -> None:
    await stream.reread()
    if stream.progress.scan is None:  # The last attempt reported an error, but its commit succeeded.
        return
    if stream.progress.scan.command is None:
        await replace_rows(stream, stream.progress.scan.epoch, losses, recovery)
    scanning, witness = stream.progress.scan, stream.progress.point.require_witness()
    if not await stream.source.holds(witness):
        raise Diverged("The server's history changed during the reconcile.")
    receipt, shown = await move_checkpoint(stream, scanning, witness)
    gaps = stream.source.gaps_between(scanning.lost.witness, witness) if scanning.lost.witness else []

    def finish(transaction: Transaction) -> None:
        transaction.apply(Step(gaps=gaps))
        forget_reminders(transaction.sql, stream.id)
        kept.trim_links(transaction.sql, stream.id)
        transaction.records.clear("witness_trail")
        transaction.update(receipt=receipt, epoch=scanning.epoch, halt=None)
        end_scan(stream, transaction)
        rows = [it for it in kept.tallies(transaction.sql, stream.id) if it.epoch == scanning.epoch and it.listed]
        detail = {
            "evidence": scanning.evidence,
            "reason": scanning.cause,
            "full": scanning.full,
            "receipt": shown,
            "causes": kept.by_cause(rows),
            "revived": sum(it.rows for it in rows if it.action == "added" and it.last_millis is not None),
            "last_verified_at": timestamp(scanning.verified_millis) if scanning.verified_millis else None,
        }
        transaction.announce("reconciled", **detail, **asdict(scanning.counts))

    await stream.write(finish)


async def replace_rows(stream: Stream, epoch: int, losses: LossFinder | None, recovery: Recovery) -> None:
    """Keeps the lost ends, ends the revived records if asked to, and only then installs the source's listing."""
    if losses:
        revived = await losses.keep_ends()
        if revived and recovery.put_back:
            await recovery.put_back.end_revived(epoch)
            revived = await losses.keep_ends()
        if revived and not recovery.allow_revived:  # The source has changed since the first check.
            raise Revived(revived)
    await apply_listing(stream, partial(classify, stream, losses))
    if losses:
        await losses.finish()


async def move_checkpoint(stream: Stream, scanning: Scanning, witness: Witness) -> tuple[str | None, object]:
    """Sends the recovery command. The command is stored first, so that a kill cannot lead to a second one."""
    if stream.checkpoint is None:
        return None, None
    if (command := scanning.command) is None:
        command = await stream.checkpoint.recovery_command(witness, scanning.evidence)
        await stream.write(partial(Transaction.update_scan, command=command))
    return await stream.checkpoint.recover(command)
