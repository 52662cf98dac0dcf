"""A restore never brings back a deleted, rejected or expired record unasked, however many restores there are."""

import json
import os
import re
import shlex
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest

from tests.losses.support import (
    RECOVER,
    REFUSED,
    counts,
    kept,
    left_alone,
    lost,
    put_back,
    reconcile,
    records,
    recover,
    texts,
)
from tests.support.world import STREAM

NOTHING = [0, 0, 0, 0]


@pytest.fixture
def week(world):
    """The worker reads all of it: backup Mon, then E, R and A's v2, then backup Tue, then E and R end and A is v3."""
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    source = world.source
    edited = source.create("A v1")
    world.once()
    monday = world.qilbee.backup()
    erased, rejected = source.create("E"), source.create("R")
    source.update(edited, "A v2")
    world.once()
    tuesday = world.qilbee.backup()
    source.delete(erased)
    source.review(rejected, "rejected")
    source.update(edited, "A v3")
    world.once()
    return SimpleNamespace(monday=monday, tuesday=tuesday, erased=erased, rejected=rejected, edited=edited)


def still_kept(world):
    return world.status()["kept"]


def test_a_glob_that_is_refused_does_not_say_that_nothing_is_lost(world, week):
    world.restore(week.tuesday)
    world.run("run", "--once", code=3)
    done = world.run("reconcile", "--all-halted", "--apply", "--evidence", "INC-1", code=3)
    assert "Reconciled 0 of 1 stream" in done.out
    assert "no lost write" not in done.out and "carries on" not in done.out
    assert "--put-back" in done.err and "--allow-revived" in done.err


@pytest.mark.both
def test_a_second_restore_to_an_older_backup_creates_no_ended_record_again(world, week):
    world.restore(week.tuesday)
    assert reconcile(world)["revived"] == 2
    world.restore(week.monday)
    reconcile(world, "INC-2")
    done = put_back(world)
    assert (counts(done), done["left_alone"], texts(world)) == ([0, 1, 0, 0], [], ["A v3"])
    world.once()
    assert still_kept(world) == {}


@pytest.mark.both
@pytest.mark.parametrize("one_command", [False, True])
def test_a_second_restore_to_a_newer_backup_ends_them_again(world, week, one_command):
    world.restore(week.monday)
    assert world.run(*REFUSED, "--json").json()["revived"] == 0
    world.restore(week.tuesday)
    assert world.run("reconcile", STREAM, "--json").json()["revived"] == 2
    assert "revived 2 records" in world.run(*REFUSED[:-1], "INC-2", code=3).err
    done = recover(world, "INC-2") if one_command else reconcile(world, "INC-2") and put_back(world)
    assert (counts(done), done["left_alone"], texts(world)) == ([0, 1, 1, 1], [], ["A v3"])
    world.once()
    assert (world.mirror(), still_kept(world)) == (world.source.visible(), {})


@pytest.mark.both
@pytest.mark.parametrize("end", ["erased", "rejected"])
def test_a_following_stream_halts_on_a_revived_record_though_the_positions_agree(world, week, end):
    world.restore(week.tuesday)
    world.source.delete(week.rejected if end == "erased" else week.erased)
    tuesday = world.qilbee.backup()
    world.restore(week.monday)
    world.run(*REFUSED)
    world.restore(tuesday, keep_checkpoints=True)
    assert getattr(week, end) in world.once(code=3).err
    assert (world.state(), list(world.mirror())) == (("halted", "history_incompatible"), [week.edited])
    world.run("resume", STREAM, code=3)
    recover(world, "INC-2")
    assert texts(world) == ["A v3"]


@pytest.mark.both
def test_a_delete_of_the_original_that_only_a_reconcile_saw_stands_through_the_next_restore(world):
    with lost(world):
        original = world.source.create("jane roe")
        with_original = world.qilbee.backup()
    recover(world)
    world.once()
    world.restore(with_original)
    world.source.delete(original)
    recover(world, "INC-2")
    world.restore(with_original)
    assert "revived 1 record" in world.run(*REFUSED[:-1], "INC-3", code=3).err
    assert (counts(recover(world, "INC-3")), texts(world), world.mirror()) == ([0, 0, 0, 1], [], {})


@pytest.mark.parametrize("end", ["reject", "delete"])
def test_a_clients_own_end_is_not_taken_for_the_put_back_of_an_earlier_one(world, end):
    source = world.source
    record_id = source.create("first")
    with lost(world):
        source.review(record_id, "rejected")
    reconcile(world)
    source.update(record_id, "written again")
    backup = world.qilbee.backup()
    source.delete(record_id) if end == "delete" else source.review(record_id, "rejected")
    assert counts(put_back(world)) == NOTHING
    world.once()
    world.restore(backup)
    assert "revived 1 record" in world.run(*REFUSED[:-1], "INC-2", code=3).err


