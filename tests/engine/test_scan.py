"""The one scan behind load, verify and reconcile."""

import json

import pytest

from tests.engine.support import (
    Gate,
    Traffic,
    following,
    halts,
    loaded,
    reconcile,
    stored_ids,
    until_idle,
    until_polled,
)
from tests.support import eventually


def pages_of(world, size):
    """Makes the server end each page of its listing early, as its scan limit may."""

    def shorten(answer):
        page = answer["page"]
        if len(page["records"]) > size:
            page.update(records=page["records"][:size], next_after=page["records"][size - 1]["record_id"])

    return world.faults.add("/query", rewrite=shorten, times=None)


def killed_at_page(world, page, *arguments):
    """Kills a command that has stored the pages before this one. Each holds 10 records."""
    gate = Gate()
    world.faults.add("/query", skip=page, before=gate)
    pages_of(world, 10)
    command = world.start(*arguments)
    gate.until_reached()
    last = sorted(world.source.visible())[page * 10 - 1]
    eventually(lambda: last in (world.progress().get("scan") or {}).get("resume", ""))
    command.kill()
    gate.open()
    return last


def test_the_tip_is_taken_before_the_scan_and_each_page_is_diagnosed(world):
    world.source.write(30, "creates")
    pages_of(world, 10)
    traffic = Traffic(world)
    world.once()
    routes = [route for route in traffic.routes() if route != "batch"]  # one batch read asks for the server's time
    first = routes.index("query")
    assert routes[first - 1 : first + 6] == ["diagnose", *["query", "diagnose"] * 3]


@pytest.mark.both
def test_a_load_killed_at_80_percent_resumes_there_and_replays_from_its_first_tip(world):
    ids = sorted(world.source.write(100, "creates"))
    last = killed_at_page(world, 8, "run")
    assert len(stored_ids(world)) == 80 and world.mirror() == {} and world.checkpoint() is None
    with pytest.raises(Exception, match="has not loaded"):
        world.rows("SELECT 1 FROM memories")
    world.source.update(ids[0], "behind the scan")
    world.source.delete(ids[1])
    traffic = Traffic(world)
    world.once()
    assert traffic.to("query")[0].request["filter"]["after"] == last
    assert traffic.to("changes")[0].request["query"]["after"]["sequence"] == 100
    assert world.mirror() == world.source.visible()


def test_a_restore_in_the_middle_of_a_load_halts(world):
    world.source.write(20, "creates")
    backup = world.qilbee.backup()
    world.source.write(20, "creates")
    killed_at_page(world, 2, "run")
    world.restore(backup)
    halts(world, "history_incompatible")
    reconcile(world)
    assert world.mirror() == world.source.visible()


def test_writes_during_a_load_are_caught_up_and_raise_no_alarm(world):
    world.source.write(200, "mixed")
    pages_of(world, 20).after = lambda: world.source.write(15, "mixed")
    world.once()
    world.once()
    assert world.mirror() == world.source.visible()


def test_a_derived_record_listed_before_its_source_is_kept(world):
    root = max(world.source.write(20, "creates"))
    children = [world.source.derive([root]) for _ in range(20)]
    assert min(children) < root
    pages_of(world, 3)
    world.once()
    assert world.mirror() == world.source.visible() and len(world.mirror()) == 40


def test_a_derived_record_goes_if_its_source_changes_before_that_is_listed(world):
    root = max(world.source.write(20, "creates"))
    children = [world.source.derive([root]) for _ in range(20)]
    assert min(children) in sorted(world.source.visible())[:9]
    world.faults.add("/query", skip=3, before=lambda: world.source.update(root, "changed"))
    pages_of(world, 3)
    world.once()
    assert world.mirror() == world.source.visible() and len(world.mirror()) == 20


def test_an_empty_page_that_names_a_next_one_is_not_the_end(world):
    loaded(world, 30)
    empty = {"records": [], "next_after": "00000000-0000-4000-8000-000000000000"}
    world.faults.add("/query", rewrite=lambda answer: answer["page"].update(empty))
    done = reconcile(world).json()
    assert (done["added"], done["removed"], len(world.mirror())) == (0, 0, 30)


@pytest.mark.parametrize("fault", [{"status": 500}, {"truncate": True}, {"drop": "after"}])
def test_a_page_that_fails_removes_nothing(world, fault):
    loaded(world, 50)
    failing = world.faults.add("/query", skip=1, **fault)
    pages_of(world, 10)
    done = reconcile(world).json()
    assert failing.fired and (done["added"], done["removed"], len(world.mirror())) == (0, 0, 50)


def test_a_listing_out_of_order_halts_the_load(world):
    world.source.write(5, "creates")
    world.faults.add("/query", rewrite=lambda answer: answer["page"]["records"].reverse())
    halts(world, "protocol_violation")
    assert stored_ids(world) == set()


