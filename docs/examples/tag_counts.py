"""A handler that counts the records under each tag. In the config: handler = "tag_counts:apply"."""

from collections import Counter

from consumer import Batch, Db


def apply(batch: Batch, db: Db) -> None:
    db.execute("CREATE TABLE IF NOT EXISTS tag_counts (stream TEXT, tag TEXT, records INT, PRIMARY KEY (stream, tag))")
    # A put replaces a record, and a removal has only an id, so the handler keeps each record's last tags.
    db.execute(
        """CREATE TABLE IF NOT EXISTS record_tags
        (stream TEXT, record_id TEXT, tag TEXT, PRIMARY KEY (stream, record_id, tag))"""
    )
    moves: Counter[str] = Counter()
    for record_id in [put.record_id for put in batch.puts] + [removal.record_id for removal in batch.removals]:
        forget = "DELETE FROM record_tags WHERE stream = ? AND record_id = ? RETURNING tag"
        moves.subtract(tag for (tag,) in db.execute(forget, [batch.stream, record_id]).fetchall())
    for put in batch.puts:
        for tag in {tag.replace("\0", "")[:500] for tag in put.tags}:  # PostgreSQL refuses NUL and very long keys
            db.execute("INSERT INTO record_tags VALUES (?, ?, ?)", [batch.stream, put.record_id, tag])
            moves[tag] += 1
    for tag, move in moves.items():
        db.execute(
            """INSERT INTO tag_counts VALUES (?, ?, ?)
            ON CONFLICT (stream, tag) DO UPDATE SET records = tag_counts.records + excluded.records""",
            [batch.stream, tag, move],
        )
        db.execute("DELETE FROM tag_counts WHERE stream = ? AND tag = ? AND records = 0", [batch.stream, tag])
