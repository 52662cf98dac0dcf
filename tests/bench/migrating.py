"""Migrating a large mirror, against loading it. Name the old build's `consumer` in OLD_CONSUMER."""

import contextlib
import os

from tests.bench.fleets import postgres
from tests.bench.rig import Rig, report

RECORDS = int(os.environ.get("RECORDS", 1_000_000))


def migration():
    if not (old := os.environ.get("OLD_CONSUMER")):
        return report("Migrating", "left out", "OLD_CONSUMER is not set")
    for name, place in (("SQLite", contextlib.nullcontext((None, None))), ("PostgreSQL", postgres())):
        with place as (_, destination), Rig(blank=True, destination=destination) as rig:
            rig.write(RECORDS, "creates")
            load = rig.command("run", "--once", executable=old).until("loaded")
            run = rig.once()
            seconds = run.until("migrated")
            note = f"{seconds:.0f} s against {load:.0f} s; {run.cost()}"
            report(f"Migrating {RECORDS:,} on {name}", f"{seconds / load:.2f}x the load", note)
