"""A stream that waits on something stuck does not show as following."""

import re
import time

import psycopg
import pytest

from tests.engine.support import Gate, following, loaded, set_skew
from tests.support import eventually

HASTY = {"consumer.engine.leases.HEARTBEAT_SECONDS": 0.5, "consumer.app.fleet.WRITE_SECONDS": 2}
IMPATIENT = {"consumer.store.postgres.database.LOCK_LIMIT": "SET LOCAL lock_timeout = '100ms'"}
HANGS = """
import os, time
def apply(batch, db):
    while os.path.exists("hang"):
        time.sleep(0.05)
"""


def count(world, state):
    _, text = world.get("/metrics") or (0, "")
    return len(re.findall(rf'(?m)^consumer_state{{.*state="{state}".*}} 1', text))


def until_status(world, state):
    return eventually(lambda: (found := world.status())["state"] == state and found, every=0.3)


@pytest.mark.slow
def test_none_of_201_streams_is_following_ten_seconds_after_its_source_froze(world):
    for number in range(200):
        world.qilbee.partition(agent_id=f"agent{number}").activate()
        world.add_stream(f"stream{number}", f"agent{number}")
    for stream in world.config["streams"].values():
        stream.update(poll_seconds=1)
    world.source.activate()
    world.start()
    eventually(lambda: count(world, "following") == 201, 60)
    world.faults.add("", before=(gate := Gate()), times=None)
    time.sleep(10)
    assert count(world, "retrying") == 201
    statuses = world.run("status", "--json").json()["streams"]
    assert {(it["state"], it["pending_positions"], it["lag_seconds"]) for it in statuses} == {("retrying", None, None)}
    assert all("stopped answering" in it["message"] for it in statuses)
    world.faults.clear()
    gate.open()
    eventually(lambda: count(world, "following") == 201, 60)


def test_a_locked_mirror_is_named_though_the_stream_is_idle(world):
    loaded(world)
    following(world, constants=HASTY)
    with world.destination.write_lock():
        eventually(lambda: count(world, "retrying"))
        assert "holds a lock on the mirror" in world.get("/")[1]
        assert "\nconsumer_lag_seconds{" not in world.get("/metrics")[1]
        assert "holds a lock on the mirror" in until_status(world, "retrying")["message"]
    eventually(lambda: count(world, "following"))
    until_status(world, "following")
    eventually(lambda: not list(world.folder.glob("mirror.db-late*")))


def test_what_a_killed_worker_said_of_a_locked_mirror_lapses(world):
    loaded(world)
    daemon = following(world, constants=HASTY)
    with world.destination.write_lock():
        until_status(world, "retrying")
        daemon.kill()
    assert (world.folder / "mirror.db-late").stat().st_mode & 0o777 == 0o600
    [later] = world.run("status", "--json", before=set_skew(world, 30)).json()["streams"]
    assert later["state"] == "stopped"


@pytest.mark.postgres
def test_status_names_a_lock_on_the_table_and_does_not_wait_for_ever(world):
    def status_later():
        return world.run("status", "--json", before=set_skew(world, 30)).json()["streams"][0]

    loaded(world)
    following(world)
    assert status_later()["state"] == "stopped"
    with psycopg.connect(world.destination.url) as other:
        other.execute(f"LOCK TABLE {world.destination.schema}.witness_streams IN EXCLUSIVE MODE")
        status = status_later()
        assert status["state"] == "retrying" and f"Process {other.info.backend_pid} " in status["message"]
        other.execute(f"LOCK TABLE {world.destination.schema}.witness_schema")
        assert "holds a lock on the mirror" in world.run("status", code=1, constants=IMPATIENT).err


@pytest.mark.both
def test_a_hung_handler_is_named_with_the_streams_that_it_holds_up(world):
    (world.folder / "hangs.py").write_text(HANGS)
    world.stream["handler"] = "hangs:apply"
    world.add_stream("other", "porter")
    world.qilbee.partition(agent_id="porter").create()
    loaded(world)
    daemon = following(world, constants=HASTY)
    (world.folder / "hang").touch()
    world.source.create()
    held_up = {"cache", "other"} if world.destination.kind == "sqlite" else {"cache"}  # SQLite has one writer
    eventually(lambda: {it["stream"] for it in daemon.logs("retrying")} == held_up)
    assert all("The handler of cache probably hangs" in it["message"] for it in daemon.logs("retrying"))
    assert count(world, "retrying") == len(held_up)
    status = until_status(world, "retrying")
    assert "The handler of cache probably hangs" in status["message"] and status["lag_seconds"] is None
    (world.folder / "hang").unlink()
    eventually(lambda: count(world, "following") == 2)
