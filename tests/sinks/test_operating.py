"""What an operator does to sinks and webhooks: stop the worker, skip a record, and drop a stream everywhere."""

import contextlib
import fcntl
import json

import pytest

from consumer.net.listener import Outgoing
from tests.commands.support import retry_at_once
from tests.effects.support import Cache, FiveSteps, Hook, queues, use_handler
from tests.engine.support import loaded
from tests.sinks.support import FileSink, filed
from tests.sinks.test_redis_in_use import documented_reader
from tests.support import eventually, free_port

DROP = ("drop", "cache", "--everywhere", "--yes")


class OneProcessSink(FileSink):
    """Like Qdrant's local mode, it can be open in only one process."""

    def __init__(self):
        self.lock = open("sink.lock", "w")  # noqa: SIM115
        fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        super().__init__()

    def report(self, status):
        with self.db:
            self.db.execute("REPLACE INTO verified VALUES (?, ?)", [status.stream, status.state])

    def close(self):
        open("closed", "w").close()


def skip(world, name, record_id, code=0):
    return world.run("outbox", "skip", name, "--stream", "cache", "--record", record_id, code=code)


def removals(hook):
    return [(it["record_id"], it["reason"]) for message in hook.messages for it in message["data"].get("removals", ())]


@pytest.mark.both
def test_a_clean_stop_says_stopped_at_once_unless_it_is_a_standbys(world, cache):
    world.source.write(5, "creates")
    writer = world.start()
    cache.until_equal(world.source)
    world.config["ops"]["listen"] = f"127.0.0.1:{free_port()}"
    standby = world.start()
    eventually(lambda: standby.logs("standby"))
    assert standby.stop().code == 0 and cache.status()["state"] == "following"
    assert writer.stop().code == 0
    status = cache.status()
    assert (status["state"], status["readable"], cache.client.ttl("memory:cache")) == ("stopped", True, -1)
    assert status["verified_at"]


def test_a_backfill_beside_a_worker_ends_with_a_readable_status(world, cache):
    world.source.write(5, "creates")
    world.start()
    cache.until_equal(world.source)
    position = cache.client.hget("memory:cache#index", "")
    world.run("backfill", "cache", "--to", "redis")
    eventually(lambda: cache.client.hget("memory:cache#index", "") != position and cache.status()["readable"], 6)


@pytest.mark.both
def test_a_skipped_record_lets_later_deletes_through_and_is_listed_until_it_changes(world):
    world.config["sinks"] = {"file": {"sink": "tests.sinks.support:FileSink"}}
    ids, bad = loaded(world), world.source.create("poison")
    world.start()
    eventually(lambda: [it for it in queues(world) if it["refused_record"]])
    world.source.delete(ids[0])
    world.until_in_step()
    assert f"outbox skip file --stream cache --record {bad}" in world.run("status").out and ids[0] in filed(world)
    for other in (ids[1], ids[0], "nonsense\udc80"):
        assert "nothing was skipped" in skip(world, "file", other, code=2).err
    skip(world, "file", bad)
    eventually(lambda: filed(world).keys() == set(ids[1:]))
    skip(world, "file", bad)
    for command in (["status"], ["outbox"], ["verify", "cache", "--sink", "file"], ["verify", "*", "--sink", "file"]):
        assert bad in world.run(*command).out and bad in world.run(*command, "--json").out
    world.run("backfill", "cache", "--to", "file")
    eventually(lambda: not any(it["messages"] for it in queues(world)))
    assert filed(world).keys() == set(ids[1:])
    world.source.update(bad, "mended")
    eventually(lambda: filed(world) == world.source.visible())
    assert bad not in world.run("status", "--json").out + world.run("verify", "cache", "--sink", "file").out
    assert "nothing was skipped" in skip(world, "file", bad, code=2).err


def test_a_skipped_record_is_refused_by_the_reader_of_redis(world, cache):
    [record_id] = loaded(world, 1)
    sinks = world.config.pop("sinks")
    world.source.update(record_id, "newer")
    world.once()
    world.config["sinks"] = sinks
    skip(world, "redis", record_id)
    world.once()
    assert cache.status()["readable"] and not cache.records()
    with pytest.raises(LookupError, match="skipped"):
        documented_reader()(cache.client, "cache", record_id)
    world.source.delete(record_id)
    world.once()
    assert documented_reader()(cache.client, "cache", record_id) is None


