"""Mirrors that the released build wrote open whole, and carry on."""

import contextlib
import json
import os
import signal
import sqlite3
from functools import partial

import psycopg
import pytest

from consumer import Mirror
from consumer.errors import Misconfigured
from tests.migration.story import ODD_TEXTS, QILBEE
from tests.support import eventually
from tests.support.destinations import PASSWORD

OLD_VIEWS = ("memories", "refreshes", "coverage_gaps", "stream_status")
KEPT = ("witness_links", "witness_unsettled", "witness_trail", "witness_history", "witness_displaced", "witness_seen")


def migrate(world, **options):
    """The one stream that it runs is halted, so no row changes."""
    return world.run("run", "--once", "--streams=halted", code=3, **options)


def reader(world, url=None):
    return Mirror(url or world.destination.url, schema=world.destination.settings.get("schema"))


def contents(world, names):
    found = {name: world.destination.rows(f"SELECT * FROM {name}") for name in names}
    return {name: sorted(rows, key=repr) for name, rows in found.items()}


@pytest.mark.both
def test_every_stream_carries_on_with_no_reload_and_no_record_lost_to_an_effect(world):
    unfinished = {name: world.progress(name)["scan"] for name in ("loading", "reconciling")}
    assert all(scan["resume"] for scan in unfinished.values())
    assert len(world.rows("SELECT 1 FROM witness_backfills")) == 2
    assert not any(world.hook.equals(source, name) for name, source in world.sources.items())
    scans = []
    world.qilbee.observer = lambda method, target, body, reply: target.endswith("/query") and scans.append(body)

    done = world.once(code=3)
    assert [line["stream"] for line in done.logs("loaded")] == ["loading"]
    first = next(body for body in scans if b'"loading"' in body)
    assert json.loads(first)["filter"]["after"], "the load began again"
    assert world.state("halted") == ("halted", "history_incompatible")
    told = {(it["data"]["stream"], it["type"]) for it in world.hook.messages}
    assert {("halted", "stream.halted"), ("repaired", "stream.halted"), ("repaired", "stream.reconciled")} <= told
    assert ("rebuilt", "stream.halted") not in told, "it had that notice before"
    sent = [
        put["record_id"]
        for it in world.hook.messages
        if it["data"]["stream"] == "waiting"
        for put in it["data"]["puts"]
    ]
    assert len(sent) == 5, "only the puts that were waiting"

    world.sources["waiting"].update(world.cited, "its derived record goes too")
    for name in ("halted", "reconciling"):
        world.run("reconcile", name, "--allow-revived", "--apply", "--evidence", "INC-1")
    world.once()
    for name, source in world.sources.items():
        assert world.mirror(name) == world.handled(name) == source.visible(), name
        assert world.hook.equals(source, name), name
    assert world.received_refreshes() == {key: it["state"] for key, it in world.steam.refreshes().items()}
    for name in ("repaired", "reconciling"):
        world.run("history", name, "--export", f"{name}.jsonl")
        kept = [json.loads(line)["action"] for line in (world.folder / f"{name}.jsonl").read_text().splitlines()]
        assert (kept.count("removed"), kept.count("changed")) == (12, 1)


@pytest.mark.both
def test_every_row_is_kept_and_can_be_searched(world):
    columns = "stream, record_id, revision, content, tags, record, valid_until_millis, event_time_millis"
    before, refreshes = contents(world, KEPT), world.rows("SELECT stream, refresh_id, state FROM refreshes ORDER BY 2")
    memories = world.rows(f"SELECT {columns} FROM memories ORDER BY 1, 2")
    assert "all" in migrate(world).logs("migrating")[-1]["message"]
    assert world.rows(f"SELECT {columns} FROM unchecked_memories ORDER BY 1, 2") == memories
    assert world.rows("SELECT stream, refresh_id, state FROM refreshes ORDER BY 2") == refreshes
    before["witness_notes"] = before.pop("witness_unsettled")
    for name, rows in contents(world, before).items():
        assert [row[: len(old)] for row, old in zip(rows, before[name], strict=True)] == before[name]
    with reader(world) as mirror:
        for word, text in zip(("CAFE naive", "after", "quoted slash"), ODD_TEXTS, strict=False):
            assert [hit.record.text for hit in mirror.search("waiting", word)] == [text.replace("\0", "\ufffd")]
        assert len(mirror.search("waiting", "卖完")) == 1
        found = mirror.search("waiting", "zebra", tags=["茶"])
        assert [json.loads(hit.record.metadata_json) for hit in found] == [{"é": ["nul\ufffd", 1]}] * len(ODD_TEXTS)
        world.sources["waiting"].delete(found[0].record.record_id)
        world.run("run", "--once", "--streams=waiting")
        assert len(mirror.search("waiting", "zebra")) == len(ODD_TEXTS) - 1


def near_the_end(action):
    """Runs in the worker's process."""
    from consumer.store import migrations

    real = migrations.put_views
    migrations.put_views = lambda *arguments: (real(*arguments), action())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def pause():
    open("paused", "w").close()
    eventually(lambda: os.path.exists("go"), 60)


@pytest.mark.both
def test_a_kill_leaves_the_old_mirror_whole(world):
    names = (*KEPT, "witness_records", "witness_outbox", "witness_streams", "witness_schema", "refreshes")
    before = contents(world, names)
    world.run("run", "--once", before=partial(near_the_end, die), code=-signal.SIGKILL)
    assert contents(world, names) == before
    migrate(world)
    assert world.version() == 3
    assert world.run("move", "--to", "new.db", "--yes", "--json").json()["tables_left"] == ["copied"]


