from pathlib import Path
from typing import Any

import click

from consumer.app import load
from consumer.cli import jobs
from consumer.cli.terminal import config_option, json_option, say, stream_argument
from consumer.engine.commands import resume as resume_stream
from consumer.engine.stream import Stream


@click.command()
@stream_argument
@config_option
@json_option
def resume(name: str, path: Path, as_json: bool) -> None:
    """Check a stream again, and clear its halt only if the cause is gone.

    STREAM is a name or a glob.

    It exits 3 if the cause is still there. It also ends a block if the check succeeds, and makes a blocked worker try
    again at once.

    \b
    Example: consumer resume search-cache
    """
    outcome = jobs.on_each(load(path), name, job, "Resuming", access="write")
    cleared = sum(bool(it["cleared"]) for it in outcome.done.values())
    total = f"Checked {jobs.counted(outcome)}, and cleared {cleared:,}. A running worker carries on by itself."
    jobs.report(name, outcome, jobs.fields("cleared"), total, as_json=as_json, show=show)


def show(result: jobs.Result) -> None:
    said = f"cleared {result['cleared']}" if result["cleared"] else "was not halted, and its check is clean"
    say(f"{result['stream']}: {said}. A running worker carries on by itself.")


async def job(stream: Stream) -> dict[str, Any]:
    return {"stream": stream.name, "cleared": await resume_stream(stream)}
