import contextlib
import sys
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import click

from consumer.app.members import load
from consumer.base.files import new_file
from consumer.base.globs import is_glob
from consumer.base.text import timestamp
from consumer.cli import export, many
from consumer.cli.erasure import erase_now
from consumer.cli.findings import counts, kept_notes, next_after, print_causes
from consumer.cli.jobs import open_destination, stored_rows
from consumer.cli.options import config_option, json_option, stream_argument, yes_option
from consumer.cli.output import confirm, print_json, print_table, progress_bar, say
from consumer.errors import Misconfigured
from consumer.store import history as stored
from consumer.store import kept
from consumer.store.database import Sql
from consumer.store.streams import StreamRow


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
    config = load(path)
    with open_destination(config, name, "write" if pruning else "read") as database:
        with database.read() as sql:  # one snapshot, so that the marks are those of the export
            rows = stored_rows(sql, config, name)
            found = {stream: history_of(sql, row) for stream, row in rows.items()}
            marks = {stream: kept.mark(sql, row.id) for stream, row in rows.items()}
            total = sum(sum(it["causes"].values()) + it["put_back"] for it in found.values())
            if target is not None:
                opened = contextlib.nullcontext(sys.stdout) if target == "-" else new_file(Path(target))
                with opened as file, progress_bar(f"Exporting {name}") as advance:
                    lines = count(1)
                    for stream, row in rows.items():
                        found[stream]["exported"] = export.export(
                            sql, row, file, lambda: advance(next(lines) / total), scoped=is_glob(name)
                        )
        if pruning:
            if total and record_id is None and not yes and sys.stdin.isatty():
                confirm(f"Delete {total:,} displaced rows of {name}? They may be the only copy of lost writes.")
            for stream, row in rows.items():
                found[stream]["pruned"] = export.prune(database, row.id, marks[stream], record_id)
            erase_now(database)
    if target == "-":
        return
    if is_glob(name):
        report_many(name, many.Outcome(list(found), found, {}), target, pruning, as_json)
    if as_json:
        return print_json(found[name])
    exported, pruned = found[name]["exported"], found[name]["pruned"]
    if target is None and not pruning:
        show(name, found[name])
    if exported is not None:
        say(f"Exported {exported:,} displaced rows to {target}.")
    if pruned == 0 and record_id is not None:
        say(f"{name} has no kept row of {record_id!r}.")
    elif pruned is not None:
        say(f"Pruned {pruned:,} displaced rows.")


def history_of(sql: Sql, row: StreamRow) -> dict[str, Any]:
    events = [{"at": timestamp(it.at_millis), "kind": it.kind, **it.detail} for it in stored.entries(sql, row.id)]
    summary = kept.summary(sql, row.id)
    totals = {"displaced": summary.actions, "causes": summary.causes, "put_back": summary.put_back}
    return {"stream": row.name, "events": events, **totals, "exported": None, "pruned": None}


def report_many(pattern: str, outcome: many.Outcome, target: str | None, pruning: bool, as_json: bool) -> NoReturn:
    causes = outcome.merged("causes")
    columns: many.Columns = {
        "events": lambda it: len(it["events"]),
        "last": lambda it: "{kind} at {at}".format(**it["events"][-1]) if it["events"] else None,
        "kept": lambda it: sum(it["causes"].values()),
        **many.fields("put_back", *["exported"] * (target is not None), *["pruned"] * pruning),
    }
    notes = [f"Exported {outcome.total('exported'):,} displaced rows to {target}."] if target is not None else []
    notes += [f"Pruned {outcome.total('pruned'):,} displaced rows."] if pruning else []
    step = None if notes else next_after(causes, pattern)
    notes = notes or (kept_notes(causes, "It keeps") if causes else ["No row is kept."])
    total = " ".join([f"The history of {many.counted(outcome)}.", *notes])
    many.report(pattern, outcome, columns, total, step, as_json=as_json)


def show(name: str, found: dict[str, Any]) -> None:
    if not (events := found["events"]):
        say(f"{name} has never halted.")
        return
    rows = [(event["at"], event["kind"], event["reason"], str(event["epoch"]), detail(event)) for event in events]
    print_table(("at", "event", "reason", "epoch", "detail"), rows)
    if any(found["causes"].values()):
        say()
        print_causes(found["causes"], "It keeps", name)
    if found["put_back"]:
        say(f"{found['put_back']:,} rows have been put back. The export has their old and new ids, and no text.")


def detail(event: dict[str, Any]) -> str | None:
    if event["kind"] != "reconciled":
        return event.get("message", "").partition(" Next: ")[0] or None
    said = f"evidence {event['evidence']}; {counts(event)}"
    receipt = event["receipt"]
    return f"{said}; receipt for checkpoint revision {receipt['checkpoint']['revision']}" if receipt else said
