"""Prints what a plan or a verify has found."""

from collections.abc import Mapping
from typing import Any

from consumer.cli.output import print_table, say
from consumer.cli.selection import command
from consumer.engine.jobs.findings import KINDS
from consumer.losses import KIND_OF

MEANINGS = {"added": "only on the server", "changed": "with other content", "removed": "only in the mirror"}


def counts(found: dict[str, Any]) -> str:
    return ", ".join(f"{found[kind]:,} {kind}" for kind in KINDS)


def differences(found: dict[str, Any]) -> str:
    return ", ".join(f"{found[kind]:,} {kind} ({MEANINGS[kind]})" for kind in KINDS)


def print_samples(found: dict[str, Any]) -> None:
    rows = [
        (kind, sample["record_id"], side(sample["mirror"]), side(sample["server"]))
        for kind in KINDS
        for sample in found["samples"][kind]
    ]
    if rows:
        say()
        print_table(("sample", "record", "mirror", "server"), rows)
        say()
    print_gaps(found)


def kept_notes(causes: Mapping[str, int], verb: str) -> list[str]:
    """What is kept, then any warning."""
    if not (total := sum(causes.values())):
        return ["Nothing that the mirror had applied is lost."]
    notes = [f"{verb} {total:,} rows: {', '.join(f'{count:,} {cause}' for cause, count in causes.items() if count)}."]
    if back := causes["lost_delete"]:
        records = "1 deleted record is" if back == 1 else f"{back:,} deleted records are"
        notes.append(f"WARNING: {records} back on the server. An erasure may have to be made again.")
    return notes


def next_after(causes: Mapping[str, int], pattern: str) -> str | None:
    """The one step for many streams that keep these rows."""
    if any(causes.get(cause) for cause in KIND_OF):
        return f"to write back what was lost, start with the plan: {command('put-back', pattern)}"
    return f"to read them, run {command('history', pattern, '--export lost.jsonl')}" if any(causes.values()) else None


def print_causes(causes: dict[str, int], verb: str, stream: str | None = None) -> None:
    """With a `stream`, also what to do next."""
    said, *warnings = kept_notes(causes, verb)
    say(said)
    for warning in warnings:
        say(warning, colour="red")
    if stream and any(causes.values()):
        say(f"To read them: `consumer history {stream} --export lost.jsonl`")
    if stream and any(causes.get(cause) for cause in KIND_OF):
        say(f"To write back what was lost, start with the plan: `consumer put-back {stream}`")


def print_gaps(found: dict[str, Any]) -> None:
    for gap in found["coverage_gaps"]:
        say(f"Not covered ({gap['kind']}): from {gap['starts_at'] or 'unknown'} to {gap['ends_at'] or 'unknown'}")


def side(brief: dict[str, Any] | None) -> str | None:
    return f"r{brief['revision']} {(brief['text'] or '')[:32]}".rstrip() if brief else None
