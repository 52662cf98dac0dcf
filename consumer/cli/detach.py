from pathlib import Path
from typing import Any

import click

from consumer.app import assembly
from consumer.app.members import load
from consumer.base.globs import is_glob
from consumer.cli import many
from consumer.cli.jobs import NotApplicable, open_destination, run_job, stored_rows
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import print_json, say
from consumer.config import Config
from consumer.delivery import commands
from consumer.errors import Misconfigured
from consumer.net.network import Network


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
    with open_destination(config, name, "write") as database:
        with database.read() as sql:
            rows = stored_rows(sql, config, name, dropped=True)

        async def job(network: Network, stream: str) -> dict[str, Any]:
            if renamed_to not in (None, handler := handler_named(config, stream)):
                raise NotApplicable(
                    f"--renamed-to must be the handler that the config names for {stream}: {handler or 'none'}."
                )
            try:
                gone = await commands.detach(many.destination_on(network, database), rows[stream], effect, renamed_to)
            except Misconfigured as error:  # it has no such effect
                raise NotApplicable(error.message) from None
            return {"stream": stream, "detached": gone, "renamed_to": renamed_to}

        step = f"take it out of {path}, or a worker adds it again as new"
        if is_glob(name):
            outcome = many.for_each(list(rows), job, "Detaching from")
            did = f"Renamed the handler to {renamed_to} in" if renamed_to else f"Detached {effect} from"
            again = any(still_named(config, it) for it in outcome.done.values())
            total = f"{did} {many.counted(outcome)}."
            many.report(name, outcome, many.fields("detached"), total, step if again else None, as_json=as_json)
        done = run_job(name, lambda runtime: job(assembly.network_on(runtime), name))
    if as_json:
        return print_json(done)
    if renamed_to:
        return say(f"The handler of {name} is now {renamed_to}. A running worker carries on by itself.")
    say(f"Detached {done['detached']} from {name}.")
    if still_named(config, done):
        say(f"Next: {step}.")


def handler_named(config: Config, name: str) -> str | None:
    return config.stream(name).handler if name in config.streams else None


def still_named(config: Config, done: dict[str, Any]) -> bool:
    name, gone = done["stream"], done["detached"]
    return name in config.streams and gone in (handler_named(config, name), *config.targets_of(name))
