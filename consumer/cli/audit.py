import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from consumer.app import assembly
from consumer.app.members import load
from consumer.base.globs import is_glob
from consumer.base.runtime import Threads
from consumer.cli import many
from consumer.cli.jobs import journal_of, run_job
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import print_json, progress_bar, say
from consumer.cli.selection import selected
from consumer.config import Config
from consumer.net.network import Network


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
    if is_glob(name):
        audit_many(config, name, as_json)

    async def job(runtime: Threads) -> dict[str, Any]:
        journal = journal_of(config, name, assembly.network_on(runtime))
        with progress_bar(f"Auditing {name}") as advance:
            return await journal.audit(advance)

    found = run_job(name, job)
    if as_json:
        print_json({"stream": name, **found})
    else:
        show(name, found)
    sys.exit(0 if found["intact"] else 1)


def audit_many(config: Config, pattern: str, as_json: bool) -> NoReturn:
    async def job(network: Network, name: str) -> dict[str, Any]:
        return {"stream": name, **await journal_of(config, name, network).audit(lambda fraction: None)}

    outcome = many.for_each(selected(config.streams, pattern), job, "Auditing")
    damaged = len(outcome.done) - outcome.total("intact")
    total = f"Audited {many.counted(outcome)}, {outcome.total('links_checked'):,} links: {damaged:,} damaged."
    columns = {"journal": lambda it: "intact" if it["intact"] else "damaged", **many.fields("links_checked", "tip")}
    step = "have the server's storage repaired" if damaged else None
    many.report(pattern, outcome, columns, total, step, as_json=as_json, code=int(bool(damaged)))


def show(name: str, found: dict[str, Any]) -> None:
    covered = "no link"
    if found["tip"] is not None:
        covered = "{links_checked:,} links, from position {checked_after:,} to {checked_through:,}".format(**found)
    if found["intact"]:
        say(f"The journal of {name} is intact. Checked {covered}, its tip when the audit began.", colour="green")
    else:
        say(f"The journal of {name} is damaged. Checked {covered}; the next page has a broken link.", colour="red")
        say("Next: have the server's storage repaired.")
