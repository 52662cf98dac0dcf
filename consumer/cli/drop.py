import asyncio
import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click

from consumer.app import assembly
from consumer.app.members import load
from consumer.base.globs import is_glob
from consumer.base.text import listed
from consumer.cli import many
from consumer.cli.erasure import erase_now, show_text_option
from consumer.cli.jobs import open_destination, run_job, stored_rows
from consumer.cli.options import config_option, json_option, stream_argument, yes_option
from consumer.cli.output import confirm, print_json, progress_bar, say
from consumer.cli.selection import command
from consumer.config import Config
from consumer.delivery.commands import deliver_removals
from consumer.delivery.handler import handler_of
from consumer.delivery.targets import target_of
from consumer.delivery.waiting import queue_of
from consumer.engine.handle import Destination, StreamHandle
from consumer.engine.jobs import drop as engine
from consumer.errors import ConsumerError, Misconfigured
from consumer.net.network import Network
from consumer.store import cursors, streams
from consumer.store.database import Database, Sql
from consumer.store.streams import StreamRow

Advance = Callable[[float | None], None]
CLOCK_SECONDS = 3


@click.command()
@stream_argument
@click.option("--everywhere", is_flag=True, help="First send removals to its handler, webhooks and sinks.")
@config_option
@yes_option
@json_option
@show_text_option
def drop(name: str, everywhere: bool, path: Path, yes: bool, as_json: bool) -> None:
    """Retire a stream: delete its records and its history from the destination. The server is not changed.

    It says what it would delete, then asks. Away from a terminal it needs --yes.

    \b
    Example: consumer drop search-cache --yes
    """
    config = load(path, dropped=everywhere)
    with open_destination(config, name, "write") as database:
        with database.read() as sql:
            rows = stored_rows(sql, config, name, dropped=everywhere)
            held = {stream: holdings(sql, row) for stream, row in rows.items()}
            followers = {stream: [it.name for it in cursors.find(sql, [stream])] for stream in rows}
        for row in rows.values() if everywhere else ():
            require_effects(config, row, followers[row.name])
        what = f"{len(rows):,} streams ({listed(rows)})" if is_glob(name) else name
        if not yes:
            if not sys.stdin.isatty():
                raise Misconfigured(f"Dropping {what} would delete {in_all(held.values())}. To do that, add --yes.")
            confirm(f"Dropping {what} deletes {in_all(held.values())}. Go on?")

        async def job(network: Network, stream: str, advance: Advance = lambda fraction: None) -> dict[str, Any]:
            await drop_one(config, network, database, rows[stream], followers[stream] if everywhere else None, advance)
            return {"stream": stream, "deleted": held[stream]}

        copied = [] if everywhere else [row for it, row in rows.items() if followers[it] or row.progress.handler]
        emptiable = any(map(engine.leaves_marks, copied))
        if is_glob(name):
            outcome = many.for_each(list(rows), job, "Dropping")
            erase_now(database)
            report_many(config, name, outcome, emptiable, as_json)
        with progress_bar(f"Dropping {name}") as advance:
            done = run_job(name, lambda runtime: job(assembly.network_on(runtime), name, advance))
        erase_now(database)
    if as_json:
        return print_json(done)
    say(f"Dropped {name}: {in_all(held.values())}.")
    if copied:
        later = f" To empty them: `consumer drop {name} --everywhere`" if emptiable else ""
        say(f"Its handler, receivers and sinks keep their copies.{later}")
    if name in config.members:
        say(f"It stays dropped. To follow it again: `consumer discover --again {name}`")
    elif name in config.streams:
        say(f"Next: remove [streams.{name}] from {path}, or a worker's next start halts it or loads it anew.")


def holdings(sql: Sql, row: StreamRow) -> dict[str, int]:
    undelivered = sum(queue_of(sql, cursor, None).messages for cursor in cursors.find(sql, [row.name]))
    return engine.holdings(sql, row) | {"undelivered_messages": undelivered}


def in_all(held: Iterable[Mapping[str, int]]) -> str:
    total = Counter[str]()
    for counts in held:
        total.update(counts)
    return ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in total.items()) or "nothing"


def report_many(config: Config, pattern: str, outcome: many.Outcome, emptiable: bool, as_json: bool) -> NoReturn:
    total = f"Dropped {many.counted(outcome)}: {in_all(it['deleted'] for it in outcome.done.values())}."
    if written := [name for name in outcome.names if name in config.streams and name not in config.members]:
        total += f" Remove {listed(written)} from the config, or a worker's next start halts them or loads them anew."
    step = (
        f"to empty the copies that handlers, receivers and sinks keep, run {command('drop', pattern, '--everywhere')}"
    )
    columns: many.Columns = {
        "records": lambda it: it["deleted"]["records"],
        "displaced rows": lambda it: it["deleted"]["displaced_rows"],
    }
    many.report(pattern, outcome, columns, total, step if emptiable else None, as_json=as_json)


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
    config: Config, network: Network, database: Database, row: StreamRow, followers: list[str] | None, advance: Advance
) -> None:
    """With `followers`, it is dropped everywhere."""
    destination, handler, deliver = many.destination_on(network, database), None, None
    if followers is not None:
        targets = {name: network.shared(name, partial(target_of, config, name, network)) for name in followers}
        handler = handler_of(config, row.name) if row.name in config.streams else None
        now_millis = await source_millis(config, row.name, destination, network) if targets else 0
        deliver = partial(deliver_removals, destination, row.name, targets, now_millis)
        await destination.write(partial(streams.register, sources={row.name: row.source}))  # if it was dropped before
    await engine.drop(StreamHandle(destination, row.name, handler), advance, deliver)


async def source_millis(config: Config, name: str, destination: Destination, network: Network) -> int:
    """Or 0, since a stream is often dropped because its server or its key is gone."""
    with contextlib.suppress(ConsumerError, TimeoutError):
        async with asyncio.timeout(CLOCK_SECONDS):
            return await assembly.stream_of(config, name, destination, network, handler=False).source_millis()
    said = "If this mirror was restored from a backup, a receiver that keeps no witness may ignore the drop."
    click.echo(f"The clock of the source of {name} could not be read. {said}", err=True)
    return 0
