import asyncio
import logging
import sys
from pathlib import Path

import click

from consumer.app import daemon
from consumer.base import logs
from consumer.base.runtime import share_one_heap, tune_interpreter
from consumer.cli.terminal import config_option, log_level_option, show_text_option


@click.command()
@config_option
@click.option("--once", is_flag=True, help="Catch up, commit, deliver and then exit. No port is opened.")
@click.option(
    "--streams", "patterns", metavar="GLOB", multiple=True, help="Run only the streams that match. May be repeated."
)
@show_text_option
@log_level_option
def run(path: Path, once: bool, patterns: tuple[str, ...]) -> None:
    """Follow the streams, and keep their mirrors up to date.

    SIGHUP reloads the config, and SIGTERM stops the worker.

    With --once, it exits 3 if a stream is halted, and 4 if one is blocked. It exits 1 if a stream has no journal, if a
    minute passes without progress, or if a signal stops it first.

    \b
    Example: consumer run --once --streams 'shop-*'
    """
    logs.configure(logging.INFO)
    tune_interpreter()
    share_one_heap()
    sys.exit(asyncio.run(daemon.run(path, patterns, once=once)))
