"""A full disk hides neither a halt nor a block."""

import contextlib
import resource
import sqlite3
import subprocess
import threading
from functools import partial

import pytest

from consumer.store.sqlite.locks import WRITING, Locks
from tests.engine.support import following, loaded, until_idle
from tests.store.test_erasure import WAIT_FOR_NO_READER
from tests.store.test_files import limit_files_to
from tests.support import eventually


@pytest.fixture
def disk(world):
    """A small file system under the mirror."""
    folder = world.folder / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    world.destination.path = folder / "mirror.db"
    world.config["destination"]["url"] = str(world.destination.path)
    # Or a test's own connection could close last, and delete the WAL.
    world.rows = partial(read_only_rows, world.destination.path)
    yield folder
    for process in world.processes:
        process.kill()
    subprocess.run(["umount", "--lazy", folder], check=True)


def read_only_rows(path, query, params=()):
    with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
        return db.execute(query, params).fetchall()


def enlarge(disk):
    subprocess.run(["mount", "-o", "remount,size=64m", disk], check=True)


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "filler", "ab", buffering=0) as file:
        for _ in range(20_000):
            file.write(b"x" * 4096)


def with_a_record_to_lose(world):
    loaded(world)
    backup = world.qilbee.backup()
    world.source.create("lost in the restore")
    world.once()
    return backup


def until_stuck(world, daemon):
    for _ in range(100):
        world.source.create("padding", data="x" * 60_000)
    eventually(lambda: "free space" in daemon.err)


def refused(world, code, state):
    world.run("status", code=code)
    assert "lost in the restore" not in world.run("search", "cache", "lost", code=code).out
    with pytest.raises(sqlite3.OperationalError, match=state):
        world.rows("SELECT record FROM memories")


@pytest.mark.parametrize("reader", [False, True])
def test_a_halt_is_stored_after_writes_have_used_up_the_disk(world, disk, reader):
    backup = with_a_record_to_lose(world)
    daemon = following(world)
    with contextlib.closing(sqlite3.connect(world.destination.path)) as held:
        if reader:
            held.execute("BEGIN")
            held.execute("SELECT count(*) FROM memories").fetchall()
        until_stuck(world, daemon)
        fill(disk)
        world.restore(backup)
        world.until_state("halted", "history_incompatible")
        refused(world, 3, "halted")


@contextlib.contextmanager
def another_program_filling(world, disk):
    """Takes whatever space each write of the worker leaves.

    It never fills the disk during a write. A write that fails uses up one of the few pieces of the worker's reserved
    space, so the test would then pass or fail by chance.
    """

    def keep_filling():
        while not done.wait(0.005):
            if locks.try_lock(WRITING):
                fill(disk)
                locks.unlock(WRITING)

    locks = Locks(world.destination.path, world.destination.path.stat())
    done = threading.Event()
    (thread := threading.Thread(target=keep_filling)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_halt_is_stored_while_another_program_keeps_taking_the_free_space(world, disk):
    backup = with_a_record_to_lose(world)
    with contextlib.closing(sqlite3.connect(f"file:{world.destination.path}?mode=ro", uri=True)) as application:
        application.execute("PRAGMA schema_version")  # While it has the mirror open, the -shm file keeps its space.
        fill(disk)  # The WAL is empty now, so it has no room of its own.
        world.restore(backup)
        with another_program_filling(world, disk):
            world.once(code=3)
            refused(world, 3, "halted")


def test_a_mirror_that_cannot_be_opened_on_a_full_disk_serves_nothing_and_halts_once_there_is_room(world, disk):
    world.restore(with_a_record_to_lose(world))
    # SQLite empties this file for the first connection, and another program may take the space before it grows again.
    (disk / "mirror.db-shm").write_bytes(b"")
    fill(disk)
    daemon = world.start()
    eventually(lambda: "free space" in daemon.err)
    for command in (["status"], ["search", "cache", "lost"]):
        assert "free space" in world.run(*command, code=1).err
    with pytest.raises(sqlite3.OperationalError, match="disk I/O error"):
        world.rows("SELECT record FROM memories")
    enlarge(disk)
    eventually(lambda: "history_incompatible" in daemon.err)
    world.until_state("halted", "history_incompatible")
    refused(world, 3, "halted")


def test_an_erasure_does_not_begin_without_room(world, disk):
    world.source.delete(loaded(world, 1500)[0])
    world.once()
    assert "twice the mirror's size" in world.run("erase", code=1, constants=WAIT_FOR_NO_READER).err
    enlarge(disk)
    world.run("erase")


def test_runs_that_start_on_a_full_disk_store_the_halt_of_every_stream(world, disk):
    enlarge(disk)  # or the WAL of the first loads could fill it too soon
    others = [world.qilbee.partition(agent_id=f"agent-{n}") for n in range(20)]
    for number in range(20):
        world.add_stream(f"other-{number}", f"agent-{number}")
    for source in others:
        source.create()
    backup = with_a_record_to_lose(world)
    for source in others:
        source.create()
    world.once()
    fill(disk)
    world.once()
    fill(disk)
    world.restore(backup)
    world.once(code=3)
    assert world.rows("SELECT state, count(*) FROM stream_status GROUP BY state") == [("halted", 21)]
    refused(world, 3, "halted")


def test_a_block_is_stored_and_the_worker_goes_on_once_there_is_room(world, disk):
    with_a_record_to_lose(world)
    daemon = following(world)
    fill(disk)
    until_stuck(world, daemon)
    world.use_key("not-the-key")
    world.until_state("blocked", "unauthorized")
    refused(world, 4, "blocked")
    enlarge(disk)
    world.use_key(world.qilbee.key)
    until_idle(world)


@pytest.mark.parametrize("limit", [150_000, 1_000_000])
def test_a_halt_is_stored_under_a_limit_on_the_size_of_files(world, limit):
    backup = with_a_record_to_lose(world)
    daemon = following(world, before=partial(limit_files_to, resource.RLIM_INFINITY))
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    until_stuck(world, daemon)
    world.restore(backup)
    world.until_state("halted", "history_incompatible")
    refused(world, 3, "halted")
