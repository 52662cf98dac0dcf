"""Once a stream has had a handler, nothing is written without it."""

import pytest

from tests.commands.support import APPLY
from tests.effects.support import COPYING, COUNTING, NOTING, copied, use_handler
from tests.engine.support import following, loaded
from tests.support import eventually, free_port


def counted(world):
    return world.rows("SELECT count(*), max(times) FROM counted")[0]


@pytest.mark.both
def test_a_cron_job_with_an_older_config_does_not_borrow_the_stream(world):
    use_handler(world, COUNTING)
    world.source.activate()
    daemon = following(world)
    del world.stream["handler"]
    for _ in range(2):
        world.source.write(100, "creates")
        assert "consumer detach cache handler" in world.once(code=4).logs("blocked")[0]["message"]
    world.until_in_step()
    assert counted(world) == (200, 1) and not daemon.logs("standby") and world.state() == ("following", None)


@pytest.mark.both
def test_a_standby_without_it_never_takes_over_and_says_why(world):
    use_handler(world, COUNTING)
    world.source.activate()
    first, handler = following(world), world.stream.pop("handler")
    world.config["ops"]["listen"] = f"127.0.0.1:{free_port()}"
    second = world.start()
    eventually(lambda: second.logs("blocked"))
    first.kill()
    world.source.write(10, "creates")
    world.until_state("blocked", "handler_missing")
    assert not world.mirror() and "handler_missing" in world.run("status", code=4).out
    assert "handler_missing" in world.run(*APPLY, code=4).err and "handler" in world.run("doctor", code=1).out
    world.stream["handler"] = handler
    world.once()
    assert counted(world) == (10, 1)


@pytest.mark.both
def test_a_new_handler_first_gets_the_whole_mirror_and_then_each_event(world):
    ids = loaded(world, 300)
    world.source.delete(ids.pop())
    world.once()
    use_handler(world, NOTING, COUNTING)
    newest = world.source.create()
    world.once()
    assert set(world.rows("SELECT * FROM noted")) == {("backfill", it, "put") for it in ids} | {
        ("change", newest, "put")
    }
    assert counted(world) == (1, 1)


def test_a_renamed_handler_carries_on_as_its_message_says(world):
    use_handler(world, NOTING)
    loaded(world)
    (world.folder / "shop.py").rename(world.folder / "store.py")
    world.stream["handler"] = "store:apply"
    world.source.create()
    command = world.once(code=4).logs("blocked")[0]["message"].split("`")[1].split()
    assert "config names" in world.run("detach", "cache", "handler", "--renamed-to", "x:y", code=2).err
    world.run(*command[1:])
    world.once()
    assert dict(world.rows("SELECT batch, count(*) FROM noted GROUP BY batch")) == {"load": 5, "change": 1}


def test_a_handler_that_was_detached_and_returns_gets_the_removals_that_it_missed(world):
    use_handler(world, COPYING)
    ids, handler = loaded(world), world.stream.pop("handler")
    daemon = world.start()
    world.until_state("blocked", "handler_missing")
    world.run("detach", "cache", "handler")
    world.source.delete(ids[0])
    world.until_in_step()
    daemon.stop()
    world.stream["handler"] = handler
    world.once()
    assert copied(world) == world.source.visible()


def test_a_failure_names_the_records_of_its_batch(world):
    use_handler(world, "assert batch.reason == 'load'")
    loaded(world)
    record_id, daemon = world.source.create(), world.start()
    [failure, *_] = eventually(lambda: daemon.logs("handler_failed"))
    assert record_id in failure["message"] and failure["record_ids"] == [record_id]
