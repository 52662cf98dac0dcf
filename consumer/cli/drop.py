import sys
from functools import partial
from pathlib import Path

import click

from consumer.app import assembly
from consumer.app.members import load
from consumer.base.runtime import Threads
from consumer.cli.erasure import erase_now, show_text_option
from consumer.cli.jobs import open_destination, run_job, stored_row
from consumer.cli.options import config_option, json_option, stream_argument, yes_option
from consumer.cli.output import confirm, print_json, progress_bar, say
from consumer.config import Config
from consumer.delivery.commands import deliver_removals
from consumer.delivery.handler import handler_of
from consumer.delivery.waiting import queue_of
from consumer.delivery.webhook import Webhook
from consumer.engine.handle import Destination, StreamHandle
from consumer.engine.jobs import drop as engine
from consumer.errors import Misconfigured
from consumer.store import cursors, streams
from consumer.store.database import Database
from consumer.store.streams import StreamRow


@click.command()
@stream_argument
@click.option("--everywhere", is_flag=True, help="First send removals to its handler and its webhooks.")
@config_option
@yes_option
@json_option
@show_text_option
def drop(name: str, everywhere: bool, path: Path, yes: bool, as_json: bool) -> None:
    """Retire a stream: delete its records and its history from the destination. The server is not contacted.

    It says what it would delete, then asks. Away from a terminal it needs --yes.

    \b
    Example: consumer drop search-cache --yes
    """
    config = load(path, dropped=everywhere)
    with open_destination(config, name, "write") as database:
        with database.read() as sql:
            row, followers = stored_row(sql, config, name, dropped=everywhere), cursors.find(sql, [name])
            undelivered = sum(queue_of(sql, cursor, None).messages for cursor in followers)
            held = engine.holdings(sql, row) | {"undelivered_messages": undelivered}
        webhooks = [cursor.name for cursor in followers]
        if everywhere:
            require_effects(config, row, webhooks)
        listed = ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in held.items())
        if not yes:
            if not sys.stdin.isatty():
                raise Misconfigured(f"Dropping {name} would delete {listed}. To do that, add --yes.")
            confirm(f"Dropping {name} deletes {listed}. Go on?")
        run_job(name, partial(drop_one, config, database, row, webhooks if everywhere else None))
        erase_now(database)
    if as_json:
        return print_json({"stream": name, "deleted": held})
    say(f"Dropped {name}: {listed}.")
    if not everywhere and (webhooks or row.progress.handler):
        say(f"Its handler and receivers keep their copies. To empty them: `consumer drop {name} --everywhere`")
    if name in config.members:
        say(f"It stays dropped. To follow it again: `consumer discover --again {name}`")
    elif name in config.streams:
        say(f"Next: remove [streams.{name}] from {path}, or a worker's next start brings it back, empty.")


def require_effects(config: Config, row: StreamRow, webhooks: list[str]) -> None:
    row.progress.require_handler(row.name, config.stream(row.name).handler if row.name in config.streams else None)
    if missing := [name for name in webhooks if name not in config.webhooks]:
        raise Misconfigured(
            f"{row.name} was sent to webhook {missing[0]}, which this config lacks. Put it back, or give it up with "
            f"`consumer detach {row.name} {missing[0]}`."
        )


async def drop_one(
    config: Config, database: Database, row: StreamRow, webhooks: list[str] | None, runtime: Threads
) -> None:
    """With `webhooks`, it is dropped everywhere."""
    destination, handler, deliver = Destination(runtime, database), None, None
    if webhooks is not None:
        network = assembly.network_on(runtime)
        targets = {name: Webhook(name, config.webhooks[name], network) for name in webhooks}
        handler = handler_of(config, row.name) if row.name in config.streams else None
        deliver = partial(deliver_removals, destination, row.name, targets)
        await destination.write(partial(streams.register, sources={row.name: row.source}))  # if it was dropped before
    with progress_bar(f"Dropping {row.name}") as advance:
        await engine.drop(StreamHandle(destination, row.name, handler), advance, deliver)
