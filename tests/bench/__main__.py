"""python -m tests.bench [NAME ...] runs the named benchmarks, or all of them."""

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
    "repairing": ["repair", "cold_starts", "reader"],
    "effects": ["effects", "redis", "full_outbox"],
    "fleets": ["into_postgres", "many_streams", "fairness"],
    "migrating": ["migration"],
    "searching": ["searching"],
    "steamcall": ["sse"],
}
MODULES = {name: module for module, names in BENCHMARKS.items() for name in names}

if set(sys.argv[1:]) - set(MODULES):
    sys.exit(f"{__doc__} The names: {', '.join(MODULES)}.")
for name in sys.argv[1:] or MODULES:
    getattr(import_module(f"tests.bench.{MODULES[name]}"), name)()
