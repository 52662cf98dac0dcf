from collections.abc import Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import click

from consumer.app import load
from consumer.base.files import Key
from consumer.base.runtime import retry
from consumer.cli import jobs
from consumer.cli.findings import unseen_note
from consumer.cli.jobs import NotApplicable, network_on, require_begun
from consumer.cli.terminal import (
    command,
    config_option,
    json_option,
    key_options,
    parse_time,
    print_error,
    print_table,
    say,
    stream_argument,
)
from consumer.config import Config
from consumer.engine.stream import Stream
from consumer.errors import Misconfigured
from consumer.losses import KIND_OF, Kind
from consumer.recovery.incident import unseen_after
from consumer.recovery.put_back import Choice, PutBack
from consumer.sources.qilbeedb.put_back import Why
from consumer.sources.qilbeedb.source import Qilbee
from consumer.sources.qilbeedb.writes import WriteClient
from consumer.store import Access
from consumer.text import plural, timestamp

KINDS = list(KIND_OF.values())
TABLE_ROWS = 1000
CAUTIONS = (
    "A record that is created again gets a new id, author and creation time. metadata.restored_from has the old id.",
    "Its attached vectors and its relations are gone.",
    "An update or a review names the writer's key as its author, and makes the record's attached vectors stale.",
    "The application must not also replay its lost writes, or they are made twice.",
)
REASONS: Mapping[Why, str] = {
    "conflict": "our version was lost, and the record has also changed since the restore",
    "unknown": "the evidence does not show that it is safe to write",
    "superseded": "a later reconcile kept a newer version of the record",
    "not_selected": "--only leaves it out",
    "too_recent": "it was last written at or after --before",
    "changed": "the record has been changed or deleted since the reconcile",
    "expired": "it has expired",
    "source_changed": "a record that it derives from has changed or is gone",
    "ends_derived": "the write would end a derived record that may be newer than the restore. "
    "If that record may go, delete it and run this again",
    "hidden": "the record is hidden, and only a key with memory_review can learn its revision",
    "already_sent": "an earlier put-back has already created a copy of it",
    "too_large": "its command is over the server's limit of 64 KiB",
    "refused": "the server does not accept it as a valid record",
}

before_option = click.option(
    "--before",
    metavar="TIME",
    callback=parse_time,
    help="Put back only rows that were last written before this time. The default zone is UTC.",
)
only_option = click.option(
    "--only", type=click.Choice(KINDS), multiple=True, help="Put back only this kind of lost write. May be repeated."
)


@click.command("put-back")
@stream_argument
@config_option
@click.option("--apply", "applying", is_flag=True, help="Write to the source. Without this, only the plan is printed.")
@key_options
@before_option
@only_option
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

    STREAM is a name or a glob. This never overwrites a later write, and is safe beside a running worker. If it is
    interrupted, the same command finishes the job.

    \b
    Example: consumer put-back search-cache --apply --key-file writer.key
    """
    key = writers_key("--apply", key_file, key_env) if applying else None
    config, choice = load(path), Choice(only, before)
    job, label = partial(plan_or_apply, config, choice, key), "Putting back" if applying else "Planning"
    access: Access = "write" if applying else "read"
    report(name, jobs.on_each(config, name, job, label, access=access, handler=False), choice, applying, as_json)


def writers_key(option: str, key_file: Path | None, key_env: str | None) -> Key:
    if not (key_file or key_env):
        raise Misconfigured(f"{option} needs a writer's key. Name it with --key-file or --key-env.")
    return Key(key_file, key_env)


def put_back_for(config: Config, choice: Choice, key: Key | None, stream: Stream) -> PutBack:
    """Returns the put-back job of a stream. Raises if its source cannot be written to."""
    if not isinstance(stream.source, Qilbee):
        raise NotApplicable(
            f"Nothing can be written back to {stream.source.kind}, the source of {stream.name}. "
            f"Read the kept rows with `consumer history {stream.name} --export lost.jsonl`."
        )
    keyed = key and stream.descriptor.open(config.stream(stream.name), network_on(stream.destination.runtime), key)
    return PutBack(stream, stream.source, WriteClient(keyed) if isinstance(keyed, Qilbee) else None, choice)


async def plan_or_apply(config: Config, choice: Choice, key: Key | None, stream: Stream) -> dict[str, Any]:
    """Puts back a stream's kept rows or, if there is no key, returns the plan."""
    job = put_back_for(config, choice, key, stream)
    require_begun(await stream.stored(), "put back")
    if key is None:
        verified_at = await stream.destination.read(partial(unseen_after, stream_id=stream.id))
        return {"stream": stream.name, "applied": False, "last_verified_at": verified_at, **await job.plan()}
    await retry(job.require_reconciled, stream.backoff())
    async with job.permission():
        return {"stream": stream.name, "applied": True, **await job.apply()}


