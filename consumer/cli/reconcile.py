import shlex
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click

from consumer.app.members import load
from consumer.base.globs import is_glob, matching
from consumer.cli import many
from consumer.cli.erasure import show_text_option
from consumer.cli.findings import counts, differences, kept_notes, next_after, print_causes, print_samples
from consumer.cli.jobs import on_stream
from consumer.cli.options import config_option, json_option
from consumer.cli.output import print_json, say
from consumer.cli.selection import command, selected
from consumer.config.values import identifier
from consumer.engine.jobs import reconcile as engine
from consumer.engine.jobs.findings import KINDS
from consumer.engine.stream import Stream
from consumer.errors import Misconfigured
from consumer.ops.status import statuses
from consumer.reasons import State
from consumer.store import Access

EVIDENCE_BYTES_MAX = 2048
OWN_EVIDENCE = "with your ticket or a note in place of REF"


@click.command()
@click.argument("name", metavar="[STREAM]", required=False)
@config_option
@click.option("--all-halted", is_flag=True, help="Every halted stream, or those that a glob matches.")
@click.option("--apply", "applying", is_flag=True, help="Repair. Without it, only print the plan.")
@click.option("--evidence", metavar="REF", help="A ticket or a note, kept in the history and in the server's receipt.")
@json_option
@show_text_option
def reconcile(
    name: str | None,
    path: Path,
    all_halted: bool,
    applying: bool,
    evidence: str | None,
    as_json: bool,
) -> None:
    """Make a mirror equal to its source, keeping each row that the source has lost.

    It is safe beside a running worker. If it is interrupted, the same command finishes the job.

    \b
    Example: consumer reconcile search-cache --apply --evidence INC-1234
    """
    pattern = "*" if name is None and all_halted else name
    if pattern is None or (all_halted and not is_glob(pattern)):
        raise Misconfigured("Name one stream or a glob, or give --all-halted.")
    evidence = checked(evidence) if applying else None
    config, job = load(path), partial(plan_or_apply, evidence=evidence)
    access: Access = "write" if applying else "read"
    label = "Reconciling" if applying else "Comparing"
    if is_glob(pattern):
        names = selected(config.streams, name) if name else list(config.streams)
        if all_halted:
            halted = [it["name"] for it in statuses(config).configured if it["state"] == State.HALTED]
            if not (names := sorted(matching(halted, pattern))):
                return print_json({"streams": []}) if as_json else say("No stream is halted.")
        outcome = many.on_each(config, names, job, label, access=access)
        asked = " ".join([*([shlex.quote(name)] if name else []), *["--all-halted"] * all_halted])
        report_many(pattern, outcome, None if applying else asked, as_json)
    result = on_stream(config, pattern, job, access=access, label=f"{label} {pattern}")
    print_json(result) if as_json else (print_outcome if applying else print_plan)(pattern, result)


def checked(evidence: str | None) -> str:
    if evidence is None:
        raise Misconfigured("--apply needs --evidence REF: a ticket or a note that says why.")
    if evidence.strip() == "REF":
        raise Misconfigured("REF is a placeholder. Give --evidence your ticket or a note that says why.")
    try:
        return identifier(EVIDENCE_BYTES_MAX)(evidence)
    except ValueError as error:
        raise Misconfigured(f"--evidence {error}. Give a short reference, such as a ticket's number.") from None


async def plan_or_apply(stream: Stream, evidence: str | None) -> dict[str, Any]:
    result = await (engine.plan(stream) if evidence is None else engine.reconcile(stream, evidence))
    return {"stream": stream.name, "applied": evidence is not None, **result}


def report_many(pattern: str, outcome: many.Outcome, planned: str | None, as_json: bool) -> NoReturn:
    """`planned` has the arguments that chose the streams, if this was only the plan."""
    causes, totals = outcome.merged("causes"), outcome.totals(KINDS)
    if planned:
        total = f"Plan for {many.counted(outcome)}: {differences(totals)}. Nothing has changed."
        step = f"to apply it, {OWN_EVIDENCE}, run `consumer reconcile {planned} --apply --evidence REF`"
    else:
        total = f"Reconciled {many.counted(outcome)}: {counts(totals)}. A running worker carries on by itself."
        step = next_after(causes, pattern) or f"to prove the result, run {command('verify', pattern)}"
    total = " ".join([total, *kept_notes(causes, "It would keep" if planned else "It kept")])
    columns = {**many.fields(*KINDS), "kept": lambda it: sum(it.get("causes", {}).values())}
    many.report(pattern, outcome, columns, total, step if outcome.done else None, as_json=as_json)


def print_plan(name: str, plan: dict[str, Any]) -> None:
    say(f"Plan for {name}: {differences(plan)}.")
    print_samples(plan)
    print_causes(plan["causes"], "It would keep")
    say(f"Nothing has changed. To apply it, {OWN_EVIDENCE}: `consumer reconcile {name} --apply --evidence REF`")


def print_outcome(name: str, done: dict[str, Any]) -> None:
    if done["already_done"]:
        say(f"{name} was already reconciled with this evidence and still matches the server, so nothing changed.")
    say(f"Reconciled {name} into epoch {done['epoch']}: {counts(done)}.", colour="green")
    say(f"A running worker carries on by itself. To prove the result: `consumer verify {name}`")
    print_causes(done.get("causes", {}), "It kept", name)
