"""Printing. Text from a record, a server or a config is shown as text, never as markup or escapes."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import click

from consumer.base.hints import completed, completed_json
from consumer.base.text import printable
from consumer.errors import ConsumerError


def print_json(value: object) -> None:
    """An iterator inside it is printed as a list, an item at a time, so it may be of any length."""
    sys.stdout.writelines(json_pieces(completed_json(value), "\n"))
    click.echo()


def json_pieces(value: object, newline: str) -> Iterator[str]:
    if isinstance(value, dict):
        opening, closing, items = "{", "}", ((f"{json.dumps(str(name))}: ", item) for name, item in value.items())
    elif isinstance(value, list | tuple | Iterator):
        opening, closing, items = "[", "]", (("", item) for item in value)
    else:
        yield json.dumps(value)
        return
    comma = ""
    yield opening
    for name, item in items:
        yield f"{comma}{newline}  {name}"
        yield from json_pieces(item, newline + "  ")
        comma = ","
    yield newline + closing if comma else closing


def say(text: str = "", *, colour: str | None = None) -> None:
    """For our own messages, whose hints it completes. A record's text goes in a table."""
    click.secho(printable(completed(text)), fg=colour)


def print_error(message: str) -> None:
    click.echo(f"Error: {completed(message)}", err=True)


def confirm(question: str) -> None:
    if not click.confirm(printable(question), err=True):
        raise ConsumerError("Nothing was deleted.")


def cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if type(value) is int else printable(str(value))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], colours: Sequence[str | None] = ()) -> None:
    """One line a row, never cut or wrapped, so that ids can be copied and lines searched."""
    from rich.cells import cell_len, set_cell_size

    lines = [[header.upper() for header in headers], *([cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        text = "  ".join(map(set_cell_size, line, widths)).rstrip()
        click.secho(text, bold=number == 0, fg=colours[number - 1] if number and colours else None)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float | None], None]]:
    """Takes the fraction done, or None if that is unknown. Silent unless on a terminal."""
    if not sys.stderr.isatty():
        yield lambda fraction: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(label)), total=None)
        yield lambda fraction: bar.update(task, total=None if fraction is None else 1, completed=fraction)
