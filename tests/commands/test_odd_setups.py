"""Destinations and reloads that are easy to get wrong."""

import os
import signal
import subprocess
import sys
import tempfile
import uuid

import pytest

from consumer import Mirror
from tests.engine.support import following, loaded, reconcile
from tests.support import eventually
from tests.support.destinations import PASSWORD
from tests.support.world import STREAM


@pytest.mark.postgres
def test_libpqs_form_names_a_postgresql_database(world):
    url = f"host=127.0.0.1 port={world.destination.cluster.port} dbname=postgres user=worker password={PASSWORD}"
    world.config["destination"]["url"] = url
    assert PASSWORD not in world.run("doctor").out
    [key] = loaded(world, 1)
    assert world.mirror() == world.source.visible() and not list(world.folder.glob("host=*"))
    with Mirror(url, schema=world.destination.schema) as mirror:
        assert mirror.get(STREAM, key)


@pytest.mark.parametrize("url", ["${DATABASE_URL}", "$DATABASE_URL", "$(DATA)/mirror.db", "{{ url }}", "sqlite:a.db"])
def test_what_was_not_meant_as_a_path_makes_no_file(world, url):
    world.config["destination"]["url"] = url
    assert "The destination" in world.once(code=2).err
    assert "The destination" in world.run("doctor", code=1).out
    assert not (world.folder / url).exists()


def without_create(world, cluster):
    cluster.admin(f"ALTER SCHEMA {world.destination.schema} OWNER TO admin")
    cluster.admin(f"GRANT USAGE ON SCHEMA {world.destination.schema} TO worker")


def without_schema(world, cluster):
    world.config["destination"]["schema"] = "absent"


def in_sql_ascii(world, cluster):
    name = f"ascii_{uuid.uuid4().hex}"
    cluster.admin(f"CREATE DATABASE {name} OWNER worker ENCODING 'SQL_ASCII' TEMPLATE template0")
    world.config["destination"] = {"url": cluster.url.removesuffix("postgres") + name}


def with_a_table_in_the_way(world, cluster):
    world.destination.rows("CREATE TABLE witness_streams (mine text)")


def with_a_mirror_that_it_may_only_read(world, cluster):
    world.once()
    cluster.admin(f"REVOKE UPDATE ON ALL TABLES IN SCHEMA {world.destination.schema} FROM worker")


@pytest.mark.postgres
@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (without_create, "permission denied"),
        (without_schema, "permission denied"),
        (in_sql_ascii, "UTF8"),
        (with_a_table_in_the_way, "already uses"),
        (with_a_mirror_that_it_may_only_read, "may not write"),
    ],
)
def test_doctor_fails_where_run_would(world, spoil, said):
    world.source.create()
    spoil(world, world.destination.cluster)
    assert said in world.run("doctor", code=1).out
    assert said in world.once(code=2).err


@pytest.mark.postgres
def test_doctor_leaves_an_empty_schema_empty(world):
    world.source.create()
    world.run("doctor")
    assert not world.destination.rows(
        "SELECT 1 FROM pg_class WHERE relnamespace = ?::regnamespace", [world.destination.schema]
    )


@pytest.mark.postgres
def test_a_mirror_whose_sequences_were_left_behind_carries_on(world):
    loaded(world)
    reconcile(world)
    world.destination.rows(
        "SELECT setval(oid, 1, false) FROM pg_class WHERE relkind = 'S' AND relnamespace = ?::regnamespace",
        [world.destination.schema],
    )
    world.add_stream("other", "porter")
    world.qilbee.partition(agent_id="porter").create()
    world.source.write(5, "creates")
    world.once()
    reconcile(world)
    assert world.mirror() == world.source.visible() and world.mirror("other")


@pytest.mark.both
def test_an_unforeseen_database_error_is_no_traceback(world):
    loaded(world)
    world.source.create()
    world.destination.rows("ALTER TABLE witness_streams RENAME COLUMN wanted TO unwanted")
    for command in (["run", "--once"], ["status"], ["diagnose", STREAM]):
        assert "wanted" in world.run(*command, code=1).err


def test_a_reader_that_may_not_enter_the_folder_is_told_so():
    program = """
import os, sys
from consumer import Mirror
import consumer.store.sqlite.database
if os.geteuid() == 0:
    os.setuid(65534)
try:
    Mirror(sys.argv[1])
except Exception as error:
    print(error)
"""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0)
        done = subprocess.run([sys.executable, "-c", program, f"{folder}/mirror.db"], capture_output=True, text=True)
    assert "Permission denied" in done.stdout and "no mirror" not in done.stdout


def reloaded(daemon):
    before = len(daemon.logs("reloaded"))
    daemon.signal(signal.SIGHUP)
    eventually(lambda: len(daemon.logs("reloaded")) > before)


def test_a_reload_names_the_changed_files_that_need_a_restart(world):
    files = {
        "url": "mirror.db",
        "mine.py": "import helper\ndef apply(batch, db): pass\n",
        "helper.py": "",
    }
    for name, text in files.items():
        (world.folder / name).write_text(text)
    world.config["destination"], world.stream["handler"] = {"url_file": "url"}, "mine:apply"
    world.source.create()
    daemon = following(world)
    reloaded(daemon)
    for name, text in files.items():
        (world.folder / name).write_text(text + "#")
    reloaded(daemon)
    [warning] = eventually(lambda: daemon.logs("restart_needed"))
    assert all(str(world.folder / name) in warning["message"] for name in files)


def test_a_reload_takes_up_a_new_key_without_waiting_for_the_next_poll(world):
    loaded(world)
    world.stream["poll_seconds"] = 3600
    daemon = following(world)
    world.use_key("qdb1_unknown")
    daemon.signal(signal.SIGHUP)
    world.until_state("blocked", "unauthorized", seconds=5)
