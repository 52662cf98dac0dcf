"""Reports on the rows that reconciles have kept: the story of one incident, the export, and pruning."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from consumer.losses import Family, Kept
from consumer.store import kept, streams
from consumer.store.database import Database, Sql
from consumer.store.records import Records
from consumer.store.streams import StreamRow
from consumer.text import UNPRINTABLE, timestamp

TIMES = {
    "halted_at": min,
    "verified_at": min,
    "reconciled_at": max,
    "first_lost_write_at": min,
    "last_lost_write_at": max,
}
"""The times in a report, each with the way in which those of several streams are combined."""


def reconciles(sql: Sql, stream_id: int, evidence: str | None) -> dict[int, str]:
    """Returns the evidence of each reconcile by its epoch. Given an `evidence`, it returns only those that cite it."""
    found = [it.detail for it in streams.history(sql, stream_id) if it.kind == "reconciled"]
    return {it["epoch"]: it["evidence"] for it in found if evidence in (None, it["evidence"])}


def report(sql: Sql, stream: StreamRow, evidence: str) -> dict[str, Any] | None:
    """Describes what happened to one stream in an incident, or returns None if no reconcile of it cites that."""
    entries, epochs = streams.history(sql, stream.id, put_backs=True), reconciles(sql, stream.id, evidence)
    if not epochs:
        return None
    first = next(it for it in entries if it.kind == "reconciled" and it.detail["epoch"] in epochs)
    recovered = max((it.id for it in entries if it.id < first.id and it.kind in ("reconciled", "resumed")), default=0)
    halted = next((it for it in entries if recovered < it.id < first.id and it.kind == "halted"), first)
    tallies = [it for it in kept.tallies(sql, stream.id) if it.epoch in epochs]
    times = [millis for it in tallies for millis in (it.first_millis, it.last_millis) if millis]
    counts = defaultdict[str, Counter[str]](Counter)
    for tally in tallies:
        if tally.outcome != "absent":
            counts[tally.cause][tally.outcome] += tally.rows
    return {
        "stream": stream.name,
        "halted_at": timestamp(halted.at_millis),
        "verified_at": first.detail.get("last_verified_at"),
        "reconciled_at": timestamp(first.at_millis),
        "first_lost_write_at": timestamp(min(times)) if times else None,
        "last_lost_write_at": timestamp(max(times)) if times else None,
        "counts": dict(counts),
        "put_backs": [
            {"at": timestamp(it.at_millis), "subject": it.detail["subject"]}
            for it in entries
            if it.kind == "put_back" and it.detail["evidence"] == evidence
        ],
    }


def combined(evidence: str, reports: list[dict[str, Any]]) -> dict[str, Any]:
    times = {key: pick((it[key] for it in reports if it[key]), default=None) for key, pick in TIMES.items()}
    still_kept = sum(outcomes["kept"] for it in reports for outcomes in it["counts"].values())
    return {"evidence": evidence, **times, "kept": still_kept, "streams": reports}


def unseen_after(sql: Sql, stream_id: int) -> str | None:
    """Returns when the worker had last verified the mirror before the earliest restore that still has kept rows."""
    epochs = kept.distinct(sql, stream_id, "epoch", "outcome = 'kept'")
    found = [it.detail for it in streams.history(sql, stream_id) if it.kind == "reconciled"]
    return next((it.get("last_verified_at") for it in found if it["epoch"] in epochs), None)


def listed(sql: Sql, stream: StreamRow, evidence: str | None, record_id: str | None, *, text: bool) -> Iterator[Kept]:
    """Yields the rows that are kept or were put back, perhaps only those of one incident or of one record's family."""
    conditions, params = ["listed = 1"], list[object]()
    if evidence is not None:
        conditions.append("epoch = ANY(?)")
        params.append([*reconciles(sql, stream.id, evidence)])
    if record_id is not None:
        conditions.append("record_id = ANY(?)")
        params.append([*kept.families(sql, stream.id, [record_id]).get(record_id, Family([record_id])).ids])
    return kept.every(sql, stream.id, " AND ".join(conditions), *params, text=text)


def lines(sql: Sql, stream: StreamRow, head: Mapping[str, object], evidence: str | None) -> Iterator[str]:
    """Yields the lines of an export, each starting with `head`. `record` is the stored text, so numbers stay exact."""
    evidences = reconciles(sql, stream.id, None)
    for row in listed(sql, stream, evidence, None, text=True):
        fields = {
            **head,
            "record_id": row.record_id,
            "action": row.action,
            "epoch": row.epoch,
            "evidence": evidences.get(row.epoch, stream.progress.scan and stream.progress.scan.evidence),
            "cause": row.cause,
            "outcome": row.outcome,
            "displaced_at": timestamp(row.at_millis),
            "written_at": timestamp(row.written_at_millis) if row.written_at_millis else None,
            "new_record_id": row.new_id,
        }
        yield f'{json.dumps(fields)[:-1]}, "record": {UNPRINTABLE.sub(escaped, row.record or "null")}}}\n'


def escaped(found: re.Match[str]) -> str:
    """Rewrites an unprintable character so that the JSON means the same. Only white space occurs outside a string."""
    return " " if found[0] in "\t\r\n" else f"\\u{ord(found[0]):04x}"


def prunable(
    sql: Sql, stream: StreamRow, evidence: str | None, record_id: str | None
) -> tuple[list[int], dict[str, str]]:
    """Returns the ids of the rows to prune. For each record that was put back, it adds the id that now has its text."""
    ids, written = [], {}
    for row in listed(sql, stream, evidence, record_id, text=False):
        ids.append(row.id)
        written.update({row.record_id: row.new_id} if row.new_id and not row.is_end else {})
    marks = Records(sql, stream.id).marks([*written.values()])
    return ids, {old: new for old, new in written.items() if new not in marks or marks[new].reason != "deleted"}


def prune(database: Database, stream_id: int, ids: list[int]) -> int:
    """Prunes these rows in small transactions, so that a worker keeps writing. Returns how many there were."""
    pruned = 0
    for start in range(0, len(ids), kept.CHUNK):
        with database.write() as sql:
            pruned += kept.prune(sql, stream_id, ids[start : start + kept.CHUNK])
    return pruned
