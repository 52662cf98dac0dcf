import contextlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click

from consumer.base.location import is_postgres, mistake_in
from consumer.base.runtime import share_one_heap, tune_interpreter
from consumer.base.secrets import read_secret
from consumer.base.text import UNPRINTABLE, printable
from consumer.cli.jobs import explained
from consumer.cli.options import config_option, json_option
from consumer.cli.output import print_json, progress_bar, say
from consumer.config import load
from consumer.errors import ConsumerError, Misconfigured
from consumer.store import moving

SQLITE_BYTES_LEAST = 512  # its smallest page


@click.command()
@click.option("--to", metavar="URL", help="A PostgreSQL URL, or the path of a new SQLite file.")
@click.option("--to-file", type=Path, metavar="FILE", help="Or a file that holds it, which keeps a password private.")
@click.option("--schema", metavar="NAME", help="The PostgreSQL schema to move into.")
@click.option("--yes", is_flag=True, help="Leave your own tables behind without asking.")
@click.option("--cancel", is_flag=True, help="Give up an interrupted move, and use the old mirror again.")
@config_option
@json_option
def move(
    to: str | None, to_file: Path | None, schema: str | None, yes: bool, cancel: bool, path: Path, as_json: bool
) -> None:
    """Copy the mirror to another database, check the copy, and retire the old one. The server is not contacted.

    Running workers stop. If it is interrupted, the same command finishes the job.

    \b
    Example: consumer move --to-file postgres.url --schema witness
    """
    if (to is not None) + (to_file is not None) + cancel != 1:
        raise click.UsageError("Give one of --to, --to-file and --cancel.")
    config = load(path)
    source = moving.Place(config.destination_url(), config.destination.schema_name)
    if cancel:
        with explained(""):
            cancelled = moving.cancel(source)
        said = "Cancelled the move. Start the workers again." if cancelled else "No move is under way."
        return print_json({"cancelled": cancelled}) if as_json else say(said)
    target = target_of(to if to is not None else read_secret("target URL", to_file), schema)
    tune_interpreter()
    share_one_heap()
    with explained(""), contextlib.ExitStack() as stack:
        bar: list[Callable[[float], None]] = []

        def advance(fraction: float) -> None:  # the bar starts only after the question
            bar[:] = bar or [stack.enter_context(progress_bar("Moving the mirror"))]
            bar[0](fraction)

        done = moving.move(source, target, partial(agree, yes=yes), advance)
    if as_json:
        return print_json(done._asdict())
    say(f"Moved {done.records:,} records of {done.streams:,} stream{'s' * (done.streams != 1)} to {done.target}.")
    if done.tables_left:
        say(f"These tables stayed behind: {', '.join(done.tables_left)}.")
    say(f"Next: set [destination] to the new mirror in {path}, start the workers, and point your readers there.")
    say(f"The retired mirror at {done.source} still holds every record's text. Delete it once nothing reads it.")


def target_of(url: str, schema: str | None) -> moving.Place:
    if mistake_in(url) or not url.strip():  # never quoted, since it may hold a password
        raise Misconfigured("The target must be the path of a SQLite file, a postgresql:// URL, or host=... dbname=...")
    if schema is not None and not re.fullmatch("[a-z_][a-z0-9_]{0,62}", schema):
        raise Misconfigured("--schema takes up to 63 lower-case letters, digits and underscores, and no digit first.")
    if is_postgres(url):
        return moving.Place(url, schema)
    if schema:
        raise Misconfigured("--schema is for PostgreSQL only. Remove it.")
    if UNPRINTABLE.search(url):
        raise Misconfigured("The target's path holds a control character, or is not UTF-8. Name another file.")
    path = Path(url).expanduser()
    if os.path.isdir(path):
        raise Misconfigured(f"{path} is a folder. Name a new file, such as {path / 'mirror.db'}.")
    if os.path.isfile(path) and 0 < path.stat().st_size < SQLITE_BYTES_LEAST:
        raise Misconfigured(f"{path} is not a SQLite database. If it holds the target's URL, name it with --to-file.")
    return moving.Place(str(path), None)


def agree(tables: Sequence[str], *, yes: bool) -> None:
    said = (
        f"These tables are not ours, and would stay behind: {', '.join(tables)}. A handler gets every record again, "
        "but no past event, so what it counted or logged cannot be rebuilt."
    )
    if not (yes or sys.stdin.isatty()):
        raise Misconfigured(f"{said} Nothing has changed. To move all the same, add --yes.")
    if not (yes or click.confirm(printable(f"{said} Go on?"), err=True)):
        raise ConsumerError("Nothing has changed.")
