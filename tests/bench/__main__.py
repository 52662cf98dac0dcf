"""python -m tests.bench [NAME ...] runs the named benchmarks or groups of them, or all."""

import multiprocessing
import sys
from importlib import import_module

BENCHMARKS = {
    "peer": ["peer"],
    "pace": ["one_stream", "forty_streams", "one_stream_into_postgres", "load_and_recover"],
    "following": [
        "loopback",
        "round_trips",
        "loading",
        "growth",
        "keeping_up",
        "idle",
        "shapes",
        "expiry",
    ],
    "writing": ["trickle", "large_mirror", "large_postgres"],
    "sizes": ["size", "guard", "checking"],
    "repairing": ["repair", "cold_starts", "reader"],
    "effects": ["effects", "redis", "dead_receiver", "delivering"],
    "embedding": ["follow", "cache", "embedded"],
    "fleets": ["into_postgres", "many_streams", "crowd", "failover", "globs", "fairness"],
    "migrating": ["migration"],
    "moving": ["move"],
    "searching": ["searching"],
    "steamcall": ["sse"],
}
MODULES = {name: module for module, names in BENCHMARKS.items() for name in names}
CHOSEN = [name for word in sys.argv[1:] or BENCHMARKS for name in BENCHMARKS.get(word, [word])]

if set(CHOSEN) - set(MODULES):
    sys.exit("\n".join([__doc__, *(f"{group}: {', '.join(names)}" for group, names in BENCHMARKS.items())]))


def run(name):
    getattr(import_module(f"tests.bench.{MODULES[name]}"), name)()


failed = []
for name in CHOSEN:
    # A process for each, since a command's peak memory is never reported as less than its parent's.
    process = multiprocessing.get_context("fork").Process(target=run, args=[name])
    process.start()
    process.join()
    failed += [name] if process.exitcode else []
sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)
