"""Our rate against the dlt pipeline's. PEER_PYTHON may name another interpreter that has dlt."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.bench.rig import COMMAND, Rig, report

OURS = [COMMAND, "run", "--once"]
PEER = [os.environ.get("PEER_PYTHON", sys.executable), Path(__file__).with_name("dlt_peer.py"), "peer"]
ROUNDS = int(os.environ.get("ROUNDS", 3))
CASES = {
    "100,000 events, reads of 4 ms, a 1 ms round trip": (100_000, 1, 4),
    "40,000 events, reads of 4 ms, a 20 ms round trip": (40_000, 20, 4),
    "100,000 events, instant answers": (100_000, 0, 0),
}


def seconds(rig, command):
    """From the first request that the sandbox counts, to the exit."""
    before = rig.call("stats", records=False)["counts"]
    with (rig.folder / "output").open("w+") as output:
        process = subprocess.Popen(command, cwd=rig.folder, stdout=output, stderr=output)
        rig.callback(process.kill)
        while process.poll() is None and rig.call("stats", records=False)["counts"] == before:
            time.sleep(0.002)
        started = time.monotonic()
        assert process.wait() == 0, Path(output.name).read_text()
        return time.monotonic() - started


def race(count, latency_ms, read_ms):
    """Our rate and the peer's on the same events, and the share of our time for which we held both read slots."""
    with Rig() as rig:
        commands = OURS, [*PEER, rig.urls["qilbeedb"], "api.key"]
        rig.write(10, "creates")
        for command in commands:  # so that both have their tables
            seconds(rig, command)
        rig.write(count)
        rig.delay(latency_ms, read_ms=read_ms)
        ours = seconds(rig, commands[0])
        both_held = rig.call("stats", records=False)["seconds_two_slots_held"] / ours
        theirs = seconds(rig, commands[1])
        rig.check()
        digest = subprocess.check_output(PEER, cwd=rig.folder, text=True).strip()
        assert digest == rig.call("stats")["digest"], "the peer differs from the sandbox"
        return count / ours, count / theirs, both_held


def peer():
    for what, case in CASES.items():
        rounds = [race(*case) for _ in range(ROUNDS)]
        ratios = sorted(ours / theirs for ours, theirs, _ in rounds)
        ours, theirs, both_held = map(statistics.median, zip(*rounds, strict=True))
        note = f"{ours:,.0f}/s against {theirs:,.0f}/s; from {ratios[0]:.2f}x to {ratios[-1]:.2f}x"
        report(what, f"{statistics.median(ratios):.2f}x dlt", f"{note}; both slots held {both_held:.1%}")
