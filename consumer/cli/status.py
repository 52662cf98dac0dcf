import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import click

from consumer.app.members import load
from consumer.base.globs import is_glob, matching
from consumer.cli.options import config_option, json_option
from consumer.cli.output import print_json, print_table, say
from consumer.cli.selection import bulk_step, selected
from consumer.errors import exit_code_of
from consumer.ops.problems import BULK_REPAIR, TROUBLED_STATES, problems_of
from consumer.ops.status import leftovers_note, statuses
from consumer.reasons import State

COLOURS = dict.fromkeys(TROUBLED_STATES, "yellow") | {State.HALTED: "red", State.BLOCKED: "red"}
ROWS_MAX = 40
MESSAGES_MAX = 5


@click.command()
@click.argument("name", metavar="[STREAM]", required=False)
@config_option
@json_option
@click.option("--all", "show_all", is_flag=True, help=f"List every stream, not only the first {ROWS_MAX}.")
def status(name: str | None, path: Path, as_json: bool, show_all: bool) -> None:
    """Show each stream's state, trouble first. STREAM is a name or a glob.

    Exits 3 if one is halted, or 4 if one is blocked.

    \b
    Example: consumer status --json
    """
    config = load(path)
    streams, leftovers, webhooks = statuses(config)
    if name is not None:
        names = set(selected(config.streams, name))
        streams = [it for it in streams if it["name"] in names]
        webhooks = [it for it in webhooks if it["stream"] in names]
        leftovers = matching(leftovers, name)
    if as_json:
        print_json({"streams": streams, "webhooks": webhooks})
    else:
        show(streams, len(streams) if show_all or name else ROWS_MAX, name if name and is_glob(name) else None)
        if config.groups and not config.members:
            say("No group has a member yet. A worker finds them in its key's grants, or `consumer discover` does.")
        for webhook in webhooks[: None if show_all else MESSAGES_MAX]:
            say()
            say("{stream}: {kind} {webhook} is {state}. {reason} See `consumer outbox`.".format(**webhook))
        if leftovers:
            say()
            say(leftovers_note(leftovers))
    sys.exit(exit_code_of({stream["state"] for stream in streams}))


def show(streams: list[dict[str, Any]], rows_max: int, pattern: str | None) -> None:
    shown = streams[:rows_max]
    print_table(
        ("stream", "state", "reason", "applied", "pending", "records", "verified at", "position"),
        [row_of(stream) for stream in shown],
        [COLOURS.get(stream["state"]) for stream in shown],
    )
    counts = ", ".join(f"{count} {state}" for state, count in Counter(s["state"] for s in streams).items())
    problems = problems_of(streams, (), {}, now := time.time(), now)
    if pattern:
        say()
        say(f"In all: {counts}, with {sum(s['records'] for s in streams):,} records.")
        if problems:
            first, halts = problems[0], [it.reason for it in problems if it.condition == "halted" and it.reason]
            own = f"{first.stream}: {first.cause}" + (first.step and f" Next: {first.step}.")
            say(f"Next: {step}." if (step := bulk_step(pattern, halts)) else own)
        return
    if len(streams) > len(shown):
        say(f"... and {len(streams) - len(shown)} more (--all lists them). In all: {counts}.")
    notes = [f"{s['name']}: {s['message']}" for s in shown if s["message"]]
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
