import sys
from collections.abc import Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import click

from consumer.app.members import load
from consumer.base.globs import is_glob
from consumer.base.secrets import Key
from consumer.base.text import timestamp
from consumer.cli import many
from consumer.cli.jobs import NotApplicable, network_on, on_stream, require_begun
from consumer.cli.options import config_option, json_option, key_options, moment, stream_argument
from consumer.cli.output import print_error, print_json, print_table, say
from consumer.cli.selection import command, selected
from consumer.config import Config
from consumer.engine.jobs import put_back as engine
from consumer.engine.jobs.put_back_tasks import Choice
from consumer.engine.stream import Stream
from consumer.errors import Misconfigured
from consumer.losses import KIND_OF, Kind, Why
from consumer.store import Access

KINDS = list(KIND_OF.values())
TABLE_ROWS = 1000
CAUTION = (
    "Records that are created again get new ids, authors and creation times; metadata.restored_from has the",
    "old id. Attached vectors and relations are gone. The application must not also replay its lost writes,",
    "or they are made twice.",
)
REASONS: Mapping[Why, str] = {
    "conflict": "our version was lost, and the record has also changed since the restore",
    "unknown": "the evidence does not say that it was lost",
    "superseded": "a later reconcile kept another version of the record",
    "not_selected": "--only leaves it out",
    "too_recent": "it was last written at or after --before",
    "changed": "the record has been changed or deleted since the reconcile",
    "expired": "it has expired",
    "source_changed": "its sources are not what it cited",
    "ends_derived": "the write would end a derived record that may be newer than the restore. "
    "If that record may go, delete it and run this again",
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
    key, label = (Key(key_file, key_env), "Putting back") if applying else (None, "Planning")
    job = partial(plan_or_apply, config, choice, key)
    access: Access = "write" if applying else "read"
    if is_glob(name):
        outcome = many.on_each(config, selected(config.streams, name), job, label, access=access, handler=False)
        report_many(name, outcome, choice, applying, as_json)
    result = on_stream(config, name, job, access=access, label=f"{label} {name}", handler=False)
    if as_json:
        print_json(result)
    else:
        print_result(result, choice)
    if problem := problem_of(result):
        print_error(problem)
        sys.exit(1)


async def plan_or_apply(config: Config, choice: Choice, key: Key | None, stream: Stream) -> dict[str, Any]:
    """With no key, the plan."""
    name = stream.name
    writer = stream.descriptor.source_writer(config.stream(name), network_on(stream.destination.runtime), key)
    if writer is None:
        raise NotApplicable(
            f"Nothing can be written back to {stream.source.kind}, the source of {name}. "
            f"Read the kept rows with `consumer history {name} --export lost.jsonl`."
        )
    require_begun(await stream.stored(), "put back")
    result = await engine.put_back(stream, writer, choice, apply=key is not None)
    empty = {} if result["reasons"] else {"left_alone": iter(())}  # frees its temporary database
    return {"stream": name, "applied": key is not None, **result, **empty}


def report_many(pattern: str, outcome: many.Outcome, choice: Choice, applied: bool, as_json: bool) -> NoReturn:
    totals, reasons, step = outcome.totals(KINDS), outcome.merged("reasons"), None
    counts = ", ".join(f"{count:,} {kind}" for kind, count in totals.items())
    notes = [f"{'Put back into' if applied else 'Plan for'} {many.counted(outcome)}: {counts}."]
    notes += [f"Left alone, {count:,} {why}: {REASONS[why]}." for why, count in reasons.items()]
    if any(totals.values()) and applied:
        step = f"for the old and new ids, run {command('history', pattern, '--export ids.jsonl')}"
    elif any(totals.values()):
        notes += [*CAUTION, "Nothing has changed."]
        step = f"to apply it, run {command('put-back', pattern, *options_of(choice), '--apply --key-file writer.key')}"
    columns = {**many.fields(*KINDS), "left alone": lambda it: sum(it["reasons"].values())}
    code = int(any(map(problem_of, outcome.done.values())))
    many.report(pattern, outcome, columns, " ".join(notes), step, as_json=as_json, code=code)


def options_of(choice: Choice) -> list[str]:
    before = [] if choice.before_millis is None else [f"--before {timestamp(choice.before_millis)}"]
    return [*(f"--only {kind}" for kind in choice.only), *before]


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
    options = "".join(f" {option}" for option in options_of(choice))
    say(f"Put back into {name}: {counts}." if result["applied"] else f"Plan for {name}: {counts}.")
    print_left_alone(result)
    if not any(result[kind] for kind in KINDS):
        say("There is nothing more to put back." if result["applied"] else "There is nothing to put back.")
    elif result["applied"]:
        say("Their kept text is erased once a worker has applied these writes.")
        say(f"For the old and new ids: `consumer history {name} --export ids.jsonl`")
    else:
        for line in CAUTION:
            say(line)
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
