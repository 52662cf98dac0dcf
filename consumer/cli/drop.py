import sys
from pathlib import Path

import click

from consumer.cli.jobs import open_destination, run_job, stored_row
from consumer.cli.options import config_option, json_option, stream_argument, yes_option
from consumer.cli.output import confirm, print_json, progress_bar, say
from consumer.config import load
from consumer.engine.handle import Destination, StreamHandle
from consumer.engine.jobs import drop as engine
from consumer.errors import Misconfigured


@click.command()
@stream_argument
@config_option
@yes_option
@json_option
def drop(name: str, path: Path, yes: bool, as_json: bool) -> None:
    """Retire a stream: delete all that the destination holds for it. The server is not contacted.

    It says what it would delete, then asks. Away from a terminal it needs --yes.

    \b
    Example: consumer drop search-cache --yes
    """
    config = load(path)
    with open_destination(config, name, "write") as database:
        with database.read() as sql:
            held = engine.holdings(sql, stored_row(sql, config, name))
        listed = ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in held.items())
        if not yes:
            if not sys.stdin.isatty():
                raise Misconfigured(f"Dropping {name} would delete {listed}. To do that, add --yes.")
            confirm(f"Dropping {name} deletes {listed}. Go on?")
        with progress_bar(f"Dropping {name}") as advance:
            run_job(name, lambda runtime: engine.drop(StreamHandle(Destination(runtime, database), name), advance))
    if as_json:
        print_json({"stream": name, "deleted": held})
        return
    say(f"Dropped {name}: {listed}.")
    if name in config.streams:
        say(f"Next: remove [streams.{name}] from {path}, or a worker's next start brings it back, empty.")
