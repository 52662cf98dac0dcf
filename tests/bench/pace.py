"""Each kind of work at the real server's pace, through the command and through `Worker`."""

import contextlib
import sys
from pathlib import Path

from tests.bench.fleets import postgres
from tests.bench.rig import COMMAND, REAL_PACE, STREAM, Rig, report

EVENTS, STREAMS, LOST = 100_000, 40, 2000
# As the command's first line does, its first line of output tells when the work began.
EMBEDDED = """
import datetime, json, sys
from consumer import Worker

with Worker("config.toml") as worker:
    print(json.dumps({"time": datetime.datetime.now(datetime.UTC).isoformat()}), file=sys.stderr, flush=True)
    worker.wait_until_caught_up()
"""


def embedded(rig):
    return rig.command("-c", EMBEDDED, executable=Path(COMMAND).with_name(Path(sys.executable).name))


INTERFACES = {"the command": Rig.once, "Worker": embedded}


def catch_up(what, streams=1, place=lambda: contextlib.nullcontext((None, None))):
    """Reports how fast each interface applies a backlog that is spread evenly over the streams."""
    for name, run_worker in INTERFACES.items():
        with place() as (schema, destination), Rig("--streams", str(streams), destination=destination) as rig:
            for number in range(streams):
                rig.write(EVENTS // streams, agent_id=f"clerk-{number + 1}" if number else "clerk")
            rig.delay(**REAL_PACE)
            run = run_worker(rig)
            rig.check(schema and schema.rows)
            both_held = rig.call("stats", records=False)["seconds_two_slots_held"] / run.seconds
            report(f"{what}, through {name}", f"{EVENTS / run.seconds:,.0f}/s", f"{run.cost()}; slots {both_held:.1%}")


def one_stream():
    catch_up("100,000 events at the real pace")


def forty_streams():
    catch_up(f"The same over {STREAMS} streams", STREAMS)


def one_stream_into_postgres():
    catch_up("The same into PostgreSQL", place=postgres)


def load_and_recover():
    with Rig(blank=True) as rig:
        rig.write(EVENTS, "creates")
        rig.delay(**REAL_PACE)
        run = embedded(rig)
        report("First load of 100,000, through Worker", f"{EVENTS / run.seconds:,.0f}/s", run.cost())
    with Rig(blank=True) as rig:
        rig.write(EVENTS, "creates")
        rig.delay(**REAL_PACE)
        run = rig.once()
        report("First load of 100,000, through the command", f"{EVENTS / run.until('loaded'):,.0f}/s", run.cost())
        run = rig.command("verify", STREAM)
        report("  verify", f"{EVENTS / run.seconds:,.0f}/s", run.cost())
        rig.call("backup")
        rig.write(LOST)
        rig.once()
        visible = rig.call("stats")["visible"]
        rig.call("restore")
        run = rig.command("reconcile", STREAM, "--apply", "--evidence=bench", "--put-back", "--key-file=writer.key")
        assert rig.call("stats")["visible"] == visible, "the lost writes are not back"
        report(f"  reconcile --put-back of {LOST:,} lost writes", f"{run.seconds:.1f} s", run.cost())
