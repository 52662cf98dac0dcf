"""Format 1, as it was released. Never change it: a new mirror starts here too, and takes the later steps."""

from consumer.store.migrations.progress import Note
from consumer.store.migrations.tables import Editor, Table, create

VIEWS = ("memories", "refreshes", "coverage_gaps", "stream_status")
TABLES = (
    Table("witness_schema", "version int", key=("version",)),
    Table(
        "witness_streams",
        """id serial, name name, source text, version int, owner text, lease int, wanted int,
        heartbeat_millis int, state text, reason text, verified_millis int, halted text, epoch int,
        loaded int, report text, progress text""",
        indexes=("UNIQUE by_name (name)",),
    ),
    Table(
        "witness_records",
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
        clustered=True,
    ),
    Table(
        "witness_unsettled",
        "stream_id int, record_id name, due int, note text",
        key=("stream_id", "record_id"),
        indexes=("by_due (stream_id, due)",),
        clustered=True,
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
        clustered=True,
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


def apply(editor: Editor, note: Note) -> None:
    editor.initialise()
    for table in TABLES:
        create(editor, table)
    editor.sql.run("INSERT INTO witness_schema VALUES (1)")
