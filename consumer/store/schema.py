"""The private tables and the public views, described once for both databases."""

from typing import NamedTuple

from consumer.errors import Misconfigured
from consumer.store.database import Dialect, Sql

VERSION = 1
VIEWS = MEMORIES, REFRESHES, COVERAGE_GAPS, STREAM_STATUS = "memories", "refreshes", "coverage_gaps", "stream_status"
HEARTBEAT_STALE_SECONDS = 20


class Table(NamedTuple):
    """Column types: serial (the key), int, u64, text, and name (text that sorts by its bytes)."""

    name: str
    columns: str
    key: tuple[str, ...] = ("id",)
    indexes: tuple[str, ...] = ()  # each "[UNIQUE ]name (columns)[ WHERE ...]"

    def typed_columns(self) -> dict[str, str]:
        return dict(column.split() for column in self.columns.split(","))

    def index_statements(self) -> list[str]:
        statements = []
        for index in self.indexes:
            unique = "UNIQUE " if index.startswith("UNIQUE ") else ""
            name, rest = index.removeprefix(unique).split(" ", 1)
            statements.append(f"CREATE {unique}INDEX {self.name}_{name} ON {self.name} {rest}")
        return statements


OWNED_TABLES = (
    Table(
        "witness_records",  # the long columns come last, so that reading the others skips them
        """id serial, stream_id int, record_id name, revision u64, expires_at_millis int,
        valid_until_millis int, created_at_millis int, modified_at_millis int, event_time_millis int,
        kind text, tags text, record text, text text, more_text text, search_text text""",
        indexes=(
            "UNIQUE by_id (stream_id, record_id)",
            "by_expiry (stream_id, expires_at_millis) WHERE expires_at_millis IS NOT NULL",
        ),
    ),
    Table(
        "witness_links",
        "stream_id int, record_id name, source_id name, revision u64",
        key=("stream_id", "record_id", "source_id"),
        indexes=("by_source (stream_id, source_id, record_id)",),
    ),
    Table(
        "witness_unsettled",
        "stream_id int, record_id name, due int, note text",
        key=("stream_id", "record_id"),
        indexes=("by_due (stream_id, due)",),
    ),
    Table("witness_trail", "stream_id int, step int, at_millis int, witness text", key=("stream_id", "step")),
    Table(
        "witness_history",
        "id serial, stream_id int, at_millis int, kind text, detail text",
        indexes=("by_stream (stream_id, id)",),
    ),
    Table(
        "witness_displaced",
        "id serial, stream_id int, record_id name, epoch int, at_millis int, action text, record text",
        indexes=("by_record (stream_id, record_id)", "by_stream (stream_id, id)"),
    ),
    Table(
        "witness_seen",
        "stream_id int, event_id name, at_millis int",
        key=("stream_id", "event_id"),
        indexes=("by_age (stream_id, at_millis)",),
    ),
    Table(
        "witness_inbox",
        "stream_id int, event_id name, at_millis int, digest text, event text",
        key=("stream_id", "event_id"),
        indexes=("by_age (stream_id, at_millis)", "waiting (stream_id, at_millis) WHERE event IS NOT NULL"),
    ),
    Table(
        "witness_gaps",
        "id serial, stream_id int, kind text, starts_at text, ends_at text, noted_at_millis int",
        indexes=("by_stream (stream_id, kind)",),
    ),
    Table(
        "witness_queues",
        "id serial, stream_id int, webhook name, lease int, sequence int, messages int, records int",
        indexes=("UNIQUE by_name (stream_id, webhook)",),
    ),
    Table(
        "witness_outbox",
        """stream_id int, webhook name, urgent int, sequence int, type text, epoch int, at_millis int,
        messages_before int, records_before int, size int, attempts int, due_millis int, error text,
        put_ids text, body text""",
        key=("stream_id", "webhook", "urgent", "sequence"),
    ),
    Table("witness_backfills", "stream_id int, target name, last_id name, records int", key=("stream_id", "target")),
)
"""Each row of these belongs to the stream that its `stream_id` names."""

TABLES = (
    Table("witness_schema", "version int", key=("version",)),
    Table(
        "witness_streams",
        """id serial, name name, source text, version int, owner text, lease int, wanted int,
        heartbeat_millis int, state text, reason text, verified_millis int, halted text, epoch int,
        loaded int, report text, progress text""",
        indexes=("UNIQUE by_name (name)",),
    ),
    *OWNED_TABLES,
)


def visible(now_millis: str) -> str:
    """What the views show of `witness_records r`, joined to `witness_streams s`."""
    return f"s.loaded = 1 AND (r.expires_at_millis IS NULL OR r.expires_at_millis > {now_millis})"


def state_of(now_millis: str) -> str:
    stale = f"abs({now_millis} - coalesce(heartbeat_millis, 0)) > {HEARTBEAT_STALE_SECONDS * 1000}"
    return f"CASE WHEN halted IS NOT NULL THEN 'halted' WHEN {stale} THEN 'stopped' ELSE state END"


def views(dialect: Dialect) -> dict[str, str]:
    rows = f"""FROM witness_records r JOIN witness_streams s ON s.id = r.stream_id
        WHERE {visible(dialect.now_millis)}"""
    state = state_of(dialect.now_millis)

    def field(template: str, name: str) -> str:
        return template.format(column="r.record", field=name) + f" AS {name}"

    refresh_fields = ("state", "outcome", "created_at", "updated_at", "completed_at")
    return {
        MEMORIES: f"""SELECT s.name AS stream, r.record_id, coalesce(r.revision, 0) AS revision, r.record,
            r.kind AS episode_type, r.text AS content, r.tags, r.created_at_millis, r.modified_at_millis,
            r.event_time_millis, r.valid_until_millis, r.expires_at_millis
            {rows} AND s.source = 'qilbeedb'""",
        REFRESHES: f"""SELECT s.name AS stream, r.record_id AS refresh_id,
            {", ".join(field(dialect.json_text, name) for name in refresh_fields)},
            {field(dialect.json_flag, "history_available")}, r.record
            {rows} AND s.source = 'steamcall'""",
        COVERAGE_GAPS: f"""SELECT s.name AS stream, g.kind, g.starts_at, g.ends_at,
            {dialect.timestamp.format(millis="g.noted_at_millis")} AS noted_at
            FROM witness_gaps g JOIN witness_streams s ON s.id = g.stream_id""",
        STREAM_STATUS: f"""SELECT name AS stream, source, {state} AS state,
            coalesce(halted, CASE WHEN {state} = 'blocked' THEN reason END) AS reason, epoch,
            {dialect.timestamp.format(millis="verified_millis")} AS verified_at,
            verified_millis AS verified_at_millis
            FROM witness_streams""",
    }


def require_current(sql: Sql) -> None:
    """Run in every write, since a newer build may migrate the destination under a running one."""
    [(version,)] = sql.rows("SELECT max(version) FROM witness_schema")
    if version > VERSION:
        raise Misconfigured(
            f"The destination has schema version {version}, and this build knows only version {VERSION}. "
            "Upgrade witness-consumer here."
        )
