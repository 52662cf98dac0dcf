"""Redis as people really run it: short of memory, behind one address, with an ACL, or shared by mistake."""

import contextlib
import json
import re
import time
from pathlib import Path

import pytest
import redis

from consumer import Put, Removal, SinkBatch, SinkStatus
from consumer.delivery.sinks.redis import RedisSink
from tests.effects.support import queues
from tests.engine.support import in_millis, loaded
from tests.fleet.relay import Relay
from tests.groups.support import discover, grouped
from tests.sinks.support import COMPARE_OFTEN, Redis
from tests.support import eventually

MANUAL = (Path(__file__).parents[2] / "docs/delivery.md").read_text()
ACL = re.search("^ACL SETUSER .*", MANUAL, re.MULTILINE)[0]


def documented_reader():
    names = {"json": json, "time": time}
    exec(re.search("^def cached.*?(?=```)", MANUAL, re.MULTILINE | re.DOTALL)[0], names)
    return names["cached"]


def doctor(world, code=0):
    return " ".join(world.run("doctor", code=code).out.split())


def evict_some(cache, policy):
    """Lowers the limit until Redis has evicted something, and leaves it there."""
    cache.client.config_set("maxmemory-policy", policy)
    cache.client.config_set("maxmemory", cache.client.info()["used_memory"] - 600_000)
    eventually(lambda: cache.client.info()["evicted_keys"] > 5)


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-random"])
def test_evictions_are_noticed_and_refilled_only_once_there_is_room(world, cache, policy):
    ids = [world.source.create("tea " * 1500, valid_until_millis=in_millis(3600)) for _ in range(300)]
    cache.client.execute_command(ACL)  # It forbids CONFIG.
    world.config["sinks"]["redis"]["url"] = cache.url.replace("//", "//worker:PASSWORD@")
    daemon, cached = world.start(constants=COMPARE_OFTEN), documented_reader()
    cache.until_equal(world.source)
    evict_some(cache, policy)
    gone = next(it for it in ids if it not in cache.records())
    with pytest.raises(LookupError):
        cached(cache.client, "cache", gone)
    eventually(lambda: policy in world.run("status").out)
    assert not cache.status().get("verified_at") and not cache.status().get("readable")
    assert policy in world.start("doctor").wait().out

    def calls(command):
        return cache.client.info("commandstats")[f"cmdstat_{command}"]["calls"]

    held, checks = cache.records().keys(), calls("hmget")
    eventually(lambda: calls("hmget") > checks + 8)
    assert cache.records().keys() <= held and not cache.status().get("verified_at")
    cache.client.config_set("maxmemory", 20_000_000)
    cache.until_equal(world.source)
    assert cached(cache.client, "cache", gone)["record_id"] == gone and len(daemon.logs("sink_evicted")) <= 1
    eventually(lambda: not queues(world))


def test_a_delete_reaches_a_redis_that_has_evicted_records(world, cache):
    for _ in range(300):
        world.source.create("tea " * 1500, valid_until_millis=in_millis(3600))
    lasting = world.source.create()
    world.start(constants=COMPARE_OFTEN)
    cache.until_equal(world.source)
    evict_some(cache, "volatile-lru")
    eventually(lambda: cache.status().get("reason") == "evicted")
    world.source.delete(lasting)
    eventually(lambda: lasting not in cache.records())
    assert cache.status().get("verified_at") is None


def test_the_eviction_of_other_keys_and_an_expiry_are_no_loss(cache):
    sink = RedisSink(cache.url)
    sink.write(SinkBatch("cache", 0, 1, 1, [Put("kept", "{}"), Put("expired", "{}", 1)], [Removal("bad", "skipped")]))
    for number in range(100):
        cache.client.set(f"session:{number}", "x" * 10_000, ex=3600)
    evict_some(cache, "volatile-lru")
    assert sink.eviction("cache") is None


def test_without_info_every_check_searches_and_doctor_says_so(world, cache):
    cache.client.execute_command("ACL SETUSER worker on >x ~* +@all -@dangerous")
    world.config["sinks"]["redis"]["url"] = url = cache.url.replace("//", "//worker:x@")
    ids = loaded(world)
    assert "+info" in doctor(world) and cache.status()["readable"]
    cache.client.delete(f"memory:cache:{ids[0]}")
    assert not RedisSink(url).eviction("cache").has_room


@pytest.mark.parametrize("decoded", [False, True])
def test_the_documented_reader_calls_a_record_absent_only_if_it_is(cache, decoded):
    cached, sink, later = documented_reader(), RedisSink(cache.url), in_millis(3600)
    puts = [Put("held", "7"), Put("expired", "7", 1), Put("evicted", "7"), Put("evicted early", "7", later)]
    sink.write(SinkBatch("cache", 0, 1, 1, puts, [Removal("deleted", "deleted"), Removal("skipped", "skipped")]))
    sink.report(SinkStatus("cache", 1, "following", None, in_millis(0), readable=True))
    with redis.Redis.from_url(cache.url, decode_responses=decoded) as client:
        client.delete("memory:cache:evicted", "memory:cache:evicted early")
        assert [cached(client, "cache", it) for it in ("held", "expired", "deleted")] == [7, None, None]
        for record_id in ("evicted", "evicted early", "skipped"):
            with pytest.raises(LookupError, match="evicted or skipped"):
                cached(client, "cache", record_id)
        client.delete("memory:cache#index")
        with pytest.raises(LookupError, match="may be wrong"):
            cached(client, "cache", "evicted")


