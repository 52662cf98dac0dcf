"""What the worker does about each way that a request can fail."""

import random
import socket
import time

import pytest

from consumer.base.runtime import delay
from consumer.sandbox import Qilbee, Server
from tests.engine.support import (
    Traffic,
    following,
    halts,
    loaded,
    move_checkpoint,
    reconcile,
    stored_ids,
    until_idle,
)
from tests.support import eventually

ROUTES = ["/identity", "/diagnose", "/query", "/changes", "/batch", "/checkpoints"]
PASSING = {
    "reset": {"drop": "before"},
    "answer lost": {"drop": "after"},
    "429": {"status": 429, "body": "slow down"},
    "500": {"status": 500},
    "502 from a proxy": {"status": 502, "body": "<html>Bad Gateway</html>"},
    "409 from a proxy": {"status": 409, "body": "<html>Conflict</html>"},
    "503": {"code": "retrieval_busy"},
    "cut short": {"truncate": True},
    "not JSON": {"body": '{"contract_version": 2, "sco'},
    "not UTF-8": {"body": b'{"scope": "\xff'},
    "empty": {"body": ""},
}


@pytest.mark.parametrize("kind", PASSING)
def test_passing_trouble_on_any_route_is_retried(world, kind):
    world.source.write(20, "mixed")
    # After each listing, since a load that starts again takes in earlier writes, and would leave the feed nothing.
    world.faults.add("/query", after=lambda: world.source.write(20, "mixed"), skip=1, times=10)
    faults = [world.faults.add(route, **PASSING[kind]) for route in ROUTES]
    world.once()
    assert [fault.fired for fault in faults] == [1] * len(ROUTES)
    assert world.mirror() == world.source.visible()
    assert world.checkpoint() == world.source.tip


@pytest.mark.parametrize("fault", [{"delay": 60}, {"drip": 0.1}], ids=["silent", "dripping"])
def test_a_request_ends_at_its_wall_clock_deadline(world, fault):
    world.stream["timeout_seconds"] = 0.5
    world.source.create()
    world.faults.add("/diagnose", **fault)
    assert "no answer in time" in world.start("run", "--once").wait(20).logs("retrying")[0]["message"]
    assert world.mirror() == world.source.visible()


def test_a_server_that_is_down_shows_as_retrying_with_no_backlog_figure(world):
    loaded(world)
    following(world)
    world.server.stop()
    world.until_state("retrying")
    assert world.status()["pending_positions"] is None
    world.source.create()
    world.server.start()
    until_idle(world)


def test_retry_after_is_honoured(world):
    loaded(world)
    traffic = Traffic(world)
    world.faults.add("/diagnose", status=429, headers={"Retry-After": "1"})
    world.once()
    assert traffic[1].status == 429 and traffic[2].at - traffic[1].at >= 1


def test_a_busy_destination_is_waited_for(world):
    loaded(world)
    daemon, reads = following(world), world.qilbee.count("/batch")
    with world.destination.write_lock():
        world.source.create()
        eventually(lambda: world.qilbee.count("/batch") > reads)
        assert world.checkpoint() == 5
    until_idle(world)
    assert daemon.code is None


def test_a_revoked_key_blocks_and_a_swapped_file_is_picked_up(world):
    loaded(world)
    daemon = following(world)
    world.qilbee.revoke_key(world.qilbee.key)
    world.until_state("blocked", "unauthorized")
    assert world.status()["pending_positions"] is None
    world.run("status", code=4)
    world.use_key(world.qilbee.issue_key())
    world.source.create()
    until_idle(world)
    assert "qdb1_" not in daemon.err


def test_a_key_rotated_ahead_of_time_is_used_with_no_block(world):
    loaded(world)
    daemon, checks = following(world), world.qilbee.count("/identity")
    world.use_key(world.qilbee.issue_key())
    eventually(lambda: world.qilbee.count("/identity") > checks)
    world.qilbee.revoke_key(world.qilbee.key)
    world.source.create()
    until_idle(world)
    assert not daemon.logs("blocked")


def test_a_key_that_lacks_a_capability_blocks(world):
    world.source.create()
    world.use_key(world.qilbee.issue_key(capabilities=["memory_read"]))
    assert "403" in world.once(code=4).logs("blocked")[0]["message"]


