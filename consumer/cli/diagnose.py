import sys
from operator import itemgetter
from pathlib import Path
from typing import Any, NoReturn

import click

from consumer.app.members import load
from consumer.base.globs import is_glob
from consumer.base.text import listed
from consumer.cli import many
from consumer.cli.findings import print_gaps
from consumer.cli.jobs import on_stream
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import cell, print_json, print_table, say
from consumer.cli.selection import bulk_step, command, selected
from consumer.config import Config
from consumer.engine.jobs.diagnose import diagnosis
from consumer.errors import exit_code_of
from consumer.ops.worker import tally
from consumer.reasons import STATES, State


@click.command()
@stream_argument
@config_option
@json_option
def diagnose(name: str, path: Path, as_json: bool) -> None:
    """Show a stream's witness beside the server's positions, the verdict, and the next command.

    It changes nothing. Exits 3 if the stream is halted or would halt, and 4 if it is blocked.

    \b
    Example: consumer diagnose search-cache
    """
    config = load(path)
    if is_glob(name):
        diagnose_many(config, name, as_json)
    found = on_stream(config, name, diagnosis)
    print_json(found) if as_json else show(found)
    sys.exit(exit_code_of([found["state"]]))


def diagnose_many(config: Config, pattern: str, as_json: bool) -> NoReturn:
    outcome = many.on_each(config, selected(config.streams, pattern), diagnosis, "Diagnosing")
    found = sorted(outcome.done.values(), key=lambda it: (STATES.index(it["state"]), it["stream"]))
    states, halts = tally(it["state"] for it in found), [it["reason"] for it in found if it["state"] == State.HALTED]
    steps = [it["next"] for it in found if it["next"]]
    resumable = len(halts) > 1 and all(step.startswith("run `consumer resume") for step in steps[: len(halts)])
    step = f"run {command('resume', pattern)}" if resumable else bulk_step(pattern, halts) or next(iter(steps), None)
    columns: many.Columns = {
        "state": itemgetter("state"),
        "reason": itemgetter("reason"),
        "applied": lambda it: (it.get("witness") or {}).get("applied"),
        "tip": lambda it: it.get("tip"),
        "lost at most": lambda it: (it.get("fork") or {}).get("lost_at_most"),
    }
    total = f"Diagnosed {many.counted(outcome)}: {listed([f'{n:,} {state}' for state, n in states.items()])}."
    many.report(pattern, outcome, columns, total, step, as_json=as_json, code=exit_code_of(states))


def show(found: dict[str, Any]) -> None:
    reason = f" ({found['reason']})" if found["reason"] else ""
    say(f"{found['stream']}: {found['state']}{reason}", colour="red" if reason else None)
    say()
    if "witness" in found:
        print_table(("what", "position", "server says"), positions(found))
        say()
    say(found["verdict"])
    if found["halt"] and found["verdict"] not in found["halt"]:
        say(f"When it halted: {found['halt'].rpartition(' Next: ')[0]}")
    if fork := found.get("fork"):
        survivor = f"{cell(fork['survives'])}, applied at {fork['survives_at']}"
        say(f"The last position known to survive: {'none' if fork['survives'] is None else survivor}.")
        least, most = fork["lost_at_least"], fork["lost_at_most"]
        lost = f"{most:,}" if least == most else f"at least {least:,}, at most {most:,}"
        say(f"Applied positions lost: {lost}.")
    print_gaps(found)
    for limit in found["limits"]:
        say(limit)
    if found["next"]:
        say(f"Next: {found['next']}.")


def positions(found: dict[str, Any]) -> list[tuple[object, ...]]:
    witness, checkpoint = found["witness"] or {}, found.get("checkpoint") or {}
    if "checkpoint" not in found:  # a source that keeps none
        return [("witness", witness.get("applied"), found["witness_status"])]
    return [
        ("witness: applied", witness.get("applied"), None),
        ("witness: horizon", witness.get("horizon"), found["witness_status"]),
        ("server checkpoint", checkpoint.get("position"), found["checkpoint_status"]),
        ("journal baseline", found["baseline"], None),
        ("journal tip", found["tip"], None),
    ]