def test_a_second_sink_under_another_host_name_is_refused_until_a_backfill_takes_over(world, cache):
    loaded(world)
    world.config["sinks"]["twin"] = {"url": cache.url.replace("127.0.0.1", "localhost")}
    assert "twin: Redis at localhost" in (said := doctor(world, 1)) and "for the sink redis" in said
    position, daemon = cache.client.hget("memory:cache#index", ""), world.start(constants=COMPARE_OFTEN)
    [queue] = eventually(lambda: [it for it in queues(world) if it["state"] == "retrying"])
    assert queue["webhook"] == "twin" and "backfill cache --to twin" in queue["reason"]
    cache.until_equal(world.source)
    assert cache.client.hget("memory:cache#index", "") == position
    daemon.stop()
    del world.config["sinks"]["redis"]
    world.run("backfill", "cache", "--to", "twin")
    loaded(world)
    cache.until_equal(world.source, "stopped")


def test_an_index_that_the_last_release_wrote_is_carried_on(world, cache):
    loaded(world)
    cache.client.hdel("memory:cache#index", "#owner", "#checked")
    world.source.create()
    assert not world.once().logs("sink_out_of_step")
    cache.until_equal(world.source, "stopped")
    assert cache.client.hget("memory:cache#index", "#owner") == "redis"


def test_after_a_failover_behind_one_address_it_reconnects(world, cache):
    with contextlib.closing(Redis(world.folder)) as second, contextlib.closing(Relay(cache)) as address:
        world.config["sinks"]["redis"]["url"] = address.url
        world.source.write(20, "creates")
        world.start(constants=COMPARE_OFTEN)
        cache.until_equal(world.source)
        address._target = "127.0.0.1", second.port
        cache.client.replicaof("127.0.0.1", second.port)
        world.source.create()
        second.until_equal(world.source)


@pytest.mark.parametrize("rules", ["~other:* +@all", "~* +@read +@scripting +@connection", "%R~* +@all", None])
def test_doctor_and_the_worker_name_an_acl_or_a_cluster(world, rules):
    options, cause = ([], "Correct its ACL") if rules else (["--cluster-enabled", "yes"], "is a cluster")
    with contextlib.closing(Redis(world.folder, *options)) as cache:
        cache.client.execute_command(f"ACL SETUSER worker on >x {rules or '~* +@all'}")
        world.config["sinks"] = {"redis": {"url": cache.url.replace("//", "//worker:x@")}}
        world.source.create()
        assert cause in doctor(world, 1)
        daemon = world.start()
        assert cause in eventually(lambda: daemon.logs("sink_failed"))[0]["message"]


def test_the_documented_acl_allows_every_command_and_doctor_leaves_no_key(world, cache):
    cache.client.execute_command(ACL)
    world.config["sinks"]["redis"]["url"] = cache.url.replace("//", "//worker:PASSWORD@")
    world.source.activate()
    assert "took a trial write" in doctor(world) and not cache.client.keys()
    loaded(world)
    world.run("verify", "cache", "--sink", "redis")
    world.run("backfill", "cache", "--to", "redis")
    world.run("drop", "cache", "--everywhere", "--yes")
    assert not cache.client.keys()


def test_the_scripts_touch_only_the_keys_that_they_declare(cache):
    sink = RedisSink(cache.url)
    with cache.client.monitor() as monitor:
        sink.write(SinkBatch("cache", 0, 1, 1, [Put("a", "{}"), Put("b", "{}")], [Removal("c", "deleted")]))
        sink.try_out("cache")
        assert len(list(sink.contents("cache"))) == 2
        sink.sweep("cache", 2)
        cache.client.echo("end")
        monitor.connection.encoder.decode_responses = False  # The scripts' arguments are not text.
        declared, used = b"", 0
        while b'"ECHO"' not in (line := monitor.connection.read_response()):
            if b'"EVAL"' in line:
                declared = line
            elif key := re.search(rb'lua\] "\w+" ("[^"]+")', line):
                used += 1
                assert key[1] in declared
    assert used > 20


def test_a_redis_that_is_short_of_memory_and_has_no_index_waits_for_a_backfill(world, cache):
    for number in range(400):  # enough to evict for the buffers of every connection too
        cache.client.set(f"session:{number}", "x" * 10_000, ex=3600)
    evict_some(cache, "volatile-lru")
    world.source.write(5, "creates")
    daemon = world.start()
    assert "nearly full" in eventually(lambda: daemon.logs("sink_failed"))[0]["message"] and not cache.records()
    assert "has the policy volatile-lru" in doctor(world)
    world.run("backfill", "cache", "--to", "redis")
    cache.until_equal(world.source)


def test_doctor_leaves_no_key_in_a_redis_that_is_full(world, cache):
    cache.client.config_set("maxmemory", 1)
    assert "is full" in doctor(world, 1) and not cache.client.keys()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_doctor_finds_two_sinks_with_a_members_keys_before_either_has_written(world, cache, host):
    grouped(world, 1)
    discover(world)
    twin = world.config["sinks"]["twin"] = {"url": cache.url.replace("127.0.0.1", host)}
    assert "The sink redis writes support.shop.clerk-0 to the same keys" in doctor(world, 1)
    twin["url"] = twin["url"].removesuffix("0") + "1"
    doctor(world)
