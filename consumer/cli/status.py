import sys
from pathlib import Path

import click

from consumer.app import load
from consumer.base.selection import is_glob, matching
from consumer.cli.jobs import selected
from consumer.cli.terminal import config_option, json_option, print_json, print_table, say
from consumer.errors import exit_code_of
from consumer.ops.overview import TROUBLED_STATES, Overview, leftovers_note, shared, stored_overview, tally
from consumer.ops.status import Status
from consumer.reasons import State
from consumer.text import listed

COLOURS: dict[str, str] = {**dict.fromkeys(TROUBLED_STATES, "yellow"), State.HALTED: "red", State.BLOCKED: "red"}
ROWS_MAX = 40
NOTES_MAX = 5


@click.command()
@click.argument("name", metavar="[STREAM]", required=False)
@config_option
@json_option
@click.option("--all", "show_all", is_flag=True, help=f"List every stream, not only the first {ROWS_MAX}.")
def status(name: str | None, path: Path, as_json: bool, show_all: bool) -> None:
    """Show each stream's state and what to do about it. Streams with a problem come first.

    STREAM is a name or a glob. This reads only the destination. Exits 3 if a stream is halted, and 4 if one is blocked.

    \b
    Example: consumer status --json
    """
    config = load(path)
    overview = stored_overview(config, None if name is None else selected(config.streams, name))
    if as_json:
        print_json(overview.as_json())
    else:
        print_streams(overview, None if show_all or name else ROWS_MAX, total=bool(name and is_glob(name)))
        print_problems(overview, name, None if show_all else NOTES_MAX)
        if leftovers := matching(overview.leftovers, name or "*"):
            say()
            say(leftovers_note(leftovers))
    sys.exit(exit_code_of({stream.state for stream in overview.streams}))


def print_streams(overview: Overview, rows_max: int | None, *, total: bool) -> None:
    streams, shown = overview.streams, overview.streams[:rows_max]
    headers = ("stream", "state", "reason", "reads", "applied", "pending", "records", "verified at")
    print_table(headers, [row_of(stream) for stream in shown], [COLOURS.get(stream.state) for stream in shown])
    if len(shown) < len(streams):
        say(f"... and {len(streams) - len(shown):,} more (--all lists them).")
    if total or len(shown) < len(streams):
        counts = ", ".join(f"{count:,} {state}" for state, count in tally(it.state for it in streams).items())
        say()
        say(f"In all: {counts}, with {sum(it.records for it in streams):,} records.")
    for stream in [it for it in shown if it.limits][:NOTES_MAX]:
        say()
        gaps = f"{stream.name}: coverage gaps: {stream.coverage_gaps} (see `consumer diagnose {stream.name}`)."
        say(" ".join([gaps, *stream.limits]))


def row_of(stream: Status) -> tuple[object, ...]:
    fraction = stream.load_fraction if stream.state == State.LOADING else None
    state = stream.state + ("" if fraction is None else f" {fraction:.0%}")
    figures = (stream.source_position, stream.pending_positions, stream.records, stream.verified_at)
    return stream.name, state, stream.reason, "served" if stream.readable else "refused", *figures


def print_problems(overview: Overview, pattern: str | None, causes_max: int | None) -> None:
    """Prints each problem once, however many streams share it. A glob gets only one next step for each."""
    brief = pattern is not None and is_glob(pattern)
    for problem in shared(overview.problems):
        first, causes = problem.first, problem.causes()
        say()
        say(problem.title + (f" ({first.reason})." if first.reason else "."), colour=COLOURS.get(first.condition))
        for seen, names in list(causes.items())[:causes_max]:
            say(f"{listed(names, NOTES_MAX)}: {seen}" if len(causes) > 1 else seen)
        if causes_max and len(causes) > causes_max:
            say(f"... and {len(causes) - causes_max:,} other causes (--all lists them).")
        for label, advice in problem.steps(pattern or "*")[: 1 if brief else None]:
            say(f"{label}: {advice}.")
        if not (brief or first.condition == State.STOPPED):
            stream = f" --stream {first.streams[0]}" if len(problem.streams) == 1 else ""
            say(f"For the full procedure, run `consumer runbook {first.runbook}{stream}`.")
