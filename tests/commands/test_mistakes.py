"""What the commands do when the config, or a file that it names, has changed or is wrong."""

import time

from consumer.sources.qilbeedb.positions import KEY_SECONDS
from tests.effects.support import SECRET, Hook, waiting
from tests.engine.support import Traffic, loaded, reconcile
from tests.support import eventually
from tests.support.world import STREAM


def test_the_outbox_of_a_mirror_made_for_another_scope_is_left_alone(world):
    hook = Hook(world)
    hook.fail()
    world.source.write(5, "creates")
    daemon = world.start()
    eventually(lambda: waiting(world) and world.checkpoint())
    daemon.stop()
    before = waiting(world)
    hook.recover()
    world.run("outbox", "retry", "indexer")
    world.stream["scope"]["agent_id"] = "other"
    world.once(code=4)
    hook.close()
    assert (waiting(world), hook.messages) == (before, [])


def test_search_refuses_a_mirror_made_for_another_scope(world):
    world.source.create("green tea")
    world.once()
    world.stream["scope"]["agent_id"] = "other"
    done = world.run("search", STREAM, "tea", "--allow-stale", code=4)
    assert "binding_changed" in done.err
    assert "green" not in done.out


def test_a_secret_given_in_place_of_its_file_is_not_shown(world):
    key = world.qilbee.key
    assert key not in world.run("init", world.server.url, "--key-file", key, "--config", "new.toml", code=2).err
    world.stream["api_key_file"] = key
    assert key not in world.once(code=2).err
    world.stream["api_key_file"] = "api.key"
    world.config["webhooks"] = {"indexer": {"url": world.server.url, "secret_file": SECRET}}
    assert SECRET not in world.once(code=2).err
    del world.config["webhooks"]
    world.config["destination"] = {"url_file": "postgresql://worker:hunter2@localhost/mirror"}
    assert "hunter2" not in world.once(code=2).err


def test_a_key_that_is_swapped_during_a_reconcile_is_identified_and_used(world):
    loaded(world)
    fresh = world.qilbee.issue_key()

    def swap():
        world.use_key(fresh)
        time.sleep(2 * KEY_SECONDS)

    world.faults.add("/query", after=swap)
    traffic = Traffic(world)
    reconcile(world)
    assert "identity" in traffic.routes()[traffic.routes().index("query") :]


def test_status_and_doctor_name_a_stream_that_has_left_the_config(world):
    loaded(world)
    assert "consumer drop" not in world.run("status").out
    world.config["streams"] = {"renamed": world.stream}
    for command in (["status"], ["doctor", "--offline"]):
        assert f"consumer drop {STREAM}" in world.run(*command).out


def test_a_handler_named_by_its_file_is_told_to_drop_the_suffix(world):
    world.stream["handler"] = "mine.py:apply"
    assert '"mine:apply"' in world.once(code=2).err


def test_init_with_no_key_names_the_option(world):
    assert "--key-file" in world.run("init", world.server.url, "--config", "new.toml", code=2).err


def test_a_misspelt_stream_is_answered_with_only_some_of_many_names(world):
    for number in range(30):
        world.add_stream(f"stream-{number}", f"agent-{number}")
    assert "and 11 more" in world.run("verify", "nothing", code=2).err
