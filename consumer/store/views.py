"""Defines the public views, once for both databases."""

import functools

from consumer.ports import Column, View
from consumer.reasons import NOT_LOADED
from consumer.store import schema
from consumer.store.database import POSITION, Dialect

UNCHECKED = "unchecked_"
CURRENT_MARK = """NOT EXISTS (SELECT 1 FROM witness_records r
    WHERE r.stream_id = m.stream_id AND r.record_id = m.record_id)"""
"""A put leaves the record's earlier mark in `witness_marks m`, which saves it a lookup. That mark no longer counts."""


def definitions(dialect: Dialect) -> dict[str, str]:
    """Returns the query of each view, by its name."""
    state, found = schema.state_of(dialect.now_millis), {}
    for source, view in source_views().items():
        columns = ", ".join(f"{expression(dialect, column)} AS {column.name}" for column in view.columns)
        guarded = dialect.guard.format(refusal=refusal(dialect, f", or read {UNCHECKED}{view.name}"))
        found[view.name] = f"""SELECT s.name AS stream, {columns}
            FROM {guarded} AND s.source = '{source}' AND {schema.unexpired(dialect.now_millis)}"""
        found[UNCHECKED + view.name] = f"""SELECT s.name AS stream, {columns}, {state} AS stream_state
            FROM witness_streams s CROSS JOIN witness_records r
            WHERE r.stream_id = s.id AND s.source = '{source}' AND {schema.visible(dialect.now_millis)}"""

    def entries(table: str, action: str, reason: str) -> str:
        applied_at = dialect.timestamp.format(millis="m.applied_at_millis")
        return f"""SELECT s.name AS stream, {POSITION.format(id="m.id")} AS position, m.record_id,
            '{action}' AS action, {applied_at} AS applied_at, {reason} AS reason, m.applied_at_millis
            FROM witness_streams s CROSS JOIN {table} m
            WHERE m.stream_id = s.id AND s.loaded = 1 AND (s.refusal IS NULL OR {dialect.in_handler})"""

    # This part of `changes` never has a row: it only raises for a stream that may not be read. None of its columns is
    # a constant, or a filter on that column would let the database skip it. Nor is one the bare key of the rows,
    # or SQLite would search by that key in place of the guard.
    refuse_changes = f"""SELECT s.name AS stream, r.id + 0 AS position, r.record_id,
        CASE WHEN r.id > 0 THEN 'put' ELSE 'removal' END AS action,
        {dialect.timestamp.format(millis="r.applied_at_millis")} AS applied_at, r.kind AS reason, r.applied_at_millis
        FROM {dialect.guard.format(refusal=refusal(dialect))} AND {refusal(dialect)} IS NOT NULL"""

    return found | {
        "changes": f"""{refuse_changes} UNION ALL {entries("witness_records", "put", "CAST(NULL AS text)")}
            UNION ALL {entries("witness_marks", "removal", "m.reason")} AND {CURRENT_MARK}""",
        "unknown_positions": f"""SELECT s.name AS stream, k.lowest, k.highest
            FROM witness_skips k JOIN witness_streams s ON s.id = k.stream_id
            UNION ALL SELECT name, position + 1, {2**63 - 1} FROM witness_streams WHERE dropped = 0""",
        "coverage_gaps": f"""SELECT s.name AS stream, g.kind, g.starts_at, g.ends_at,
            {dialect.timestamp.format(millis="g.noted_at_millis")} AS noted_at
            FROM witness_gaps g JOIN witness_streams s ON s.id = g.stream_id""",
        "stream_status": f"""SELECT name AS stream, source, {state} AS state,
            coalesce(blocked, halted, CASE WHEN {state} = 'blocked' THEN reason END) AS reason, epoch,
            {dialect.timestamp.format(millis="verified_millis")} AS verified_at,
            verified_millis AS verified_at_millis, refusal IS NULL AS readable
            FROM witness_streams WHERE {dialect.filter_first.format(condition="dropped = 0")}""",
    }


def source_views() -> dict[str, View]:
    from consumer import registry  # A reader does not need to load the sources.

    return {name: registry.descriptor(name).view for name in registry.NAMES}


@functools.cache
def names() -> frozenset[str]:
    """Returns the names of the views, which are the same in every dialect."""
    return frozenset(definitions(Dialect._make([""] * len(Dialect._fields))))


def refusal(dialect: Dialect, alternative: str = "") -> str:
    """Returns the SQL for the error that a read of `witness_streams s` must raise. It is NULL if there is none."""
    return f"""CASE WHEN s.refusal IS NULL OR s.dropped = 1 OR {schema.LEFT_OUT} OR {dialect.in_handler} THEN NULL
        WHEN s.refusal = '{NOT_LOADED}' THEN 'stream ' || s.name || ' has not loaded ({NOT_LOADED}), so the answer '
            || 'would be incomplete. Run `consumer status`, or read only the streams that are readable in stream_status'
        ELSE 'stream ' || s.name || ' is ' || {schema.state_of(dialect.now_millis)} || ' (' || s.refusal
            || '), so its rows may be wrong. Run `consumer status`{alternative}' END"""


def expression(dialect: Dialect, column: Column) -> str:
    """Returns the SQL for one column of a source's view."""
    field = column.field or column.name
    if column.kind == "row":
        special = {
            "revision": "coalesce(r.revision, 0)",
            "json": "r.record",
            "text": dialect.record_text,
            "metadata_json": "coalesce(r.metadata, '{}')",
        }
        return special.get(field, f"r.{field}")
    template = dialect.json_flag if column.kind == "json_flag" else dialect.json_text
    return template.format(column="s.binding" if column.kind == "binding" else "r.record", field=field)
