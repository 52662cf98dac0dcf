import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from consumer.app.members import load
from consumer.base.globs import is_glob
from consumer.cli import many
from consumer.cli.erasure import show_text_option
from consumer.cli.findings import differences, print_samples
from consumer.cli.jobs import on_stream
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import print_json, say
from consumer.cli.selection import command, selected
from consumer.cli.verify_sink import verify_sink
from consumer.config import Config
from consumer.engine.jobs.findings import KINDS
from consumer.engine.jobs.verify import verify as verify_stream
from consumer.engine.stream import Stream


@click.command()
@stream_argument
@click.option("--sink", metavar="NAME", help="Compare that sink with the mirror instead. The server is not contacted.")
@config_option
@json_option
@show_text_option
def verify(name: str, sink: str | None, path: Path, as_json: bool) -> None:
    """Compare a mirror with the server by content. Exits 1 on drift, and changes nothing.

    \b
    Example: consumer verify search-cache
    """
    config = load(path)
    if sink is not None:
        sys.exit(verify_sink(config, name, sink, as_json))
    if is_glob(name):
        verify_many(config, name, as_json)
    found = on_stream(config, name, job, label=f"Verifying {name}")
    print_json(found) if as_json else show(name, found)
    sys.exit(1 if drifted(found) else 0)


async def job(stream: Stream) -> dict[str, Any]:
    found = await verify_stream(stream)
    more = {"left_out": found.left_out, "unchecked": found.unchecked, "limits": stream.descriptor.limits}
    return {"stream": stream.name, **found.as_json(), **more}


def drifted(found: dict[str, Any]) -> bool:
    return any(found[kind] for kind in KINDS)


def verify_many(config: Config, pattern: str, as_json: bool) -> NoReturn:
    outcome = many.on_each(config, selected(config.streams, pattern), job, "Verifying")
    wrong = [name for name in outcome.names if name in outcome.done and drifted(outcome.done[name])]
    said = f"{len(wrong):,} drifted, with {differences(outcome.totals(KINDS))}" if wrong else "no drift"
    total = f"Verified {many.counted(outcome)}, {outcome.total('compared'):,} records: {said}."
    step = wrong and f"run {command('reconcile', pattern if wrong[1:] else wrong[0])} to preview the repair"
    columns = many.fields("compared", *KINDS, "left_out", "unchecked")
    many.report(pattern, outcome, columns, total, step or None, as_json=as_json, code=int(bool(wrong)))


def show(name: str, found: dict[str, Any]) -> None:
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
