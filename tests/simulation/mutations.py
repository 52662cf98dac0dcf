# ruff: noqa: E501
"""python -m tests.simulation.mutations [WORD ...] breaks each rule in a copy of the code, and names what catches it."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
SEEDS = 120
TESTS = [
    f"tests/engine/test_{name}.py"
    for name in (
        "second_reads",
        "protocol",
        "guest",
        "pacing",
        "busy",
        "pacing",
        "scan",
        "hidden_restores",
        "following",
        "clock",
    )
]
TESTS += ["tests/commands/test_kills.py", "tests/commands/test_reconcile.py", "tests/losses"]
TESTS += ["tests/sinks", "tests/effects"]
PLAN, SINK = "delivery/plan.py", "delivery/sinks/target.py"
FEED, SETTLE, SOURCE = (f"sources/qilbeedb/{name}.py" for name in ("feed", "settle", "source"))

# The rule, then the file, the text and its replacement that break it.
MUTATIONS = {
    "the witness covers what was read": (FEED, "Position(applied, pages[-1].horizon or applied)", "Position(applied, applied)"),
    "a diagnose follows each page's reads": (FEED, "await self._diagnose([call for page in pages for call in page.calls])", "self._horizon.tip"),
    "a diagnose presents the last tip": ("sources/qilbeedb/horizon.py", 'if seen.witness_status != "compatible":', "if False:"),
    "a page is checked whole": ("sources/qilbeedb/client.py", "checks.check_page(answer.page, after, through, limit)", "pass"),
    "a reopened connection discards": ("sources/qilbeedb/horizon.py", "if response.reopened_at > asked_at:", "if False:"),
    "a late diagnose discards": ("sources/qilbeedb/horizon.py", "if waited > LATE", "if False and waited > LATE"),
    "a proxy's 503 discards": ("sources/qilbeedb/horizon.py", "if api.unavailable_at > asked_at:", "if False:"),
    "a scan leaves the lock free": ("sources/qilbeedb/budget.py", "response.answered_at + response.seconds - self.round_trip", "0"),
    "a peer that closes connections makes progress": ("sources/qilbeedb/horizon.py", "if was_strict and gap", "if gap"),
    "only an explained read is settled": (SETTLE, "explained = record is not None and record.revision == change.revision", "explained = True"),
    "a second read waits for the horizon": ("store/records.py", "[self.stream_id, position - SIGN, limit]", "[self.stream_id, SIGN - 1, limit]"),
    "a second read that differs is a new read": (SETTLE, "if agrees and note == asked_for:", "if True:"),
    "a lower revision halts": (SETTLE, "return record.revision < last or rewritten", "return rewritten"),
    "a rewritten revision halts": (SETTLE, "return record.revision < last or rewritten", "return record.revision < last"),
    "a record alive after a null halts": (SETTLE, "return record.revision <= last and not (own or inherited)", "return False"),
    "expiry can explain a null": (SETTLE, " and not (own or inherited)", ""),
    "only stored cursors decide a halt": ("sources/qilbeedb/horizon.py", 'halt_as=Reason.PROTOCOL_VIOLATION,', 'halt_as=Reason.HISTORY_INCOMPATIBLE, patience=1,'),
    "a read older than its event discards": (SETTLE, "if record and record.revision < change.revision:", "if False:"),
    "a settled row never goes back": (SETTLE, "elif known and not note and self._revisions.get(key, -1) >= change.revision:", "elif False:"),
    "an earlier read never overwrites a later one": ("sources/qilbeedb/plan.py", "all(call.answer for call in stale)", "True"),
    "an unknown kind is read and taken": (SETTLE, "change.record_id, change.kind in KNOWN", "change.record_id, True"),
    "the checkpoint never passes applied": (SOURCE, "applied := Position.of(point.witness).applied", "applied := Position.of(point.witness).horizon"),
    "the key is a digest of the whole command": ("sources/qilbeedb/client.py", "msgspec.json.encode(command)).hexdigest()", "msgspec.json.encode(cursor)).hexdigest()"),
    "an expired row leaves the view": ("store/schema.py", "r.expires_at_millis IS NULL OR", "1 = 1 OR"),
    "an expired row is read, then removed": (FEED, "dict.fromkeys(due.expired) | from_notes(due.notes)", "from_notes(due.notes)"),
    "a derived row needs its sources": ("store/derived.py", "if not all(intact):", "if False:"),
    "the derived rule is transitive": ("store/derived.py", "if broken or retimed:", "if False:"),
    "a derived row inherits expiry": ("store/derived.py", "elif expiry != stored:", "elif False:"),
    "one batch read is in flight": ("sources/qilbeedb/api.py", '"batch", read_concurrency or 1)', '"batch", 8)'),
    "a busy server gets one read at a time": ("sources/qilbeedb/pacer.py", "elif response.status in BUSY:", "elif False:"),
    "commits keep their distance": ("engine/stream.py", "self.pace.trying()", "pass"),
    "verified_at waits for the tip to be applied": ("sources/freshness.py", " and self._tips[0][0] <= position", ""),
    "idle polls are shared out": ("sources/qilbeedb/budget.py", "if turn > now:", "if False:"),
    "a scan compares content": ("engine/merge.py", "same_content(text, wanted.json)", "f'\"revision\":{wanted.revision},' in text"),
    "the feed is replayed from the scan's first tip": (SOURCE, "Position(position.applied, horizon.tip)", "Position(horizon.tip, horizon.tip)"),
    "a scan's horizon moves with each page": (SOURCE, "Position(position.applied, horizon.tip)", "position"),
    "a scan resumes": ("engine/load.py", "stored.resume if stored else None", "None"),
    "a scan's derived rule waits for its end": ("store/transaction.py", "if not self.progress.scan:\n            self.enforce_derived", "if True:\n            self.enforce_derived"),
    "a scan's derived rule runs": ("engine/load.py", "ids=ids))", "ids=[]))"),
    "a load's rows show only when it ends": ("store/schema.py", "s.loaded = 1 AND", "1 = 1 AND"),
    "a verify follows each scan": (SOURCE, "scan_needs_verify = True", "scan_needs_verify = False"),
    "verify waits for the writer": ("engine/jobs/verify.py", "        stream = self._stream\n", "        return True\n        stream = self._stream\n"),
    "reconcile keeps lost rows": ("engine/load.py", "transaction.keep(judged.kept)", "pass"),
    "a loss is told by its digest, not its revision": ("sources/qilbeedb/causes.py", "    return not same", "    return not own"),
    "a loss is no conflict": ("sources/qilbeedb/causes.py", "if last and not before_fork(last, ours.revision", "if last and before_fork(last, ours.revision"),
    "put-back overwrites no later write": ("sources/qilbeedb/put_back.py", "        if self._has_changed(task, target):", "        if False:"),
    "put-back's keys are the same each time": ("sources/qilbeedb/commands.py", 'f"put-back:{named}"', 'f"put-back:{named}:{id(stored)}"'),
    "reconcile stores its command first": ("engine/jobs/reconcile.py", "await stream.write(partial(Transaction.update_scan, command=command))", "pass"),
    "reconcile forgets unsettled reads": ("engine/jobs/reconcile.py", 'transaction.records.clear("witness_unsettled")', "pass"),
    "reconcile sends everything after our own loss": (PLAN, 'repair if repair and repair.detail["full"] else None', "None"),
    "a sequence comes from the source's clock": (PLAN, "self._source_millis * 1000", "self._now_millis * 1000"),
    "a changed message takes a higher sequence": (PLAN, "sent == Sent(previous, replace(end, sequence=sent.end.sequence), count)", "count"),
    "a full notice waits for every record": (PLAN, "if self._add_records(position, log.END):", "if self._add_records(position, log.END) or True:"),
    "a receiver that is out of step gets a full epoch": ("delivery/turn.py", 'full_due="out_of_step", retry=retry', "point=replace(state.point, sequence=error.sequence)"),
    "an idle sink is compared": ("delivery/turn.py", "self._state.point.sequence not in (None, position)", "False"),
    "a sink's write follows what it holds": (SINK, "if not accepts(held, message):", "if False:"),
    "a full epoch's first write is fenced": ("delivery/target.py", "stored < message.sequence and ", ""),
    "a sink is swept": (SINK, 'if message.notice.get("full"):', "if False:"),
    "a refill takes verified_at away": (SINK, "report_to(sink, SinkStatus(stream, held, REFILLING))", "pass"),
    "a sink that is behind is not verified": ("delivery/comparison.py", "if reached >= needed:", "if True:"),
    "a change of inherited expiry takes a position": ("store/transaction.py", "if key <= self._last_committed", "if False"),
    "a removal with no row leaves a mark": ("store/transaction.py", "self.records.mark(removals,", "self.records.mark(batch.removals,"),
    "a writer without the handler writes nothing": ("store/streams.py", "if self.handler in (None, handler):", "if True:"),
    "a new handler gets the whole mirror": ("store/transaction.py", "if now.records or left_at else None", "if False else None"),
}  # fmt: skip


def catcher(rule):
    """What first fails when the rule is broken, or None."""
    name, old, new = MUTATIONS[rule]
    # A range of ports of its own, or a clash with another run would count as a catch.
    env = os.environ | {"PYTEST_XDIST_WORKER": f"gw{list(MUTATIONS).index(rule)}"}
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        path = copy / "consumer" / name
        path.write_text(path.read_text().replace(old, new, 1))
        simulation = ["tests.simulation", "--seeds", str(SEEDS), "--processes", "1", "--failures", "1"]
        tests = ["pytest", "-xq", "--timeout=40", "-k", "not postgres", *TESTS]
        for arguments, failure in ((simulation, r"^seed \d+: .{0,70}"), (tests, r"(?<=^FAILED )\S+")):
            done = subprocess.run([sys.executable, "-m", *arguments], cwd=copy, env=env, capture_output=True, text=True)
            if found := re.search(failure, done.stdout, re.MULTILINE):
                return found[0]
    return None


def main(words):
    rules = [rule for rule in MUTATIONS if not words or any(word in rule for word in words)]
    survivors = 0
    with ThreadPoolExecutor(4) as pool:
        for rule, caught in zip(rules, pool.map(catcher, rules), strict=True):
            print(f"{rule}: {caught or 'NOTHING CAUGHT IT'}", flush=True)
            survivors += not caught
    return bool(survivors)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
