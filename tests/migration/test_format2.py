"""Mirrors that the second release wrote open whole, and carry on from every stage of a recovery."""

import contextlib
import json
import signal
import sqlite3
from functools import partial

import psycopg
import pytest

from consumer.store import schema
from tests.migration.conftest import Format2Replay
from tests.migration.test_format1 import contents, die, migrate, near_the_end, reader
from tests.support import eventually

pytestmark = pytest.mark.both
TABLES = [f"witness_{name}" for name in ("records", "marks", "links", "notes", "trail", "lineage", "skips", "seen")]


@pytest.fixture
def world(tmp_path, destination):
    with contextlib.closing(Format2Replay(tmp_path, destination)) as made:
        yield made


def put_back(world, name):
    done = world.run("put-back", name, "--apply", "--key-file", "writer.key", "--json").json()
    assert done["left_alone"] == []
    return sum(done[kind] for kind in ("creates", "updates", "reviews", "deletes"))


def give_new_ids(world):
    """The story's ids depend on its step alone, so each new record needs a step of its own."""
    world.qilbee.observer = lambda *_: setattr(world.random, "step", world.random.step + 1)


def test_every_row_is_kept_and_can_be_searched(world):
    kept = "SELECT id, record_id, cause, record FROM witness_displaced ORDER BY id"
    before, kept_before = contents(world, TABLES), world.rows(kept)
    assert world.version() == 2 and len(kept_before) == 20
    migrate(world)
    assert world.version() == schema.VERSION and world.rows(kept) == kept_before
    for name, rows in contents(world, TABLES).items():
        assert [row[: len(old)] for row, old in zip(rows, before[name], strict=True)] == before[name]
    with reader(world) as mirror:
        assert len(mirror.search("waiting", "zebra")) == 4 and len(mirror.search("waiting", "卖完")) == 1


def test_every_stream_carries_on_with_no_reload(world):
    assert world.progress("loading")["scan"]["resume"] and not world.hook.equals(world.sources["waiting"], "waiting")
    scans = []
    world.qilbee.observer = lambda method, target, body, reply: target.endswith("/query") and scans.append(body)
    assert [line["stream"] for line in world.once(code=3).logs("loaded")] == ["loading"]
    assert json.loads(next(body for body in scans if b'"loading"' in body))["filter"]["after"], "the load began again"
    assert world.state("halted") == ("halted", "history_incompatible")
    for name in set(world.names) - {"halted"}:
        source = world.sources[name]
        assert world.mirror(name) == world.handled(name) == source.visible() and world.hook.equals(source, name), name


@pytest.mark.parametrize(("name", "writes_left"), [("kept", 7), ("unfinished", 3), ("finished", 0)])
def test_a_put_back_makes_exactly_the_writes_that_were_left(world, name, writes_left):
    migrate(world)
    give_new_ids(world)
    tip = world.sources[name].tip
    put_back(world, name)
    assert world.sources[name].tip - tip == writes_left
    assert world.texts(name) == world.texts_before_the_restore[name]
    world.run("run", "--once", f"--streams={name}")
    assert world.mirror(name) == world.sources[name].visible() and put_back(world, name) == 0


def test_a_kill_leaves_the_old_mirror_whole(world):
    names = (*TABLES, "witness_displaced", "witness_streams", "witness_schema")
    before = contents(world, names)
    world.run("run", "--once", before=partial(near_the_end, die), code=-signal.SIGKILL)
    assert contents(world, names) == before
    migrate(world)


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
        worker = world.start("run", "--once", "--streams=halted")
        if place.kind == "sqlite":  # The worker makes this file just before it asks for the write lock.
            eventually((world.folder / "mirror.db-lock").exists)
        else:
            eventually(lambda: place.rows("SELECT 1 FROM pg_locks WHERE NOT granted"))
        db.execute("UPDATE witness_records SET kind = 'late'")
        db.commit()
    assert worker.wait().code == 3
    assert world.rows("SELECT DISTINCT kind FROM witness_records") == [("late",)]


def leave_a_note(world, stage):
    note = json.dumps({"stage": stage, "id": "abc", "other": "/elsewhere/mirror.db"})
    world.rows("UPDATE witness_schema SET moved = ?", [note])


def test_a_mirror_that_has_moved_is_not_brought_back_to_life(world):
    leave_a_note(world, "retired")
    assert "has moved to /elsewhere" in world.once(code=2).err and world.version() == 2


def test_a_move_that_was_interrupted_can_be_cancelled_before_the_migration(world):
    leave_a_note(world, "leaving")
    assert "move --cancel" in world.once(code=2).err
    world.run("move", "--cancel")
    migrate(world)
