"""`consumer verify --sink`."""

from typing import Any, NoReturn

from consumer.app import assembly
from consumer.base.globs import is_glob
from consumer.base.text import listed
from consumer.cli import many
from consumer.cli.jobs import NotApplicable, open_destination, require_begun, run_job
from consumer.cli.output import print_json, say
from consumer.cli.selection import command, selected
from consumer.config import Config
from consumer.delivery.sinks import verify
from consumer.delivery.sinks.target import SinkTarget
from consumer.engine.handle import StreamHandle
from consumer.net.network import Network

MEANINGS = {"missing": "only in the mirror", "changed": "with other content or expiry", "extra": "only in the sink"}


def verify_sink(config: Config, name: str, sink: str, as_json: bool) -> int:
    """Returns the exit code."""
    if not is_glob(name):
        require_sink(config, name, sink)
    names = selected(config.streams, name)
    with open_destination(config, name, "read") as database:

        async def job(network: Network, stream: str) -> dict[str, Any]:
            require_sink(config, stream, sink)
            destination = many.destination_on(network, database)
            if is_glob(name):
                require_begun(await StreamHandle(destination, stream).stored(), "compare")
            target = network.shared(sink, lambda: SinkTarget(sink, config.sinks[sink], config.folder, network.runtime))
            drifts[stream] = await verify.verify_sink(destination, stream, target)
            return {"stream": stream, "sink": sink, **drifts[stream].as_json()}

        drifts: dict[str, verify.Drift] = {}
        if is_glob(name):
            report_many(name, sink, many.for_each(names, job, "Verifying"), as_json)
        result = run_job(name, lambda runtime: job(assembly.network_on(runtime), name))
    print_json(result) if as_json else show(name, sink, drifts[name])
    return int(any(drifts[name].counts.values()))


def require_sink(config: Config, name: str, sink: str) -> None:
    if sink not in (known := [it for it in config.targets_of(name) if it in config.sinks]):
        raise NotApplicable(f"{name} has no sink called {sink!r}. It has: {listed(known)}.")


def report_many(pattern: str, sink: str, outcome: many.Outcome, as_json: bool) -> NoReturn:
    drift = [f"{count:,} {kind}" for kind, count in outcome.totals(MEANINGS).items() if count]
    total = f"Compared sink {sink} with {many.counted(outcome)}: {', '.join(drift) or 'no drift'}."
    step = f"run {command('backfill', pattern, '--to', sink)}" if drift else None
    columns = many.fields("compared", *MEANINGS, "left_out")
    many.report(pattern, outcome, columns, total, step, as_json=as_json, code=int(bool(drift)))


def show(name: str, sink: str, found: verify.Drift) -> None:
    drifted = any(found.counts.values())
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