@pytest.mark.both
@pytest.mark.slow
def test_probes_are_answered_during_a_long_migration(world):
    world.config["ops"]["stuck_seconds"] = 1
    daemon = world.start(before=partial(near_the_end, pause))
    eventually((world.folder / "paused").exists)
    eventually(lambda: world.get("/livez"))
    # It first repeats its report after two seconds, which is past `stuck_seconds`.
    eventually(lambda: "search index" in daemon.logs("migrating")[-1]["message"])
    assert [world.get(path)[0] for path in ("/livez", "/readyz", "/metrics")] == [200, 503, 200]
    (world.folder / "go").touch()
    eventually(lambda: world.get("/readyz")[0] == 200)
    assert daemon.stop().code == 0


@pytest.mark.both
def test_a_clash_with_a_users_table_is_refused_before_anything_changes(world):
    world.rows("CREATE TABLE changes (note text)")
    before = contents(world, ("witness_streams", "witness_outbox", "witness_schema"))
    assert "needs the name changes" in world.once(code=2).err
    assert "needs the name changes" in " ".join(world.run("doctor", code=1).out.split())
    assert contents(world, before) == before
    world.rows("ALTER TABLE changes RENAME TO my_changes")
    migrate(world)


@pytest.mark.both
def test_a_users_view_of_ours_goes_on_working(world):
    world.rows("CREATE VIEW mine AS SELECT m.*, s.state FROM memories m JOIN stream_status s USING (stream)")
    query = "SELECT record_id, content FROM mine WHERE stream = 'waiting' ORDER BY 1"
    before = world.rows(query)
    migrate(world)
    assert world.rows(query) == before != []


@pytest.mark.both
def test_only_the_worker_migrates_and_the_rest_say_so(world):
    assert "earlier format" in world.start("doctor").wait().out
    for command in (
        ["status"],
        ["search", "waiting", "tea"],
        ["reconcile", "halted", "--allow-revived", "--apply", "--evidence", "x"],
    ):
        assert "consumer run --once" in world.run(*command, code=2).err
    with pytest.raises(Misconfigured, match="migrate"):
        reader(world)
    assert world.version() == 1


def report_sqlite_writes():
    """Runs in the worker's process, and has it create the file `writing` when it asks for SQLite's write lock."""

    def connect(*arguments, real=sqlite3.connect, **options):
        db = real(*arguments, **options)
        db.set_trace_callback(lambda statement: statement == "BEGIN IMMEDIATE" and open("writing", "w").close())
        return db

    sqlite3.connect = connect


def waits_for_a_lock(world):
    if world.destination.kind == "sqlite":
        return (world.folder / "writing").exists()
    return world.rows("SELECT 1 FROM pg_locks WHERE NOT granted")


@pytest.mark.both
def test_an_old_workers_open_transaction_ends_before_the_migration_begins(world):
    """Each of its writes first reads the version, and it exits once that is newer than its own."""
    place = world.destination
    if place.kind == "sqlite":
        db = sqlite3.connect(place.path, isolation_level=None)
        db.execute("BEGIN IMMEDIATE")
    else:
        db = psycopg.connect(place.url, options=f"-c search_path={place.schema}")
    with contextlib.closing(db):
        db.execute("SELECT version FROM witness_schema").fetchall()
        worker = world.start("run", "--once", "--streams=halted", before=report_sqlite_writes)
        eventually(lambda: waits_for_a_lock(world))
        db.execute("UPDATE witness_records SET kind = 'late'")
        db.commit()
    assert worker.wait().code == 3
    assert world.rows("SELECT DISTINCT kind FROM witness_records") == [("late",)]


@pytest.mark.postgres
def test_grants_are_kept_and_reach_the_new_views_and_the_reader(world):
    schema, cluster = world.destination.schema, world.destination.cluster
    grants = {"all": f"ALL TABLES IN SCHEMA {schema}", "one": f"{schema}.memories"}
    urls = {}
    for name, what in grants.items():
        role = f"{schema}_{name}"
        cluster.admin(
            f"""CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; GRANT USAGE ON SCHEMA {schema} TO {role};
            GRANT SELECT ON {what} TO {role}"""
        )
        urls[name] = cluster.url.replace("//worker:", f"//{role}:")
    migrate(world)

    def readable(name):
        with psycopg.connect(urls[name]) as db:
            query = "SELECT table_name FROM information_schema.tables WHERE table_schema = %s"
            return {table for (table,) in db.execute(query, [schema])}

    assert readable("one") == {"memories", "unchecked_memories"}
    assert readable("all") >= {*OLD_VIEWS, "changes", "unchecked_refreshes"}
    with reader(world, urls["all"]) as mirror:
        assert mirror.search("waiting", "zebra") and list(mirror.records("waiting"))
        assert mirror.streams() and mirror.search("wait*", "zebra") and list(mirror.changes("waiting"))
        assert all(mirror.status(name).name == name for name in QILBEE)


@pytest.mark.both
def test_a_derived_row_that_the_old_build_kept_is_linked_to_its_source(world):
    [(stream_id, text, source_id)] = world.rows(
        """SELECT r.stream_id, r.record, l.source_id FROM witness_links l JOIN witness_records r
        USING (stream_id, record_id) JOIN witness_streams s ON s.id = r.stream_id WHERE s.halted IS NULL LIMIT 1"""
    )
    world.destination.rows(
        "INSERT INTO witness_displaced VALUES (9999, ?, 'lost', 1, 0, 'removed', ?)", [stream_id, text]
    )
    migrate(world)
    assert (source_id,) in world.rows("SELECT source_id FROM witness_lineage WHERE record_id = 'lost'")
