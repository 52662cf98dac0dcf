import sys
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import click

from consumer.app import assembly
from consumer.app.members import load
from consumer.base.secrets import Key
from consumer.base.text import timestamp
from consumer.cli.jobs import on_stream
from consumer.cli.options import config_option, json_option, key_options, moment, stream_argument
from consumer.cli.output import print_error, print_json, print_table, say
from consumer.config import Config
from consumer.engine.jobs import put_back as engine
from consumer.engine.jobs.put_back_tasks import Choice
from consumer.engine.stream import Stream
from consumer.errors import Misconfigured
from consumer.losses import KIND_OF, Kind, Why

KINDS = list(KIND_OF.values())
TABLE_ROWS = 1000
REASONS: Mapping[Why, str] = {
    "conflict": "our version was lost, and the record has also changed since the restore",
    "unknown": "the evidence does not say that it was lost",
    "superseded": "a later reconcile kept another version of the record",
    "not_selected": "--only leaves it out",
    "too_recent": "it was last written at or after --before",
    "changed": "the record has been changed or deleted since the reconcile",
    "expired": "it has expired",
    "source_changed": "its sources are not what it cited",
    "ends_derived": "the write would end a derived record made since the restore",
    "hidden": "the record is hidden, and only a key with memory_review can learn its revision",
    "already_sent": "an earlier put-back has already written it",
    "too_large": "its command is over the server's limit of 64 KiB",
    "refused": "the server does not accept it as a valid record",
}


@click.command("put-back")
@stream_argument
@config_option
@click.option("--apply", "applying", is_flag=True, help="Write to the source. Without it, only print the plan.")
@key_options
@click.option("--before", metavar="TIME", callback=moment, help="Only rows last written before this; UTC by default.")
@click.option("--only", type=click.Choice(KINDS), multiple=True, help="Only rows that lost this. May be repeated.")
@json_option
def put_back(
    name: str,
    path: Path,
    applying: bool,
    key_file: Path | None,
    key_env: str | None,
    before: int | None,
    only: tuple[Kind, ...],
    as_json: bool,
) -> None:
    """Write back to the source what a restore lost, from the rows that a reconcile kept.

    It never overwrites a later write, and is safe beside a running worker. If it is interrupted, the same command
    finishes the job.

    \b
    Example: consumer put-back search-cache --apply --key-file writer.key
    """
    if applying and not (key_file or key_env):
        raise Misconfigured("--apply needs a writer's key. Name it with --key-file or --key-env.")
    config, choice = load(path), Choice(only, before)
    result = one(config, name, choice, Key(key_file, key_env) if applying else None)
    if as_json:
        print_json(result)
    else:
        print_result(result, choice)
    if problem := problem_of(result):
        print_error(problem)
        sys.exit(1)


def one(config: Config, name: str, choice: Choice, key: Key | None) -> dict[str, Any]:
    """With no key, the plan."""

    async def job(stream: Stream) -> dict[str, Any]:
        network = assembly.network_on(stream.destination.runtime)
        writer = stream.descriptor.source_writer(config.stream(name), network, key)
        if writer is None:
            raise Misconfigured(
                f"Nothing can be written back to {stream.source.kind}, the source of {name}. "
                f"Read the kept rows with `consumer history {name} --export lost.jsonl`."
            )
        return await engine.put_back(stream, writer, choice, apply=key is not None)

    label = f"Putting back {name}" if key else f"Planning {name}"
    result = on_stream(config, name, job, access="write" if key else "read", label=label, handler=False)
    return {"stream": name, "applied": key is not None, **result}


def problem_of(result: dict[str, Any]) -> str | None:
    """Any other reason to leave a row alone is a decision, and no failure."""
    reasons, name = result["reasons"], result["stream"]
    failed = [f"{reasons[why]:,} because {REASONS[why]}" for why in ("too_large", "refused") if why in reasons]
    if not (failed and result["applied"]):
        return None
    return (
        f"Some rows of {name} could not be put back: {'; '.join(failed)}. The rest is done, and these stay kept: "
        f"`consumer history {name} --export lost.jsonl`"
    )


def print_result(result: dict[str, Any], choice: Choice) -> None:
    name, counts = result["stream"], ", ".join(f"{result[kind]:,} {kind}" for kind in KINDS)
    options = "".join(f" --only {kind}" for kind in choice.only)
    options += "" if choice.before_millis is None else f" --before {timestamp(choice.before_millis)}"
    say(f"Put back into {name}: {counts}." if result["applied"] else f"Plan for {name}: {counts}.")
    print_left_alone(result)
    if not any(result[kind] for kind in KINDS):
        say("There is nothing more to put back." if result["applied"] else "There is nothing to put back.")
    elif result["applied"]:
        say("Their kept text is erased once a worker has applied these writes.")
        say(f"For the old and new ids: `consumer history {name} --export ids.jsonl`")
    else:
        say("Records that are created again get new ids, authors and creation times; metadata.restored_from has the")
        say("old id. Attached vectors and relations are gone. The application must not also replay its lost writes,")
        say("or they are made twice.")
        say(f"Nothing has changed. To apply it: `consumer put-back {name}{options} --apply --key-file writer.key`")


def print_left_alone(result: dict[str, Any]) -> None:
    while rows := list(islice(result["left_alone"], TABLE_ROWS)):
        say()
        print_table(("left alone", "cause", "reason"), (row.values() for row in rows))
    if result["reasons"]:
        say()
        for why, count in result["reasons"].items():
            say(f"{count:,} {why}: {REASONS[why]}.")
        say()
