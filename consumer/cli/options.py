"""The options that commands share."""

import os
from pathlib import Path

import click


def config_path(ctx: click.Context, _: click.Parameter, value: str | None) -> Path:
    return Path(value or ctx.find_root().obj or os.environ.get("CONSUMER_CONFIG") or "config.toml")


config_option = click.option(
    "--config",
    "path",
    metavar="FILE",
    callback=config_path,
    help="[default: $CONSUMER_CONFIG, or ./config.toml]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
stream_argument = click.argument("name", metavar="STREAM")
