"""The Python API: following, the Redis reader, and the worker inside an application."""

import asyncio
import contextlib
import gc
import statistics
import tempfile
import threading
import time
import timeit
import tracemalloc
from pathlib import Path

import redis

from consumer import Cache, Mirror, Worker
from consumer.sandbox import Qilbee
from consumer.sources.qilbeedb.wire import parse
from tests.bench.rig import STREAM, Rig, report
from tests.bench.searching import add_stream
from tests.sinks.support import Redis
from tests.support.destinations import Cluster, PostgresSchema, SqliteFile

IDLE_SECONDS = 10


def rate(events, each=lambda event: None):
    started = time.perf_counter()
    count = sum(each(event) is not False for event in events)
    return f"{count / (time.perf_counter() - started):,.0f} events/s"


def share_of_a_core(wait):
    started = time.process_time()
    wait()
    return f"{(time.process_time() - started) / IDLE_SECONDS:.2%}"


def follow():
    source = Qilbee(seed=1).partition()
    source.write(50_000, "creates", words=50)
    records = [parse(text) for text in source.visible().values()]
    gc.freeze()  # Otherwise each collection would walk the stand-in's records, which an application does not have.
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Cluster(fsync=False)) as cluster:
        for destination in (SqliteFile(Path(folder)), PostgresSchema(cluster)):
            add_stream(destination, "large", records)
            for number in range(500):
                add_stream(destination, f"support.shop.clerk-{number:03}", records[:100])
            with Mirror(destination.url, schema=destination.settings.get("schema")) as mirror:
                follow_in(destination.kind, mirror)


def follow_in(kind, mirror):
    async def drain(*arguments):
        return [event async for event in mirror.afollow(*arguments)]

    report(f"{kind}: follow, one stream of 50,000", rate(mirror.follow("large", timeout=0)))
    report(f"{kind}: follow, 500 streams of 100", rate(mirror.follow("support.*", timeout=0)))
    few = mirror.follow("support.shop.clerk-0[01]?", timeout=0)
    report(f"{kind}: follow, 20 streams, reading every token", rate(few, lambda event: event.token))
    tracemalloc.start()
    for last in mirror.follow("*", timeout=0):  # noqa: B007
        pass
    report(f"{kind}: follow, peak memory over 100,000 events", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
    tracemalloc.stop()
    idle = "support.*", last.token, IDLE_SECONDS
    report(f"{kind}: follow, idle with 500 streams", share_of_a_core(lambda: list(mirror.follow(*idle))), "of a core")
    report(f"{kind}: afollow, likewise", share_of_a_core(lambda: asyncio.run(drain(*idle))), "of a core")


def cache():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Redis(folder)) as server:
        with Rig(settings=f'\n[sinks.cache]\nurl = "{server.url}"\n') as rig:
            rig.write(1000, "creates")
            rig.once()
            ids = [key for (key,) in rig.rows("SELECT record_id FROM memories")]
        status, bare = f"memory:{STREAM}", redis.Redis.from_url(server.url)
        with Cache(server.url) as cached:
            calls = {
                "Cache.get": (lambda: cached.get(STREAM, ids[0]), lambda: bare.mget(status, f"{status}:{ids[0]}")),
                "Cache.get, of an absent record": (lambda: cached.get(STREAM, "x"), lambda: bare.mget(status, "x")),
                "Cache.get_many of 100": (
                    lambda: cached.get_many(STREAM, ids[:100]),
                    lambda: bare.mget(status, *(f"{status}:{it}" for it in ids[:100])),
                ),
            }
            for what, pair in calls.items():
                rounds = [[timeit.timeit(call, number=50) / 50 for call in pair] for _ in range(40)]
                ours, theirs = map(statistics.median, zip(*rounds, strict=True))
                report(what, f"{ours / theirs:.2f}x", f"a bare MGET of the status and the keys, {theirs * 1e6:.0f} µs")


def embedded():
    with Rig() as rig:
        rig.write(50_000)
        command = rig.once().seconds
        rig.write(50_000)
        started = time.monotonic()
        with Worker(rig.config) as worker, Mirror(rig.folder / "mirror.db") as mirror:
            worker.wait_until_caught_up()
            report(
                "Worker, catching up on 50,000 events", f"{(time.monotonic() - started) / command:.2f}x", "run --once"
            )
            rig.check()
            *_, last = mirror.follow(STREAM, timeout=0)
            lags, waits = [], []

            def watch():
                for event in mirror.follow(STREAM, last.token):
                    lags.append(time.time() * 1000 - event.applied_at_millis)

            threading.Thread(target=watch, daemon=True).start()
            for number in range(60):
                time.sleep(0.1 + number % 7 * 0.03)
                rig.write(1, "creates")
                started = time.monotonic()
                worker.wait_until_caught_up(STREAM)
                waits.append((time.monotonic() - started) * 1000)
        for what, times in {"From a write to wait_until_caught_up": waits, "From applied to follow": lags}.items():
            report(what, f"{statistics.median(times):.0f} ms", f"the median; at worst {max(times):.0f} ms")
