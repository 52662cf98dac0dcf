"""Two daemons, a busy source and a counting handler: whatever befalls the writer, each event counts once."""

import signal
import time

import pytest

from tests.fleet.support import (
    assert_each_event_counted_once,
    busy,
    count_events,
    pair,
    pause_handler,
    replica,
    states,
    unpause_handler,
    until_applying,
    until_shown,
)
from tests.support import eventually
from tests.support.world import STREAM


@pytest.mark.both
def test_a_standby_is_applying_within_five_seconds_of_a_kill(world):
    count_events(world)
    writer, standby = pair(world)
    with busy(world):
        until_applying(world)
        pause_handler(world)
        writer.kill()
        unpause_handler(world)
        until_applying(world, seconds=5)
    assert_each_event_counted_once(world)
    assert {line["level"] for line in standby.logs()} == {"info"}


@pytest.mark.slow
@pytest.mark.both
def test_a_frozen_writer_is_replaced_and_writes_nothing_when_it_wakes(world):
    count_events(world)
    writer, standby = pair(world)
    if world.destination.kind == "postgres":
        pause_handler(world)
        writer.signal(signal.SIGSTOP)
        unpause_handler(world)
    else:
        world.freeze_between_writes(writer)
    with busy(world):
        until_applying(world, seconds=30)
        writer.signal(signal.SIGCONT)
        until_shown(world, writer, "standby")
        until_applying(world)
    assert_each_event_counted_once(world)
    assert states(world, standby) == {STREAM: "following"}
    assert not writer.logs("halted")


@pytest.mark.slow
@pytest.mark.postgres
def test_a_writer_that_is_cut_off_is_replaced_and_is_not_ready(world, relay):
    count_events(world)
    writer, _ = pair(world, relay.url)
    pause_handler(world)
    relay.flowing.clear()
    unpause_handler(world)
    with busy(world):
        until_applying(world, seconds=30)
        assert world.get("/readyz", writer.port)[0] == 503
        relay.flowing.set()
        until_shown(world, writer, "standby")
        until_applying(world)
    assert_each_event_counted_once(world)
    assert not writer.logs("halted")


@pytest.mark.postgres
@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_database_restart_costs_only_a_retry(world, cluster, mode):
    count_events(world)
    daemons = pair(world)
    with busy(world):
        until_applying(world)
        pause_handler(world)
        with cluster.down(mode):
            unpause_handler(world)
            eventually(lambda: all(world.get("/readyz", daemon.port)[0] == 503 for daemon in daemons))
            assert [world.get("/livez", daemon.port)[0] for daemon in daemons] == [200, 200]
        until_applying(world)
    assert_each_event_counted_once(world)
    eventually(lambda: sorted(states(world, daemon)[STREAM] for daemon in daemons) == ["following", "standby"])
    assert not any(daemon.logs("halted") or daemon.logs("handler_failed") for daemon in daemons)


@pytest.mark.postgres
@pytest.mark.parametrize("delivered", [True, False], ids=["its answer is lost", "it is lost"])
def test_the_witness_is_read_again_after_an_uncertain_commit(world, relay, delivered):
    count_events(world)
    daemon = replica(world, url=relay.url)
    until_shown(world, daemon, "following")
    relay.hang_up_at_commit("INSERT INTO counted", delivered=delivered)
    world.source.write(50, "mixed")
    eventually(relay.sprung.is_set)
    world.source.write(50, "mixed")
    eventually(lambda: world.checkpoint() == 100, seconds=9)  # sooner than any timeout of the server's
    assert_each_event_counted_once(world)
    assert daemon.logs("retrying")


@pytest.mark.slow
@pytest.mark.postgres
def test_a_slow_handler_does_not_cost_its_writer_the_stream(world):
    count_events(world)
    _, standby = pair(world)
    pause_handler(world)
    until = time.monotonic() + 24
    while time.monotonic() < until:
        assert world.state()[0] in ("following", "retrying") and states(world, standby) == {STREAM: "standby"}
        time.sleep(0.5)
    unpause_handler(world)
    assert_each_event_counted_once(world)


@pytest.mark.both
def test_a_halt_shows_on_every_replica_until_one_reconcile_clears_it(world):
    world.source.write(5, "creates")
    backup = world.qilbee.backup()
    world.source.write(5, "creates")
    daemons = pair(world)
    world.until_in_step()
    world.restore(backup)
    for daemon in daemons:
        until_shown(world, daemon, "halted")
    world.run("reconcile", STREAM, "--allow-revived", "--apply", "--evidence", "drill")
    world.source.write(5, "creates")
    world.until_in_step()
    eventually(lambda: sorted(states(world, daemon)[STREAM] for daemon in daemons) == ["following", "standby"])


@pytest.mark.both
@pytest.mark.parametrize("command", [("run", "--once"), ("resume", STREAM)], ids=" ".join)
def test_a_daemon_lends_its_stream_to_a_command_and_takes_it_back(world, command):
    count_events(world)
    daemon = replica(world)
    until_shown(world, daemon, "following")
    with busy(world):
        world.run(*command)
        assert daemon.logs("standby")
        until_applying(world)
    assert_each_event_counted_once(world)
    assert {line["level"] for line in daemon.logs()} == {"info"}


@pytest.mark.slow
@pytest.mark.postgres
def test_a_command_breaks_the_lock_of_a_frozen_daemon(world):
    count_events(world)
    daemon = replica(world)
    until_shown(world, daemon, "following")
    pause_handler(world)
    daemon.signal(signal.SIGSTOP)
    unpause_handler(world)
    resuming = world.start("resume", STREAM)
    world.until_state("stopped", seconds=25)
    assert resuming.wait().code == 0
    daemon.signal(signal.SIGCONT)
    assert_each_event_counted_once(world)


@pytest.mark.both
def test_a_daemon_and_its_standby_stop_when_a_newer_build_migrates_the_schema(world):
    world.source.activate()
    daemons = pair(world)
    world.rows("UPDATE witness_schema SET version = version + 1")
    world.source.create()
    for daemon in daemons:
        assert daemon.wait().code == 2
        assert "Upgrade witness-consumer" in daemon.err
    assert world.mirror() == {}
