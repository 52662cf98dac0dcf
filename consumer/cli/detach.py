from pathlib import Path

import click

from consumer.app.members import load
from consumer.cli.jobs import open_destination, run_job, stored_row
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import print_json, say
from consumer.delivery import commands
from consumer.engine.handle import Destination
from consumer.errors import Misconfigured


@click.command()
@stream_argument
@click.argument("effect", metavar="NAME")
@click.option(
    "--renamed-to", metavar="MODULE:FUNCTION", help="The handler goes on under this name, and is sent nothing."
)
@config_option
@json_option
def detach(name: str, effect: str, renamed_to: str | None, path: Path, as_json: bool) -> None:
    """Retire a stream's handler, or one of its webhooks or sinks. NAME is "handler", or the name of that.

    Its tables, its receiver or its store keep what they hold. Added again, it counts as new, and gets the whole mirror.

    \b
    Example: consumer detach search-cache indexer
    """
    config = load(path)
    handler = config.stream(name).handler if name in config.streams else None
    if renamed_to not in (None, handler):
        raise Misconfigured(f"--renamed-to must be the handler that the config names for {name}: {handler or 'none'}.")
    with open_destination(config, name, "write") as database:
        with database.read() as sql:
            row = stored_row(sql, config, name, dropped=True)
        gone = run_job(name, lambda runtime: commands.detach(Destination(runtime, database), row, effect, renamed_to))
    if as_json:
        return print_json({"stream": name, "detached": gone, "renamed_to": renamed_to})
    if renamed_to:
        return say(f"The handler of {name} is now {renamed_to}. A running worker carries on by itself.")
    say(f"Detached {gone} from {name}.")
    if gone == handler or (name in config.streams and gone in config.targets_of(name)):
        say(f"Next: take it out of {path}, or a worker adds it again as new.")