def report(pattern: str, outcome: jobs.Outcome, choice: Choice, applied: bool, as_json: bool) -> NoReturn:
    totals, step = outcome.totals(KINDS), None
    notes = summary_of(outcome, "Put back into" if applied else "Plan for")
    if any(totals.values()) and applied:
        step = f"for the old and new ids, run {command('history', pattern, '--export ids.jsonl')}"
    elif any(totals.values()):
        notes += [*CAUTIONS, *unseen_note(*outcome.done.values()), "Nothing has changed."]
        step = f"to apply it, run {command('put-back', pattern, *options_of(choice), '--apply --key-file writer.key')}"
    columns = {**jobs.fields(*KINDS), "left alone": lambda it: sum(it["reasons"].values())}
    code, show = report_failures(outcome), partial(print_result, choice=choice)
    jobs.report(pattern, outcome, columns, " ".join(notes), step, as_json=as_json, code=code, show=show)


def summary_of(outcome: jobs.Outcome, verb: str) -> list[str]:
    """Returns the total for many streams, and then a sentence for each reason to leave rows alone."""
    left_alone = [f"Left alone, {count:,} {why}: {REASONS[why]}." for why, count in outcome.merged("reasons").items()]
    return [f"{verb} {jobs.counted(outcome)}: {counts_of(outcome.totals(KINDS))}.", *left_alone]


def counts_of(result: Mapping[str, Any]) -> str:
    return ", ".join(plural(result[kind], kind.removesuffix("s")) for kind in KINDS)


def options_of(choice: Choice) -> list[str]:
    """Returns the options that repeat this choice in a suggested command."""
    before = [] if choice.before_millis is None else [f"--before {timestamp(choice.before_millis)}"]
    return [*(f"--only {kind}" for kind in choice.only), *before]


def report_failures(outcome: jobs.Outcome) -> int:
    """Says which rows the server could not take, and returns the exit code.

    Any other reason to leave a row alone is a decision, not a failure.
    """
    code = 0
    for name, result in outcome.done.items():
        reasons = result["reasons"]
        failed = [f"{reasons[why]:,} because {REASONS[why]}" for why in ("too_large", "refused") if why in reasons]
        if failed and result["applied"]:
            code = 1
            print_error(
                f"Some rows of {name} could not be put back: {'; '.join(failed)}. The rest is done, and these stay "
                f"kept: `consumer history {name} --export lost.jsonl`"
            )
    return code


def print_result(result: dict[str, Any], choice: Choice) -> None:
    name, options = result["stream"], "".join(f" {option}" for option in options_of(choice))
    say(f"{'Put back into' if result['applied'] else 'Plan for'} {name}: {counts_of(result)}.")
    print_left_alone(result)
    if not any(result[kind] for kind in KINDS):
        say("There is nothing more to put back." if result["applied"] else "There is nothing to put back.")
    elif result["applied"]:
        say("Once a worker has applied these writes, it erases their kept text and no longer counts them as lost.")
        say(f"For the old and new ids: `consumer history {name} --export ids.jsonl`")
    else:
        for line in (*CAUTIONS, *unseen_note(result)):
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
        say(f"To close the incident without them: `consumer history {result['stream']} --export lost.jsonl --prune`")
        say()
