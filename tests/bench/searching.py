"""What a search costs beside other streams, on each database, and at worst."""

import contextlib
import tempfile
import timeit
from collections import Counter
from pathlib import Path

from consumer import Mirror
from consumer.model import Step
from consumer.sandbox import Qilbee
from consumer.sources.qilbeedb.wire import parse
from consumer.store import fencing, open_database, streams
from consumer.store.streams import Report
from tests.bench.rig import report
from tests.support.destinations import Cluster, PostgresSchema, SqliteFile


def add_stream(destination, name, records):
    """Written straight to the store, since only reading is measured."""
    with contextlib.closing(open_database(destination.url, "create", destination.settings.get("schema"))) as database:
        with database.write() as sql:
            streams.register(sql, {name: "qilbeedb"})
            row = streams.named(sql, name, 0)
        [writer] = fencing.claim(database, [fencing.Claim(row, "command:bench")], 0).values()
        for start in range(0, len(records), 4000):
            writer.write(lambda it, start=start: it.apply(Step(puts=records[start : start + 4000])), None, Report(), 0)
        writer.write(lambda it: it.update(loaded=True), None, Report(), 0)


def seconds(destination, stream, text, **options):
    with Mirror(destination.url, schema=destination.settings.get("schema")) as mirror:
        return min(timeit.repeat(lambda: mirror.search(stream, text, **options), number=1, repeat=5))


def searching():
    source = Qilbee(seed=1).partition()
    source.write(201_000, "creates", words=50)
    records = [parse(text) for text in source.visible().values()]
    words = [
        word
        for word, _ in Counter(w for it in records[:500] for w in it.text.lower().split() if w.isalpha()).most_common(
            32
        )
    ]
    ranking = []
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Cluster()) as cluster:
        for destination in (SqliteFile(Path(folder)), PostgresSchema(cluster)):
            add_stream(destination, "small", records[:1000])
            alone = seconds(destination, "small", words[0])
            add_stream(destination, "large", records[1000:])
            beside, common = seconds(destination, "small", words[0]), seconds(destination, "large", words[0])
            worst = max(
                seconds(destination, "large", text, any=True) for text in (" ".join(words), "-".join(words[:1] * 32))
            )
            ranking.append(common)
            report(
                f"{destination.kind}: 1,000 records beside 200,000",
                f"{beside / alone:.1f}x",
                f"{alone * 1000:.1f} ms alone",
            )
            report(
                f"{destination.kind}: the costliest query",
                f"{worst / common:.1f}x",
                f"its commonest word, {common:.2f} s",
            )
    report("Ranking a common word on PostgreSQL", f"{ranking[1] / ranking[0]:.1f}x", "SQLite's time")
