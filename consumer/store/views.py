"""The public views, described once for both databases."""

import functools

from consumer.ports import Column, View
from consumer.store import schema
from consumer.store.database import POSITION, Dialect

UNCHECKED = "unchecked_"
CURRENT_MARK = """NOT EXISTS (SELECT 1 FROM witness_records r
    WHERE r.stream_id = m.stream_id AND r.record_id = m.record_id)"""
"""A put leaves the record's earlier mark in `witness_marks m`, which saves it a lookup. That mark no longer counts."""


def definitions(dialect: Dialect) -> dict[str, str]:
    state, found = schema.state_of(dialect.now_millis), {}
    for source, view in source_views().items():
        columns = ", ".join(f"{expression(dialect, column)} AS {column.name}" for column in view.columns)
        guarded = dialect.guard.format(refusal=refusal(dialect, view.name))
        found[view.name] = f"""SELECT s.name AS stream, {columns}
            FROM {guarded} AND s.source = '{source}' AND {schema.unexpired(dialect.now_millis)}"""
        found[UNCHECKED + view.name] = f"""SELECT s.name AS stream, {columns}, {state} AS stream_state
            FROM witness_streams s CROSS JOIN witness_records r
            WHERE r.stream_id = s.id AND s.source = '{source}' AND {schema.visible(dialect.now_millis)}"""

    def entries(table: str, action: str, reason: str) -> str:
        applied_at = dialect.timestamp.format(millis="m.applied_at_millis")
        return f"""SELECT s.name AS stream, {POSITION.format(id="m.id")} AS position, m.record_id,
            '{action}' AS action, {applied_at} AS applied_at, {reason} AS reason, m.applied_at_millis
            FROM witness_streams s CROSS JOIN {table} m WHERE m.stream_id = s.id AND s.loaded = 1"""

    return found | {
        "changes": f"""{entries("witness_records", "put", "CAST(NULL AS text)")}
            UNION ALL {entries("witness_marks", "removal", "m.reason")} AND {CURRENT_MARK}""",
        "unknown_positions": f"""SELECT s.name AS stream, k.lowest, k.highest
            FROM witness_skips k JOIN witness_streams s ON s.id = k.stream_id
            UNION ALL SELECT name, position + 1, {2**63 - 1} FROM witness_streams WHERE dropped = 0""",
        "coverage_gaps": f"""SELECT s.name AS stream, g.kind, g.starts_at, g.ends_at,
            {dialect.timestamp.format(millis="g.noted_at_millis")} AS noted_at
            FROM witness_gaps g JOIN witness_streams s ON s.id = g.stream_id""",
        "stream_status": f"""SELECT name AS stream, source, {state} AS state,
            coalesce(halted, CASE WHEN {state} = 'blocked' THEN reason END) AS reason, epoch,
            {dialect.timestamp.format(millis="verified_millis")} AS verified_at,
            verified_millis AS verified_at_millis
            FROM witness_streams WHERE dropped = 0""",
    }


def source_views() -> dict[str, View]:
    from consumer.sources import registry  # a reader needs no source

    return {name: registry.descriptor(name).view for name in registry.NAMES}


@functools.cache
def names() -> frozenset[str]:
    return frozenset(definitions(Dialect._make([""] * len(Dialect._fields))))


def refusal(dialect: Dialect, view: str) -> str:
    """The error for a row of `witness_streams s`, or NULL if it may be read."""
    state = schema.state_of(dialect.now_millis)
    return f"""CASE WHEN {state} NOT IN ('halted', 'blocked') OR {dialect.in_handler} THEN NULL
        ELSE 'stream ' || s.name || ' is ' || {state} || ' (' || coalesce(s.halted, s.reason, '')
        || '), so its rows may be wrong. Run `consumer status`, or read {UNCHECKED}{view}' END"""


def expression(dialect: Dialect, column: Column) -> str:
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
