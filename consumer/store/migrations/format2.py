"""Format 2: the mirror is a log, a webhook is a cursor in it, and a record's text is stored once."""

import time

from consumer.store import lineage
from consumer.store.columns import jsonb_safe
from consumer.store.database import POSITION, POSITION_BITS, Sql
from consumer.store.migrations import format1, outbox1
from consumer.store.migrations.progress import Note
from consumer.store.migrations.tables import Editor, Table, create

RECORDS = Table(
    "witness_records",  # the long columns come last, so that reading the others skips them
    """id serial, stream_id int, record_id name, revision u64, expires_at_millis int, valid_until_millis int,
    created_at_millis int, modified_at_millis int, event_time_millis int, applied_at_millis int, evidence text,
    kind text, text_at int, text_length int, tags text, metadata text, record text, text text, more_text text,
    search_text text""",
    indexes=(
        "UNIQUE by_record (stream_id, record_id)",
        f"by_position (stream_id, ({POSITION.format(id='id')}))",
        "by_expires (stream_id, expires_at_millis) WHERE expires_at_millis IS NOT NULL",
    ),
)
NEW_TABLES = (
    Table(
        "witness_marks",
        "id serial, stream_id int, record_id name, reason text, revision u64, applied_at_millis int, evidence text",
        indexes=("UNIQUE by_record (stream_id, record_id)", f"by_position (stream_id, ({POSITION.format(id='id')}))"),
    ),
    Table(
        "witness_notes",
        "stream_id int, record_id name, due int, note text, evidence text",
        key=("stream_id", "record_id"),
        indexes=("by_due (stream_id, due) WHERE due IS NOT NULL",),
        clustered=True,
    ),
    Table(
        "witness_cursors",
        """id serial, stream_id int, name name, lease int, version int, position int, alerts int, repairs int,
        in_full int, state text, kind text""",
        indexes=("UNIQUE by_name (stream_id, name)",),
    ),
    Table(
        "witness_refusals",
        "stream_id int, record_id name, name name, answer text",
        key=("stream_id", "record_id", "name"),
    ),
    Table(
        "witness_lineage",
        "stream_id int, record_id name, source_id name",
        key=("stream_id", "record_id", "source_id"),
        indexes=("by_source (stream_id, source_id, record_id)",),
        clustered=True,
    ),
    Table("witness_skips", "stream_id int, lowest int, highest int", key=("stream_id", "lowest")),
    Table("witness_members", "name name, scope text, dropped int, returns int", key=("name",)),
    Table("witness_views", "name name, definition text", key=("name",)),
)
NEW_COLUMNS = {
    "witness_schema": "in_handler int, moved text",
    "witness_streams": "position int, dropped int, binding text",
    "witness_history": "position int",
    "witness_displaced": """cause text, revision u64, written_at_millis int, evidence text, new_id name,
        new_revision u64, sender text, writes text""",
}
OLD_RECORDS = "witness_records_1"
RETIRED = (
    OLD_RECORDS,
    "witness_unsettled",
    "witness_queues",
    "witness_outbox",
    "witness_backfills",
    "witness_metadata_1",
)
ROWS_AT_ONCE = 20_000


def apply(editor: Editor, note: Note) -> None:
    sql = editor.sql
    for table, columns in NEW_COLUMNS.items():
        for column, kind in Table(table, columns).typed_columns().items():
            editor.add_column(table, column, kind)
    sql.run("CREATE INDEX witness_displaced_sent ON witness_displaced (stream_id, new_id) WHERE writes IS NOT NULL")
    for new in NEW_TABLES:
        create(editor, new)
    sql.run("INSERT INTO witness_notes (stream_id, record_id, due, note) SELECT * FROM witness_unsettled")
    note_lineage(sql)
    existing = editor.names()
    sql.insert("witness_views", ("name",), [(name,) for name in format1.VIEWS if name in existing])
    editor.rename_table(RECORDS.name, OLD_RECORDS)
    editor.create_table(RECORDS)
    for name in (RECORDS.name, "witness_marks", "witness_skips"):  # the typed reader needs these
        editor.copy_grants(name, [OLD_RECORDS])
    editor.create_table(Table("witness_metadata_1", "id serial, metadata text"))
    [(last,)] = sql.rows(f"SELECT coalesce(max(id), 0) FROM {OLD_RECORDS}")
    note("converting the messages that wait")
    outbox1.convert(sql, OLD_RECORDS, last)
    for index in ("by_id", "by_expiry"):
        sql.run(f"DROP INDEX witness_records_{index}")
    copy_records(sql, note)
    note("every record is copied; building the indexes")
    for statement in RECORDS.index_statements():
        sql.run(statement)
    note("every record is copied; building the search index")
    editor.create_search_index()


