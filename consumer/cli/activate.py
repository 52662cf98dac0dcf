from pathlib import Path

import click

from consumer.app import assembly
from consumer.app.members import load
from consumer.base.runtime import Threads
from consumer.base.secrets import Key
from consumer.cli.jobs import journal_of, run_job
from consumer.cli.options import config_option, json_option, key_options, stream_argument
from consumer.cli.output import print_json, say


@click.command()
@stream_argument
@config_option
@key_options
@json_option
def activate(name: str, path: Path, key_file: Path | None, key_env: str | None, as_json: bool) -> None:
    """Start the journal of a stream's scope. Repeating it is harmless.

    It needs a key with memory_read and memory_write. With none named, it tries the stream's own.

    \b
    Example: consumer activate search-cache --key-file writer.key
    """
    config = load(path)

    async def job(runtime: Threads) -> tuple[int, bool]:
        key = Key(key_file, key_env) if key_file or key_env else None
        return await journal_of(config, name, assembly.network_on(runtime), key).activate()

    baseline, was_active = run_job(name, job)
    if as_json:
        print_json({"stream": name, "baseline": baseline, "already_active": was_active})
    elif was_active:
        say(f"The journal of {name} was already active, from position {baseline:,}.")
    else:
        say(f"Started the journal of {name} at position {baseline:,}. A waiting worker carries on by itself.")
