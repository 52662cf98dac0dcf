"""SIGHUP brings the streams in line with the config, and leaves the others alone."""

import pytest

from tests.effects.support import use_handler
from tests.fleet.support import (
    PAUSING,
    add_streams,
    pause_handler,
    reload,
    replica,
    states,
    unpause_handler,
    until_shown,
)
from tests.support import eventually
from tests.support.world import STREAM


def owner(world, stream=STREAM):
    return world.rows("SELECT owner FROM witness_streams WHERE name = ?", [stream])[0][0]


def following(world):
    world.source.activate()
    daemon = replica(world)
    for name in world.config["streams"]:
        until_shown(world, daemon, "following", name)
    return daemon


@pytest.mark.both
def test_streams_are_added_changed_and_removed_beside_one_that_is_left_alone(world):
    sources = add_streams(world, 3)
    changed, removed, added = sources
    later = world.config["streams"].pop(added)
    daemon = following(world)
    undisturbed, replaced = owner(world), owner(world, changed)

    world.config["streams"][added] = later
    world.config["streams"][changed]["page_size"] = 7
    del world.config["streams"][removed]
    world.save()
    reload(world, daemon)
    world.until_state("stopped", stream=removed)
    for source in sources.values():
        source.write(20, "creates")
    for name in (added, changed):
        world.until_in_step(name, sources[name])

    assert owner(world) == undisturbed
    assert owner(world, changed) not in (replaced, None)
    assert (owner(world, removed), len(world.mirror(removed))) == (None, 1)
    assert set(states(world, daemon)) == {STREAM, added, changed}
    assert not daemon.logs("standby")


def test_a_bad_config_is_logged_and_counted_and_the_old_one_runs_on(world):
    daemon = following(world)
    undisturbed, good = owner(world), dict(world.stream)
    mistakes = {
        "page_size": good | {"page_size": 0},
        "absent.key": good | {"consumer_id": "other", "api_key_file": "absent.key"},
        "absent:apply": good | {"consumer_id": "other", "handler": "absent:apply"},
        "the same binding": good | {"consumer_id": STREAM},
    }
    for said, settings in mistakes.items():
        world.config["streams"]["other"] = settings
        world.save()
        assert said in reload(world, daemon, "reload_failed")
    (world.folder / "config.toml").write_text("[streams")
    assert "not valid TOML" in reload(world, daemon, "reload_failed")

    assert "reload_failures_total 5" in world.get("/metrics", daemon.port)[1]
    world.source.write(5)
    world.until_in_step()
    assert (owner(world), list(states(world, daemon))) == (undisturbed, [STREAM])


def test_a_change_that_needs_a_restart_says_so(world):
    daemon = following(world)
    world.config["destination"]["url"] = "elsewhere.db"
    world.save()
    assert "need a restart" in reload(world, daemon, "restart_needed")
    assert not (world.folder / "elsewhere.db").exists()


@pytest.mark.postgres
def test_a_reload_does_not_wait_for_a_changed_stream_whose_handler_hangs(world):
    use_handler(world, PAUSING)
    daemon = following(world)
    pause_handler(world)
    for page_size in (7, 8):
        world.stream["page_size"] = page_size
        world.save()
        reload(world, daemon)
    [(name, source)] = add_streams(world, 1).items()
    world.save()
    reload(world, daemon)
    world.until_in_step(name, source)
    unpause_handler(world)
    world.source.write(20)
    world.until_in_step()


@pytest.mark.both
def test_a_stream_that_is_dropped_beside_a_daemon_stays_dropped(world):
    [(name, source)] = add_streams(world, 1).items()
    daemon = following(world)
    world.run("drop", name, "--yes")
    until_shown(world, daemon, "stopped", name)
    eventually(lambda: "remove it from the config" in daemon.err)
    source.write(5)
    world.source.write(5)
    world.until_in_step()
    assert (world.state(name), world.mirror(name)) == (None, {})
    del world.config["streams"][name]
    world.save()
    reload(world, daemon)
    assert states(world, daemon) == {STREAM: "following"}
