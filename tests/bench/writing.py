"""The bytes that the worker sends to the disk, as Linux counts them, and a large mirror against dlt's.

For PostgreSQL they are the server's bytes, from one checkpoint to the end of another.
"""

import contextlib
import os
import random
import resource
import subprocess
import tempfile
import time
from pathlib import Path

from tests.bench.fleets import postgres
from tests.bench.peer import OURS, PEER, seconds
from tests.bench.rig import COMMAND, Rig, report
from tests.engine.support import until_idle
from tests.support.destinations import SqliteFile
from tests.support.world import World

TRICKLE_SECONDS = int(os.environ.get("TRICKLE_SECONDS", 300))  # PostgreSQL's usual time between checkpoints
RECORDS, EVENTS = 500_000, 100_000


def written_by(pid):
    """Includes the children that it has waited for."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/io").read_text().split("\nwrite_bytes: ")[1].split()[0])
    return 0


def written_by_server(schema):
    schema.cluster.admin("CHECKPOINT")
    server = (schema.cluster.folder / "data/postmaster.pid").read_text().split()[0]
    return sum(map(written_by, [server, *Path(f"/proc/{server}/task/{server}/children").read_text().split()]))


def written_by_finished_commands():
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * 512


@contextlib.contextmanager
def following(schema):
    """Yields a source of 10,000 records, and a function that counts what has been written for its mirror."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with contextlib.closing(World(folder, schema or SqliteFile(folder))) as world:
            del world.stream["poll_seconds"], world.stream["commit_seconds"]
            world.source.write(10_000, "creates")
            world.save()
            with subprocess.Popen([COMMAND, "run"], cwd=folder, stderr=subprocess.DEVNULL) as daemon:
                try:
                    until_idle(world)
                    yield world.source, lambda: written_by_server(schema) if schema else written_by(daemon.pid)
                finally:
                    daemon.kill()


def trickle():
    with postgres() as (schema, _), following(None) as on_sqlite, following(schema) as on_postgres:
        mirrors, chance = {"SQLite": on_sqlite, "PostgreSQL": on_postgres}, random.Random(1)
        ids = {name: list(source.visible()) for name, (source, _) in mirrors.items()}
        before = {name: written() for name, (_, written) in mirrors.items()}
        for _ in range(TRICKLE_SECONDS):
            for name, (source, _) in mirrors.items():
                source.update(chance.choice(ids[name]))
            time.sleep(1)
        for name, (_, written) in mirrors.items():
            hourly = (written() - before[name]) * 3600 / TRICKLE_SECONDS
            report(f"One update a second to 10,000 records, {name}", f"{hourly / 1e9:.2f} GB/hour")


def large_mirror():
    with Rig(blank=True) as rig:
        commands = OURS, [*PEER, rig.urls["qilbeedb"], "api.key"]
        rig.write(RECORDS, "creates")
        for command in commands:
            seconds(rig, command)
        rig.write(EVENTS)
        figures = []
        for command in commands:
            os.sync()
            before = written_by_finished_commands()
            figures.append((seconds(rig, command), written_by_finished_commands() - before))
        (ours, our_bytes), (theirs, their_bytes) = figures
        rig.check()
        note = f"{EVENTS / ours:,.0f}/s against {EVENTS / theirs:,.0f}/s"
        report(f"{EVENTS:,} events into {RECORDS:,} records", f"{theirs / ours:.2f}x dlt", note)
        report("  written by SQLite", f"{our_bytes / 1e9:.2f} GB", f"dlt wrote {their_bytes / 1e9:.2f} GB")
        before, run = written_by_finished_commands(), rig.command("erase")
        note = f"{(written_by_finished_commands() - before) / 1e9:.2f} GB written, {run.megabytes:.0f} MB"
        report("  erasing afterwards", f"{run.seconds:.1f} s", note)
        rig.check()


def large_postgres():
    with postgres() as (schema, destination), Rig(blank=True, destination=destination) as rig:
        rig.write(RECORDS, "creates")
        rig.once()
        schema.rows("VACUUM ANALYZE witness_records")  # or autovacuum would do it during the measurement
        rig.write(EVENTS)
        before, run = written_by_server(schema), rig.once()
        note = f"{EVENTS / run.seconds:,.0f}/s"
        written = (written_by_server(schema) - before) / 1e9
        report(f"{EVENTS:,} events into {RECORDS:,}, written by PostgreSQL", f"{written:.2f} GB", note)
