"""`consumer tail`: prints the events of `Mirror.follow`. Puts and removals go to stdout, and all else to stderr."""

import contextlib
import json
import logging
import signal
import sys
import time
from pathlib import Path

import click

from consumer.app import load
from consumer.base import logs
from consumer.base.selection import could_match, is_glob
from consumer.cli.jobs import open_destination, stored_rows
from consumer.cli.terminal import config_option, end_when_reader_leaves, stream_argument, warn
from consumer.errors import Retryable, exit_code_of
from consumer.events import Bookmark, Event, Follower
from consumer.reasons import State
from consumer.store import streams
from consumer.text import listed, printable, timestamp

STATES_SECONDS = 1  # After this long with no event, it looks for a stream that is halted, blocked or stopped.
IDLE_STATES = (State.HALTED, State.BLOCKED, State.STOPPED)


@click.command()
@stream_argument
@click.option(
    "--from",
    "position",
    type=click.IntRange(0),
    metavar="POSITION",
    help="Start after this position; 0 shows the whole mirror.  [default: the latest]",
)
@click.option(
    "--once",
    is_flag=True,
    help="Exit at the end of the log. The exit code is 3 if a stream is halted, and 4 if one is blocked.",
)
@click.option("--private", is_flag=True, help="Let a glob match private streams too.")
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object on each line.")
def tail(name: str, position: int | None, once: bool, private: bool, path: Path, as_json: bool) -> None:
    """Print puts and removals as they are applied, until Ctrl-C.

    STREAM is a name or a glob. This reads only the destination. The mirror keeps only each record's latest change, so a
    change that is soon replaced may not be printed.

    It says on stderr when a stream is halted, blocked or stopped. If the mirror was restored, rebuilt or dropped, it
    says so and prints that stream from the beginning. With a glob, --from takes only 0.

    \b
    Example: consumer tail 'support.*' --from 0 --json
    """
    if position and is_glob(name):
        raise click.UsageError("A position belongs to one stream. With a glob, --from can only be 0.")
    config, last_warning = load(path), None
    logs.configure(logging.ERROR)
    end_when_reader_leaves()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_destination(config, name, "read") as database, contextlib.suppress(KeyboardInterrupt):
        follower = Follower(database, [name], {}, private, allow_stale=True)
        with database.read() as sql:
            if not (is_glob(name) and could_match(name, config.streams, config.groups)):
                stored_rows(sql, config, name)  # This refuses a name that is misspelt.
            starts = {it.name: it.position if position is None else position for it in follower.heads(sql)}
        follower.bookmarks = {stream: Bookmark(start, start) for stream, start in starts.items()}
        while True:
            try:
                events = follower.wait(0 if once or last_warning is None else STATES_SECONDS)
                states = {} if events else states_of(follower)
            except Retryable as error:
                if once:
                    raise
                last_warning = warn_if_new(f"{error.message} Trying again.", last_warning)
                continue
            for stream in [event.stream for event in events if event.action == "reset"]:
                warn(f"The mirror of {stream} was restored, rebuilt or dropped. Its log follows in full.")
            click.echo("".join(f"{line_of(event, as_json)}\n" for event in events if event.record_id), nl=False)
            if not events:
                last_warning = warn_if_new(idle_warning(states), last_warning)
                if once:
                    sys.exit(exit_code_of(states.values()))


def line_of(event: Event, as_json: bool) -> str:
    at = timestamp(event.applied_at_millis or 0)
    if as_json:
        fields = {"stream": event.stream, "position": event.position, "record_id": event.record_id}
        return json.dumps(fields | {"action": event.action, "applied_at": at, "reason": event.reason})
    line = f"{at}  {event.stream}  {event.position}  {event.action:7}  {event.record_id}  {event.reason or ''}"
    return printable(line).rstrip()


def states_of(follower: Follower) -> dict[str, str]:
    with follower.database.read() as sql:
        rows = streams.every(sql, int(time.time() * 1000))
        return {it.name: rows[it.name].state for it in follower.heads(sql) if it.name in rows}


def idle_warning(states: dict[str, str]) -> str:
    """Returns a warning that names the streams which are not being applied, or "" if all are.

    Without it, the silence would look like an idle source.
    """
    still = [f"{name} is {state}" for name, state in sorted(states.items()) if state in IDLE_STATES]
    return f"{listed(still, 5)}, so nothing is being applied there. See `consumer status`." if still else ""


def warn_if_new(note: str, last: str | None) -> str:
    """Prints a warning unless it is the same as the last one, and returns it."""
    if note and note != last:
        warn(note)
    return note
