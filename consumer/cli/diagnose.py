from operator import itemgetter
from pathlib import Path
from typing import Any

import click

from consumer.app import load
from consumer.cli import jobs
from consumer.cli.findings import print_gaps
from consumer.cli.terminal import cell, command, config_option, json_option, print_table, say, stream_argument
from consumer.engine.commands import diagnosis
from consumer.errors import exit_code_of
from consumer.ops.overview import tally
from consumer.reasons import RESUME, STATES, State, advice_for_all
from consumer.text import listed


@click.command()
@stream_argument
@config_option
@json_option
def diagnose(name: str, path: Path, as_json: bool) -> None:
    """Compare a stream's witness with the server's positions, and print the verdict and the next command.

    STREAM is a name or a glob. This changes nothing. Exits 3 if a stream is halted or would halt, and 4 if one is
    blocked.

    \b
    Example: consumer diagnose search-cache
    """
    outcome = jobs.on_each(load(path), name, diagnosis, "Diagnosing")
    found = sorted(outcome.done.values(), key=lambda it: (STATES.index(it["state"]), it["stream"]))
    states, halts = tally(it["state"] for it in found), [it["reason"] for it in found if it["state"] == State.HALTED]
    steps = [it["next"] for it in found if it["next"]]
    resumable = len(halts) > 1 and all(it["next"] == RESUME.format(stream=it["stream"]) for it in found[: len(halts)])
    step = f"run {command('resume', name)}" if resumable else advice_for_all(name, halts) or next(iter(steps), None)
    columns: jobs.Columns = {
        "state": itemgetter("state"),
        "reason": itemgetter("reason"),
        "applied": lambda it: (it.get("witness") or {}).get("applied"),
        "tip": lambda it: it.get("tip"),
        "lost at most": lambda it: (it.get("fork") or {}).get("lost_at_most"),
    }
    total = f"Diagnosed {jobs.counted(outcome)}: {listed([f'{n:,} {state}' for state, n in states.items()])}."
    jobs.report(name, outcome, columns, total, step, as_json=as_json, code=exit_code_of(states), show=show)


def show(found: dict[str, Any]) -> None:
    reason = f" ({found['reason']})" if found["reason"] else ""
    say(f"{found['stream']}: {found['state']}{reason}", colour="red" if reason else None)
    say()
    if "witness" in found:
        print_table(("what", "position", "server says"), positions(found))
        say()
    say(found["verdict"])
    if found["halt"] and found["verdict"] not in found["halt"]:
        say(f"When it halted: {found['halt']}")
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
    if "checkpoint" not in found:  # This source keeps no checkpoint.
        return [("witness", witness.get("applied"), found["witness_status"])]
    return [
        ("witness: applied", witness.get("applied"), None),
        ("witness: horizon", witness.get("horizon"), found["witness_status"]),
        ("server checkpoint", checkpoint.get("position"), found["checkpoint_status"]),
        ("journal baseline", found["baseline"], None),
        ("journal tip", found["tip"], None),
    ]
