"""Prints what a plan or a verify has found."""

from typing import Any

from consumer.cli.output import print_table, say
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


def print_causes(causes: dict[str, int], verb: str, stream: str | None = None) -> None:
    """With a `stream`, also what to do next."""
    if not (total := sum(causes.values())):
        say("Nothing that the mirror had applied is lost.")
        return
    say(f"{verb} {total:,} rows: {', '.join(f'{count:,} {cause}' for cause, count in causes.items() if count)}.")
    if back := causes["lost_delete"]:
        records = "1 deleted record is" if back == 1 else f"{back:,} deleted records are"
        say(f"WARNING: {records} back on the server. An erasure may have to be made again.", colour="red")
    if stream:
        say(f"To read them: `consumer history {stream} --export lost.jsonl`")
    if stream and any(causes[cause] for cause in KIND_OF):
        say(f"To write back what was lost, start with the plan: `consumer put-back {stream}`")


def print_gaps(found: dict[str, Any]) -> None:
    for gap in found["coverage_gaps"]:
        say(f"Not covered ({gap['kind']}): from {gap['starts_at'] or 'unknown'} to {gap['ends_at'] or 'unknown'}")


def side(brief: dict[str, Any] | None) -> str | None:
    return f"r{brief['revision']} {(brief['text'] or '')[:32]}".rstrip() if brief else None
