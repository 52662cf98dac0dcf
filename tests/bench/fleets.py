"""PostgreSQL, and many streams in one process."""

import contextlib
import time
import urllib.request

from tests.bench.following import catch_up
from tests.bench.rig import Rig, report, share_of_a_core, usage
from tests.support import eventually
from tests.support.destinations import Cluster, PostgresSchema


@contextlib.contextmanager
def postgres():
    with contextlib.closing(Cluster()) as cluster, contextlib.closing(PostgresSchema(cluster)) as schema:
        yield schema, f'url = "{schema.url}"\nschema = "{schema.schema}"'


def into_postgres():
    sqlite, _, _ = catch_up(100_000)
    with postgres() as (_, destination):
        rate, run, _ = catch_up(100_000, destination=destination)
    report("Catching up on 100,000 into PostgreSQL", f"{rate:,.0f}/s", run.cost())
    report("  against SQLite", f"{rate / sqlite:.0%}", f"{sqlite:,.0f}/s; target 40%")


def many_streams():
    for count in (50, 500):
        with postgres() as (schema, destination), Rig("--streams", str(count), destination=destination) as rig:
            started, daemon = time.monotonic(), rig.daemon()
            following = "SELECT count(*) FROM stream_status WHERE state = 'following'"
            eventually(lambda: schema.rows(following) == [(count,)], 120, 0.1)  # noqa: B023
            ready = time.monotonic() - started
            time.sleep(3)
            share = share_of_a_core(daemon.pid, lambda: time.sleep(15))
            [(connections,)] = schema.rows(
                "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'witness%'"
            )
            pages = ", ".join(f"{path} {fetch_seconds(rig, path) * 1000:.0f} ms" for path in ("/metrics", "/"))
            note = f"{usage(daemon.pid)[1]:.0f} MB, {connections} connections; following in {ready:.1f} s"
            report(f"{count} idle streams on PostgreSQL", f"{share:.1%} of a core", note)
            report("  consumer status", f"{rig.command('status').seconds:.2f} s", pages)


def fetch_seconds(rig, path):
    started = time.monotonic()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{rig.port}{path}"
    ) as page:
        page.read()
    return time.monotonic() - started


def fairness():
    with Rig("--streams", "2") as rig:
        rig.write(1_000_000)
        rig.daemon()
        mirror, delays = rig.mirror(), []
        for _ in range(5):
            time.sleep(3)  # long enough to be idle again
            delays.append(rig.seconds_to_show(mirror, "-2"))
    report("A write beside a backlog of 1,000,000, slowest of 5", f"{max(delays):.2f} s", "target 2 s")
