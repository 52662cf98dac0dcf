"""The locks by which our processes, and two handles in one process, share a SQLite mirror."""

import contextlib
import subprocess
import sys
from functools import partial

import pytest

from consumer.errors import Retryable
from consumer.store import open_database
from consumer.store.database import Lock
from consumer.store.sqlite import database as sqlite
from consumer.store.sqlite.locks import WRITING

LOCK = Lock(1, 0)
HOLDER = """import sys
from consumer.store import open_database
from consumer.store.database import Lock
database = open_database(sys.argv[1], "write")
print(database.try_lock(Lock(int(sys.argv[2]), int(sys.argv[3]))), flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def tried_elsewhere(destination, lock):
    """Another process tries the lock, and keeps it for as long as this lasts. Yields whether it got it."""
    command = [sys.executable, "-c", HOLDER, destination.url, *map(str, lock)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield {"True\n": True, "False\n": False}[process.stdout.readline()]


@pytest.fixture
def database(destination):
    with contextlib.closing(open_database(destination.url, "create")) as opened:
        yield opened


def test_a_lock_excludes_a_second_handle_in_the_same_process(database, destination):
    with contextlib.closing(open_database(destination.url, "write")) as second:
        assert database.try_lock(LOCK) and database.try_lock(LOCK) and not second.try_lock(LOCK)
        second.unlock(LOCK)
        assert not second.try_lock(LOCK)
        database.unlock(LOCK)
        assert second.try_lock(LOCK) and not database.try_lock(LOCK)
    assert database.try_lock(LOCK)


def test_closing_one_handle_leaves_the_locks_of_another(database, destination):
    assert database.try_lock(LOCK)
    open_database(destination.url, "create").close()
    with tried_elsewhere(destination, LOCK) as got:
        assert not got


def test_each_write_and_checkpoint_waits_for_our_own_lock(database, destination, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 1)
    with tried_elsewhere(destination, WRITING) as got:
        assert got
        for transaction in (database.write, database.edit):
            with pytest.raises(Retryable, match="another `consumer` process"), transaction():
                pass
        with pytest.raises(Retryable, match="another `consumer` process"):
            database.erase()
        size = database.sizes()["wal"]
        database.close()
        assert database.sizes()["wal"] == size > 0


def test_our_own_lock_is_held_throughout_a_write(database, destination):
    with database.write(), tried_elsewhere(destination, WRITING) as got:
        assert not got


@pytest.mark.parametrize(
    ("version", "has_it"),
    [("3.40.1", True), ("3.44.6", False), ("3.45.1", True), ("3.50.7", False), ("3.51.2", True), ("3.51.3", False)],
)
def test_the_versions_with_the_wal_reset_bug_are_known(version, has_it):
    assert sqlite.has_wal_reset_bug(tuple(map(int, version.split(".")))) == has_it


def pretend_version(version):
    sqlite.sqlite3.sqlite_version = version
    sqlite.sqlite3.sqlite_version_info = tuple(map(int, version.split(".")))


@pytest.mark.parametrize(("version", "result"), [("3.51.2", "warning"), ("3.53.4", "ok")])
def test_doctor_names_the_version(world, version, result):
    checks = world.run("doctor", "--offline", "--json", before=partial(pretend_version, version)).json()["checks"]
    [check] = [it for it in checks if it["check"] == "sqlite"]
    assert check["result"] == result and version in check["message"]
