import sys
from pathlib import Path

import click

from consumer.app.members import load
from consumer.cli.erasure import show_text_option
from consumer.cli.findings import differences, print_samples
from consumer.cli.jobs import on_stream
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import print_json, say
from consumer.cli.verify_sink import verify_sink
from consumer.engine.jobs.verify import verify as verify_stream
from consumer.sources import registry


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
    found = on_stream(config, name, verify_stream, label=f"Verifying {name}")
    limits = registry.descriptor(config.stream(name).source).limits
    result = {"stream": name, **found.as_json(), "left_out": found.left_out, "unchecked": found.unchecked}
    if as_json:
        print_json(result | {"limits": limits})
    else:
        if found.total:
            say(f"{name} has drifted: {differences(result)}.", colour="red")
        else:
            say(f"{name} matches the server: no drift in {found.compared:,} records.", colour="green")
        print_samples(result)
        if found.left_out:
            say(f"Left out: {found.left_out:,} records that events not yet applied name, or that derive from those.")
        if found.unchecked:
            say(f"Not checked: {found.unchecked:,} unfinished records, which have no event yet.")
        for limit in limits:
            say(limit)
        if found.total:
            say(f"Next: run `consumer reconcile {name}` to preview the repair.")
    sys.exit(1 if found.total else 0)
