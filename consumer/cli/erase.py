import contextlib
from pathlib import Path

import click

from consumer.cli.terminal import config_option, say
from consumer.config import load
from consumer.store import database_of


@click.command()
@config_option
def erase(path: Path) -> None:
    """Remove the remains of deleted text from the mirror's files now, and exit 0 once they are gone.

    This works beside a running worker, whose writes pause meanwhile. On PostgreSQL, it prints the statement for you to
    run.

    \b
    Example: consumer erase
    """
    with contextlib.closing(database_of(load(path), "write")) as database:
        database.erase()
    say(f"Nothing that the mirror has deleted remains in the files of {database.label}.")
