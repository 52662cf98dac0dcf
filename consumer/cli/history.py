import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from consumer.app.members import load
from consumer.base.files import new_file
from consumer.base.text import timestamp
from consumer.cli import export
from consumer.cli.erasure import erase_now
from consumer.cli.findings import counts, print_causes
from consumer.cli.jobs import open_destination, stored_row
from consumer.cli.options import config_option, json_option, stream_argument, yes_option
from consumer.cli.output import confirm, print_json, print_table, progress_bar, say
from consumer.errors import Misconfigured
from consumer.store import history as stored
from consumer.store import kept


@click.command()
@stream_argument
@config_option
@click.option("--export", "target", metavar="FILE", help="Write the displaced rows as JSON Lines. - is stdout.")
@click.option("--prune", "pruning", is_flag=True, help="Delete the displaced rows; with --export, those exported.")
@click.option("--record", "record_id", metavar="ID", help="With --prune, only what is kept of this record.")
@yes_option
@json_option
def history(
    name: str, path: Path, target: str | None, pruning: bool, record_id: str | None, yes: bool, as_json: bool
) -> None:
    """List a stream's halts, resumptions and reconciliations, and export or prune the rows that these displaced.

    An export is private to its owner, and never replaces a file. --prune asks first, but only on a terminal.

    \b
    Example: consumer history search-cache --export lost.jsonl
    """
    if target == "-" and (pruning or as_json):
        raise Misconfigured("--export - takes all of stdout, and may not be kept. Name a file, or give it alone.")
    if record_id is not None and not (pruning and record_id.isprintable()):
        raise Misconfigured("--record takes the id of one record to erase, and goes with --prune.")
    config, exported, pruned = load(path), None, None
    with open_destination(config, name, "write" if pruning else "read") as database:
        with database.read() as sql:  # one snapshot, so that the mark is that of the export
            stream_id = stored_row(sql, config, name).id
            entries, summary = stored.entries(sql, stream_id), kept.summary(sql, stream_id)
            mark, total = kept.mark(sql, stream_id), sum(summary.causes.values()) + summary.put_back
            if target is not None:
                opened = contextlib.nullcontext(sys.stdout) if target == "-" else new_file(Path(target))
                with opened as file, progress_bar(f"Exporting {name}") as advance:
                    exported = export.export(sql, name, stream_id, file, lambda rows: advance(rows / total))
        if pruning:
            if total and record_id is None and not yes and sys.stdin.isatty():
                confirm(f"Delete {total:,} displaced rows of {name}? They may be the only copy of lost writes.")
            pruned = export.prune(database, stream_id, mark, record_id)
            erase_now(database)
    events = [{"at": timestamp(entry.at_millis), "kind": entry.kind, **entry.detail} for entry in entries]
    if as_json:
        totals = {"displaced": summary.actions, "causes": summary.causes, "put_back": summary.put_back}
        print_json({"stream": name, "events": events, **totals, "exported": exported, "pruned": pruned})
        return
    if target is None and not pruning:
        show(name, events, summary)
    if exported is not None and target != "-":
        say(f"Exported {exported:,} displaced rows to {target}.")
    if pruned == 0 and record_id is not None:
        say(f"{name} has no kept row of {record_id!r}.")
    elif pruned is not None:
        say(f"Pruned {pruned:,} displaced rows.")


def show(name: str, events: list[dict[str, Any]], summary: kept.Summary) -> None:
    if not events:
        say(f"{name} has never halted.")
        return
    rows = [(event["at"], event["kind"], event["reason"], str(event["epoch"]), detail(event)) for event in events]
    print_table(("at", "event", "reason", "epoch", "detail"), rows)
    if any(summary.causes.values()):
        say()
        print_causes(summary.causes, "It keeps", name)
    if summary.put_back:
        say(f"{summary.put_back:,} rows have been put back. The export has their old and new ids, and no text.")


def detail(event: dict[str, Any]) -> str | None:
    if event["kind"] != "reconciled":
        return event.get("message", "").partition(" Next: ")[0] or None
    said = f"evidence {event['evidence']}; {counts(event)}"
    receipt = event["receipt"]
    return f"{said}; receipt for checkpoint revision {receipt['checkpoint']['revision']}" if receipt else said
