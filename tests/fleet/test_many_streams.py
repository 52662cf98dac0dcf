"""Many streams share one process, and no stream's trouble reaches the others."""

import pytest

from tests.effects.support import use_handler
from tests.fleet.support import PAUSING, add_streams, pause_handler, replica, states, until_shown
from tests.support import eventually
from tests.support.world import STREAM


def count_in(world, state):
    return len(world.rows("SELECT 1 FROM stream_status WHERE state = ?", [state]))


@pytest.mark.both
def test_globs_share_the_streams_out_between_daemons(world):
    world.source.activate()
    sources = add_streams(world, 3)
    first, second = replica(world, "--streams", "agent-*"), replica(world, "--streams", "c*")
    eventually(lambda: states(world, first) == dict.fromkeys(sources, "following"))
    eventually(lambda: states(world, second) == {STREAM: "following"})


def test_a_glob_that_matches_nothing_is_refused_briefly(world):
    add_streams(world, 200)
    said = world.run("run", "--streams", "absent-*", code=2).err
    assert "--streams" in said
    assert len(said) < 500
    assert not world.destination.exists()


@pytest.mark.both
def test_a_backlog_does_not_starve_another_stream(world):
    [(name, source)] = add_streams(world, 1).items()
    world.source.activate()
    world.once()
    world.stream["page_size"] = 4
    world.source.write(10_000, "creates", words=2)
    world.start()
    eventually(lambda: world.witness()[0])
    for _ in range(3):
        source.write(1, "creates")
        world.until_in_step(name, source)
    assert world.witness()[0] < world.source.tip


@pytest.mark.postgres
def test_hung_handlers_do_not_stop_another_stream(world):
    use_handler(world, PAUSING)
    world.source.activate()
    sources = add_streams(world, 5, handler=world.stream["handler"])
    daemon = replica(world)
    eventually(lambda: count_in(world, "following") == 6)
    for name, source in sources.items():
        pause_handler(world, name, source)
    world.source.write(20)
    world.until_in_step()
    assert daemon.stop().code == 0


@pytest.mark.both
def test_a_halted_stream_and_a_blocked_one_do_not_stop_a_third(world):
    halted, blocked = sources = add_streams(world, 2)
    world.source.activate()
    backup = world.qilbee.backup()
    sources[halted].write(5)
    world.run("run", "--once", "--streams", halted)
    world.restore(backup)
    world.config["streams"][blocked]["subject_id"] = "someone-else"
    world.source.write(20)
    world.once(code=3)
    world.until_in_step()
    assert [world.state(name)[0] for name in sources] == ["halted", "blocked"]


@pytest.mark.slow
@pytest.mark.both
def test_five_hundred_streams_fail_over_and_their_status_stays_readable(world):
    sources = add_streams(world, 499, poll_seconds=1)
    world.stream["subject_id"] = "someone-else"
    writer = replica(world)
    eventually(lambda: count_in(world, "following") == 499, seconds=60, every=0.5)
    if world.destination.kind == "postgres":
        [(connections,)] = world.rows("SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'witness%'")
        assert 0 < connections <= 20

    lines = world.run("status", code=4).out.splitlines()
    assert lines[1].split()[:3] == [STREAM, "blocked", "identity_mismatch"]
    assert len(lines) < 50
    assert any("1 blocked, 499 following" in line for line in lines)
    assert len(world.run("status", "--json", code=4).json()["streams"]) == 500

    standby = replica(world)
    until_shown(world, standby, "standby", max(sources))
    writer.kill()
    for source in sources.values():
        source.write(1, "creates")
    unblocked = "SELECT count(*) FROM memories WHERE stream <> ?"
    eventually(lambda: world.rows(unblocked, [STREAM]) == [(998,)], seconds=60, every=0.5)
    assert standby.stop().code == 0
