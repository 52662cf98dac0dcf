"""A receiver that follows the docs ends equal to the server."""

import json
import random
import signal
import threading
import time

import pytest

from consumer.net.listener import Outgoing
from tests.effects.support import NEXT_SECRET, SECRET, Cache, FiveSteps, attempts, queues, waiting
from tests.engine.support import Gate
from tests.support import eventually, free_port

RECONCILE = ("reconcile", "cache", "--allow-revived", "--apply", "--evidence", "INC-1")


@pytest.mark.both
@pytest.mark.parametrize("rule", [Cache, FiveSteps])
@pytest.mark.slow
def test_through_failures_kills_a_restore_and_a_reconcile_it_equals_the_server(world, add_hook, rule):
    hook, chance = add_hook(rule=rule, message_bytes_max=20_000), random.Random(3)
    hook.after = lambda message: Outgoing(503) if len(hook.messages) in (4, 6) else None
    world.source.write(200, "mixed")
    backup = world.qilbee.backup()
    for _ in range(3):
        daemon, seen = world.start(), len(hook.messages)
        world.source.write(200)
        eventually(lambda seen=seen: len(hook.messages) > seen + 1)
        time.sleep(chance.uniform(0, 0.05))
        daemon.kill()
    world.start()
    eventually(lambda: world.checkpoint() == world.source.tip)
    world.restore(backup)
    world.source.write(50, "mixed")
    eventually(lambda: "stream.halted" in hook.types())
    world.run(*RECONCILE)
    eventually(lambda: hook.types().count("stream.reconciled") > 1 and not waiting(world) and hook.equals(world.source))
    assert len(hook.messages) > 6  # so both answers were lost
    bodies = {request.body for request in hook.requests}
    assert len(bodies) == len(set(hook.header("webhook-id")))
    sequences = [data["sequence"] for body in bodies if "sequence" in (data := json.loads(body)["data"])]
    assert len(sequences) == len(set(sequences))
    assert max(map(len, bodies)) <= 20_000


def test_nothing_is_sent_from_a_load_that_is_unfinished(world, hook):
    first, gate = min(world.source.write(300, "creates", words=2)), Gate()
    world.faults.add("/query", skip=1, before=gate)
    daemon = world.start()
    eventually(lambda: world.progress().get("records"))
    assert [queue["state"] for queue in queues(world)] == ["held"] and not hook.requests
    daemon.kill()
    gate.open()
    world.destination.lose()
    world.source.delete(first)
    world.once()
    assert hook.equals(world.source)


@pytest.mark.both
@pytest.mark.parametrize("mishap", ["lost", "restored"])
def test_after_our_own_database_goes_back_a_full_reconcile_clears_what_is_stale(world, add_hook, mishap):
    hook = add_hook(types=["records.changed"])
    world.source.write(30, "creates")
    world.once()
    backup, stale = world.destination.backup(), world.source.create()
    world.once()
    world.destination.lose() if mishap == "lost" else world.destination.restore(backup)
    world.source.delete(stale)
    world.once(code=3)
    before = len(hook.messages)
    world.run(*RECONCILE)
    world.once()
    assert hook.equals(world.source)
    assert hook.types()[before:].count("stream.reconciled") == 1  # an early one would sweep what is still to come
    assert hook.types()[-2:] == ["records.changed", "stream.reconciled"] and hook.messages[-1]["data"]["full"]
    assert "stream.halted" not in hook.types()
    assert len(set(hook.header("webhook-id"))) == len(hook.requests)


def test_a_crash_after_the_receiver_accepted_repeats_the_same_id(world, hook):
    world.source.create()
    killed = threading.Event()
    hook.after = lambda message: killed.wait(30) and None
    daemon = world.start()
    eventually(lambda: hook.messages)
    daemon.kill()
    killed.set()
    world.once()
    first, second, _ = hook.header("webhook-id")
    assert first == second


@pytest.mark.both
def test_a_halt_holds_records_and_never_notices(world, add_hook):
    hook, pager = add_hook(), add_hook("pager", types=["stream.halted", "stream.reconciled"])
    hook.before = lambda message: Outgoing(429, headers=[("Retry-After", "120")]) if "puts" in message["data"] else None
    world.source.activate()
    backup = world.qilbee.backup()
    world.once()
    hook.messages.clear()
    world.source.create()
    daemon = world.start()
    eventually(lambda: world.checkpoint() and 1 in attempts(world))
    daemon.kill()
    world.restore(backup)
    world.once(code=3)
    assert hook.types() == pager.types() == ["stream.halted"]
    assert pager.messages[0]["data"]["reason"] == "history_incompatible"
    hook.recover()
    assert [queue["state"] for queue in queues(world, "retry")] == ["held"]
    world.once(code=3)
    assert not hook.puts()
    world.run(*RECONCILE)
    world.once()
    assert hook.types()[1:] == ["records.changed", "stream.reconciled"]
    assert pager.types() == ["stream.halted", "stream.reconciled"]
    assert hook.equals(world.source)


def test_a_resume_is_announced(following, hook):
    world = following
    world.faults.add("/diagnose", status=500, code="storage_inconsistency", times=None)
    world.once(code=3)
    world.faults.clear()
    world.run("resume", "cache")
    world.once()
    assert hook.types()[:2] == ["stream.halted", "stream.resumed"]