@pytest.mark.parametrize("whose", [{"tenant": "globex"}, {"subject": "globex"}])
def test_the_key_of_another_tenant_or_subject_blocks_and_does_not_pass_for_a_restore(world, whose):
    loaded(world)
    daemon, before = following(world), world.progress()
    world.use_key(world.qilbee.issue_key(**whose))
    world.until_state("blocked", "identity_mismatch")
    said = daemon.logs("blocked")[0]["message"]
    assert "'globex'" in said and "tenant 'acme', subject 'search-service'" in said
    assert world.progress()["witness"] == before["witness"]
    world.use_key(world.qilbee.key)
    until_idle(world)


@pytest.mark.parametrize(
    "change",
    [
        {"scope": {"project_id": "shop", "agent_id": "staging", "visibility": "shared"}},
        {"consumer_id": "staging"},
        {"tenant_id": "staging"},
        {"subject_id": "staging"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_copied_mirror_with_another_binding_blocks_and_shows_both(world, change):
    loaded(world)
    before = world.progress(), stored_ids(world), world.qilbee.count()
    world.stream.update(change)
    ours, _, theirs = world.once(code=4).logs("blocked")[0]["message"].partition("The config now says")
    assert "binding_changed" in ours and "staging" not in ours and "staging" in theirs
    reconcile(world, code=4)
    assert world.progress()["block"]["reason"] == "binding_changed"
    assert ({**world.progress(), "block": None}, stored_ids(world), world.qilbee.count()) == before


def test_the_url_is_no_part_of_the_binding(world):
    loaded(world)
    world.stream["url"] = f"http://localhost:{world.server.port}/"
    loaded(world)
    assert world.mirror() == world.source.visible()


@pytest.mark.parametrize("path", ["/api/v2/memory/consumers/diagnose", "/api/v1/memory/records/batch"])
def test_a_server_that_lacks_a_route_blocks(world, path):
    loaded(world)
    world.source.create()
    del world.qilbee.routes[path]
    said = world.once(code=4).logs("blocked")[0]
    assert said["reason"] == "unsupported_server" and path in said["message"]
    assert len(world.mirror()) == 5


@pytest.mark.parametrize(
    ("route", "fault"),
    [
        ("/diagnose", {"body": '{"diagnostics": []}'}),
        ("/diagnose", {"rewrite": lambda answer: answer["diagnostics"].update(consumer_id="other")}),
        ("/diagnose", {"rewrite": lambda answer: answer["diagnostics"].update(witness_status="not_provided")}),
        ("/batch", {"rewrite": lambda answer: answer["batch"]["entries"].reverse()}),
        ("/batch", {"rewrite": lambda answer: answer["batch"].update(entries=[])}),
        ("/batch", {"rewrite": lambda answer: answer["batch"]["entries"][0]["record"].update(payload=None)}),
        ("/batch", {"rewrite": lambda answer: answer["scope"].update(agent_id="porter")}),
        ("/changes", {"status": 409, "code": "something_new"}),
        ("/changes", {"code": "invalid_request"}),
    ],
)
def test_an_answer_that_contradicts_the_contract_halts_until_it_is_mended(world, route, fault):
    loaded(world)
    world.source.write(3, "creates")
    world.faults.add(route, times=None, **fault)
    halts(world, "protocol_violation")
    world.run("resume", "cache", code=3)
    world.faults.clear()
    world.run("resume", "cache")
    world.once()
    world.until_in_step()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"code": "idempotency_conflict"}, "protocol_violation"),
        ({"code": "storage_inconsistency"}, "storage_inconsistency"),
    ],
)
def test_a_refused_commit_halts_and_resume_tries_it_again(world, fault, reason):
    loaded(world)
    world.source.create()
    world.faults.add("/checkpoints", times=None, **fault)
    world.once(code=3)
    assert world.state() == ("halted", reason)
    world.run("resume", "cache", code=3)
    world.faults.clear()
    world.run("resume", "cache")
    assert world.checkpoint() == 6


def test_unknown_fields_are_fine(world):
    def extend(value):
        for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            extend(child)
        if isinstance(value, dict) and "payload" not in value and "primary" not in value:
            value["new_in_0_15"] = {"a": [1]}

    world.faults.add("", rewrite=extend, times=None)
    loaded(world)
    loaded(world)
    assert world.mirror().keys() == world.source.visible().keys() and world.checkpoint() == 10


def test_reads_over_the_work_budget_are_halved(world):
    world.qilbee.limits.dependency_lookups = 8
    traffic = Traffic(world)
    for _ in range(2):
        for root in world.source.write(60, "creates"):
            world.source.derive([root])
        world.once()
        assert world.mirror() == world.source.visible()
    assert {exchange.route for exchange in traffic if exchange.status == 400} == {"query", "batch"}


