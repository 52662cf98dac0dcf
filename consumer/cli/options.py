"""The options that commands share."""

import os
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import click

from consumer.base import hints
from consumer.base.text import millis_of, timestamp


def config_path(ctx: click.Context, _: click.Parameter, value: str | None) -> Path:
    path = Path(value or ctx.find_root().obj or os.environ.get("CONSUMER_CONFIG") or "config.toml")
    hints.use_config(path)
    return path


def variable_name(ctx: click.Context, _: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch("[A-Z_][A-Z0-9_]*", value):  # it may be the key, so it is not quoted
        raise click.BadParameter("must be the upper-case name of a variable, not the key.")
    return value


def moment(ctx: click.Context, _: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    try:
        timestamp(millis := millis_of(datetime.fromisoformat(value)))
    except (ValueError, OverflowError):
        raise click.BadParameter("must be a time such as 2027-01-04T03:00:00Z.") from None
    return millis


def key_options(command: Callable[..., None]) -> Callable[..., None]:
    """A key is never an argument, which other users could read."""
    file = click.option("--key-file", type=Path, metavar="FILE", help="The file that holds the key.")
    variable = click.option("--key-env", metavar="NAME", callback=variable_name, help="Or the variable that does.")
    return file(variable(command))


config_option = click.option(
    "--config",
    "path",
    metavar="FILE",
    callback=config_path,
    help="[default: $CONSUMER_CONFIG, or ./config.toml]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
stream_argument = click.argument("name", metavar="STREAM")
yes_option = click.option("--yes", is_flag=True, help="Delete without asking.")
