"""Behind a pooler in transaction mode, our locks still exclude others, and end with the process that holds them."""

import os
import socket
import subprocess

import pytest

from tests.commands.support import halted
from tests.fleet.support import assert_each_event_counted_once, busy, count_events, replica, until_applying
from tests.support import eventually, free_port, tool
from tests.support.destinations import PASSWORD
from tests.support.world import STREAM

pytestmark = pytest.mark.postgres
LOCKS = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"

SETTINGS = """
[databases]
postgres = host=127.0.0.1 port={server} user=worker password={password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
server_round_robin = 1
"""


@pytest.fixture
def pooled(world, cluster):
    port, path = free_port(), cluster.folder / "pgbouncer.ini"
    path.write_text(SETTINGS.format(server=cluster.port, password=PASSWORD, port=port))
    user = "nobody" if os.geteuid() == 0 else None
    with subprocess.Popen([tool("pgbouncer", "pgbouncer", "/usr/sbin"), "-q", path], user=user) as pooler:
        world.config["destination"]["url"] = cluster.url.replace(f":{cluster.port}/", f":{port}/")
        eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        yield world
        pooler.kill()


def test_no_lock_outlives_its_command(pooled, cluster):
    world = pooled
    world.config["sinks"] = {"file": {"sink": "tests.sinks.support:FileSink"}}
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    halted(world)
    put_back = ("put-back", STREAM, "--apply", "--key-file", "writer.key")
    world.run("reconcile", STREAM, "--allow-revived", "--apply", "--evidence", "drill")
    for command in (put_back, put_back, put_back, ("run", "--once"), ("backfill", STREAM, "--to", "file")):
        world.run(*command)
        assert not cluster.admin(LOCKS)
    world.run("move", "--to", "moved.db")
    assert not cluster.admin(LOCKS)


def test_a_killed_worker_leaves_no_lock_and_a_live_one_holds_up_no_vacuum(pooled, cluster):
    pooled.source.create()
    daemon = pooled.start()
    pooled.until_in_step()
    holder = "SELECT state, backend_xmin FROM pg_stat_activity JOIN pg_locks USING (pid) WHERE locktype = 'advisory'"
    eventually(lambda: cluster.admin(holder) == [("idle in transaction", None)])
    daemon.kill()
    eventually(lambda: not cluster.admin(LOCKS))


@pytest.mark.slow
def test_kills_and_a_repair_behind_a_pooler(pooled):
    world = pooled
    count_events(world)
    daemons = [replica(world), replica(world)]
    eventually(lambda: world.state() == ("following", None))
    with busy(world):
        until_applying(world)
        world.run("resume", STREAM)
        until_applying(world)
        for daemon in daemons:
            daemon.kill()
        replica(world)
        until_applying(world, seconds=30)
    assert_each_event_counted_once(world)

    backup = world.qilbee.backup()
    world.source.write(5, "creates")
    world.until_in_step()
    world.restore(backup)
    world.until_state("halted", "history_incompatible")
    world.run("reconcile", STREAM, "--allow-revived", "--apply", "--evidence", "drill")
    world.source.write(5, "creates")
    world.until_in_step()