def test_a_400_that_persists_for_one_record_halts(world):
    loaded(world)
    world.source.write(40, "creates")
    world.faults.add("/batch", code="invalid_request", times=None)
    assert "even one record" in halts(world, "protocol_violation")


def test_a_400_from_a_proxy_is_retried_and_not_taken_for_the_work_budget(world):
    loaded(world)
    world.source.create()
    world.faults.add("/batch", status=400, body="<html>Bad Request</html>")
    world.once()
    assert len(world.mirror()) == 6


@pytest.mark.parametrize("code", ["revision_conflict", "checkpoint_regression"])
def test_a_commit_that_conflicts_is_followed_by_a_diagnose(world, code):
    loaded(world)
    world.source.create()
    traffic = Traffic(world)
    world.faults.add("/checkpoints", code=code)
    world.once()
    first, second = (index for index, route in enumerate(traffic.routes()) if route == "checkpoints")
    assert "diagnose" in traffic.routes()[first:second] and world.checkpoint() == 6


def test_a_commit_overtaken_by_a_rival_halts_for_what_the_diagnose_then_shows(world):
    loaded(world)
    world.source.create()
    world.faults.add("/checkpoints", before=lambda: (world.source.create(), move_checkpoint(world, 7)))
    world.once(code=3)
    assert world.state() == ("halted", "checkpoint_ahead")


def test_storage_inconsistency_that_a_restore_explains_is_lost_history(world):
    loaded(world)
    backup = world.qilbee.backup()
    loaded(world)
    world.source.create()
    traffic = Traffic(world)
    world.faults.add("/checkpoints", before=lambda: world.qilbee.restore(backup, keep_checkpoints=True))
    world.once(code=3)
    assert traffic.to("checkpoints")[0].answer["error"]["code"] == "storage_inconsistency"
    assert world.state() == ("halted", "history_incompatible")


@pytest.mark.parametrize("route", ["/diagnose", "/changes", "/batch"])
def test_damaged_storage_halts_and_cannot_be_reconciled(world, route):
    loaded(world)
    world.source.create()
    world.faults.add(route, code="storage_inconsistency", times=None)
    halts(world, "storage_inconsistency")
    reconcile(world, code=3)
    world.run("resume", "cache", code=3)
    world.faults.clear()
    world.run("resume", "cache")


def test_one_servers_silence_does_not_hold_up_a_stream_on_another(world):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        world.add_stream("stuck", "porter", url=f"http://127.0.0.1:{silent.getsockname()[1]}")
        world.source.write(20, "mixed")
        world.start()
        world.until_in_step()


def test_loads_that_hang_on_one_server_do_not_hold_up_a_load_from_another(world):
    def all_hang():
        return stuck.count("/query") and stuck.count("/diagnose") >= 20

    stuck = Qilbee()
    stuck.faults.add("/query", delay=60, times=None)
    with Server(stuck) as server:
        for name in (f"stuck-{number}" for number in range(12)):
            stuck.partition(agent_id=name).create()
            world.add_stream(name, name, url=server.url)
        world.source.write(20, "mixed")
        world.faults.add("/identity", before=lambda: eventually(all_hang))
        world.start()
        world.until_in_step()


def test_backoff_grows_with_jitter_to_a_ceiling_and_retry_after_has_a_cap():
    chance = random.Random(1)
    assert delay(1, chance) <= 0.1 < delay(3, chance) < delay(6, chance)
    late = {delay(10_000, chance) for _ in range(20)}
    assert len(late) == 20 and 15 <= min(late) <= max(late) <= 30
    assert delay(1, chance, retry_after=10**9) == 300


@pytest.mark.slow
def test_a_refused_key_is_tried_again_once_a_minute(world):
    world.source.create()
    traffic = Traffic(world)
    world.faults.add("/identity", status=401)
    world.start()
    world.until_state("blocked", "unauthorized")
    world.until_state("following", seconds=90)
    assert traffic[1].at - traffic[0].at >= 60


@pytest.mark.slow
def test_once_gives_up_after_a_minute_without_progress(world):
    world.source.create()
    world.faults.add("/query", status=503, times=None)
    started = time.monotonic()
    done = world.start("run", "--once").wait(100)
    assert done.code == 1 and "Nothing has moved for a minute" in done.err
    assert time.monotonic() - started >= 60
