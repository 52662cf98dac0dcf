import asyncio
import logging
import sys
from pathlib import Path

import click

from consumer.app.daemon import Daemon
from consumer.base import logs
from consumer.base.runtime import share_one_heap, tune_interpreter
from consumer.cli.erasure import show_text_option
from consumer.cli.log_level import log_level_option
from consumer.cli.options import config_option


@click.command()
@config_option
@click.option("--once", is_flag=True, help="Catch up, commit, deliver and exit. Opens no port.")
@click.option("--streams", "patterns", metavar="GLOB", multiple=True, help="Run only the streams that match.")
@show_text_option
@log_level_option
def run(path: Path, once: bool, patterns: tuple[str, ...]) -> None:
    """Follow the streams. SIGHUP reloads them, and SIGTERM stops them.

    \b
    Example: consumer run --once --streams 'shop-*'
    """
    logs.configure(logging.INFO)
    tune_interpreter()
    share_one_heap()
    sys.exit(asyncio.run(Daemon(path, patterns, once=once).run()))
