"""Prints what a plan or a verify has found."""

from typing import Any

from consumer.cli.output import print_table, say
from consumer.engine.jobs.findings import KINDS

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


def print_gaps(found: dict[str, Any]) -> None:
    for gap in found["coverage_gaps"]:
        say(f"Not covered ({gap['kind']}): from {gap['starts_at'] or 'unknown'} to {gap['ends_at'] or 'unknown'}")


def side(brief: dict[str, Any] | None) -> str | None:
    return f"r{brief['revision']} {brief['text'][:32]}" if brief else None
