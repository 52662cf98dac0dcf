"""Describes the differences and the kept rows that a reconcile or a verify has found."""

from collections.abc import Mapping
from typing import Any

from consumer.cli.terminal import command, print_table, say
from consumer.engine.verify import KINDS
from consumer.losses import KIND_OF
from consumer.text import plural

MEANINGS = {"added": "only on the server", "changed": "with other content", "removed": "only in the mirror"}


def counts(found: dict[str, Any]) -> str:
    """Returns the counts of added, changed and removed records in words."""
    return ", ".join(f"{found[kind]:,} {kind}" for kind in KINDS)


def differences(found: dict[str, Any]) -> str:
    """Returns the counts of added, changed and removed records, each with its meaning."""
    return ", ".join(f"{found[kind]:,} {kind} ({MEANINGS[kind]})" for kind in KINDS)


def print_samples(found: dict[str, Any]) -> None:
    rows = [
        (kind, sample["record_id"], describe_version(sample["mirror"]), describe_version(sample["server"]))
        for kind in KINDS
        for sample in found["samples"][kind]
    ]
    if rows:
        say()
        print_table(("sample", "record", "mirror", "server"), rows)
        say()
    print_gaps(found)


def kept_notes(causes: Mapping[str, int], verb: str, revived: int = 0) -> list[str]:
    """Returns a sentence that counts the kept rows by cause, and then a warning if any record was revived."""
    if not (total := sum(causes.values())):
        return ["It found no lost write to keep."]
    notes = [f"{verb} {plural(total, 'row')}: {', '.join(f'{n:,} {cause}' for cause, n in causes.items() if n)}."]
    if revived:
        records = "1 record that was" if revived == 1 else f"{revived:,} records that were"
        notes.append(f"WARNING: the restore has revived {records} deleted, rejected or expired.")
    return notes


def unseen_note(*plans: Mapping[str, Any]) -> list[str]:
    """Returns a warning that gives the time after which the worker may have missed lost writes."""
    times = [plan["last_verified_at"] for plan in plans if plan["last_verified_at"]]
    since = f"after {min(times)}" if times else "after it last read the feed"
    return [f"The worker may have missed writes made {since}. If one was a delete, its record may be created again."]


def next_after(causes: Mapping[str, int], pattern: str) -> str | None:
    """Returns the next step for streams that keep rows with these causes, or None if they keep none."""
    if any(causes.get(cause) for cause in KIND_OF):
        return f"to write back what was lost, start with the plan: {command('put-back', pattern)}"
    return f"to read them, run {command('history', pattern, '--export lost.jsonl')}" if any(causes.values()) else None


def print_causes(causes: dict[str, int], verb: str, stream: str | None = None, *, revived: int = 0) -> None:
    """Prints what is kept. With a `stream`, it also prints what to do next."""
    said, *warnings = kept_notes(causes, verb, revived)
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


def describe_version(brief: dict[str, Any] | None) -> str | None:
    """Returns the revision and the first characters of one side of a sample."""
    return f"r{brief['revision']} {(brief['text'] or '')[:32]}".rstrip() if brief else None
