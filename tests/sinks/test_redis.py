"""Redis ends equal to the source whatever it has lost, and its status key says when it is not."""

import contextlib
import json
import signal
import subprocess
import sys
import uuid

import pytest
import trustme

from consumer import Put, SinkBatch, SinkStatus
from consumer.delivery.sinks.redis import RedisSink
from consumer.errors import Retryable
from consumer.testing import check_sink
from tests.commands.support import halted, steamcall_stream
from tests.effects.support import queues
from tests.engine.support import in_millis, loaded, reconcile
from tests.sinks.support import COMPARE_OFTEN, Redis
from tests.support import eventually, free_port


def test_it_passes_the_conformance_check(cache):
    check_sink(RedisSink(cache.url, "a[b]*\\"))


@pytest.mark.both
@pytest.mark.slow
def test_it_heals_from_kills_a_flush_an_old_snapshot_and_a_restore_of_the_source(world, cache):
    source, ids = world.source, world.source.write(300, "creates")
    daemon = world.start(constants=COMPARE_OFTEN)
    cache.until_equal(source)
    cache.client.save()
    backup = world.qilbee.backup()
    for _ in range(3):
        source.write(300, "mixed")
        daemon.kill()
        daemon = world.start(constants=COMPARE_OFTEN)
        eventually(lambda: cache.client.dbsize() > len(ids) + 2)
    cache.until_equal(source)
    cache.client.flushall()
    cache.until_equal(source)
    cache.close()
    eventually(lambda: [queue for queue in queues(world) if "cannot be reached" in queue["reason"]])
    cache.start()
    cache.until_equal(source)
    eventually(lambda: not queues(world))
    world.restore(backup)
    eventually(lambda: cache.status().get("reason") == "history_incompatible")
    reconcile(world)
    cache.until_equal(source)


def test_run_once_refills_and_sweeps_it_and_touches_no_other_key(world, cache):
    theirs = dict.fromkeys(["session:1", "memory:cache:notes", f"memory:cache2:{uuid.uuid4()}", "memory:other"], "{}")
    theirs[f"memory:cache:inner:{uuid.uuid4()}"] = "{}"
    ids = loaded(world)
    cache.client.save()
    world.source.delete(ids[0])
    world.once()
    world.destination.lose()  # and with it the mark of that removal
    world.once(code=3)
    assert cache.status() == {
        "source": "qilbeedb",
        "state": "halted",
        "reason": "witness_missing",
        "readable": False,
    } | dict.fromkeys(["verified_at", "verified_at_millis"])
    reconcile(world)
    world.once()
    cache.close()
    cache.start()
    cache.client.mset(theirs | {f"memory:cache:{uuid.uuid4()}": "{}"})
    assert world.once().logs("sink_out_of_step")
    assert cache.client.delete(*theirs) == len(theirs)
    cache.until_equal(world.source, "stopped")
    assert not world.once().logs("sink_out_of_step")


def test_a_record_expires_there_at_its_own_or_inherited_time(world, cache):
    parent = world.source.create("brief", valid_until_millis=(expiry := in_millis(3600)))
    child, lasting = world.source.derive([parent]), world.source.create(valid_until_millis=2**63 - 1)
    world.once()
    grandchild = world.source.derive([child])
    world.once()
    times = [cache.client.pexpiretime(f"memory:cache:{key}") for key in (parent, child, grandchild, lasting)]
    assert times == [expiry, expiry, expiry, 2**53]
    world.run("verify", "cache", "--sink", "redis")


@pytest.mark.both
def test_an_inherited_expiry_that_a_reconcile_changes_reaches_it(world, cache):
    parent = world.source.create("brief", valid_until_millis=(expiry := in_millis(3600)))
    child, wrong = world.source.derive([parent], "derived"), expiry + 1000
    world.once()
    edit = f"expires_at_millis = {wrong}, record = replace(record, '{expiry}', '{wrong}')"
    world.rows(f"UPDATE witness_records SET {edit}")
    world.run("backfill", "cache", "--to", "redis")
    assert cache.client.pexpiretime(f"memory:cache:{child}") == wrong
    assert reconcile(world).json()["changed"] == 1
    world.once()
    assert cache.client.pexpiretime(f"memory:cache:{child}") == expiry
    assert world.mirror() == world.source.visible() and child in world.run("search", "cache", "derived", "--json").out


