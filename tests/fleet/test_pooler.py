"""A transaction-mode pooler mixes up the sessions that hold our locks. The stream's version still admits one writer."""

import os
import subprocess

import pytest

from tests.fleet.support import assert_each_event_counted_once, busy, count_events, replica, until_applying
from tests.support import eventually, free_port, tool
from tests.support.destinations import PASSWORD
from tests.support.world import STREAM

pytestmark = [pytest.mark.postgres, pytest.mark.slow]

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
        yield world
        pooler.kill()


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
    world.run("reconcile", STREAM, "--apply", "--evidence", "drill")
    world.source.write(5, "creates")
    world.until_in_step()
