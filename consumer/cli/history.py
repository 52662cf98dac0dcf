import contextlib
import io
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import click

from consumer import registry
from consumer.app import load
from consumer.base.files import new_file
from consumer.base.selection import is_glob
from consumer.cli import jobs
from consumer.cli.findings import counts, kept_notes, next_after, print_causes
from consumer.cli.jobs import erase_now, open_destination, stored_rows
from consumer.cli.terminal import (
    config_option,
    confirm,
    json_option,
    print_json,
    print_table,
    progress_bar,
    say,
    stream_argument,
    warn,
    yes_option,
)
from consumer.errors import Misconfigured
from consumer.recovery import incident
from consumer.store import kept, streams
from consumer.store.database import Sql
from consumer.store.streams import StreamRow
from consumer.text import listed, plural, timestamp

OUTCOMES = ("kept", "put_back", "deleted", "pruned")
TIMES = {
    "verified_at": "The worker had last verified the mirror at",
    "first_lost_write_at": "The first lost write was made at",
    "last_lost_write_at": "The last lost write was made at",
    "halted_at": "The first stream halted at",
    "reconciled_at": "The last stream was reconciled at",
}


@click.command()
@stream_argument
@config_option
@click.option(
    "--evidence", metavar="REF", help="Report on the incident with this reference, or export or prune only its rows."
)
@click.option(
    "--export", "target", metavar="FILE", help="Write the kept rows to this file as JSON Lines. Give - for stdout."
)
@click.option("--private", is_flag=True, help="With a glob, export private streams too.")
@click.option(
    "--prune",
    "pruning",
    is_flag=True,
    help="Delete the kept rows. With --export, delete only those that were exported.",
)
@click.option("--record", "record_id", metavar="ID", help="With --prune, delete only what is kept of this record.")
@yes_option
@json_option
def history(
    name: str,
    path: Path,
    evidence: str | None,
    target: str | None,
    private: bool,
    pruning: bool,
    record_id: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """List a stream's halts, reconciles and put-backs, report on an incident, or export or prune the kept rows.

    STREAM is a name or a glob. Kept rows are the rows that a reconcile saved because the source had lost them. Only its
    owner can read an export, and an export never replaces a file.

    Without --export or --record, --prune deletes what may be the only copy of lost writes. It therefore asks first, and
    without a terminal it needs --yes.

    In an export, `action` is what the reconcile did to the mirror: added, changed, removed or none. `written_at` is the
    time of the kept version by the source's clock. `outcome` is kept or put_back. A row that was put back has no text,
    and `new_record_id` names the record that was written for it.

    \b
    Example: consumer history search-cache --export lost.jsonl
    """
    if target == "-" and (pruning or as_json):
        raise Misconfigured("--export - takes all of stdout, and may not be kept. Name a file, or give it alone.")
    if record_id is not None and not (pruning and record_id.isprintable()):
        raise Misconfigured("--record takes the id of one record to erase, and goes with --prune.")
    config = load(path)
    with open_destination(config, name, "write" if pruning else "read") as database:
        with database.read() as sql:  # One snapshot ensures that only the exported rows are pruned.
            rows = stored_rows(sql, config, name)
            reports = reports_on(sql, rows, evidence) if evidence is not None else []
            if evidence is not None and target is None and not pruning:
                return print_incident(incident.combined(evidence, reports), as_json)
            found = {stream: history_of(sql, row) for stream, row in rows.items()}
            if target is not None:
                rows = rows if private or not is_glob(name) else without_private(rows)
                export(sql, rows, name, evidence, target, found)
            prunable = {it: incident.prunable(sql, row, evidence, record_id) for it, row in rows.items() if pruning}
        total = sum(len(ids) for ids, _ in prunable.values())
        if total and record_id is None and (target is None or sys.stdin.isatty()):
            warning = (
                f"Pruning would delete {plural(total, 'kept row')} of {name}, perhaps the only copy of lost writes."
            )
            confirm(warning, yes=yes, advice="add --export FILE to keep a copy, or --yes")
        for stream, (ids, lives_on) in prunable.items():
            found[stream] |= {"pruned": incident.prune(database, rows[stream].id, ids), "lives_on": lives_on}
        if pruning:
            erase_now(database)
    if target != "-":
        report(name, found, target, pruning, record_id, as_json)


def reports_on(sql: Sql, rows: dict[str, StreamRow], evidence: str) -> list[dict[str, Any]]:
    """Returns each stream's report on an incident. Raises if no reconcile cites this evidence."""
    evidence = evidence.encode(errors="replace").decode()
    if reports := [report for row in rows.values() if (report := incident.report(sql, row, evidence))]:
        return reports
    known = {repr(it) for row in rows.values() for it in incident.reconciles(sql, row.id, None).values()}
    raise Misconfigured(f"No reconcile of {listed(rows)} cites {evidence!r}. They cite: {listed(sorted(known))}.")


def without_private(rows: dict[str, StreamRow]) -> dict[str, StreamRow]:
    """Leaves out the private streams, and says so, since one file would mix the records of different subjects."""
    if private := [name for name, row in rows.items() if row.progress.private]:
        if len(private) == len(rows):
            raise Misconfigured("All these streams are private, so the export would be empty. Add --private.")
        warn(f"The export leaves out private streams: {listed(private)}. Add --private for them.")
    return {name: row for name, row in rows.items() if name not in private}


def export(
    sql: Sql, rows: dict[str, StreamRow], name: str, evidence: str | None, target: str, found: dict[str, dict[str, Any]]
) -> None:
    """Writes the streams' kept rows, and notes in `found` how many each had."""
    total, done = sum(sum(found[it]["causes"].values()) + found[it]["put_back"] for it in rows), Counter[str]()
    if isinstance(sys.stdout, io.TextIOWrapper) and target == "-":
        sys.stdout.reconfigure(encoding="utf-8")
    opened = contextlib.nullcontext(sys.stdout) if target == "-" else new_file(Path(target))
    with opened as file, progress_bar(f"Exporting {name}") as advance:
        for stream, row in rows.items():
            scope = registry.descriptor(row.source).scope_of(row.progress.binding)
            head = {"stream": stream, **({"scope": scope} if is_glob(name) else {})}
            for line in incident.lines(sql, row, head, evidence):
                file.write(line)
                done[stream] += 1
                advance(done.total() / total)
    for stream in found:
        found[stream]["exported"] = done[stream]


def history_of(sql: Sql, row: StreamRow) -> dict[str, Any]:
    """Returns a stream's events and the counts of its kept rows, as --json prints them."""
    entries, tallies = streams.history(sql, row.id, put_backs=True), kept.tallies(sql, row.id)
    still_kept, actions = [it for it in tallies if it.outcome == "kept"], Counter(added=0, changed=0, removed=0)
    for tally in still_kept:
        actions[tally.action] += tally.rows
    return {
        "stream": row.name,
        "events": [{"at": timestamp(it.at_millis), "kind": it.kind, **it.detail} for it in entries],
        "displaced": actions,
        "causes": kept.by_cause(still_kept),
        "put_back": sum(it.rows for it in tallies if it.outcome == "put_back" and it.listed),
        "exported": None,
        "pruned": None,
    }


def report(
    name: str, found: dict[str, dict[str, Any]], target: str | None, pruning: bool, record_id: str | None, as_json: bool
) -> None:
    """Prints what was exported and pruned or, if neither was asked for, the streams' history."""
    exported, pruned = (sum(it[key] or 0 for it in found.values()) for key in ("exported", "pruned"))
    notes = [f"Exported {plural(exported, 'kept row')} to {target}."] if target is not None else []
    notes += (
        [f"Pruned {plural(pruned, 'kept row')}." if pruned else "There was no kept row to prune."] if pruning else []
    )
    if lives_on := [new_id for it in found.values() for new_id in it.get("lives_on", {}).values()]:
        notes.append(
            f"{len(lives_on):,} of them had been put back, so their text lives on at the source and in the mirror, "
            f"as {listed(lives_on)}.{' To erase that text, delete it at the source.' if record_id else ''}"
        )
    outcome = jobs.Outcome(list(found), found, {})
    causes = outcome.merged("causes")
    columns: jobs.Columns = {
        "events": lambda it: len(it["events"]),
        "last": lambda it: "{kind} at {at}".format(**it["events"][-1]) if it["events"] else None,
        "kept": lambda it: sum(it["causes"].values()),
        **jobs.fields("put_back", *(("exported", "pruned") if notes else ())),
    }
    step = None if notes else next_after(causes, name)
    kept_now = kept_notes(causes, "It keeps") if causes else ["No row is kept."]
    total = " ".join([f"The history of {jobs.counted(outcome)}.", *(notes or kept_now)])
    show_one = (lambda _: say(" ".join(notes))) if notes else partial(show, name)
    jobs.report(name, outcome, columns, total, step, as_json=as_json, show=show_one)


def show(name: str, found: dict[str, Any]) -> None:
    if not (events := found["events"]):
        return say(f"{name} has never halted.")
    rows = [(event["at"], event["kind"], event["reason"], str(event["epoch"]), detail(event)) for event in events]
    print_table(("at", "event", "reason", "epoch", "detail"), rows)
    if any(found["causes"].values()):
        say()
        print_causes(found["causes"], "It keeps", name)
    if found["put_back"]:
        say(f"{found['put_back']:,} rows have been put back. The export has their old and new ids, and no text.")


def detail(event: dict[str, Any]) -> str | None:
    if event["kind"] != "reconciled":
        return f"by subject {event['subject']}" if "subject" in event else event.get("message")
    said, receipt = f"evidence {event['evidence']}; {counts(event)}", event["receipt"]
    return f"{said}; receipt for checkpoint revision {receipt['checkpoint']['revision']}" if receipt else said


def print_incident(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(report)
    streams, still_kept = report["streams"], report["kept"]
    state = f"open, with {still_kept:,} rows that are neither put back nor pruned" if still_kept else "closed"
    say(f"Incident {report['evidence']!r} is {state}.")
    for key, words in TIMES.items():
        say(f"{words} {report[key] or 'an unknown time'}.")
    for subject in sorted({it["subject"] for stream in streams for it in stream["put_backs"]}):
        say(f"Writes were put back with a key of subject {subject!r}.")
    rows = [
        (stream["stream"], cause, *(outcomes[outcome] for outcome in OUTCOMES))
        for stream in streams
        for cause, outcomes in stream["counts"].items() or [(None, Counter())]
    ]
    say()
    print_table(("stream", "cause", *(outcome.replace("_", " ") for outcome in OUTCOMES)), rows)
