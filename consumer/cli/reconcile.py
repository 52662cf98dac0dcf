import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from consumer.app.members import load
from consumer.cli.erasure import show_text_option
from consumer.cli.findings import counts, differences, print_causes, print_samples
from consumer.cli.jobs import on_stream
from consumer.cli.options import config_option, json_option
from consumer.cli.output import print_error, print_json, say
from consumer.config import Config
from consumer.config.values import identifier
from consumer.engine.jobs import reconcile as engine
from consumer.errors import ConsumerError, Misconfigured
from consumer.ops.status import statuses

EVIDENCE_BYTES_MAX = 2048
OWN_EVIDENCE = "with your ticket or a note in place of REF"


@click.command()
@click.argument("name", metavar="[STREAM]", required=False)
@config_option
@click.option("--all-halted", is_flag=True, help="Every halted stream, one after another.")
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
    if (name is None) != all_halted:
        raise Misconfigured("Name one stream, or give --all-halted.")
    evidence = checked(evidence) if applying else None
    config = load(path)
    if name is not None:
        result = one(config, name, evidence, as_json)
        return print_json(result) if as_json else None
    results, code = [], 0
    for halted in [stream["name"] for stream in statuses(config).configured if stream["state"] == "halted"]:
        try:
            results.append(one(config, halted, evidence, as_json))
        except ConsumerError as problem:  # one stream's trouble does not stop the others
            if isinstance(problem.__context__, KeyboardInterrupt):
                raise
            print_error(f"{halted}: {problem.message.removeprefix(f'{halted}: ')}")
            results.append({"stream": halted, "error": problem.message})
            code = code or problem.exit_code
    if as_json:
        print_json({"streams": results})
    elif not results:
        say("No stream is halted.")
    elif len(results) > 1 and not applying:
        say(f"To apply every plan, {OWN_EVIDENCE}: `consumer reconcile --all-halted --apply --evidence REF`")
    sys.exit(code)


def checked(evidence: str | None) -> str:
    if evidence is None:
        raise Misconfigured("--apply needs --evidence REF: a ticket or a note that says why.")
    if evidence.strip() == "REF":
        raise Misconfigured("REF is a placeholder. Give --evidence your ticket or a note that says why.")
    try:
        return identifier(EVIDENCE_BYTES_MAX)(evidence)
    except ValueError as error:
        raise Misconfigured(f"--evidence {error}. Give a short reference, such as a ticket's number.") from None


def one(config: Config, name: str, evidence: str | None, quiet: bool) -> dict[str, Any]:
    if evidence is None:
        result = on_stream(config, name, engine.plan, label=f"Comparing {name}")
    else:
        job = partial(engine.reconcile, evidence=evidence)
        result = on_stream(config, name, job, access="write", label=f"Reconciling {name}")
    if not quiet:
        (print_plan if evidence is None else print_outcome)(name, result)
    return {"stream": name, "applied": evidence is not None, **result}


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
