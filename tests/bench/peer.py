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
    "100,000 events, loopback": (100_000, 0, ""),
    "The same with search = false": (100_000, 0, "search = false\n"),
    "40,000 events at 20 ms": (40_000, 20, ""),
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


def race(count, latency_ms, settings):
    """Our rate and the peer's, on the same events."""
    with Rig(settings=settings) as rig:
        commands = OURS, [*PEER, rig.urls["qilbeedb"], "api.key"]
        rig.write(10, "creates")
        for command in commands:  # so that both have their tables
            seconds(rig, command)
        rig.write(count)
        rig.delay(latency_ms)
        rates = [count / seconds(rig, command) for command in commands]
        rig.check()
        digest = subprocess.check_output(PEER, cwd=rig.folder, text=True).strip()
        assert digest == rig.call("stats")["digest"], "the peer differs from the sandbox"
        return rates


def peer():
    for what, case in CASES.items():
        rounds = [race(*case) for _ in range(ROUNDS)]
        ratios = sorted(ours / theirs for ours, theirs in rounds)
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        note = f"{ours:,.0f}/s against {theirs:,.0f}/s; from {ratios[0]:.2f}x to {ratios[-1]:.2f}x"
        report(what, f"{statistics.median(ratios):.2f}x dlt", note)
