from pathlib import Path
from typing import Any

import click

from consumer.app import load
from consumer.cli import jobs
from consumer.cli.jobs import NotApplicable, open_destination, stored_rows
from consumer.cli.terminal import config_option, json_option, say, stream_argument
from consumer.config import Config
from consumer.delivery import commands
from consumer.errors import Misconfigured
from consumer.net import Network


@click.command()
@stream_argument
@click.argument("effect", metavar="NAME")
@click.option(
    "--renamed-to",
    metavar="MODULE:FUNCTION",
    help="Record that the handler has this new name, so that it is not sent the mirror again.",
)
@config_option
@json_option
def detach(name: str, effect: str, renamed_to: str | None, path: Path, as_json: bool) -> None:
    """Retire a stream's handler, or one of its webhooks or sinks.

    STREAM is a name or a glob. NAME is "handler", or the name of the webhook or sink. Whatever it has already received
    stays where it is. If you add it again, it counts as new and gets the whole mirror.

    \b
    Example: consumer detach search-cache indexer
    """
    config = load(path)
    with open_destination(config, name, "write") as database:
        with database.read() as sql:
            rows = stored_rows(sql, config, name, dropped=True)

        async def job(network: Network, stream: str, advance: jobs.Advance) -> jobs.Result:
            if renamed_to not in (None, handler := handler_named(config, stream)):
                raise NotApplicable(
                    f"--renamed-to must be the handler that the config names for {stream}: {handler or 'none'}."
                )
            try:
                gone = await commands.detach(jobs.destination_on(network, database), rows[stream], effect, renamed_to)
            except Misconfigured as error:  # The stream has no webhook, sink or handler of that name.
                raise NotApplicable(error.message) from None
            return {"stream": stream, "detached": gone, "renamed_to": renamed_to}

        outcome = jobs.for_each(name, list(rows), job, "Detaching from")
    did = f"Renamed the handler to {renamed_to} in" if renamed_to else f"Detached {effect} from"
    total = f"{did} {jobs.counted(outcome)}."
    again = any(still_named(config, it) for it in outcome.done.values())
    step = f"take it out of {path}, or a worker adds it again as new" if again else None

    def show(done: jobs.Result) -> None:
        if renamed_to:
            return say(f"The handler of {name} is now {renamed_to}. A running worker carries on by itself.")
        say(f"Detached {done['detached']} from {name}.")
        if step:
            say(f"Next: {step}.")

    jobs.report(name, outcome, jobs.fields("detached"), total, step, as_json=as_json, show=show)


def handler_named(config: Config, name: str) -> str | None:
    return config.stream(name).handler if name in config.streams else None


def still_named(config: Config, done: dict[str, Any]) -> bool:
    """Returns whether the config still has what was detached."""
    name, gone = done["stream"], done["detached"]
    return name in config.streams and gone in (handler_named(config, name), *config.targets_of(name))
