from pathlib import Path

import click

from consumer.app import load
from consumer.base.files import Key
from consumer.cli import jobs
from consumer.cli.jobs import selected, with_journal
from consumer.cli.terminal import config_option, json_option, key_options, say, stream_argument
from consumer.net import Network
from consumer.sources.qilbeedb import admin


@click.command()
@stream_argument
@config_option
@key_options
@json_option
def activate(name: str, path: Path, key_file: Path | None, key_env: str | None, as_json: bool) -> None:
    """Start the journal of a stream's scope on the server. Repeating this is harmless.

    STREAM is a name or a glob. The key needs memory_read and memory_write. If you name no key, the stream's own key is
    tried.

    \b
    Example: consumer activate search-cache --key-file writer.key
    """
    config, key = load(path), Key(key_file, key_env) if key_file or key_env else None

    async def job(network: Network, stream: str, advance: jobs.Advance) -> jobs.Result:
        baseline, was_active = await admin.activate(with_journal(config, stream), network, key)
        return {"stream": stream, "baseline": baseline, "already_active": was_active}

    outcome = jobs.for_each(name, selected(config.streams, name), job, "Activating")
    total = f"Activated {jobs.counted(outcome)}, of which {outcome.total('already_active'):,} were active already."
    columns: jobs.Columns = {"journal": lambda it: "was active" if it["already_active"] else "started"}
    jobs.report(name, outcome, columns, total, as_json=as_json, show=show)


def show(done: jobs.Result) -> None:
    name, baseline = done["stream"], done["baseline"]
    if done["already_active"]:
        say(f"The journal of {name} was already active, from position {baseline:,}.")
    else:
        say(f"Started the journal of {name} at position {baseline:,}. A waiting worker carries on by itself.")