@pytest.mark.both
def test_reconcile_removes_what_was_lost_and_moves_a_record_backwards(world):
    older, _ = world.source.create("A as it was"), world.source.create("C")
    backup = world.qilbee.backup()
    world.source.update(older, "A as it became")
    lost = world.source.create("B")
    world.once()
    world.restore(backup)
    halts(world, "history_incompatible")
    done = reconcile(world).json()
    assert (done["added"], done["changed"], done["removed"], done["epoch"]) == (0, 1, 1, 2)
    assert world.mirror() == world.source.visible()
    assert {row[0] for row in world.rows("SELECT record_id FROM witness_displaced")} == {older, lost}


def test_content_is_compared_where_one_revision_names_two_bodies(world):
    record, *_ = loaded(world)
    backup = world.qilbee.backup()
    world.source.update(record, "first body")
    world.once()
    world.restore(backup)
    world.source.update(record, "second body")
    assert reconcile(world).json()["changed"] == 1
    assert world.mirror() == world.source.visible()


def test_another_order_of_keys_is_no_difference(world):
    loaded(world)
    world.faults.add("/query", rewrite=lambda answer: json.loads(json.dumps(answer, sort_keys=True)), times=None)
    assert reconcile(world).json()["changed"] == 0


def test_a_killed_reconcile_refuses_resume_and_is_finished_by_the_same_command(world):
    loaded(world, 50)
    command = ("reconcile", "cache", "--allow-revived", "--apply", "--evidence", "INC-1")
    last = killed_at_page(world, 3, *command)
    world.run("resume", "cache", code=3)
    traffic = Traffic(world)
    world.run(*command)
    assert traffic.to("query")[0].request["filter"]["after"] == last
    assert len(world.source.recoveries("cache")) == 1 and world.state() == ("stopped", None)


def test_the_verify_that_follows_a_load_is_still_owed_after_a_kill(world):
    record, *_ = world.source.write(5, "creates")
    gate = Gate()
    world.faults.add("/query", skip=1, before=gate)
    daemon = world.start()
    gate.until_reached()
    daemon.kill()
    gate.open()
    with world.source.unjournaled():
        world.source.update(record, "drift")
    world.once(code=3)
    assert world.state() == ("halted", "drift_found")


def test_the_worker_follows_while_it_verifies(world):
    world.source.write(5, "creates")
    gate = Gate()
    world.faults.add("/query", skip=1, before=gate)
    world.start()
    gate.until_reached()
    world.source.write(20, "mixed")
    world.until_in_step()
    gate.open()
    until_idle(world)


def test_a_running_daemon_carries_on_after_a_reconcile(world):
    loaded(world)
    backup = world.qilbee.backup()
    world.source.write(5, "creates")
    following(world)
    world.restore(backup)
    world.until_state("halted", "history_incompatible")
    reconcile(world)
    world.source.write(20, "mixed")
    until_idle(world)


def test_a_verify_does_not_wait_for_ever_for_a_position_that_a_restore_took_away(world):
    record, *_ = world.source.write(5, "creates")
    world.stream["poll_seconds"] = 3600  # so that the feed, as a rule, misses the lost position
    backup, gate = world.qilbee.backup(), Gate()
    world.faults.add("/query", skip=1, before=gate)
    daemon = world.start()
    gate.until_reached()
    until_polled(world, 4)
    world.source.update(record, "lost before it is applied")
    world.faults.add("/diagnose", after=lambda: world.qilbee.restore(backup, keep_checkpoints=True))
    gate.open()
    eventually(lambda: daemon.logs("verified") or daemon.logs("halted"))
    assert world.mirror() == world.source.visible() or world.state() == ("halted", "history_incompatible")


@pytest.mark.parametrize("loses_the_load", [False, True])
def test_a_restore_that_the_verify_meets_first_halts_as_a_restore_and_not_as_drift(world, loses_the_load):
    world.source.activate()
    backup, gate = world.qilbee.backup(), Gate()
    world.source.write(5, "creates")
    world.stream["poll_seconds"] = 3600  # so that the feed does not notice first
    world.faults.add("/query", skip=1, before=gate)
    daemon = world.start()
    gate.until_reached()
    if not loses_the_load:
        backup = world.qilbee.backup()
        world.source.write(5, "creates")
        world.until_in_step()
    until_polled(world, 4)
    world.qilbee.restore(backup)
    gate.open()
    assert eventually(lambda: daemon.logs("halted"))[0]["reason"] == "history_incompatible"


def test_the_witness_of_a_load_covers_what_its_later_pages_saw(world):
    world.source.write(2500, "creates", words=2)
    world.faults.add("/query", skip=1, before=world.source.create)
    held = world.faults.add("/query", skip=1, delay=60)
    world.start()
    eventually(lambda: held.fired and world.witness() == (2500, 2501), 10)