def test_the_delete_of_a_derived_record_that_was_already_hidden_is_put_back_after_each_restore(world):
    source = world.source
    derived = source.derive([cited := source.create("cited")], "derived")
    world.once()
    source.update(cited, "changed")
    with lost(world):
        backup = world.qilbee.backup()
    source.delete(derived)
    reconcile(world)
    for evidence in ("INC-2", "INC-3"):
        world.restore(backup)
        assert counts(recover(world, evidence)) == [0, 0, 0, 1]
        reconcile(world, f"{evidence} again")


@pytest.mark.both
@pytest.mark.parametrize("followed", [False, True])
def test_a_mirror_that_has_forgotten_a_recovery_writes_nothing(world, followed):
    source = world.source
    with lost(world):
        new, erased = source.create("N v1"), source.create("E")
        world.once()
        mirror = world.destination.backup()
        source.update(new, "N v2")
        source.delete(erased)
    recover(world)
    if followed:
        world.once()
    world.destination.restore(mirror)
    done = recover(world, "INC-2")
    assert (counts(done), left_alone(done), texts(world)) == (NOTHING, {new: "unknown", erased: "unknown"}, ["N v2"])


@pytest.mark.both
@pytest.mark.parametrize("removed", [False, True])
def test_a_lost_expiry_that_has_passed_is_made_again(world, removed):
    record_id, soon = world.source.create("for ever"), world.qilbee.now_millis() + 60_000
    with lost(world):
        world.source.update(record_id, "for now", valid_until_millis=soon)
        world.once()
        if removed:
            world.source.update(record_id, "for now", valid_until_millis=world.qilbee.now_millis())
    world.qilbee.clock = lambda: soon / 1000 + 1
    world.run(*REFUSED, code=3)
    done = recover(world)
    assert (counts(done), done["left_alone"], texts(world), world.mirror()) == ([0, 1, 0, 0], [], [], {})
    assert still_kept(world) == {}


@pytest.mark.both
def test_an_applications_own_restored_from_does_not_make_two_records_one(world):
    with lost(world):
        for _ in range(2):
            world.source.create("twin", event_time_millis=5, metadata={"restored_from": "the-bin"})
    assert (counts(recover(world)), texts(world)) == ([2, 0, 0, 0], ["twin", "twin"])


def test_a_refusal_changes_nothing_and_both_of_its_commands_work_as_pasted(world, week):
    world.restore(week.tuesday)
    world.once(code=3)
    before = world.mirror(), world.progress(), world.source.tip
    ending, allowing = re.findall("`consumer (reconcile [^`]+)`", world.run(*REFUSED, code=3).err)
    assert (world.mirror(), world.progress(), world.source.tip, kept(world)) == (*before, {})
    plan = world.run("reconcile", STREAM, "--evidence", "INC-1").out
    assert ending in plan and allowing in plan and world.status()["verified_at"] in plan
    mirror = world.destination.backup()
    world.run(*shlex.split(allowing))
    assert week.erased in world.mirror()
    world.restore(week.tuesday)
    world.destination.restore(mirror)
    world.run(*shlex.split(ending))
    assert texts(world) == ["A v3"]


@pytest.mark.parametrize("obstacle", ["ends_derived", "not_selected"])
def test_a_revived_record_that_would_remain_stops_every_write_until_it_is_allowed(world, week, obstacle):
    world.restore(week.tuesday)
    if obstacle == "ends_derived":
        world.source.derive([week.erased], "made since")
    only, tip = ["--only", "reviews"] * (obstacle == "not_selected"), world.source.tip
    assert f"1 {obstacle}" in world.run(*RECOVER, *only, code=3).err
    assert (world.source.tip, kept(world)) == (tip, {})
    done = recover(world, "INC-1", *only, "--allow-revived")
    assert left_alone(done)[week.erased] == obstacle
    assert week.erased in world.mirror() and week.rejected not in world.mirror()


def test_a_key_that_cannot_reject_changes_nothing(world, week):
    world.restore(week.tuesday)
    (world.folder / "writer.key").write_text(world.qilbee.issue_key(capabilities=["memory_read", "memory_write"]))
    assert "lacks memory_review" in world.run(*RECOVER, code=2).err
    assert (texts(world), kept(world)) == (["A v2", "E", "R"], {})
    assert "go with --put-back" in world.run(*REFUSED, "--key-file", "writer.key", code=2).err
    assert "writer's key" in world.run(*REFUSED, "--put-back", code=2).err


def test_a_record_that_a_client_wrote_after_the_restore_is_not_revived(world, week):
    world.restore(week.tuesday)
    time.sleep(0.002)
    world.source.update(week.erased, "E again")
    world.source.review(week.rejected, "approved")
    assert world.run(*REFUSED, "--json").json()["revived"] == 0
    assert left_alone(put_back(world)) == {week.erased: "conflict", week.rejected: "conflict"}


@pytest.mark.parametrize("pruned", [False, True])
def test_a_client_may_write_a_hidden_record_whose_delete_was_lost_and_nothing_halts(world, pruned):
    hidden = world.source.create("H")
    world.source.review(hidden, "rejected")
    with lost(world):
        world.source.delete(hidden)
    assert reconcile(world)["causes"]["lost_delete"] == 1
    if pruned:
        world.run("history", STREAM, "--prune", "--yes")
    world.source.review(hidden, "rejected")
    world.once()
    world.source.review(hidden, "approved")
    world.once()
    assert counts(put_back(world)) == NOTHING
    assert list(world.mirror()) == list(world.source.visible()) == [hidden]


