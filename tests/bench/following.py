"""Catching up, loading, and keeping up."""

import statistics
import time

from tests.bench.rig import Rig, report, share_of_a_core
from tests.support import eventually


def catch_up(count, mix="mixed", latency_ms=0, baseline=False, **options):
    with Rig(**options) as rig:
        rig.write(count, mix)
        rig.delay(latency_ms, read_slots=4)
        run = rig.once()
        if "destination" not in options:
            rig.check()
        return count / run.seconds, run, rig.baseline() if baseline else None


def loopback():
    rate, run, baseline = catch_up(100_000, baseline=True)
    report("Catching up on 100,000, loopback", f"{rate:,.0f}/s", run.cost())
    report("  against the baseline", f"{rate / baseline:.1f}x", f"baseline {baseline:,.0f}/s")


def round_trips():
    for concurrency, count, per_trip in ((1, 50_000, 100), (4, 100_000, 256)):
        rate, _, _ = catch_up(count, "creates", 20, settings=f"read_concurrency = {concurrency}\n")
        note = f"{rate / (per_trip / 0.02):.0%} of {per_trip} a round trip"
        report(f"Creates at 20 ms, read_concurrency = {concurrency}", f"{rate:,.0f}/s", note)


def loading():
    creates, _, _ = catch_up(100_000, "creates")
    with Rig(blank=True) as rig:
        rig.write(100_000, "creates")
        run = rig.once()
        rig.check()
    rate = 100_000 / run.until("loaded")
    report("First load of 100,000, until its rows show", f"{rate:,.0f}/s", run.cost())
    report("  against catching up on creates", f"{rate / creates:.2f}x", f"{creates:,.0f}/s")


def growth():
    runs = {}
    for size in (100_000, 1_000_000):
        with Rig() as rig:
            for what, count in (("backlog", size), ("mirror", 100_000)):
                rig.write(count)
                run = rig.once()
                runs[what, size] = count / run.seconds, run
            rig.check()
    for what, title in (("backlog", "Catching up on 1,000,000"), ("mirror", "100,000 more into that mirror")):
        (small_rate, small), (rate, run) = runs[what, 100_000], runs[what, 1_000_000]
        report(title, f"{rate:,.0f}/s", run.cost())
        note = f"of {small_rate:,.0f}/s; memory {run.megabytes / small.megabytes - 1:+.0%}"
        report(f"  against a {what} a tenth the size", f"{rate / small_rate:.0%}", note)


def keeping_up():
    with Rig() as rig:
        daemon, mirror, delays = rig.daemon(), rig.mirror(), []
        rig.call("settings", rate=500, mix="creates")
        time.sleep(3)
        share = share_of_a_core(daemon.pid, lambda: time.sleep(8))
        while len(delays) < 300:
            time.sleep(len(delays) % 7 * 0.007)  # so as not to fall in step with the worker's polls
            delays.append(rig.seconds_to_show(mirror))
    p99 = statistics.quantiles(delays, n=100)[98] * 1000
    report("Write to visible at 500 writes/s, p99", f"{p99:.0f} ms", f"{share:.0%} of a core")


def idle():
    with Rig() as rig:
        daemon, mirror = rig.daemon(), rig.mirror()
        eventually(lambda: mirror.execute("SELECT 1 FROM stream_status WHERE state = 'following'").fetchall())
        time.sleep(4)
        share = share_of_a_core(daemon.pid, lambda: time.sleep(20))
    report("One idle stream", f"{share:.2%} of a core")


def shapes():
    shaped = {
        "60 kB records": (3000, "creates", {"words": 9000}),
        "records with 1,536-number embeddings": (10_000, "creates", {"embedding": 1536}),
        "Chinese records": (50_000, "creates", {"chinese": True}),
        "updates of one record": (100_000, "hot", {}),
        "records derived from one source": (10_000, "derived", {}),
        "events that leave one key in ten": (100_000, "deleted", {}),
    }
    for what, (count, mix, shape) in shaped.items():
        with Rig() as rig, Rig(blank=True) as blank:
            first = rig.write(count, mix, **shape)["first_record_id"]
            blank.write(count, mix, **shape)
            run, load = rig.once(), blank.once()
            rig.check()
            loaded = f"load {load.until('loaded'):.1f} s, {load.megabytes:.0f} MB"
            report(f"{count:,} {what}", f"{count / run.seconds:,.0f}/s", f"{run.megabytes:.0f} MB; {loaded}")
            if mix == "derived":
                rig.call("delete", record_id=first)
                report("  removing them when it is deleted", f"{rig.once().seconds:.2f} s")
                rig.check()


def expiry():
    with Rig() as rig:
        until = time.time() + 15
        rig.write(100_000, "creates", valid_until_millis=int(until * 1000))
        rig.once()
        time.sleep(max(0, until - time.time()))
        run = rig.once()
        assert rig.mirror().execute("SELECT count(*) FROM witness_records").fetchall() == [(0,)]
    report("100,000 records expiring at once", f"{100_000 / run.seconds:,.0f}/s", run.cost())
