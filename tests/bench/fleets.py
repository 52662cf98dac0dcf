"""PostgreSQL, and many streams in one process."""

import contextlib
import time
import urllib.request

from tests.bench.following import catch_up
from tests.bench.rig import COMMAND, Rig, report, share_of_a_core, usage
from tests.support import eventually, free_port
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
    report("  against SQLite", f"{rate / sqlite:.0%}", f"{sqlite:,.0f}/s")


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


def count_following(schema, former_owners=()):
    rows = schema.rows("SELECT owner FROM witness_streams WHERE state = 'following'")
    return sum(owner not in former_owners for (owner,) in rows)


def crowd():
    with postgres() as (schema, destination), Rig("--streams", "2000", destination=destination, blank=True) as rig:
        rig.once()
        daemon = rig.daemon()
        eventually(lambda: count_following(schema) == 2000, 120, 0.3)
        time.sleep(6)
        report("2,000 idle streams on PostgreSQL", f"{usage(daemon.pid)[1]:.0f} MB")
        daemon.terminate()
        daemon.wait()
        report("  still following after SIGTERM", str(count_following(schema)))


def failover():
    with postgres() as (schema, destination), Rig("--streams", "500", destination=destination) as rig:
        writer = rig.daemon()
        eventually(lambda: count_following(schema) == 500, 120, 0.2)
        rig.background("env", f"CONSUMER_OPS__LISTEN=127.0.0.1:{free_port()}", COMMAND, "run")
        time.sleep(4)
        owners, started = {owner for (owner,) in schema.rows("SELECT owner FROM witness_streams")}, time.monotonic()
        writer.kill()
        eventually(lambda: count_following(schema, owners) == 500, 60, 0.1)
        report("The last of 500 streams follows after a kill", f"{time.monotonic() - started:.1f} s")


def globs():
    seconds = {}
    for count in (1, 40):
        with Rig("--streams", str(count)) as rig:
            for number in range(count):
                rig.write(4000 // count, "creates", agent_id=f"clerk-{number + 1}" if number else "clerk")
            rig.once()
            name = "search-cache" + "*" * (count > 1)
            for verb, *more in (["diagnose"], ["verify"], ["audit"], ["reconcile", "--apply", "--evidence=bench"]):
                seconds.setdefault(verb, []).append(rig.command(verb, name, *more).seconds)
    for verb, (one, many) in seconds.items():
        report(
            f"{verb} over 40 streams, against one of their size",
            f"{many / one:.1f} times",
            f"{many:.2f} s",
        )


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
    report("A write beside a backlog of 1,000,000, slowest of 5", f"{max(delays):.2f} s")