def test_a_healthy_status_lapses_with_its_worker_and_a_halt_does_not(world, cache):
    world.source.write(5, "creates")
    daemon = world.start()
    cache.until_equal(world.source)
    assert 0 < cache.client.ttl("memory:cache") <= 25
    world.qilbee.revoke_key(world.qilbee.key)
    eventually(lambda: cache.status()["state"] == "blocked", 5)
    assert cache.client.ttl("memory:cache") == -1
    daemon.stop()
    assert cache.status()["state"] == "blocked" and cache.client.ttl("memory:cache") == -1


def test_a_halt_is_shown_even_when_redis_is_full(world, cache):
    loaded(world)
    backup = world.qilbee.backup()
    loaded(world)
    cache.client.config_set("maxmemory", 1)
    world.restore(backup)
    world.once(code=3)
    assert cache.status()["state"] == "halted"


def test_a_worker_that_has_lost_its_turn_changes_nothing(cache):
    sink = RedisSink(cache.url)
    sink.write(SinkBatch("cache", 0, 20, 2, [Put("a", "new")]))
    with pytest.raises(Retryable):
        sink.write(SinkBatch("cache", 0, 10, 1, [Put("a", "old")]))
    sink.sweep("cache", 1)
    sink.report(SinkStatus("cache", 10, "following", None, 1))
    assert cache.records() == {"a": "new"} and not cache.status()


