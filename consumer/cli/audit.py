from pathlib import Path

import click

from consumer.app import load
from consumer.base.selection import is_glob
from consumer.cli import jobs
from consumer.cli.jobs import selected, with_journal
from consumer.cli.terminal import config_option, json_option, say, stream_argument
from consumer.errors import Waiting
from consumer.net import Network
from consumer.sources.qilbeedb import admin


@click.command()
@stream_argument
@config_option
@json_option
def audit(name: str, path: Path, as_json: bool) -> None:
    """Have the server check the links of a stream's journal, and print the range that it checked.

    STREAM is a name or a glob. Exits 1 if a link is broken. A restored journal passes this check too, so use `consumer
    diagnose` to compare the journal with the mirror.

    This works only for QilbeeDB. A broken link lies within 256 positions after the range that was checked.

    \b
    Example: consumer audit search-cache
    """
    config = load(path)

    async def job(network: Network, stream: str, advance: jobs.Advance) -> jobs.Result:
        try:
            return {"stream": stream, **await admin.audit(with_journal(config, stream), network, advance)}
        except Waiting as waiting:  # A glob passes over a scope that has no journal.
            raise jobs.NeverLoaded(waiting.about(stream).message) if is_glob(name) else waiting from None

    outcome = jobs.for_each(name, selected(config.streams, name), job, "Auditing")
    damaged = len(outcome.done) - outcome.total("intact")
    total = f"Audited {jobs.counted(outcome)}, {outcome.total('links_checked'):,} links: {damaged:,} damaged."
    columns = {"journal": lambda it: "intact" if it["intact"] else "damaged", **jobs.fields("links_checked", "tip")}
    step = "have the server's storage repaired" if damaged else None
    jobs.report(name, outcome, columns, total, step, as_json=as_json, code=int(bool(damaged)), show=show)


def show(found: jobs.Result) -> None:
    name, covered = found["stream"], "no link"
    if found["tip"] is not None:
        covered = "{links_checked:,} links, from position {checked_after:,} to {checked_through:,}".format(**found)
    if found["intact"]:
        say(f"The journal of {name} is intact. Checked {covered}, its tip when the audit began.", colour="green")
    else:
        say(f"The journal of {name} is damaged. Checked {covered}; the next page has a broken link.", colour="red")
        say("Next: have the server's storage repaired.")