@pytest.mark.both
@pytest.mark.parametrize(("route", "skip"), [("/commands", 0), ("/reviews", 0), ("/recover", 0), ("/commands", 1)])
def test_the_same_command_finishes_after_a_kill(world, week, route, skip):
    world.restore(week.tuesday)
    world.once(code=3)
    arrived, killed = threading.Event(), threading.Event()
    command = ("reconcile", "--all-halted", *RECOVER[2:])
    world.faults.add(route, skip=skip, after=lambda: (arrived.set(), killed.wait(20)))
    first = world.start(*command)
    assert arrived.wait(20)
    first.kill()
    killed.set()
    assert not {week.erased, week.rejected} & world.mirror().keys()
    world.run(*command)
    world.once()
    assert (texts(world), world.mirror(), still_kept(world)) == (["A v3"], world.source.visible(), {})


def test_a_delete_that_was_put_back_and_pruned_still_stands_at_the_next_restore(world, week):
    world.restore(week.tuesday)
    recover(world)
    world.once()
    world.run("history", STREAM, "--prune", "--yes")
    world.restore(week.tuesday)
    assert (counts(recover(world, "INC-2")), texts(world)) == ([0, 1, 1, 1], ["A v3"])


def test_pruning_an_allowed_delete_makes_the_record_an_ordinary_one_again(world, week):
    world.restore(week.tuesday)
    reconcile(world)
    world.run("history", STREAM, "--prune", "--record", week.erased)
    world.restore(week.monday)
    recover(world, "INC-2")
    assert texts(world) == ["A v3", "E"]


@pytest.mark.both
@pytest.mark.parametrize("deleted", [False, True])
def test_a_record_and_its_copy_are_one_record(world, deleted):
    source = world.source
    with lost(world):
        original = source.create("v1")
        world.once()
        with_original = world.qilbee.backup()
    recover(world)
    [copy] = source.visible()
    source.delete(copy) if deleted else source.update(copy, "v2")
    world.once()
    world.restore(with_original)
    assert world.run("reconcile", STREAM, "--json").json()["revived"] == deleted
    done = recover(world, "INC-2")
    assert (done["left_alone"], [it["record_id"] for it in records(world)]) == ([], [] if deleted else [original])
    assert texts(world) == ([] if deleted else ["v2"])


def test_a_mirror_restored_to_before_a_put_back_makes_no_second_copy_under_another_subject(world):
    with lost(world):
        world.source.create("once")
    reconcile(world)
    mirror = world.destination.backup()
    put_back(world)
    world.once()
    world.destination.restore(mirror)
    other = world.qilbee.issue_key(subject="other", capabilities=["memory_read", "memory_write"])
    (world.folder / "writer.key").write_text(other)
    assert (counts(recover(world, "INC-2")), texts(world), still_kept(world)) == (NOTHING, ["once"], {})


def test_an_old_update_of_a_loaded_record_is_no_conflict_after_two_restores(world):
    """The mirror never saw the update's event, so only the fork can show that it is older than the lost version."""
    source = world.source
    source.update(edited := source.create(), "before the load")
    world.once()
    source.create("Monday")
    world.once()
    monday = world.qilbee.backup()
    source.create("Tuesday")
    with lost(world):
        source.update(edited, "lost")
    reconcile(world)
    world.restore(monday)
    assert (recover(world, "INC-2")["left_alone"], texts(world)) == ([], ["Monday", "Tuesday", "lost"])


def test_a_backup_from_before_the_journal_needs_a_reviewer_to_decide(world):
    source, backup = world.source, world.qilbee.backup()
    source.update(updated := source.create(), "it may have been hidden")
    world.once()
    world.restore(backup)
    source.activate()
    (world.folder / "writer.key").write_text(world.qilbee.issue_key(capabilities=["memory_read", "memory_write"]))
    assert (left_alone(recover(world)), texts(world)) == ({updated: "unknown"}, [])


def test_a_review_that_changed_a_floats_last_digit_is_no_lost_update(world):
    record_id = world.source.create(data=[0.1234567890123457])
    with lost(world):
        world.source.review(record_id, "approved")
    changed = world.mirror()[record_id].replace("0.1234567890123457", "0.12345678901234572")
    world.rows("UPDATE witness_records SET record = ?", [changed])
    assert json.loads(changed)["payload"]["content"]["data"] != [0.1234567890123457]
    assert reconcile(world)["causes"]["lost_review"] == 1
    assert counts(put_back(world)) == [0, 0, 1, 0]


def pipe_to_stdin(text):
    reading, writing = os.pipe()
    os.write(writing, text.encode())
    os.close(writing)
    os.dup2(reading, 0)


def test_the_writers_key_may_come_on_standard_input(world, week):
    world.restore(week.tuesday)
    world.run(*RECOVER[:-1], "/dev/stdin", before=partial(pipe_to_stdin, world.qilbee.writer_key))
    assert texts(world) == ["A v3"]