def test_a_full_epoch_starts_only_above_the_position_that_it_holds(world, cache):
    (sink := RedisSink(cache.url)).write(SinkBatch("cache", 0, 2**52, 2**52 // 1000, [Put("lost", "{}")]))
    loaded(world)
    assert sink.position("cache") > 2**52 and cache.records() == world.source.visible()


def test_a_database_that_redis_lacks_is_named(world, cache):
    world.config["sinks"]["redis"]["url"] = cache.url.removesuffix("0") + "99"
    assert "no database of that number" in " ".join(world.run("doctor", code=1).out.split())


def test_it_logs_in_and_picks_its_database_again_when_redis_has_hung_up(cache):
    cache.client.config_set("requirepass", "p@ss/word")
    with contextlib.closing(RedisSink(cache.url.replace("//", "//:p%40ss%2Fword@").removesuffix("0") + "3")) as sink:
        sink.write(SinkBatch("cache", 0, 7, 1, [Put("large", json.dumps("茶" * 500_000))]))
        assert cache.client.client_kill_filter(_type="normal", skipme=True) == 1
        assert (sink.position("cache"), cache.records()) == (7, {})
        assert [json.loads(it.json) for it in sink.contents("cache")] == ["茶" * 500_000]


def test_a_late_answer_is_not_taken_for_the_next(cache):
    with contextlib.closing(RedisSink(cache.url, timeout_seconds=0.5)) as sink:
        sink.write(SinkBatch("cache", 0, 7, 1, []))
        cache.client.client_pause(60_000, all=False)
        with pytest.raises(Retryable, match="did not answer in time"):
            sink.write(SinkBatch("other", 0, 9, 1, []))
        cache.client.client_unpause()
        assert sink.position("cache") == 7


@pytest.mark.parametrize(
    ("rules", "user", "said"),
    [
        ("~other:*", "worker:x@", "Correct its ACL"),
        ("", ":x@", "password"),
    ],
)
def test_a_refusal_is_named(cache, rules, user, said):
    cache.client.execute_command(f"ACL SETUSER worker on >x +@all {rules}")
    with pytest.raises(Retryable, match=said):
        RedisSink(cache.url.replace("//", f"//{user}")).write(SinkBatch("cache", 0, 7, 1, []))


def test_a_url_that_is_no_redis_is_named(world):
    with pytest.raises(Retryable, match=r"must be Redis 7|connection closed"):
        RedisSink(world.server.url.replace("http", "redis"), timeout_seconds=2).position("cache")


def test_the_library_is_imported_only_when_it_is_used():
    probe = "import sys, consumer.app.daemon, consumer.doctor, consumer.testing; assert 'redis' not in sys.modules"
    subprocess.run([sys.executable, "-c", probe], check=True)


def no_library():
    sys.modules["redis"] = None
    sys.modules.pop("consumer.delivery.sinks.redis", None)


@pytest.mark.parametrize("said", ["refuses the user or the password", "is full", "read-only", "[redis]"])
def test_trouble_is_named_holds_up_nothing_and_loses_nothing(world, cache, said):
    settings, client, before = world.config["sinks"]["redis"], cache.client, no_library if "[" in said else None
    if "password" in said:
        client.execute_command("ACL SETUSER worker on >right ~* +@all")
        settings["url"] = cache.url.replace("//", "//worker:hunter2@")
    with contextlib.closing(Redis(world.folder)) as primary:
        client.config_set("maxmemory", int("full" in said))
        if "read-only" in said:
            primary.client.config_set("requirepass", "unknown to the replica")
            client.replicaof("127.0.0.1", primary.port)
        world.source.write(20, "creates")
        daemon = world.start(before=before)
        world.until_in_step()
        [queue] = eventually(lambda: [it for it in queues(world) if it["state"] == "retrying"])
        status, doctor = world.run("status").out, world.run("doctor", code=1, before=before).out
        assert said in queue["reason"] and "not delivering to redis" in status and said in " ".join(doctor.split())
        assert "hunter2" not in daemon.stop().err + status + doctor + json.dumps(queue)
        client.replicaof("NO", "ONE")
    client.config_set("maxmemory", 0)
    settings["url"] = settings["url"].replace("hunter2", "right")
    world.run("outbox", "retry", "redis")
    world.once()
    cache.until_equal(world.source, "stopped")


def test_tls_is_verified_and_the_url_may_be_in_a_file(world):
    authority, port, pem = trustme.CA(), free_port(), world.folder / "redis.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(world.folder / "ca.pem")
    tls = ["--tls-port", str(port), "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
    (world.folder / "redis.url").write_text(f"rediss://127.0.0.1:{port}\n")
    world.config["sinks"] = {"redis": {"url_file": "redis.url"}}
    with contextlib.closing(Redis(world.folder, *tls)) as cache:
        assert "certificate" in world.run("doctor", code=1).out
        world.config["sinks"]["redis"]["ca_file"] = "ca.pem"
        loaded(world)
        cache.until_equal(world.source, "stopped")


def test_verify_finds_evictions_and_stray_edits_and_backfill_mends_them(world, cache):
    ids, stray = loaded(world, 300), str(uuid.uuid4())
    assert world.run("verify", "cache", "--sink", "redis", "--json").json()["compared"] == 300
    cache.client.delete(f"memory:cache:{ids[0]}")
    cache.client.mset({f"memory:cache:{ids[1]}": b"\xff", f"memory:cache:{stray}": "{}"})
    sinks = world.config.pop("sinks")
    world.source.update(ids[2], "not yet sent")
    world.source.delete(ids[3])
    world.once()
    world.config["sinks"] = sinks
    found = world.run("verify", "cache", "--sink", "redis", "--json", code=1).json()
    assert found["samples"] == {"missing": [ids[0]], "changed": [ids[1]], "extra": [stray]} and found["left_out"] == 2
    assert "backfill cache --to redis" in world.run("verify", "cache", "--sink", "redis", code=1).out
    world.run("backfill", "cache", "--to", "redis")
    assert "no drift in 299" in world.run("verify", "cache", "--sink", "redis").out
    assert "It has: redis" in world.run("verify", "cache", "--sink", "other", code=2).err


def test_after_a_discard_it_is_not_verified_until_a_backfill(world, cache):
    loaded(world)
    sinks = world.config.pop("sinks")
    loaded(world)
    world.config["sinks"] = sinks
    world.run("outbox", "discard", "redis", "--yes")
    world.once()
    assert cache.status()["verified_at"] is None and len(cache.records()) == 5
    world.run("backfill", "cache", "--to", "redis")
    cache.until_equal(world.source, "stopped")


def test_a_halt_holds_its_records_and_drop_everywhere_leaves_no_key(world, cache):
    assert halted(world) == cache.records() and cache.status()["state"] == "halted"
    world.run("drop", "cache", "--everywhere", "--yes")
    assert cache.client.keys() == []


def test_a_private_stream_reaches_it_only_by_name(world, cache):
    world.stream["scope"]["visibility"] = "private"
    source = world.qilbee.partition(visibility="private")
    source.write(3, "creates")
    world.once()
    assert cache.client.keys() == []
    world.config["sinks"]["redis"]["streams"] = ["cache"]
    world.once()
    cache.until_equal(source, "stopped")


def test_a_source_with_an_incomplete_listing_is_never_swept(world, cache):
    RedisSink(cache.url).write(SinkBatch("cache", 0, 1, 1, [Put("history", "{}")]))
    with steamcall_stream(world):
        world.once()
        world.run("verify", "cache", "--sink", "redis")
    assert cache.records().keys() == {"history", *(key for (key,) in world.rows("SELECT record_id FROM changes"))}


@pytest.mark.slow
@pytest.mark.both
def test_a_standby_keeps_it_in_step_when_the_writer_freezes(world, cache):
    world.config["sinks"]["redis"]["timeout_seconds"] = 1
    world.source.write(50, "creates")
    first = world.start(constants=COMPARE_OFTEN)
    cache.until_equal(world.source)
    world.config["ops"]["listen"] = f"127.0.0.1:{free_port()}"
    second = world.start(constants=COMPARE_OFTEN)
    eventually(lambda: second.logs("standby"))
    world.source.write(300, "mixed")
    world.freeze_between_writes(first)
    world.source.write(300, "mixed")
    eventually(lambda: cache.records() == world.source.visible(), 60)
    first.signal(signal.SIGCONT)
    eventually(lambda: first.logs("standby"))
    cache.until_equal(world.source)
    world.run("verify", "cache", "--sink", "redis")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "exactly one of"),
        ({"url": "redis://:hunter2/x@127.0.0.1"}, "Percent-encode"),
        ({"url": "redis://127.0.0.1?password=hunter2"}, "must be like"),
        ({"url_file": "redis://:hunter2@127.0.0.1"}, "looks like a secret"),
        ({"url": "redis://127.0.0.1", "ca_file": "ca.pem"}, "rediss://"),
        ({"url": "redis://127.0.0.1", "streams": ["cahce"]}, "sinks.indexer.streams"),
        ({"sink": "a:B", "prefix": "x"}, "for Redis"),
        ({"sink": "absent:Sink"}, "no module absent"),
        ({"sink": "pathlib:Path"}, "def position"),
    ],
)
def test_a_mistake_in_its_settings_is_explained(world, settings, said):
    world.config["sinks"] = {"indexer": settings}
    error = world.once(code=2).err
    assert said in error and "hunter2" not in error


