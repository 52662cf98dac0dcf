import contextlib
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click

from consumer.base.files import is_postgres, mistake_in, read_secret
from consumer.base.runtime import share_one_heap, tune_interpreter
from consumer.cli.terminal import config_option, confirm, json_option, print_json, progress_bar, say
from consumer.config import load
from consumer.errors import Misconfigured
from consumer.store import moving
from consumer.text import UNPRINTABLE, plural

SQLITE_BYTES_LEAST = 512  # This is SQLite's smallest page.


@click.command()
@click.option("--to", metavar="URL", help="Move to this PostgreSQL URL, or to a new SQLite file at this path.")
@click.option(
    "--to-file",
    type=Path,
    metavar="FILE",
    help="Read the target's URL from this file, which keeps its password private.",
)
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
    source = moving.Location(config.destination_url(), config.destination.schema_name)
    if cancel:
        cancelled = moving.cancel(source)
        said = "Cancelled the move. Start the workers again." if cancelled else "No move is under way."
        return print_json({"cancelled": cancelled}) if as_json else say(said)
    target = target_of(to if to is not None else read_secret("target URL", to_file), schema)
    tune_interpreter()
    share_one_heap()
    with contextlib.ExitStack() as stack:
        bar: list[Callable[[float], None]] = []

        def advance(fraction: float) -> None:  # The bar starts only after any question has been answered.
            bar[:] = bar or [stack.enter_context(progress_bar("Moving the mirror"))]
            bar[0](fraction)

        done = moving.move(source, target, partial(confirm_leaving, yes=yes), advance)
    if as_json:
        return print_json(done._asdict())
    say(f"Moved {plural(done.records, 'record')} of {plural(done.streams, 'stream')} to {done.target}.")
    if done.tables_left:
        say(f"These tables stayed behind: {', '.join(done.tables_left)}.")
    say(f"Next: set [destination] to the new mirror in {path}, start the workers, and point your readers there.")
    say(f"The retired mirror at {done.source} still holds every record's text. Delete it once nothing reads it.")


def target_of(url: str, schema: str | None) -> moving.Location:
    """Checks the target's URL and schema, and returns them as a place to move to."""
    if mistake_in(url) or not url.strip():  # The URL is never quoted, since it may hold a password.
        raise Misconfigured("The target must be the path of a SQLite file, a postgresql:// URL, or host=... dbname=...")
    if schema is not None and not re.fullmatch("[a-z_][a-z0-9_]{0,62}", schema):
        raise Misconfigured("--schema takes up to 63 lower-case letters, digits and underscores, and no digit first.")
    if is_postgres(url):
        return moving.Location(url, schema)
    if schema:
        raise Misconfigured("--schema is for PostgreSQL only. Remove it.")
    if UNPRINTABLE.search(url):
        raise Misconfigured("The target's path holds a control character, or is not UTF-8. Name another file.")
    path = Path(url).expanduser()
    if os.path.isdir(path):
        raise Misconfigured(f"{path} is a folder. Name a new file, such as {path / 'mirror.db'}.")
    if os.path.isfile(path) and 0 < path.stat().st_size < SQLITE_BYTES_LEAST:
        raise Misconfigured(f"{path} is not a SQLite database. If it holds the target's URL, name it with --to-file.")
    return moving.Location(str(path), None)


def confirm_leaving(tables: Sequence[str], *, yes: bool) -> None:
    said = (
        f"These tables are not ours, and would stay behind: {', '.join(tables)}. A handler gets every record again, "
        "but no past event, so what it counted or logged cannot be rebuilt."
    )
    confirm(said, yes=yes, advice="to move all the same, add --yes")
