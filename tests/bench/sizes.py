"""What a mirror costs on disk, what the check after a load costs in memory, and what the views' guard costs."""

import contextlib
import signal
import timeit

from tests.bench.fleets import postgres
from tests.bench.rig import STREAM, Rig, report, usage
from tests.support import eventually

RECORDS = 100_000
POSTGRES_BYTES = """SELECT sum(pg_total_relation_size(oid)) FROM pg_class
    WHERE relkind = 'r' AND relnamespace = current_schema()::regnamespace"""
SQLITE_BYTES = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"


def loaded_mirrors():
    """Each database's name, and a function that queries it on one connection."""
    for name, place in (("SQLite", contextlib.nullcontext((None, None))), ("PostgreSQL", postgres())):
        with place as (schema, destination), Rig(blank=True, destination=destination) as rig:
            rig.write(RECORDS, "creates")
            rig.once()
            rows = schema.rows if schema else rig.rows
            rig.check(rows)
            yield name, rows


def size():
    for name, rows in loaded_mirrors():
        [(stored,)] = rows(SQLITE_BYTES if name == "SQLite" else POSTGRES_BYTES)
        json = sum(len(text.encode()) for (text,) in rows("SELECT record FROM witness_records"))
        note = f"{stored / 1_000_000:.0f} MB for {json / 1e6:.0f} MB"
        report(f"{RECORDS:,} loaded into {name}", f"{float(stored) / json:.2f}x its JSON", note)


def guard():
    for name, rows in loaded_mirrors():
        ids = rows("SELECT record_id FROM witness_records LIMIT 2000")
        queries = {
            "a scan": ("SELECT count(*), max(revision) FROM {} WHERE stream = ?", [()]),
            "a lookup": ("SELECT revision FROM {} WHERE stream = ? AND record_id = ?", ids),
        }
        for what, (query, keys) in queries.items():
            pairs = [
                [query_seconds(rows, query.format(view), keys) for view in ("memories", "unchecked_memories")]
                for _ in range(7)
            ]
            guarded, bare = map(min, zip(*pairs, strict=True))
            note = f"{guarded * 1000:.3f} ms against {bare * 1000:.3f} ms in the unchecked view"
            report(f"The views' guard on {name}, {what}", f"{guarded / bare:.2f}x", note)


def query_seconds(rows, query, keys):
    return timeit.timeit(lambda: [rows(query, [STREAM, *key]) for key in keys], number=1) / len(keys)


def checking():
    with Rig(blank=True) as rig:
        rig.write(3 * RECORDS, "creates")
        daemon = rig.daemon()

        def progress(field):
            return rig.rows(f"SELECT json_extract(progress, '$.{field}') FROM witness_streams")[0][0]

        eventually(lambda: "witness_streams" in str(rig.rows("SELECT name FROM sqlite_master")))
        eventually(lambda: rig.rows("SELECT 1 FROM witness_streams WHERE loaded"), 300, 0.005)
        daemon.send_signal(signal.SIGSTOP)  # the backlog must be there before the check ends
        assert progress("verify_due"), "the check was over too soon"
        rig.write(RECORDS)
        visible, loading = rig.call("stats")["visible"], usage(daemon.pid)[1]
        daemon.send_signal(signal.SIGCONT)
        eventually(lambda: progress("records") == visible and not progress("verify_due"), 300, 0.2)
        peak = usage(daemon.pid)[1]
        report("Catching up during the check after a load", f"{peak:.0f} MB", f"the load took {loading:.0f} MB")
