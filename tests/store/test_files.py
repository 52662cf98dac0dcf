"""The SQLite file: who can read it, what lingers in it, and what happens when it or its disk fails."""

import contextlib
import os
import resource
import signal
import sqlite3
import subprocess
from functools import partial

import pytest

from consumer.store.sqlite import database as sqlite
from tests.engine.support import following, halts, loaded, reconcile, until_idle
from tests.support import eventually, tool
from tests.support.processes import INSTALLED


def files(world):
    return sorted(world.folder.glob("mirror.db*"))


def test_every_file_is_readable_by_its_owner_alone_whatever_the_umask(world):
    world.source.create()
    following(world, before=partial(os.umask, 0))
    modes = {path.name: path.stat().st_mode & 0o777 for path in files(world)}
    assert modes == {f"mirror.db{suffix}": 0o600 for suffix in ("", "-ballast", "-lock", "-shm", "-wal")}


def test_the_file_is_in_wal_mode(world):
    loaded(world)
    assert world.rows("PRAGMA journal_mode") == [("wal",)]


def test_a_mirror_that_was_dumped_and_loaded_carries_on(world):
    shell, path = tool("sqlite3", "sqlite3"), world.destination.path
    world.source.create("green tea")
    ids = loaded(world)
    dump = subprocess.run([shell, path, ".dump"], check=True, capture_output=True).stdout
    world.destination.lose()
    subprocess.run([shell, path], input=dump, check=True)
    world.source.delete(ids[0])
    assert not world.once().logs("loaded") and world.mirror() == world.source.visible()
    world.run("erase")
    assert "green tea" in world.run("search", "cache", "green tea").out
    assert world.rows("PRAGMA journal_mode") == [("wal",)]


def test_no_temporary_folder_is_needed(world):
    """SQLite reads the variable as it starts, so this takes fresh processes. A file would change the folder's time."""
    (unused := world.folder / "tmp").mkdir()
    os.utime(unused, (0, 0))
    ids = loaded(world, 8000)
    for record in ids[::2]:
        world.source.update(record)
    for command in (["run", "--once"], ["erase"], ["move", "--to", "new.db", "--yes"]):
        environment = os.environ | {"SQLITE_TMPDIR": str(unused)}
        subprocess.run([INSTALLED, *command], cwd=world.folder, env=environment, check=True, capture_output=True)
    assert unused.stat().st_mtime == 0


SMALL_WAL = {f"{sqlite.__name__}.USUAL_WAL_BYTES": 2**19, f"{sqlite.__name__}.BACKLOG_WAL_BYTES": 2**19}


def test_a_wal_that_keeps_growing_behind_a_reader_is_logged_each_time_it_doubles(world):
    loaded(world)
    daemon = following(world, constants=SMALL_WAL)
    with contextlib.closing(sqlite3.connect(world.destination.path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM memories").fetchall()
        for _ in range(8):
            world.source.write(300, "creates")
            until_idle(world)
    said = [line["message"] for line in daemon.logs("wal_growing")]
    assert 1 <= len(said) <= 3 and all("read transaction" in message for message in said)


@pytest.mark.parametrize("move", ["delete", "update"])
def test_text_that_the_source_has_dropped_is_overwritten(world, move):
    secret = b"The vault's code is 31-41-59"
    record = world.source.create(secret.decode() * 300)
    loaded(world, 50)
    assert any(secret in path.read_bytes() for path in files(world))
    getattr(world.source, move)(record)
    world.once()
    assert not any(secret in path.read_bytes() for path in files(world))


def test_a_held_reader_delays_nothing_and_the_wal_is_reclaimed_after_it(world):
    wal = world.folder / "mirror.db-wal"
    loaded(world)
    following(world)
    with contextlib.closing(sqlite3.connect(world.destination.path)) as reader:
        reader.execute("BEGIN")
        assert reader.execute("SELECT count(*) FROM memories").fetchall() == [(5,)]
        for _ in range(100):
            world.source.create("padding", data="x" * 60_000)
        until_idle(world)
        grown = wal.stat().st_size
        assert grown > 6_000_000
        assert reader.execute("SELECT count(*) FROM memories").fetchall() == [(5,)]
    eventually(lambda: wal.stat().st_size < grown / 2, 15)


def limit_files_to(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_full_disk_is_retried_and_nothing_is_half_applied(world):
    loaded(world)
    daemon = following(world, before=partial(limit_files_to, 1_000_000))
    world.source.write(3000, "creates")
    assert "free space" in eventually(lambda: daemon.logs("retrying"))[0]["message"]
    committed = world.checkpoint()
    [(applied, rows)] = world.rows(
        """SELECT json_extract(json_extract(progress, '$.witness'), '$.applied.sequence'),
        (SELECT count(*) FROM memories) FROM witness_streams"""
    )
    assert committed <= applied == rows < 3005
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    until_idle(world)


def test_a_disk_that_is_full_at_the_first_start_is_waited_for(world):
    world.source.create()
    daemon = world.start(before=partial(limit_files_to, 8192))
    eventually(lambda: "free space" in daemon.err)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    until_idle(world)


DAMAGE = {
    "cut in half": lambda data: data[: len(data) // 2],
    "cut inside the header": lambda data: data[:50],
    "overwritten": lambda data: b"x" * len(data),
    "overwritten after its first page": lambda data: data[:4096] + b"x" * (len(data) - 4096),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_untouched_and_can_be_replaced(world, damage):
    loaded(world, 300)
    path = world.destination.path
    path.write_bytes(damaged := DAMAGE[damage](path.read_bytes()))
    for command in (["run"], ["status"], ["verify", "cache"]):
        assert "mirror.db is damaged" in world.run(*command, code=2).err
    assert path.read_bytes() == damaged and world.checkpoint() == 300


def test_a_file_cut_to_nothing_halts_and_reconcile_rebuilds_it(world):
    loaded(world)
    world.destination.path.write_bytes(b"")
    halts(world, "witness_missing")
    reconcile(world)
    assert world.mirror() == world.source.visible()


@pytest.mark.parametrize("how", ["deleted", "replaced"])
def test_a_daemon_does_not_go_on_writing_to_a_file_that_is_gone(world, how):
    loaded(world)
    copy = world.destination.path.read_bytes()
    daemon = following(world)
    world.destination.lose()
    if how == "replaced":
        world.destination.path.write_bytes(copy)
    world.source.create()
    eventually(lambda: daemon.code is not None or world.checkpoint() == 6)
    assert world.checkpoint() == 5
    assert daemon.code and "mirror.db" in daemon.err and "Traceback" not in daemon.err


@pytest.mark.both
def test_an_older_build_refuses_a_newer_schema_even_while_it_runs(world):
    loaded(world)
    daemon = following(world)
    world.rows("UPDATE witness_schema SET version = version + 1")
    world.source.create()
    assert daemon.wait().code == 2 and "Upgrade" in daemon.err
    assert "Upgrade" in world.once(code=2).err
    assert len(world.mirror()) == world.checkpoint() == 5


def test_a_reporting_command_creates_no_database(world):
    world.run("status")
    for command in ("diagnose", "verify", "reconcile", "resume"):
        assert "`consumer run --config" in world.run(command, "cache", code=1).err
    assert files(world) == []


def test_an_empty_file_that_a_client_left_behind_becomes_private(world):
    world.destination.path.touch()
    world.destination.path.chmod(0o644)
    loaded(world)
    assert {path.stat().st_mode & 0o777 for path in world.folder.glob("mirror.db*")} == {0o600}
