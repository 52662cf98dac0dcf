import sys
from pathlib import Path
from typing import Any

import click

from consumer.app.members import load
from consumer.cli.findings import print_gaps
from consumer.cli.jobs import on_stream
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import cell, print_json, print_table, say
from consumer.engine.jobs.diagnose import diagnosis
from consumer.errors import exit_code_of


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
    found = on_stream(load(path), name, diagnosis)
    print_json(found) if as_json else show(found)
    sys.exit(exit_code_of([found["state"]]))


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
