"""The typed reader, and the recipes of docs/reading.md."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import psycopg
import pytest
from msgspec.structs import replace

from consumer import Mirror, Stale
from consumer.errors import ConsumerError
from consumer.sources.qilbeedb.wire import parse
from tests.commands.support import APPLY, blocks, halted, loaded, reader, sections, webhook
from tests.manual import DOCS
from tests.support import eventually
from tests.support.destinations import PASSWORD, SqliteFile
from tests.support.processes import Process
from tests.support.world import STREAM, World

PAGE = sections("reading.md")
NOBODY = 65534


def reason(read, *arguments):
    with pytest.raises(Stale) as raised:
        read(STREAM, *arguments)
    return raised.value.reason


@pytest.mark.both
def test_it_gets_and_iterates_whole_typed_records(world):
    derived = world.source.derive([world.source.create(secondary="a", context="b", valid_until_millis=2**62)])
    loaded(world, 450)
    with reader(world) as mirror:
        assert list(mirror.records(STREAM)) == [
            replace(record, sources=list(record.sources)) for record in map(parse, world.source.visible().values())
        ]
        assert mirror.get(STREAM, derived).data["payload"]["content"]["primary"] == "Order more tea"
        assert mirror.get(STREAM, "no\0such\udc80") is None
        assert (mirror.status(STREAM).state, mirror.status(STREAM).records) == ("stopped", 452)
        with pytest.raises(ConsumerError, match=f"It holds: {STREAM}"):
            mirror.get("other", derived)


@pytest.mark.both
def test_the_reader_and_the_plain_sql_refuse_the_same_streams(world):
    [query] = blocks(PAGE["Plain SQL"], "sql")
    before, now = halted(world), int(time.time() * 1000)
    with reader(world) as mirror, reader(world, allow_stale=True) as anyway:
        assert reason(mirror.get, "x") == reason(mirror.search, "x") == mirror.status(STREAM).reason
        assert (len(list(anyway.records(STREAM))), world.rows(query, [0])) == (len(before), [])
        world.run(*APPLY)
        world.once()
        assert len(world.rows(query, [now])) == len(list(mirror.records(STREAM))) == 42
        with reader(world, verified_within=0, allow_stale=True) as exacting:
            assert (reason(exacting.get, "x"), world.rows(query, [now + 3_600_000])) == ("not_verified", [])
        with reader(world, verified_within=float("nan")) as unbounded:
            assert reason(unbounded.get, "x") == "not_verified"
        world.use_key("qdb1_unknown")
        world.once(code=4)
        assert (reason(mirror.get, "x"), world.rows(query, [0])) == ("unauthorized", [])


def test_a_stream_that_has_not_loaded_does_not_pass_for_an_empty_one(world):
    world.once(code=1)
    with reader(world) as mirror:
        assert mirror.search(STREAM, "tea") == []  # the scope has no journal, but no record either
        with world.source.unjournaled():
            world.source.create("tea")
        world.once(code=1)
        assert reason(mirror.search, "tea") == "not_loaded"


def test_a_loop_that_a_repair_overtakes_is_told(world):
    loaded(world, 250)
    with reader(world) as mirror:
        next(records := mirror.records(STREAM))
        world.run(*APPLY)
        assert reason(lambda _: list(records)) == "reconciling"


def poll(world, position):
    [query] = blocks(PAGE["Polling for changes"], "sql")
    return world.rows(query.replace("search-cache", STREAM), [position] * 3)


@pytest.mark.both
@pytest.mark.parametrize("mishap", ["restored", "rebuilt", "dropped"])
def test_a_poller_is_told_when_the_mirror_has_forgotten_a_removal(world, mishap):
    loaded(world, 3)
    backup, deleted = world.destination.backup(), world.source.create()
    world.once()
    position = poll(world, 0)[-1][0]
    world.run(*APPLY)
    assert poll(world, position) == [], "a reconcile alone forgets nothing"
    world.source.delete(deleted)
    if mishap == "restored":
        world.destination.restore(backup)
    elif mishap == "rebuilt":
        world.destination.lose()
        world.stream["consumer_id"] = "another"
    else:
        world.run("drop", STREAM, "--yes")
        world.stream["consumer_id"] = "another"
    if mishap != "rebuilt":
        assert poll(world, position) == [(0, None, "reset")]
    world.source.create()
    world.run(*APPLY) if mishap == "restored" else world.once()
    assert poll(world, position)[0] == (0, None, "reset")
    assert "follows in full" in world.run("tail", STREAM, "--from", position, "--once").err
    again = poll(world, 0)
    assert {key for _, key, _ in again} == world.source.visible().keys()
    with reader(world) as mirror:
        assert reason(lambda stream: list(mirror.changes(stream, position))) == "not_continuous"
        for seen, (after, _, _) in enumerate(again, 1):
            assert len(list(mirror.changes(STREAM, after))) == len(poll(world, after)) == len(again) - seen


@pytest.mark.both
def test_a_drop_that_keeps_its_marks_still_knows_which_positions_are_gone(world):
    with webhook(world) as receiver:
        receiver.status = 200
        loaded(world, 3)
        backup, deleted = world.destination.backup(), world.source.create()
        world.once()
        position = poll(world, 0)[-1][0]
        world.source.delete(deleted)
        world.destination.restore(backup)
        world.run(*APPLY)
        world.run("drop", STREAM, "--yes")
        world.stream["consumer_id"] = "another"
        world.once()
    assert poll(world, position)[0] == (0, None, "reset")
    assert all(key for after, _, _ in poll(world, 0) for _, key, _ in poll(world, after))


def test_changes_names_no_record_before_memories_shows_it(world):
    loaded(world, 3)
    world.rows("UPDATE witness_streams SET loaded = 0")
    assert poll(world, 0) == world.rows("SELECT * FROM memories") == []


def test_importing_it_is_light():
    heavy = ("httpx", "pydantic", "click", "rich", "psycopg", "sqlite_utils", "asyncio")
    script = f"import sys; from consumer import Mirror; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.both
def test_the_views_have_the_documented_columns(world):
    loaded(world, 1)
    listing = {
        "sqlite": "SELECT name FROM pragma_table_info(?)",
        "postgres": "SELECT attname::text FROM pg_attribute WHERE attrelid = ?::regclass ORDER BY attnum",
    }[world.destination.kind]
    views = [
        re.findall(r"`(\w+)`", line) for line in PAGE["Views"].splitlines() if re.match(r"\| `(?!unchecked)", line)
    ]
    assert len(views) == 6
    for view, *columns in views:
        assert [name for (name,) in world.rows(listing, [view])] == columns


def read_as(user, scripts):
    if user:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for script in scripts:
        exec(script, {})
    sys.exit(0)


@pytest.mark.parametrize("user", [None, NOBODY], ids=["owner", "group"])
def test_the_read_only_recipes_work_with_the_worker_up_stopped_or_killed(user):
    if user and os.geteuid():
        pytest.skip("becoming another user needs root")
    scripts = blocks((DOCS / "reading.md").read_text() + sections("python.md")["Look up records"], "python")
    # Not under pytest's own folder, which other users cannot enter.
    with tempfile.TemporaryDirectory() as name, closing(World(Path(name), SqliteFile(Path(name)))) as world:

        def read():
            return Process(world.folder, [], before=partial(read_as, user, scripts)).wait()

        tea = world.source.create("Tea is sold out", tags=["stock"])
        world.once()
        if user:
            assert read().code == 1
            [recipe] = blocks(PAGE["Admitting a group"], "sh")
            subprocess.run(["sh", "-ec", recipe.replace("readers", str(user))], cwd=name, check=True)
        for count, end in enumerate((Process.stop, Process.kill), 2):
            world.source.create("Coffee")
            daemon = world.start()
            eventually(lambda: world.checkpoint() == world.source.tip)
            up = read()
            end(daemon)
            for done in (up, read()):
                assert done.out == f"{count}\n{tea} Tea is sold out\n", done.err


@pytest.mark.postgres
def test_a_role_with_the_documented_grants_can_read_and_not_write(world):
    loaded(world, 3)
    place, [grants] = world.destination, blocks(PAGE["Admitting a group"], "sql")
    role = f"reader_{place.schema}"
    place.cluster.admin(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    place.cluster.admin(grants.replace("mirror", place.schema).replace("readers", role))
    url = place.url.replace("worker", role)
    with Mirror(url, schema=place.schema) as mirror, psycopg.connect(url) as db:
        assert len(list(mirror.records(STREAM))) == 3
        assert len(list(mirror.changes(STREAM, mirror.status(STREAM).position - 1))) == 1
        assert db.execute(f"SELECT count(*) FROM {place.schema}.memories").fetchall() == [(3,)]
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            db.execute(f"DELETE FROM {place.schema}.witness_records")
