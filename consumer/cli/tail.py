import contextlib
import json
import signal
import sys
import time
from pathlib import Path

import click
import msgspec

from consumer.app.members import load
from consumer.base.hints import completed
from consumer.base.text import printable
from consumer.cli.jobs import open_destination, stored_row
from consumer.cli.options import config_option, stream_argument
from consumer.errors import Retryable, exit_code_of
from consumer.reasons import State
from consumer.store import changes, schema, streams
from consumer.store.changes import Applied
from consumer.store.streams import StreamRow

PAGE_ENTRIES = 2000
POLL_SECONDS = 0.1
RETRY_SECONDS = 1
STANDING_STILL = (State.HALTED, State.BLOCKED, State.STOPPED)


@click.command()
@stream_argument
@click.option(
    "--from",
    "position",
    type=click.IntRange(0),
    metavar="POSITION",
    help="Start after this position; 0 shows the whole mirror.  [default: the latest]",
)
@click.option("--once", is_flag=True, help="Exit at the end of the log: 3 if the stream is halted, or 4 if blocked.")
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object on each line.")
def tail(name: str, position: int | None, once: bool, path: Path, as_json: bool) -> None:
    """Print puts and removals as they are applied, from the destination alone, until Ctrl-C.

    Only a record's latest change is kept, so one that is soon replaced may not show.

    \b
    Example: consumer tail search-cache --from 0 --json
    """
    config, told = load(path), None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_destination(config, name, "read") as database, contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                with database.read() as sql:
                    schema.require_current(sql)
                    row = streams.named(sql, name, int(time.time() * 1000)) or stored_row(sql, config, name)
                    position = row.progress.position if position is None else position
                    found, known = changes.after(sql, row, position, PAGE_ENTRIES), changes.is_known(sql, row, position)
            except Retryable as error:
                if once:
                    raise
                told = tell(f"{error.message} Trying again.", told)
                time.sleep(RETRY_SECONDS)
                continue
            if found and not known:
                tell(f"The log of {name} has no position {position}, so removals may be missing. Use --from 0.", None)
            if found:
                click.echo("\n".join(line_of(it, as_json) for it in found))
                position = found[-1].position
            if len(found) < PAGE_ENTRIES:
                told = tell(standstill(row, position), told)
                if once:
                    sys.exit(exit_code_of([row.state]))
                time.sleep(POLL_SECONDS)


def line_of(it: Applied, as_json: bool) -> str:
    if as_json:
        return json.dumps(msgspec.structs.asdict(it))
    return printable(
        f"{it.applied_at}  {it.stream}  {it.position}  {it.action:7}  {it.record_id}  {it.reason or ''}"
    ).rstrip()


def standstill(row: StreamRow, position: int) -> str | None:
    """Why no line may come, since silence would look like an idle source."""
    if row.state in STANDING_STILL:
        return f"{row.name} is {row.state}, so nothing is being applied. See `consumer status`."
    if position > row.progress.position:
        return f"The log of {row.name} ends before position {position}: that is another mirror's, or this was restored."
    return None


def tell(note: str | None, last: str | None) -> str | None:
    if note and note != last:
        click.echo(printable(completed(note)), err=True)
    return note
