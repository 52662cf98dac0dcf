from pathlib import Path

import click

from consumer.app.members import load
from consumer.cli.jobs import on_stream
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import print_json, say
from consumer.engine.jobs.resume import resume as resume_stream


@click.command()
@stream_argument
@config_option
@json_option
def resume(name: str, path: Path, as_json: bool) -> None:
    """Check a stream again, and clear its halt only if the cause is gone.

    \b
    Example: consumer resume search-cache
    """
    cleared = on_stream(load(path), name, resume_stream, access="write")
    if as_json:
        print_json({"stream": name, "cleared": cleared})
    else:
        said = f"cleared {cleared}" if cleared else "was not halted, and its check is clean"
        say(f"{name}: {said}. A running worker carries on by itself.")
