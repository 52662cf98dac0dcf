"""Defines the options that commands share, and prints their output.

Text from a record, a server or a config is shown as text, never as markup or escapes. `consumer --help` loads this
file, so it imports nothing heavy at the top.
"""

import contextlib
import io
import json
import os
import re
import select
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import click

from consumer.errors import ConsumerError, Misconfigured, Retryable
from consumer.text import completed, completed_json, millis_of, printable, timestamp, use_config


def use_level(ctx: click.Context, _: click.Parameter, name: str | None) -> None:
    if name:  # These are imported only now, to keep `--help` quick.
        import logging

        from consumer.base import logs

        logs.choose(logging.getLevelNamesMapping()[name.upper()])


log_level_option = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    callback=use_level,
    expose_value=False,
    help="How much to log. debug adds each request and page, but never a record's text.",
)


# `fromisoformat` alone takes any character for the T, so it misreads a long number, or a date followed by a zone.
# It also reads a fraction of an hour or a minute as one of a second.
ISO_TIME = re.compile(r"\d{4}-?\d\d-?\d\d([T ]\d\d(:?\d\d(:?\d\d([.,]\d+)?)?)? ?(Z|[+-]\d\d(:?[0-5]\d)?)?)?")


def config_path(ctx: click.Context, _: click.Parameter, value: str | None) -> Path:
    """Returns the config's path, and remembers it for the commands that messages suggest."""
    path = Path(value or ctx.find_root().obj or os.environ.get("CONSUMER_CONFIG") or "config.toml")
    use_config(path)
    return path


def variable_name(ctx: click.Context, _: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch("[A-Z_][A-Z0-9_]*", value):  # It may be the key, so it is not quoted.
        raise click.BadParameter("must be the upper-case name of a variable, not the key.")
    return value


def parse_time(ctx: click.Context, _: click.Parameter, value: str | None) -> int | None:
    """Reads a time as Unix milliseconds. It refuses any form that could be taken for another time."""
    if value is None:
        return None
    if re.fullmatch("[0-9]{13}", text := value.strip().upper()):
        return int(text)
    with contextlib.suppress(ValueError, OverflowError):
        if ISO_TIME.fullmatch(text) and timestamp(millis := millis_of(datetime.fromisoformat(text))):
            return millis
    raise click.BadParameter("must be a time such as 2027-01-04T03:00:00Z, a date, or Unix milliseconds in 13 digits.")


def show_text(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    from consumer.base import logs  # It is imported only now, to keep `--help` quick.

    logs.ask_for_text(asked)


def key_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --key-file and --key-env. No option takes the key itself, since other users can read a command line."""
    file = click.option("--key-file", type=Path, metavar="FILE", help="Read the key from this file.")
    variable = click.option(
        "--key-env", metavar="NAME", callback=variable_name, help="Read the key from this environment variable."
    )
    return file(variable(command))


config_option = click.option(
    "--config",
    "path",
    metavar="FILE",
    callback=config_path,
    help="The config file.  [default: $CONSUMER_CONFIG, or ./config.toml]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
stream_argument = click.argument("name", metavar="STREAM")
show_text_option = click.option(
    "--show-text",
    is_flag=True,
    expose_value=False,
    callback=show_text,
    help="Show records' text in samples and tracebacks, even when the output is not a terminal.",
)
yes_option = click.option("--yes", is_flag=True, help="Delete without asking.")


def end_quietly() -> NoReturn:
    """Ends a command whose reader has gone, as `head` does, with the exit code that SIGPIPE would give.

    A usual exit would try to flush the closed pipe, and complain. Every command is safe to cut off at any moment.
    """
    os._exit(128 + signal.SIGPIPE)


@contextlib.contextmanager
def tolerant_output() -> Iterator[None]:
    """Spells out a character that the terminal's encoding lacks, and ends quietly if the output's reader has gone."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except BrokenPipeError:
        end_quietly()


def end_when_reader_leaves() -> None:
    """Ends the command as soon as its output's reader has gone.

    A command that prints nothing for a long time would otherwise never find that its pipe has closed.
    """

    def watch() -> None:
        pipe = select.poll()
        pipe.register(1, 0)  # Errors and hang-ups are reported without being asked for.
        if pipe.poll()[0][1] & (select.POLLERR | select.POLLHUP):
            end_quietly()

    threading.Thread(target=watch, daemon=True).start()


def print_json(value: object) -> None:
    """Prints a value as indented JSON. An iterator in it is printed as a list, without being held in memory."""
    sys.stdout.writelines(json_pieces(completed_json(value), "\n"))
    click.echo()


def json_pieces(value: object, newline: str) -> Iterator[str]:
    """Yields a value's JSON piece by piece. `newline` includes the current indentation."""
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


def command(verb: str, pattern: str, *options: str) -> str:
    """Returns a command for a message to suggest, in backticks."""
    return "`" + " ".join(["consumer", verb, shlex.quote(pattern), *options]) + "`"


def say(text: str = "", *, colour: str | None = None) -> None:
    """Prints one of our own messages, and adds --config to any command that it suggests.

    A record's text must go in a table instead, where nothing is added to it.
    """
    click.secho(printable(completed(text)), fg=colour)


def warn(text: str) -> None:
    """Prints one of our own messages to stderr, so that it stays apart from the command's result."""
    click.echo(printable(completed(text)), err=True)


def print_error(message: str) -> None:
    click.echo(f"Error: {completed(message)}", err=True)


def reassurance(error: ConsumerError) -> str:
    """Returns what a command adds to the message of an error that may pass by itself."""
    return " Nothing is lost: put that right, and run the same command again." if isinstance(error, Retryable) else ""


def confirm(warning: str, *, yes: bool, advice: str = "to do that, add --yes") -> None:
    """Asks whether to go on, unless `--yes` was given. Without a terminal it refuses, and gives the advice."""
    if not (yes or sys.stdin.isatty()):
        raise Misconfigured(f"{warning} Nothing has changed.", advice=advice)
    if not (yes or click.confirm(printable(f"{warning} Go on?"), err=True)):
        raise ConsumerError("Nothing has changed.")


def cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if type(value) is int else printable(str(value))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], colours: Sequence[str | None] = ()) -> None:
    """Prints a table. Rows are never cut or wrapped, so that ids can be copied and lines can be searched."""
    from rich.cells import cell_len, set_cell_size

    lines = [[header.upper() for header in headers], *([cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        text = "  ".join(map(set_cell_size, line, widths)).rstrip()
        click.secho(text, bold=number == 0, fg=colours[number - 1] if number and colours else None)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float | None], None]]:
    """Shows a progress bar if stderr is a terminal.

    It yields a function that takes the fraction done, or None if that is unknown.
    """
    if not sys.stderr.isatty():
        yield lambda fraction: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(label)), total=None)
        yield lambda fraction: bar.update(task, total=None if fraction is None else 1, completed=fraction)
