"""`Cache`: reading the Redis sink."""

import re
from pathlib import Path

import pytest

from consumer import Cache, Misconfigured, Put, Removal, SinkBatch, SinkStatus, Stale
from consumer.delivery.sinks.redis import RedisSink
from consumer.testing import memory
from tests.commands.support import APPLY, halted, loaded, reader, steamcall_stream
from tests.engine.support import in_millis
from tests.groups import support as groups
from tests.support import free_port
from tests.support.world import STREAM


def refusal(read, *arguments, **named):
    with pytest.raises(Stale) as refused:
        read(*arguments, **named)
    return refused.value.reason


def test_it_returns_the_mirrors_records_in_one_command(world, cache):
    ids = world.source.write(20, "creates")
    ids.append(world.source.derive(ids[1:3], "thé 茶", tags=["tea"], metadata={"shelf": 4}))
    world.source.delete(ids[0])
    world.once()
    with Cache(cache.url) as cached, reader(world) as mirror:
        assert cached.get(STREAM, ids[0]) is None and cached.get_many(STREAM, []) == []
        before = cache.client.info("stats")["total_reads_processed"]
        found = cached.get_many(STREAM, iter(ids[:3]))
        assert cache.client.info("stats")["total_reads_processed"] - before == 2, "this read, and the INFO"
        assert [it and it.json for it in found] == [world.source.visible().get(it) for it in ids[:3]]
        assert cached.get_many(STREAM, ids[1:]) == [mirror.get(STREAM, it) for it in ids[1:]]
        assert cached.get_many(STREAM, ["", "#owner", "\ud800", "a:b"]) == [None] * 4
        assert len(cached.get_many(STREAM, map(str, range(5000)))) == 5000


def test_it_reads_steamcalls_records(world, cache):
    with steamcall_stream(world):
        world.once()
    with Cache(cache.url) as cached, reader(world) as mirror:
        records = list(mirror.records(STREAM))
        assert records and cached.get_many(STREAM, [it.record_id for it in records]) == records


def test_it_refuses_from_a_halt_until_redis_has_the_corrections(world, cache):
    lost = min(halted(world).keys() - world.source.visible().keys())
    with Cache(cache.url) as cached:
        assert refusal(cached.get, STREAM, lost) == "history_incompatible"
        world.run(*APPLY)
        assert refusal(cached.get, STREAM, lost)
        world.once()
        assert cached.get(STREAM, lost) is None


def test_it_tells_an_absent_record_from_one_that_redis_has_lost(cache):
    sink, later = RedisSink(cache.url, "shop"), in_millis(3600)
    expiries = {"held": None, "expired": in_millis(-1), "evicted": None, "evicted early": later}
    puts = [Put(key, memory(key).json, expiry) for key, expiry in expiries.items()]
    sink.write(SinkBatch("s", 0, 1, 1, puts, [Removal("skipped", "skipped"), Removal("deleted", "deleted")]))
    cache.client.delete("shop:s:evicted", "shop:s:evicted early")
    with Cache(cache.url, "shop") as cached, Cache(cache.url, "shop", verified_within=10) as strict:
        assert refusal(cached.get, "s", "held") == "not_loaded"
        sink.report(SinkStatus("s", 1, "following", None, in_millis(-30), True, "qilbeedb"))
        assert [it and it.record_id for it in cached.get_many("s", ["expired", "held", "deleted"])] == [
            None,
            "held",
            None,
        ]
        reasons = [refusal(cached.get_many, "s", ["held", it]) for it in ("evicted", "evicted early", "skipped")]
        assert reasons == ["evicted", "evicted", "skipped"]
        assert refusal(strict.get, "s", "held") == "not_verified"
        cache.client.delete("shop:s#index")
        assert refusal(cached.get, "s", "deleted") == "not_loaded"
    sink.close()


def test_it_refuses_while_redis_is_down_and_reconnects(world, cache):
    [record_id] = loaded(world, 1)
    cache.client.save()
    with Cache(cache.url) as cached:
        assert cached.get(STREAM, record_id)
        cache.close()
        assert refusal(cached.get, STREAM, record_id) == "not_reachable"
        cache.start()
        assert cached.get(STREAM, record_id)


def test_stream_for_finds_an_agent_until_it_is_dropped_everywhere(world, cache):
    groups.grouped(world, 2, scopes={"project_id": "shop"})
    source = groups.agent(world, "clérk.eu@shop")
    groups.discover(world), world.once()
    with Cache(cache.url) as cached, reader(world) as mirror:
        stream = cached.stream_for(project_id="shop", agent_id="clérk.eu@shop")
        assert stream == mirror.stream_for(project_id="shop", agent_id="clérk.eu@shop")
        assert all(cached.get_many(stream, source.visible()))
        assert refusal(cached.stream_for, project_id="shop", agent_id="clérk.eu@shop", mission_id="sale")
        world.run("drop", stream, "--everywhere", "--yes")
        assert refusal(cached.stream_for, project_id="shop", agent_id="clérk.eu@shop") == "not_loaded"


def test_the_documented_acl_is_enough_to_read(world, cache):
    [record_id] = loaded(world, 1)
    manual = (Path(__file__).parents[2] / "docs" / "delivery.md").read_text()
    cache.client.execute_command(*re.search("^ACL SETUSER reader .*", manual, re.MULTILINE)[0].split())
    cache.client.hset(f"memory:{STREAM}#index", "expired", "1 1")
    with Cache(cache.url.replace("//", "//reader:PASSWORD@")) as cached:
        stream = cached.stream_for(project_id="shop", agent_id="clerk")
        assert [bool(it) for it in cached.get_many(stream, [record_id, "expired"])] == [True, False]
    with (
        Cache(cache.url.replace("//", "//reader:hunter2@")) as cached,
        pytest.raises(Stale, match="password") as refused,
    ):
        cached.get(STREAM, record_id)
    assert "hunter2" not in str(refused.value)


def test_bad_arguments_are_refused_and_no_password_is_shown():
    for url in ("localhost:6379", "redis://user:hunter2/x@127.0.0.1:6379/0", "http://hunter2@127.0.0.1"):
        with pytest.raises(Misconfigured, match="must be like") as refused:
            Cache(url)
        assert "hunter2" not in str(refused.value)
    with Cache(f"redis://127.0.0.1:{free_port()}") as cached:
        for ids in ("one id", map(str, range(5001))):
            with pytest.raises(Misconfigured, match="up to 5,000"):
                cached.get_many(STREAM, ids)
