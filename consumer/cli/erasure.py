"""What commands do so that deleted text is gone: they erase it from the files, and print none into a log."""

import time

import click

from consumer.base.privacy import ask_for_text
from consumer.store.database import Database

PATIENCE_SECONDS = 5
PAUSE_SECONDS = 0.05  # between steps, so that a worker keeps writing

show_text_option = click.option(
    "--show-text",
    is_flag=True,
    expose_value=False,
    callback=lambda _, __, asked: ask_for_text(asked),
    help="Show records' text in samples and tracebacks, even away from a terminal.",
)


def erase_now(database: Database) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        gone = True
        for gone in database.erase(now=True):
            time.sleep(0 if gone else PAUSE_SECONDS)
        if gone:
            return
        if time.monotonic() > deadline:
            click.echo(
                f"Warning: the deleted text is still in the files of {database.label}, since a reader holds a "
                "transaction open or the disk is full. Once that ends, a worker or `consumer run --once` clears it.",
                err=True,
            )
            return