def test_a_skipped_record_reaches_a_webhook_as_a_removal_under_a_new_sequence(world):
    with contextlib.closing(Hook(world)) as hook:
        loaded(world)
        hook.before = lambda message: Outgoing(422) if "poison" in json.dumps(message) else None
        bad, daemon = world.source.create("poison"), world.start()
        eventually(lambda: [it for it in queues(world) if it["refused_record"]])
        daemon.stop()
        refused = json.loads(hook.requests[-1].body)["data"]["sequence"]
        skip(world, "indexer", bad)
        world.once()
        assert removals(hook) == [(bad, "skipped")] and hook.messages[-1]["data"]["sequence"] > refused


@pytest.mark.parametrize("words", [["skip"], ["skip", "a", "--record", "b"], ["retry", "--record", "b"]])
def test_a_skip_needs_a_name_a_stream_and_a_record(world, words):
    assert "consumer outbox" in world.run("outbox", *words, code=2).err


@pytest.mark.both
@pytest.mark.parametrize("rule", [Cache, FiveSteps])
@pytest.mark.parametrize("mishap", ["lost", "lost with its source", "detached", "detached and removed"])
def test_a_drop_everywhere_empties_the_targets_that_the_mirror_knows_nothing_of(world, cache, mishap, rule):
    with contextlib.closing(Hook(world, rule=rule)) as hook:
        loaded(world, 20)
        if "lost" in mishap:
            world.destination.lose()
            assert "no mirror" in world.run(*DROP, code=1).err
            world.once(code=3)
        else:
            world.run("detach", "cache", "indexer")
            world.run("detach", "cache", "redis")
        if "source" in mishap:
            world.use_key("revoked")
        if "removed" in mishap:
            world.config["streams"] = {"other": world.stream}
        world.run(*DROP)
        assert not cache.client.keys() and not hook.cache.db.execute("SELECT 1 FROM cache").fetchall()


def test_a_drop_everywhere_fails_if_a_target_with_no_cursor_is_down(world, cache):
    loaded(world)
    world.run("detach", "cache", "redis")
    cache.close()
    assert "Sink redis has not had every removal" in world.run(*DROP, code=1).err


@pytest.mark.both
@pytest.mark.parametrize("halted", [False, True])
def test_a_drop_everywhere_ends_when_the_worker_that_has_the_store_has_delivered(world, cache, halted):
    world.config["sinks"]["file"] = {"sink": "tests.sinks.test_operating:OneProcessSink"}
    world.source.activate()
    backup = world.qilbee.backup()
    world.source.write(20, "creates")
    daemon = world.start()
    eventually(lambda: filed(world) == world.source.visible())
    if halted:
        world.restore(backup)
        world.until_state("halted", "history_incompatible")
    done = world.run(*DROP)
    assert halted or not done.err  # A worker that writes the stream goes first, so the command never opens the store.
    assert daemon.stop().code == 0 and (world.folder / "closed").exists()
    assert not filed(world) and filed(world, "SELECT * FROM verified") == {"cache": "dropped"}
    assert not cache.client.keys()


@pytest.mark.both
def test_a_full_epoch_sends_no_old_removals_but_those_that_come_during_it(world):
    ids = loaded(world, 60)
    for record_id in ids[:30]:
        world.source.delete(record_id)
    world.once()
    with contextlib.closing(Hook(world, message_bytes_max=4000)) as hook:
        hook.before = lambda message: Outgoing(503) if hook.messages else None
        world.start()
        [queue] = eventually(lambda: [it for it in queues(world) if it["attempts"]])
        assert queue["records"] == 30 - len(hook.puts())
        world.source.delete(sent := hook.puts()[0]["record_id"])
        world.until_in_step()
        hook.recover()
        eventually(lambda: "stream.reconciled" in hook.types())
        assert hook.equals(world.source) and removals(hook) == [(sent, "deleted")]


def test_a_failed_handler_leaves_redis_readable_and_lets_it_refill(world, cache):
    use_handler(world, "assert not any('poison' in put.json for put in batch.puts)")
    loaded(world)
    before = world.source.visible()
    world.source.create("poison")
    world.once(code=3, before=retry_at_once)
    cache.client.flushall()
    world.once(code=3)
    assert cache.records() == before and (cache.status()["state"], cache.status()["readable"]) == ("halted", True)