def test_retry_after_outlasts_a_restart_until_an_operator_retries(world, hook):
    hook.fail(429, Retry_After="120")
    world.source.create()
    daemon = world.start()
    eventually(lambda: attempts(world) == [1])
    daemon.kill()
    hook.recover()
    world.start()
    world.source.create()
    world.until_in_step()
    [queue] = queues(world)
    assert (queue["state"], queue["attempts"], queue["messages"], queue["records"]) == ("retrying", 1, 1, 2)
    assert "answered 429" in world.run("outbox").out and len(hook.requests) == 1
    world.run("outbox", "retry", "indexer")
    eventually(lambda: hook.equals(world.source) and not waiting(world))


def test_a_redirect_is_not_followed_and_the_urls_secrets_appear_nowhere(world, add_hook):
    hook, elsewhere = add_hook(), add_hook("elsewhere", streams=[])
    hook.settings["url"] = f"http://us%40er:hush1@{hook.address}/hush2?token=hush3"
    hook.fail(307, Location=elsewhere.settings["url"])
    world.config["webhooks"]["down"] = hook.settings | {"url": f"http://u:hush4@127.0.0.1:{free_port()}/hush5"}
    world.source.create()
    daemon = world.start()
    eventually(lambda: sum(map(bool, attempts(world))) == 2)
    listing, (_, metrics) = world.run("outbox").out, eventually(lambda: world.get("/metrics"))
    assert "Redirects are not followed" in listing and not elsewhere.requests
    assert (hook.requests[0].path, hook.header("authorization")[0]) == ("/hush2", "Basic dXNAZXI6aHVzaDE=")
    shown = f"{listing}{queues(world)}{metrics}{daemon.err}{world.rows('SELECT * FROM witness_cursors')}"
    assert "hush" not in shown and SECRET not in shown


def test_secrets_rotate_with_no_restart_and_no_refusal(following, hook):
    following.once()
    daemon = following.start()
    for written, checked in (
        (SECRET, SECRET),
        (f"{NEXT_SECRET}\r\n{SECRET}\r\n", SECRET),
        ("whsec_half", NEXT_SECRET),
        (NEXT_SECRET, NEXT_SECRET),
    ):
        hook.secret_file.write_text(written)
        hook.secret = checked
        following.source.create()
        eventually(lambda: hook.equals(following.source))
    assert [header.count("v1,") for header in hook.header("webhook-signature")][-4:] == [1, 2, 2, 1]
    assert len(daemon.logs("webhook_secret_unusable")) == 1


@pytest.mark.parametrize("secret", ["hush" * 8, "whsec_hush", f"{SECRET}!hush", f"{SECRET}\n" * 3, ""])
def test_a_malformed_secret_is_named_and_not_shown(world, hook, secret):
    hook.secret_file.write_text(secret)
    error = world.once(code=2).err
    assert "indexer.secret" in error and "hush" not in error and SECRET not in error


def test_a_private_stream_reaches_only_the_webhooks_that_name_it(world, add_hook):
    general, named = add_hook(), add_hook("named", streams=["cache"])
    world.stream["scope"]["visibility"] = "private"
    private = world.qilbee.partition(visibility="private")
    private.create()
    world.once()
    assert named.equals(private) and not general.requests
    assert "does not take cache" in world.run("backfill", "cache", "--to", "indexer", code=2).err


def test_a_removed_webhook_is_named_until_it_is_discarded_or_detached(world, add_hook):
    add_hook("gone"), add_hook()
    world.source.create()
    world.once()
    del world.config["webhooks"]["gone"]
    world.source.create()
    assert world.once().logs("webhook_unconfigured")
    assert "consumer detach cache gone" in world.run("status").out and "gone" in world.run("doctor").out
    assert [queue["state"] for queue in queues(world, "discard", "gone")] == ["unconfigured"] and waiting(world)
    assert "no webhook 'gnoe'" in world.run("outbox", "retry", "gnoe", code=2).err
    world.run("outbox", "discard", "gone", "--yes")
    assert not waiting(world)
    assert "called 'gnoe'. It has: gone, indexer" in world.run("detach", "cache", "gnoe", code=2).err
    world.run("detach", "cache", "gone")
    world.source.create()
    assert not world.once().logs("webhook_unconfigured") and not queues(world)


def test_each_deployment_delivers_only_its_own_streams(world, hook):
    world.add_stream("other", "porter")
    world.qilbee.partition(agent_id="porter").create()
    world.source.create()
    hook.fail()
    daemon = world.start("run", "--streams", "other")
    eventually(lambda: hook.requests)
    daemon.kill()
    hook.recover()
    assert not world.run("run", "--once", "--streams", "cache").logs("webhook_unconfigured")
    assert {message["data"]["stream"] for message in hook.messages} == {"cache"}


@pytest.mark.both
@pytest.mark.parametrize("fate", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_a_standby_takes_delivery_over(world, add_hook, fate):
    hook, release = add_hook(timeout_seconds=30 if fate == signal.SIGKILL else 5), threading.Event()
    hook.before = lambda message: release.wait(30) and None
    world.source.create()
    first = world.start()
    eventually(lambda: hook.requests)
    if fate == signal.SIGSTOP:
        world.freeze_between_writes(first)
    hook.recover()
    world.config["ops"]["listen"] = f"127.0.0.1:{free_port()}"
    second = world.start()
    eventually(lambda: second.logs("standby"))
    assert len(hook.requests) == 1
    first.signal(fate)
    eventually(lambda: not waiting(world), 40)
    release.set()
    assert len(hook.requests) == 3 and hook.equals(world.source)


def test_the_outbox_command_creates_no_database(world, hook):
    assert world.run("outbox").out == "Nothing is waiting.\n"
    assert not world.destination.exists()
