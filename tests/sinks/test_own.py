"""A user's own sink, and the check that they run on it."""

import signal

import pytest
from msgspec.structs import replace

from consumer.testing import check_sink
from tests.effects.support import queues
from tests.engine.support import in_millis, loaded
from tests.sinks.support import COMPARE_OFTEN, FileSink, filed
from tests.support import eventually


@pytest.fixture
def own(world):
    world.config["sinks"] = {"file": {"sink": "tests.sinks.support:FileSink"}}
    return world.config["sinks"]["file"]


class Least:
    __init__, position, write, sweep = FileSink.__init__, FileSink.position, FileSink.write, FileSink.sweep


class Unfenced(FileSink):
    def write(self, batch):
        super().write(replace(batch, previous=self.position(batch.stream)))


class NeverSweeps(FileSink):
    def sweep(self, stream, epoch):
        pass


class SweepsEveryStream(FileSink):
    def sweep(self, stream, epoch):
        self.db.execute("DELETE FROM records WHERE epoch < ?", [epoch])


class NeverRemoves(FileSink):
    def write(self, batch):
        super().write(replace(batch, removals=()))


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        (Unfenced, "raises unless"),
        (NeverSweeps, "earlier epochs"),
        (SweepsEveryStream, "alone"),
        (NeverRemoves, "removes"),
    ],
)
def test_the_check_names_the_rule_that_a_sink_breaks(kind, rule):
    check_sink(FileSink(":memory:"))
    with pytest.raises(AssertionError, match=rule):
        check_sink(kind(":memory:"))


def test_a_record_that_it_raises_on_is_named_and_its_text_is_not_shown(world, own):
    loaded(world)
    world.source.write(20, "creates")
    bad, written_at = world.source.create("poison"), in_millis(0)
    daemon = world.start(constants=COMPARE_OFTEN)
    [queue] = eventually(lambda: [it for it in queues(world) if it["refused_record"]])
    assert queue["refused_record"] == bad and "raised ValueError at support.py" in queue["reason"]
    assert "poison" not in str(queue) + world.run("status").out + world.get("/status")[1]
    assert len(daemon.logs("sink_raised")) == 1
    eventually(lambda: world.rows("SELECT 1 FROM stream_status WHERE verified_at_millis > ?", [written_at]))
    assert (filed(world, "SELECT * FROM verified")["cache"] or 0) < written_at
    world.source.update(bad, "mended")
    eventually(lambda: filed(world) == world.source.visible())
    eventually(lambda: (filed(world, "SELECT * FROM verified")["cache"] or 0) > written_at)


def test_verified_at_goes_before_the_first_write_of_a_refill(world, own):
    loaded(world)
    assert filed(world, "SELECT * FROM verified")["cache"]
    (world.folder / "hang").touch()
    world.start("backfill", "cache", "--to", "file")
    eventually(lambda: filed(world, "SELECT * FROM verified") == {"cache": None}, 10)


def test_three_methods_are_enough_except_for_verify(world, own):
    own["sink"] = "tests.sinks.test_own:Least"
    loaded(world)
    assert filed(world) == world.source.visible()
    assert "contents(stream)" in world.run("verify", "cache", "--sink", "file", code=2).err


def test_a_misspelt_option_is_named_before_the_sink_is_made(world, own):
    own["options"] = {"pth": "hunter2"}
    said = " ".join((world.once(code=2).err + world.run("doctor", "--offline", code=1).out).split())
    assert said.count("unexpected keyword argument 'pth'") == 2 and "hunter2" not in said


def test_the_streams_of_a_glob_take_turns_at_one_sink(world, own):
    for agent in ("ann", "bob", "eve"):
        world.add_stream(agent, agent)
        world.qilbee.partition(agent_id=agent).write(5, "creates")
    world.source.write(5, "creates")
    world.once()
    verified = world.run("verify", "*", "--sink", "file", "--json").json()["streams"]
    assert [it["compared"] for it in verified] == [5] * 4
    world.run("drop", "*", "--everywhere", "--yes")
    assert filed(world) == {}


@pytest.mark.slow
def test_one_that_hangs_holds_up_nothing_else_and_outlasts_a_reload(world, own, cache):
    world.config["sinks"]["file"], world.config["ops"]["stuck_seconds"] = own | {"timeout_seconds": 2.5}, 2
    (world.folder / "hang").touch()
    world.source.write(5, "creates")
    daemon = world.start()
    eventually(lambda: daemon.logs("sink_failed"))
    assert "has not returned in 2.5 s" in queues(world)[0]["reason"] and world.get("/livez")[0] == 200
    world.config["sinks"]["redis"]["url"] = cache.url.removesuffix("/0")
    world.save()
    daemon.signal(signal.SIGHUP)
    world.source.create()
    eventually(lambda: daemon.logs("reloaded") and cache.records() == world.source.visible())
    (world.folder / "hang").unlink()
    eventually(lambda: filed(world) == world.source.visible())
    assert filed(world, "SELECT 'times', count(*) FROM opened") == {"times": 1}


def test_one_that_has_left_the_config_is_still_called_a_sink(world, own):
    loaded(world, 1)
    del world.config["sinks"]
    world.source.create()
    world.once()
    assert world.run("status", "--json").json()["webhooks"][0]["kind"] == "sink"
