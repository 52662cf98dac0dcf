"""One long-lived daemon with a webhook, a sink and a group, under writes, faults, restores and reconciles."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from tests.soak.gauges import report
from tests.soak.scenario import Soak
from tests.support.destinations import SqliteFile
from tests.support.world import World

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
parser.add_argument("--minutes", type=float, default=20)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

with (
    tempfile.TemporaryDirectory(prefix="witness-soak-") as folder,
    contextlib.closing(World(Path(folder), SqliteFile(Path(folder)))) as world,
    Soak(world, options.seed) as soak,
):
    samples = soak.run(options.minutes * 60)
    world.processes.clear()  # all have ended, and their logs are of use only after a failure
print(", ".join(f"{count:,} {what}" for what, count in soak.counts.items()))
print("Fired:", ", ".join(f"{kind} ({count:,})" for kind, count in soak.fired.items()))
lines, growing = report(samples)
print(*lines, sep="\n")
failures = {"Not flat": growing, "Never fired": [kind for kind, count in soak.fired.items() if not count]}
sys.exit(" ".join(f"{what}: {', '.join(which)}." for what, which in failures.items() if which) or 0)
