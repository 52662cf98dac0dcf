"""The operator's commands, on a small mirror and on a large one."""

import time

from consumer.reader import Mirror
from tests.bench.rig import STREAM, Rig, report

RECORDS = 1_000_000


def quickest(rig, *arguments):
    return min(rig.command(*arguments).seconds for _ in range(3))


def rare_search(rig):
    key = rig.write(5, "creates", chinese=True)["first_record_id"]
    rig.once()
    with Mirror(rig.folder / "mirror.db") as mirror:
        return ["search", STREAM, mirror.get(STREAM, key).text[:3]]


def repair():
    with Rig(blank=True) as rig:
        rig.write(RECORDS - 4000, "creates")
        rig.call("backup")
        rig.write(5000)
        load = rig.once()
        seconds = load.until("loaded")
        report(f"First load of {RECORDS:,}", f"{RECORDS / seconds:,.0f}/s", load.cost())
        rig.call("restore")
        rig.write(5000)
        steps = {
            "reconcile's plan": [],
            "reconcile --apply": ["--allow-revived", "--apply", "--evidence", "bench"],
            "verify": None,
        }
        for what, options in steps.items():
            run = rig.command("verify", STREAM) if options is None else rig.command("reconcile", STREAM, *options)
            report(f"  {what}, where 1% differed", f"{seconds / run.seconds:.1f}x the load", run.cost())
        rig.check()
        rig.call("backup")
        rig.write(5000)
        rig.once()
        rig.call("restore")
        rig.write(5000)
        run = rig.command("reconcile", STREAM, "--allow-revived", "--apply", "--evidence", "again")
        report("  reconcile --apply, restored to after the load", f"{seconds / run.seconds:.1f}x the load", run.cost())
        rig.check()
        with Rig() as small:
            small.write(1000, "creates")
            small.once()
            for what, arguments in (("status", lambda _: ["status"]), ("a selective search", rare_search)):
                little, much = (quickest(each, *arguments(each)) for each in (small, rig))
                report(f"  {what}, against 1,000 records", f"{much / little:.2f}x", f"{much:.2f} s")
        report("  audit", f"{RECORDS / rig.command('audit', STREAM).seconds:,.0f}/s")


def cold_starts():
    with Rig() as rig:
        rig.write(1000, "creates")
        rig.once()
        for words in ("--help", "status", "doctor", "diagnose *", "verify *", "history *", "search * tea", "outbox"):
            seconds = quickest(rig, *words.replace("*", STREAM).split())
            report(f"consumer {words.replace('*', 'STREAM')}, from a cold start", f"{seconds:.2f} s")


def reader():
    with Rig() as rig:
        rig.write(100_000, "creates")
        rig.once()
        with Mirror(rig.folder / "mirror.db") as mirror:
            started = time.perf_counter()
            ids = [record.record_id for record in mirror.records(STREAM)]
            report("Reader: iterating", f"{len(ids) / (time.perf_counter() - started):,.0f}/s")
            started = time.perf_counter()
            assert all(mirror.get(STREAM, key) for key in ids[::10])
            report("Reader: get", f"{len(ids) / 10 / (time.perf_counter() - started):,.0f}/s")
            started = time.perf_counter()
            assert mirror.search(STREAM, "the")
            report("Reader: a word that most of 100,000 records hold", f"{time.perf_counter() - started:.2f} s")
