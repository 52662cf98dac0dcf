"""`consumer verify --sink`."""

from consumer.base.runtime import Threads
from consumer.base.text import listed
from consumer.cli.jobs import open_destination, run_job
from consumer.cli.output import print_json, say
from consumer.config import Config
from consumer.delivery.sinks import verify
from consumer.delivery.sinks.target import SinkTarget
from consumer.engine.handle import Destination
from consumer.errors import Misconfigured

MEANINGS = {"missing": "only in the mirror", "changed": "with other content or expiry", "extra": "only in the sink"}


def verify_sink(config: Config, name: str, sink: str, as_json: bool) -> int:
    """Returns the exit code."""
    if sink not in (known := [it for it in config.targets_of(name) if it in config.sinks]):
        raise Misconfigured(f"{name} has no sink called {sink!r}. It has: {listed(known)}.")

    async def job(runtime: Threads) -> verify.Drift:
        target = SinkTarget(sink, config.sinks[sink], config.folder, runtime)
        return await verify.verify_sink(Destination(runtime, database), name, target)

    with open_destination(config, name, "read") as database:
        found = run_job(name, job)
    drifted = any(found.counts.values())
    if as_json:
        print_json({"stream": name, "sink": sink, **found.as_json()})
        return int(drifted)
    if not drifted:
        say(f"Sink {sink} matches the mirror of {name}: no drift in {found.compared:,} records.", colour="green")
    else:
        say(f"Sink {sink} has drifted from the mirror of {name}.", colour="red")
    for kind, count in found.counts.items():
        if count:
            say(f"{count:,} {kind} ({MEANINGS[kind]}), such as: {listed(found.samples[kind])}")
    if found.left_out:
        say(f"Left out: {found.left_out:,} changes that had yet to be sent to it.")
    if drifted:
        by_hand = " Delete by hand any extra that this leaves." if found.counts["extra"] else ""
        say(f"Next: run `consumer backfill {name} --to {sink}`.{by_hand}")
    return int(drifted)
