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
from consumer.delivery.targets import target_of
from consumer.delivery.waiting import queue_of
from consumer.engine.handle import Destination, StreamHandle
from consumer.engine.jobs import drop as engine
from consumer.errors import Misconfigured
from consumer.store import cursors, streams
from consumer.store.database import Database
from consumer.store.streams import StreamRow


@click.command()
@stream_argument
@click.option("--everywhere", is_flag=True, help="First send removals to its handler, webhooks and sinks.")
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
        names = [cursor.name for cursor in followers]
        if everywhere:
            require_effects(config, row, names)
        listed = ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in held.items())
        if not yes:
            if not sys.stdin.isatty():
                raise Misconfigured(f"Dropping {name} would delete {listed}. To do that, add --yes.")
            confirm(f"Dropping {name} deletes {listed}. Go on?")
        run_job(name, partial(drop_one, config, database, row, names if everywhere else None))
        erase_now(database)
    if as_json:
        return print_json({"stream": name, "deleted": held})
    say(f"Dropped {name}: {listed}.")
    if not everywhere and (names or row.progress.handler):
        later = f" To empty them: `consumer drop {name} --everywhere`" if engine.leaves_marks(row) else ""
        say(f"Its handler, receivers and sinks keep their copies.{later}")
    if name in config.members:
        say(f"It stays dropped. To follow it again: `consumer discover --again {name}`")
    elif name in config.streams:
        say(f"Next: remove [streams.{name}] from {path}, or a worker's next start brings it back, empty.")


def require_effects(config: Config, row: StreamRow, names: list[str]) -> None:
    handler = config.stream(row.name).handler if row.name in config.streams else None
    row.progress.require_handler(row.name, handler)
    if row.dropped and not engine.leaves_marks(row) and (handler or config.webhooks.keys() & names):
        raise Misconfigured(
            f"{row.name} was dropped before, and its source's listing is incomplete, so no removals were kept. "
            "Empty its handler's tables and its receivers by hand."
        )
    if row.progress.handler_left_at is not None and not handler:
        click.echo(f"{row.name} once had a handler, which this config lacks, so that keeps its tables.", err=True)
    if missing := [name for name in names if name not in config.targets]:
        raise Misconfigured(
            f"{row.name} was sent to {missing[0]}, which this config lacks. Put it back, or give it up with "
            f"`consumer detach {row.name} {missing[0]}`."
        )


async def drop_one(
    config: Config, database: Database, row: StreamRow, names: list[str] | None, runtime: Threads
) -> None:
    """With `names`, it is dropped everywhere."""
    destination, handler, deliver = Destination(runtime, database), None, None
    if names is not None:
        network = assembly.network_on(runtime)
        targets = {name: target_of(config, name, network) for name in names}
        handler = handler_of(config, row.name) if row.name in config.streams else None
        deliver = partial(deliver_removals, destination, row.name, targets)
        await destination.write(partial(streams.register, sources={row.name: row.source}))  # if it was dropped before
    with progress_bar(f"Dropping {row.name}") as advance:
        await engine.drop(StreamHandle(destination, row.name, handler), advance, deliver)
