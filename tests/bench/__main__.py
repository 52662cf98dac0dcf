"""python -m tests.bench [NAME ...] runs the named benchmarks, or all of them."""

import multiprocessing
import sys
from importlib import import_module

BENCHMARKS = {
    "following": [
        "loopback",
        "network",
        "pacing",
        "round_trips",
        "loading",
        "growth",
        "keeping_up",
        "idle",
        "shapes",
        "expiry",
    ],
    "peer": ["peer"],
    "sizes": ["size", "guard", "checking"],
    "repairing": ["repair", "cold_starts", "reader"],
    "effects": ["effects", "redis", "dead_receiver", "delivering"],
    "fleets": ["into_postgres", "many_streams", "crowd", "failover", "globs", "fairness"],
    "migrating": ["migration"],
    "moving": ["move"],
    "searching": ["searching"],
    "steamcall": ["sse"],
}
MODULES = {name: module for module, names in BENCHMARKS.items() for name in names}

if set(sys.argv[1:]) - set(MODULES):
    sys.exit(f"{__doc__} The names: {', '.join(MODULES)}.")


def run(name):
    getattr(import_module(f"tests.bench.{MODULES[name]}"), name)()


failed = []
for name in sys.argv[1:] or MODULES:
    # A process for each, since a command's peak memory is never reported as less than its parent's.
    process = multiprocessing.get_context("fork").Process(target=run, args=[name])
    process.start()
    process.join()
    failed += [name] if process.exitcode else []
sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)
