import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import click

from consumer.app.members import load
from consumer.cli.options import config_option, json_option
from consumer.cli.output import print_json, print_table, say
from consumer.errors import exit_code_of
from consumer.ops.problems import BULK_REPAIR, TROUBLED_STATES, problems_of
from consumer.ops.status import leftovers_note, statuses
from consumer.reasons import State

COLOURS = dict.fromkeys(TROUBLED_STATES, "yellow") | {State.HALTED: "red", State.BLOCKED: "red"}
ROWS_MAX = 40
MESSAGES_MAX = 5


@click.command()
@config_option
@json_option
@click.option("--all", "show_all", is_flag=True, help=f"List every stream, not only the first {ROWS_MAX}.")
def status(path: Path, as_json: bool, show_all: bool) -> None:
    """Show each stream's state, trouble first. Exits 3 if one is halted, or 4 if one is blocked.

    \b
    Example: consumer status --json
    """
    streams, leftovers, webhooks = statuses(load(path))
    if as_json:
        print_json({"streams": streams, "webhooks": webhooks})
    else:
        show(streams, len(streams) if show_all else ROWS_MAX)
        for webhook in webhooks[: None if show_all else MESSAGES_MAX]:
            say()
            say("{stream}: {kind} {webhook} is {state}. {reason} See `consumer outbox`.".format(**webhook))
        if leftovers:
            say()
            say(leftovers_note(leftovers))
    sys.exit(exit_code_of({stream["state"] for stream in streams}))


def show(streams: list[dict[str, Any]], rows_max: int) -> None:
    shown = streams[:rows_max]
    print_table(
        ("stream", "state", "reason", "applied", "pending", "records", "verified at", "position"),
        [row_of(stream) for stream in shown],
        [COLOURS.get(stream["state"]) for stream in shown],
    )
    if len(streams) > len(shown):
        counts = ", ".join(f"{count} {state}" for state, count in Counter(s["state"] for s in streams).items())
        say(f"... and {len(streams) - len(shown)} more (--all lists them). In all: {counts}.")
    notes = [f"{s['name']}: {s['message']}" for s in shown if s["message"]]
    problems = problems_of(streams, (), {}, now := time.time(), now)
    notes += [f"{it.stream}: {it.cause} Next: {it.step}." for it in problems if it.condition not in TROUBLED_STATES]
    notes += [
        "{name}: coverage gaps: {coverage_gaps} (see `consumer diagnose {name}`). ".format(**s) + " ".join(s["limits"])
        for s in shown
        if s["limits"]
    ]
    for note in notes[: MESSAGES_MAX if len(streams) > rows_max else None]:
        say()
        say(note)
    if problems and problems[0].condition != State.STOPPED:
        say()
        if sum(problem.condition == State.HALTED for problem in problems) > 1:
            say(BULK_REPAIR)
        say(f"For the full procedure, run `consumer runbook {problems[0].section}`.")


def row_of(stream: dict[str, Any]) -> tuple[object, ...]:
    """The position has no commas, so that it can be given to `tail --from`."""
    figures = (stream[key] for key in ("reason", "source_position", "pending_positions", "records", "verified_at"))
    return stream["name"], state_of(stream), *figures, str(stream["position"])


def state_of(stream: dict[str, Any]) -> str:
    fraction = stream["load_fraction"] if stream["state"] == State.LOADING else None
    return str(stream["state"]) + ("" if fraction is None else f" {fraction:.0%}")
