from pathlib import Path
from typing import Any, NoReturn

import click

from consumer.app import load
from consumer.base.selection import is_glob
from consumer.cli import jobs
from consumer.cli.findings import differences, print_samples
from consumer.cli.jobs import NotApplicable, open_destination, require_begun, selected
from consumer.cli.terminal import command, config_option, json_option, say, show_text_option, stream_argument
from consumer.config import Config
from consumer.delivery import commands
from consumer.delivery.sinks.target import SinkTarget
from consumer.engine.commands import verify as verify_stream
from consumer.engine.stream import Stream
from consumer.engine.verify import KINDS
from consumer.net import Network
from consumer.text import listed

MEANINGS = {"missing": "only in the mirror", "changed": "with other content or expiry", "extra": "only in the sink"}


def verify_sink(config: Config, name: str, sink: str, as_json: bool) -> NoReturn:
    """Compares a sink with the mirror of each selected stream, prints the result and exits."""

    async def job(network: Network, stream: str, advance: jobs.Advance) -> jobs.Result:
        if sink not in (known := [it for it in config.targets_of(stream) if it in config.sinks]):
            raise NotApplicable(f"{stream} has no sink called {sink!r}. It has: {listed(known)}.")
        destination = jobs.destination_on(network, database)
        if is_glob(name):
            require_begun(await Stream(destination, stream).stored(), "compare")
        target = network.shared(sink, lambda: SinkTarget(sink, config.sinks[sink], config.folder, network.runtime))
        return {"stream": stream, "sink": sink, **(await commands.verify_sink(destination, stream, target)).as_json()}

    with open_destination(config, name, "read") as database:
        outcome = jobs.for_each(name, selected(config.streams, name), job, "Verifying")
    drift = [f"{count:,} {kind}" for kind, count in outcome.totals(MEANINGS).items() if count]
    total = f"Compared sink {sink} with {jobs.counted(outcome)}: {', '.join(drift) or 'no drift'}."
    step = f"run {command('backfill', name, '--to', sink)}" if drift else None
    columns = {
        **jobs.fields("compared", *MEANINGS, "left_out"),
        "skipped": lambda it: listed(it["skipped"], 3) if it["skipped"] else 0,
    }
    jobs.report(name, outcome, columns, total, step, as_json=as_json, code=int(bool(drift)), show=show_sink)


def show_sink(found: jobs.Result) -> None:
    name, sink, drifted = found["stream"], found["sink"], [kind for kind in MEANINGS if found[kind]]
    if not drifted:
        say(f"Sink {sink} matches the mirror of {name}: no drift in {found['compared']:,} records.", colour="green")
    else:
        say(f"Sink {sink} has drifted from the mirror of {name}.", colour="red")
    for kind in drifted:
        say(f"{found[kind]:,} {kind} ({MEANINGS[kind]}), such as: {listed(found['samples'][kind])}")
    if found["skipped"]:
        say(f"It lacks these skipped records until they change: {listed(found['skipped'])}.", colour="yellow")
    if found["left_out"]:
        say(f"Left out: {found['left_out']:,} changes that had yet to be sent to it.")
    if drifted:
        by_hand = " Delete by hand any extra that this leaves." if found["extra"] else ""
        say(f"Next: run `consumer backfill {name} --to {sink}`.{by_hand}")


@click.command()
@stream_argument
@click.option("--sink", metavar="NAME", help="Compare this sink with the mirror instead. The server is not contacted.")
@config_option
@json_option
@show_text_option
def verify(name: str, sink: str | None, path: Path, as_json: bool) -> None:
    """Compare the content of a mirror with the server.

    STREAM is a name or a glob. This changes nothing. Exits 1 if they differ.

    It exits 3 if a stream is halted, and 4 if one is blocked. Writes that are still on their way raise no alarm. If
    --sink finds a difference, `consumer backfill` mends it, except for an extra key that the worker did not write.

    \b
    Example: consumer verify search-cache
    """
    config = load(path)
    if sink is not None:
        verify_sink(config, name, sink, as_json)
    outcome = jobs.on_each(config, name, job, "Verifying", loaded_only=True)
    wrong = [it for it in outcome.names if it in outcome.done and drifted(outcome.done[it])]
    said = f"{len(wrong):,} drifted, with {differences(outcome.totals(KINDS))}" if wrong else "no drift"
    total = f"Verified {jobs.counted(outcome)}, {outcome.total('compared'):,} records: {said}."
    step = wrong and f"run {command('reconcile', name if wrong[1:] else wrong[0])} to preview the repair"
    columns = jobs.fields("compared", *KINDS, "left_out", "unchecked")
    jobs.report(name, outcome, columns, total, step or None, as_json=as_json, code=int(bool(wrong)), show=show)


async def job(stream: Stream) -> dict[str, Any]:
    found = await verify_stream(stream)
    more = {"left_out": found.left_out, "unchecked": found.unchecked, "limits": stream.descriptor.limits}
    return {"stream": stream.name, **found.as_json(), **more}


def drifted(found: dict[str, Any]) -> bool:
    return any(found[kind] for kind in KINDS)


def show(found: dict[str, Any]) -> None:
    name = found["stream"]
    if drifted(found):
        say(f"{name} has drifted: {differences(found)}.", colour="red")
    else:
        say(f"{name} matches the server: no drift in {found['compared']:,} records.", colour="green")
    print_samples(found)
    if found["left_out"]:
        say(f"Left out: {found['left_out']:,} records that events not yet applied name, or that derive from those.")
    if found["unchecked"]:
        say(f"Not checked: {found['unchecked']:,} unfinished records, which have no event yet.")
    for limit in found["limits"]:
        say(limit)
    if drifted(found):
        say(f"Next: run `consumer reconcile {name}` to preview the repair.")