def test_a_webhook_cannot_have_its_name(world):
    world.config["sinks"] = {"twin": {"sink": "a:B"}}
    world.config["webhooks"] = {"twin": {"url": world.server.url, "secret_file": "secret"}}
    assert "both a webhook and a sink" in world.once(code=2).err


@pytest.mark.parametrize(
    ("streams", "other", "shared"),
    [
        (None, {}, "cache"),
        (None, {"url": "redis://me:hunter2@127.0.0.1:6379/0", "streams": ["c*"]}, "cache"),
        (None, {"url": None, "url_file": "redis.url"}, "cache"),
        (["team.shop.*"], {"streams": ["cache", "team.bar.*"]}, None),
        (None, {"prefix": "other"}, None),
        (None, {"url": "redis://127.0.0.1/1"}, None),
    ],
)
def test_two_sinks_cannot_have_the_same_keys(world, streams, other, shared):
    (world.folder / "redis.url").write_text(url := "redis://127.0.0.1")
    group = {name: value for name, value in world.stream.items() if name != "scope"}
    world.config["groups"] = {"team": group | {"scopes": {"project_id": "*", "agent_id": "*"}}}
    world.config["sinks"] = {"one": {"url": url, "streams": streams}, "two": {"url": url} | other}
    said = world.run("status", code=2 if shared else 0).err
    assert (f"sinks one and two would both write {shared} to" in said) == bool(shared) and "hunter2" not in said


def test_a_mirror_restored_to_the_start_of_a_refill_still_sweeps_what_it_has_forgotten(world, cache):
    record_id = world.source.create()
    cache.client.config_set("maxmemory", 1)
    daemon = world.start(constants=COMPARE_OFTEN)
    eventually(lambda: [queue for queue in queues(world) if "full" in (queue["reason"] or "")])
    daemon.stop()
    backups = world.qilbee.backup(), world.destination.backup()
    cache.client.config_set("maxmemory", 0)
    world.source.create("only the lost mirror sends this")
    world.once()
    cache.until_equal(world.source, "stopped")
    world.restore(backups[0])
    world.destination.restore(backups[1])
    world.source.update(record_id, "so that the first message is no mere repeat")
    sinks = world.config.pop("sinks")
    world.once()
    world.config["sinks"] = sinks
    world.once()
    cache.until_equal(world.source, "stopped")
