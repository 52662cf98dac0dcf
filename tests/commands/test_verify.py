"""`verify` finds real drift and nothing else; `audit` and `activate` work on the journal."""

import time

import pytest

from tests.commands.support import APPLY, halted, loaded
from tests.support.world import STREAM


def verify(world, code=0):
    return world.run("verify", STREAM, "--json", code=code).json()


@pytest.mark.both
def test_each_kind_of_drift_is_counted_and_nothing_is_changed(world):
    ids = loaded(world)
    before = world.mirror()
    with world.source.unjournaled():
        world.source.create("no event names this")
        world.source.delete(ids[0])
    world.rows("UPDATE witness_records SET record = replace(record, '{}', '[]') WHERE record_id IN (?, ?)", ids[1:3])
    found = verify(world, code=1)
    assert (found["added"], found["changed"], found["removed"], found["left_out"]) == (1, 2, 1, 0)
    assert world.mirror().keys() == before.keys()
    assert world.state() == ("stopped", None)


@pytest.mark.both
def test_writes_in_flight_raise_no_alarm_and_hide_no_drift(world):
    loaded(world, 1200)
    world.start()
    world.until_state("following")
    for route in ("/query", "/batch"):
        world.faults.add(route, after=lambda: world.source.write(20), times=15)
    assert verify(world)["left_out"] == 0
    drifting = world.source.create("to be spoilt")
    world.faults.clear()
    world.until_in_step()
    world.rows("UPDATE witness_records SET record = replace(record, 'to be', 'now') WHERE record_id = ?", [drifting])
    world.faults.add("/query", after=lambda: world.source.write(20, "creates"), times=15)
    found = verify(world, code=1)
    assert (found["added"], found["changed"], found["removed"]) == (0, 1, 0)


@pytest.mark.both
def test_with_no_writer_it_leaves_out_what_later_events_name_and_their_descendants(world):
    parent = world.source.create()
    world.source.derive([world.source.derive([parent])])
    ids = loaded(world)
    world.source.update(parent)
    world.source.delete(ids[0])
    world.source.create()
    assert verify(world)["left_out"] == 5
    with world.source.unjournaled():
        world.source.update(ids[1])
    assert verify(world, code=1)["changed"] == 1


def test_a_worker_that_runs_while_it_looks_for_later_events_raises_no_alarm(world):
    parent = world.source.create()
    derived = world.source.derive([parent])
    loaded(world)
    world.source.update(parent)
    world.faults.add("/changes", before=lambda: world.run("run", "--once"))
    assert verify(world)["removed"] == 0
    assert derived not in world.mirror()


def test_drift_that_a_reconcile_mends_during_the_verify_is_not_reported(world):
    ids = loaded(world)
    with world.source.unjournaled():
        world.source.delete(ids[0])

    def reconcile_once_it_is_found():  # the first diagnose confirms the second read
        world.faults.add("/diagnose", skip=1, before=lambda: world.run(*APPLY))

    world.faults.add("/batch", after=reconcile_once_it_is_found)
    assert "was reconciled during the verify" in world.run("verify", STREAM, code=1).err
    assert verify(world)["removed"] == 0


def test_a_row_whose_own_or_inherited_expiry_has_passed_is_no_drift(world):
    world.source.derive([world.source.create(valid_until_millis=int(time.time() + 3600) * 1000)])
    loaded(world)
    world.qilbee.clock = lambda: time.time() + 7200
    found = verify(world)
    assert (found["removed"], found["compared"], len(world.mirror())) == (0, 30, 32)


def test_a_halted_or_blocked_stream_is_not_verified(world):
    halted(world)
    assert "history_incompatible" in world.run("verify", STREAM, code=3).err
    world.run("reconcile", STREAM, "--allow-revived", "--apply", "--evidence", "INC-1")
    world.use_key("qdb1_unknown")
    assert "unauthorized" in world.run("verify", STREAM, code=4).err


def test_audit_states_its_range_through_trouble_and_writes_and_needs_no_mirror(world):
    world.source.activate(baseline=7)
    world.source.write(600, "creates", words=1)
    world.faults.add("/audit", skip=1, status=503, before=lambda: world.source.write(9))
    found = world.run("audit", STREAM, "--json").json()
    assert found == {
        "stream": STREAM,
        "intact": True,
        "links_checked": 600,
        "checked_after": 7,
        "checked_through": 607,
        "tip": 607,
    }
    assert not world.destination.exists()


@pytest.mark.parametrize(("pages", "said"), [(0, "Checked no link"), (2, "512 links, from position 0 to 512")])
def test_audit_says_how_far_it_got_before_a_broken_link(world, pages, said):
    world.source.write(600, "creates", words=1)
    world.faults.add("/audit", skip=pages, code="storage_inconsistency", times=None)
    assert said in world.run("audit", STREAM, code=1).out


def test_an_audit_that_never_advances_is_refused(world):
    def stand_still(answer):
        answer["audit"].update(checked_through=answer["audit"]["checked_after"], links_checked=0)

    world.source.write(5)
    world.faults.add("/audit", rewrite=stand_still, times=None)
    assert "does not advance" in world.run("audit", STREAM, code=3).err


def test_activate_takes_a_writer_s_key_and_a_waiting_worker_carries_on(world):
    world.start()
    world.until_state("waiting")
    assert "consumer activate" in world.run("audit", STREAM, code=1).err
    assert "lacks memory_write" in world.run("activate", STREAM, code=2).err
    writer = {"WRITER": world.qilbee.issue_key(subject="someone-else", capabilities=("memory_read", "memory_write"))}
    answers = [world.run("activate", STREAM, "--key-env", "WRITER", "--json", env=writer).json() for _ in range(2)]
    assert [(answer["baseline"], answer["already_active"]) for answer in answers] == [(0, False), (0, True)]
    world.until_state("following")


@pytest.mark.parametrize("other", ["tenant", "subject"])
def test_activate_refuses_a_key_that_would_start_another_journal(world, other):
    world.stream["scope"]["visibility"] = "private"
    key = world.qilbee.issue_key(capabilities=("memory_read", "memory_write"), **{other: "other"})
    (world.folder / "writer.key").write_text(key)
    assert f"{other}_id 'other'" in world.run("activate", STREAM, "--key-file", "writer.key", code=2).err
    assert key not in world.run("activate", STREAM, "--key-env", key, code=2).err
    assert world.qilbee.count("/activate") == 0