def copy_records(sql: Sql, note: Note) -> None:
    """Old ids rose with each write, so they serve as positions. Each part is deleted to make room for the next."""
    [(total,)] = sql.rows(f"SELECT count(*) FROM {OLD_RECORDS}")
    after = copied = 0
    literal = sql.dialect.json_quote.format(text="o.text")
    found = sql.dialect.find.format(text="o.record", part=literal)
    kept = """stream_id, record_id, revision, expires_at_millis, valid_until_millis, created_at_millis,
        modified_at_millis, event_time_millis, kind, tags, record, more_text, search_text"""
    while copied < total:
        note(f"{copied:,} of {total:,} records")
        part = f"SELECT id FROM {OLD_RECORDS} WHERE id > ? ORDER BY id LIMIT {ROWS_AT_ONCE}"
        [(through,)] = sql.rows(f"SELECT max(id) FROM ({part}) part", [after])
        note_metadata(sql, after, through)
        # The OFFSET keeps the subquery apart, so that each text is looked for only once.
        copied += sql.run(
            f"""INSERT INTO witness_records (id, applied_at_millis, text_at, text_length, text, metadata, {kept})
            SELECT (stream_id << {POSITION_BITS}) + id, ?, nullif(at, 0), CASE WHEN at > 0 THEN -size END,
            CASE WHEN at = 0 THEN text END, metadata, {kept}
            FROM (SELECT o.*, m.metadata, {found} AS at, length({literal}) AS size FROM {OLD_RECORDS} o
                LEFT JOIN witness_metadata_1 m ON m.id = o.id WHERE o.id > ? AND o.id <= ?
                LIMIT {ROWS_AT_ONCE} OFFSET 0) part""",
            [int(time.time() * 1000), after, through],
        )
        sql.run("DELETE FROM witness_metadata_1 WHERE id > ?", [after])
        sql.discard(OLD_RECORDS, through)
        after = through


def note_metadata(sql: Sql, after: int, through: int) -> None:
    """Neither database's JSON functions take every record, so those that have metadata are parsed here."""
    from consumer.sources import registry  # a reader needs no source

    has_some = sql.dialect.find.format(text="""replace(o.record, '"metadata":{}', '')""", part="""'"metadata"'""")
    query = f"""SELECT o.id, s.source, o.record FROM {OLD_RECORDS} o CROSS JOIN witness_streams s
        WHERE s.id = o.stream_id AND o.id > ? AND o.id <= ? AND {has_some} > 0 ORDER BY o.id LIMIT 500"""
    while found := sql.rows(query, [after, through]):
        parsers = {source: registry.descriptor(source).metadata_of for source in {row[1] for row in found}}
        rows = [(key, jsonb_safe(parsers[source](text))) for key, source, text in found]
        sql.insert("witness_metadata_1", ("id", "metadata"), rows)
        after = found[-1][0]


def note_lineage(sql: Sql) -> None:
    """Of the rows that an earlier reconcile kept, and of their ancestors that the mirror has."""
    from consumer.sources import registry  # a reader needs no source

    query = """SELECT d.id, d.stream_id, d.record_id, s.source, d.record FROM witness_displaced d
        CROSS JOIN witness_streams s WHERE s.id = d.stream_id AND d.record IS NOT NULL AND d.id > ?
        ORDER BY d.id LIMIT 500"""
    after, streams = 0, set()
    while found := sql.rows(query, [after]):
        for _, stream_id, record_id, source, text in found:
            for cited in registry.descriptor(source).sources_of(text):
                sql.run(f"{lineage.INSERT} VALUES (?, ?, ?) ON CONFLICT DO NOTHING", [stream_id, record_id, cited])
                streams.add(stream_id)
        after = found[-1][0]
    for stream_id in streams:
        lineage.copy_links(sql, stream_id)
        lineage.trim(sql, stream_id)
