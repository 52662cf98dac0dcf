from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NoReturn

import click

from consumer.app import load
from consumer.app.drop import Drop, carry_out, plan_drop, require_reachable
from consumer.base.selection import is_glob
from consumer.cli import jobs
from consumer.cli.jobs import erase_now, open_destination, stored_rows
from consumer.cli.terminal import (
    command,
    config_option,
    confirm,
    json_option,
    say,
    show_text_option,
    stream_argument,
    warn,
    yes_option,
)
from consumer.config import Config
from consumer.errors import ConsumerError
from consumer.net import Network
from consumer.reasons import Reason
from consumer.text import listed


@click.command()
@stream_argument
@click.option("--everywhere", is_flag=True, help="First remove its records from its handler, webhooks and sinks.")
@config_option
@yes_option
@json_option
@show_text_option
def drop(name: str, everywhere: bool, path: Path, yes: bool, as_json: bool) -> None:
    """Retire a stream, and delete its records and its history from the destination.

    STREAM is a name or a glob. The server is not changed. The command says what it would delete, and then asks. Without
    a terminal, it needs --yes.

    The server's checkpoint cannot be deleted, so a later stream with the same consumer id halts as witness_missing.

    --everywhere also works after a plain drop, except for SteamCall. It reaches detached webhooks and sinks too, and
    exits 1 if one does not accept the removals. If the mirror was lost, run `consumer run --once` first.

    \b
    Example: consumer drop search-cache --yes
    """
    config = load(path, dropped=everywhere)
    with open_destination(config, name, "write") as database:
        with database.read() as sql:
            rows = stored_rows(sql, config, name, dropped=everywhere)
            drops = {it: plan_drop(sql, config, row, everywhere=everywhere) for it, row in rows.items()}
        total = describe_holdings(it.holdings for it in drops.values())
        for row in rows.values():
            if everywhere:
                with jobs.explained(row.name):
                    require_reachable(config, drops[row.name], warn)
            elif row.progress.drop_everywhere and not yes:  # This would leave the records in the receivers.
                raise ConsumerError(
                    f"A drop of {row.name} from everywhere has begun, and without --everywhere its records would stay "
                    "in its receivers and sinks.",
                    advice=f"finish it with `consumer drop {row.name} --everywhere`, or add --yes to leave them there",
                )
        what = f"{len(rows):,} streams ({listed(rows)})" if is_glob(name) else name
        begun = all(row.halted == Reason.DROPPING for row in rows.values())  # If so, it was confirmed before.
        confirm(f"Dropping {what} would delete {total}.", yes=yes or begun)

        async def job(network: Network, stream: str, advance: jobs.Advance) -> jobs.Result:
            destination = jobs.destination_on(network, database)
            await carry_out(config, drops[stream], destination, network, advance, warn)
            return {"stream": stream, "deleted": drops[stream].holdings}

        outcome = jobs.for_each(name, list(rows), job, "Dropping")
        erase_now(database)
    report(config, name, outcome, list(drops.values()), path, as_json)


def describe_holdings(held: Iterable[Mapping[str, int]]) -> str:
    """Adds up what the streams hold, and returns it in words."""
    total = Counter[str]()
    for counts in held:
        total.update(counts)
    return ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in total.items()) or "nothing"


def report(
    config: Config, pattern: str, outcome: jobs.Outcome, drops: list[Drop], path: Path, as_json: bool
) -> NoReturn:
    """Prints what was dropped, and what is left for the operator to do."""
    what = jobs.counted(outcome) if is_glob(pattern) else pattern
    notes = [f"Dropped {what}: {describe_holdings(it['deleted'] for it in outcome.done.values())}."]
    if any(it.leaves_copies for it in drops):
        notes.append("Handlers, receivers and sinks keep their copies.")
    if any(it.can_empty_later for it in drops):
        notes.append(f"To empty them, run {command('drop', pattern, '--everywhere')}.")
    if outcome.done.keys() & config.members.keys():
        notes.append(f"A member stays dropped. To follow it again, run {command('discover --again', pattern)}.")
    if written := [f"[streams.{it}]" for it in outcome.done if it in config.streams and it not in config.members]:
        notes.append(f"Next: remove {listed(written)} from {path}, or a worker's next start halts it or loads it anew.")
    columns: jobs.Columns = {
        "records": lambda it: it["deleted"]["records"],
        "displaced rows": lambda it: it["deleted"]["displaced_rows"],
    }
    jobs.report(pattern, outcome, columns, total := " ".join(notes), as_json=as_json, show=lambda done: say(total))
