import sys
from pathlib import Path
from typing import Any

import click

from consumer.app.members import load
from consumer.base.runtime import Threads
from consumer.cli.jobs import journal_of, run_job
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import print_json, progress_bar, say


@click.command()
@stream_argument
@config_option
@json_option
def audit(name: str, path: Path, as_json: bool) -> None:
    """Have the server check its journal's links, and state the range covered. Exits 1 if one is broken.

    A restored journal is intact too: only `diagnose` compares it with the mirror.

    \b
    Example: consumer audit search-cache
    """
    config = load(path)

    async def job(runtime: Threads) -> dict[str, Any]:
        journal = journal_of(config, name, runtime)
        with progress_bar(f"Auditing {name}") as advance:
            return await journal.audit(advance)

    found = run_job(name, job)
    if as_json:
        print_json({"stream": name, **found})
    else:
        show(name, found)
    sys.exit(0 if found["intact"] else 1)


def show(name: str, found: dict[str, Any]) -> None:
    covered = "no link"
    if found["tip"] is not None:
        covered = "{links_checked:,} links, from position {checked_after:,} to {checked_through:,}".format(**found)
    if found["intact"]:
        say(f"The journal of {name} is intact. Checked {covered}, its tip when the audit began.", colour="green")
    else:
        say(f"The journal of {name} is damaged. Checked {covered}; the next page has a broken link.", colour="red")
        say("Next: have the server's storage repaired.")
