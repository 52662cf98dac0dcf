from pathlib import Path
from typing import Any

import click

from consumer.app.members import load
from consumer.base.globs import is_glob
from consumer.cli import many
from consumer.cli.jobs import on_stream
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import print_json, say
from consumer.cli.selection import selected
from consumer.engine.jobs.resume import resume as resume_stream
from consumer.engine.stream import Stream


@click.command()
@stream_argument
@config_option
@json_option
def resume(name: str, path: Path, as_json: bool) -> None:
    """Check a stream again, and clear its halt only if the cause is gone.

    \b
    Example: consumer resume search-cache
    """
    config = load(path)
    if is_glob(name):
        outcome = many.on_each(config, selected(config.streams, name), job, "Resuming", access="write")
        cleared = sum(bool(it["cleared"]) for it in outcome.done.values())
        total = f"Checked {many.counted(outcome)}, and cleared {cleared:,}. A running worker carries on by itself."
        many.report(name, outcome, many.fields("cleared"), total, as_json=as_json)
    result = on_stream(config, name, job, access="write")
    if as_json:
        print_json(result)
    else:
        said = f"cleared {result['cleared']}" if result["cleared"] else "was not halted, and its check is clean"
        say(f"{name}: {said}. A running worker carries on by itself.")


async def job(stream: Stream) -> dict[str, Any]:
    return {"stream": stream.name, "cleared": await resume_stream(stream)}
