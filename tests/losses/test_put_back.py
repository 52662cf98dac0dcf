"""`consumer put-back`."""

import json
import struct
import threading
import time
from random import Random

import msgspec
import pytest

from consumer.text import timestamp
from tests.commands.support import retry_at_once
from tests.losses.support import (
    PUT_BACK,
    counts,
    kept,
    left_alone,
    lost,
    put_back,
    reconcile,
    records,
    stored_text,
    texts,
)
from tests.support import eventually
from tests.support.world import STREAM


@pytest.mark.both
def test_every_kind_of_write_comes_back_and_then_its_text_is_erased(world):
    source = world.source
    updated, rejected, deleted, unhidden = (source.create(text) for text in ("old", "spam", "secret", "unhidden"))
    source.review(unhidden, "rejected")
    with lost(world):
        source.update(updated, "updated")
        source.review(rejected, "rejected")
        source.review(unhidden, "approved")
        source.delete(deleted)
        created = source.create("created", metadata={"n": 10**30})
        source.review(created, "approved", "ticket 7")
        source.derive([source.derive([created, updated], "derived")], "derived twice")
        before = texts(world)
    reconcile(world)
    tip, plan = source.tip, world.run("put-back", STREAM, "--json").json()
    assert "must not also replay" in world.run("put-back", STREAM).out
    assert (plan["applied"], counts(plan), plan["left_alone"], source.tip) == (False, [3, 1, 3, 1], [], tip)
    done = put_back(world)
    assert (done["applied"], counts(done), done["left_alone"], texts(world)) == (True, [3, 1, 3, 1], [], before)
    [copy] = [it for it in records(world) if it["payload"]["metadata"] == {"n": 10**30, "restored_from": created}]
    assert copy["review"]["evidence_ref"] == "ticket 7"
    assert counts(put_back(world)) == [0, 0, 0, 0]
    assert "derived twice" in stored_text(world)
    world.once()
    assert stored_text(world) == ""
    assert kept(world)[created]["new_record_id"] == copy["record_id"]
    source.delete(copy["record_id"])
    assert texts(world) == ["unhidden", "updated"]


def test_a_loss_of_several_portions_is_all_kept_put_back_and_erased(world):
    updated = world.source.write(150, "creates", words=500)
    with lost(world):
        world.source.write(150, "creates", words=500)
        for key in updated:
            world.source.update(key, key + " long" * 600)
        before = texts(world)
    done = reconcile(world)
    assert (done["changed"], done["removed"], world.mirror()) == (150, 150, world.source.visible())
    assert (counts(put_back(world)), texts(world)) == ([150, 150, 0, 0], before)
    world.once()
    assert stored_text(world) == ""


def test_it_never_overwrites_revives_or_ends_what_came_later(world):
    source, soon = world.source, world.qilbee.now_millis() + 60_000
    conflict, changed, deleted, cited, base = (source.create(str(n)) for n in range(5))
    child = source.derive([cited])
    with lost(world):
        for record_id in (conflict, changed, deleted, cited):
            source.update(record_id, "lost")
        expired = source.create("lost", valid_until_millis=soon)
        orphans = [source.derive([it], "lost") for it in (conflict, base)]
    source.update(conflict, "later")
    reconcile(world)
    source.update(changed, "later")
    source.update(base, "later")
    source.delete(deleted)
    source.derive([child], "later")
    world.qilbee.clock, tip = lambda: soon / 1000, source.tip
    reasons = {conflict: "conflict", changed: "changed", deleted: "changed", cited: "ends_derived", expired: "expired"}
    reasons |= dict.fromkeys(orphans, "source_changed")
    assert left_alone(world.run("put-back", STREAM, "--json").json()) == left_alone(put_back(world)) == reasons
    assert source.tip == tip
    world.run("history", STREAM, "--prune", "--record", conflict)
    assert left_alone(put_back(world))[orphans[0]] == "source_changed"


@pytest.mark.parametrize("since_the_restore", [False, True])
def test_a_derived_record_that_only_a_clock_could_place_is_left_to_the_operator(world, since_the_restore):
    """With the first load after the backup, both stories leave the same mirror and the same feed."""
    source, start = world.source, world.qilbee.now_millis()
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    cited = source.create()
    derived = None if since_the_restore else source.derive([cited])
    backup = world.qilbee.backup()
    source.update(cited, "lost")
    source.update(cited, "lost")
    world.once()
    world.restore(backup)
    world.qilbee.clock = lambda: start / 1000
    derived = derived or source.derive([cited])
    reconcile(world)
    assert "delete it and run this again" in world.run(*PUT_BACK).out and derived in source.visible()
    source.delete(derived)
    assert (put_back(world)["left_alone"], texts(world)) == ([], ["lost"])


def test_a_record_that_is_derived_in_mid_run_is_not_ended(world):
    source = world.source
    ids = source.write(3, "creates")
    with lost(world):
        for key in ids:
            source.update(key, "lost")
    reconcile(world)
    cited = []

    def derive_from_the_rest():
        cited.extend(it["record_id"] for it in records(world) if it["revision"] == 1)
        source.derive(cited, "later")

    world.faults.add("/commands", after=derive_from_the_rest)
    assert left_alone(put_back(world)) == dict.fromkeys(cited, "ends_derived")
    assert len(cited) == 2 and "later" in texts(world)


@pytest.mark.parametrize(("updates", "cause"), [(20, "conflict"), (70, "unknown")])
def test_a_clock_that_the_restore_set_back_makes_no_later_write_look_earlier(world, updates, cause):
    source, start = world.source, world.qilbee.now_millis()
    busy = source.create()
    with lost(world):
        for _ in range(updates):
            source.update(busy, "lost")
    world.qilbee.clock = lambda: start / 1000
    source.update(busy, "later")
    reconcile(world)
    assert (left_alone(put_back(world)), texts(world)) == ({busy: cause}, ["later"])


def test_digests_place_the_fork_among_the_writes_of_a_busy_record(world):
    source = world.source
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    busy = source.create()
    world.once()
    source.update(busy, "survives")
    backup = world.qilbee.backup()
    for number in range(50):
        source.update(busy, f"lost {number}")
    world.once()
    world.restore(backup)
    reconcile(world)
    assert counts(put_back(world)) == [0, 1, 0, 0] and texts(world) == ["lost 49"]


@pytest.mark.both
@pytest.mark.parametrize("change", ["delete", "reject", "update"])
def test_a_copy_that_was_changed_before_the_mirror_read_it_is_neither_revived_nor_doubled(world, change):
    with lost(world):
        created = world.source.create("jane roe")
    reconcile(world)
    backup = world.qilbee.backup()
    world.faults.add("/commands", drop="after", times=None)
    world.run(*PUT_BACK, before=retry_at_once, code=1)
    world.faults.clear()
    [copy] = world.source.visible()
    changes = {
        "delete": lambda: world.source.delete(copy),
        "reject": lambda: world.source.review(copy, "rejected"),
        "update": lambda: world.source.update(copy, "jane doe"),
    }
    changes[change]()
    world.once()
    world.restore(backup)
    reconcile(world, "INC-2")
    assert left_alone(put_back(world)) == {created: "unknown"}
    assert texts(world) == (["jane doe"] if change == "update" else [])


@pytest.mark.both
def test_an_older_write_that_one_restore_brought_in_never_overwrites_the_newer_one_that_the_next_brings_back(world):
    source = world.source
    record_id = source.create("first")
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    world.once()
    start = world.qilbee.backup()
    source.update(record_id, "older")
    with_older = world.qilbee.backup()
    world.restore(start)
    time.sleep(0.002)
    source.update(record_id, "newer")
    with_newer = world.qilbee.backup()
    world.once()
    for evidence, backup in (("INC-1", with_older), ("INC-2", with_newer)):
        world.restore(backup)
        reconcile(world, evidence)
    assert (counts(put_back(world)), texts(world)) == ([0, 0, 0, 0], ["newer"])


def test_the_operator_chooses_by_kind_and_by_time(world):
    source, start = world.source, world.qilbee.now_millis()
    early, late = source.create("early delete"), source.create("late delete")
    with lost(world):
        source.delete(early)
        source.create("early create")
        world.qilbee.clock = lambda: start / 1000 + 3600
        source.delete(late)
        created = source.create("late create")
    reconcile(world)
    before = ("--before", timestamp(start + 3_000_000))
    assert counts(put_back(world, "--only", "deletes", *before)) == [0, 0, 0, 1]
    assert left_alone(put_back(world, *before)) == {late: "too_recent", created: "too_recent"}
    assert texts(world) == ["early create", "late delete"]
    assert "must be a time" in world.run(*PUT_BACK, "--before", "noon", code=2).err


def test_a_wrong_key_or_a_halt_stops_it_before_any_write(world):
    def refusal(code=2, **key):
        (world.folder / "writer.key").write_text(world.qilbee.issue_key(**key))
        return world.run(*PUT_BACK, code=code).err

    writer = ["memory_read", "memory_write"]
    with lost(world):
        world.source.review(world.source.create(), "approved")
    assert "consumer reconcile" in refusal(3, capabilities=[*writer, "memory_review"])
    world.once(code=3)
    assert "reconciled" in refusal(3)
    reconcile(world)
    assert "lacks memory_write" in refusal()
    assert "lacks memory_review" in refusal(capabilities=writer)
    assert "tenant_id 'other'" in refusal(tenant="other", capabilities=writer)
    assert "--key-file" in world.run(*PUT_BACK[:3], code=2).err
    assert world.qilbee.count("/commands") == 0
    assert "this scope" in refusal(subject="other", capabilities=[*writer, "memory_review"], grants=[])
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    assert counts(put_back(world)) == [1, 0, 1, 0]


def test_a_wide_embedding_is_narrowed_and_a_body_that_is_too_large_stays_kept(world):
    numbers = [struct.unpack("f", struct.pack("f", Random(n).uniform(-0.1, 0.1)))[0] for n in range(3500)]
    with lost(world):
        world.source.create("wide", embedding=numbers)
        large = world.source.create("x" * 65_400)
    reconcile(world)
    done = world.run(*PUT_BACK, "--json", code=1)
    assert (left_alone(done.json()), "64 KiB" in done.err) == ({large: "too_large"}, True)
    [copy] = records(world)
    assert struct.pack("3500f", *copy["payload"]["content"]["embedding"]) == struct.pack("3500f", *numbers)
    assert kept(world)[large]["record"]


@pytest.mark.both
def test_exactly_once_through_a_kill_a_rival_and_an_outage(world):
    with lost(world):
        world.source.write(130, "creates", words=3)
        before = texts(world)
    reconcile(world)
    arrived, killed = threading.Event(), threading.Event()
    world.faults.add("/commands", skip=5, after=lambda: (arrived.set(), killed.wait(20)))
    first = world.start(*PUT_BACK)
    assert arrived.wait(20)
    assert "Another put-back" in world.run(*PUT_BACK, code=1).err
    first.kill()
    killed.set()
    other = world.qilbee.issue_key(subject="other", capabilities=["memory_read", "memory_write"])
    assert "unanswered" in world.run(*PUT_BACK[:3], "--key-env", "KEY", env={"KEY": other}, code=2).err
    world.faults.add("/commands", skip=110, drop="after", times=None)
    assert "same command again" in world.run(*PUT_BACK, before=retry_at_once, code=1).err
    world.faults.clear()
    world.start()
    put_back(world)
    assert texts(world) == before
    eventually(lambda: "primary" not in stored_text(world))


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("answered", [False, True])
def test_a_second_restore_loses_nothing_and_doubles_nothing(world, applied, answered):
    source = world.source
    updated, deleted = source.create("old"), source.create("deleted")
    with lost(world):
        source.review(created := source.create("created"), "approved")
        source.derive([created], "derived")
        source.update(updated, "updated")
        source.delete(deleted)
        before = texts(world)
    reconcile(world)
    backup = world.qilbee.backup()
    if answered:
        put_back(world)
    else:
        world.faults.add("/commands", skip=2, drop="after", times=None)
        world.run(*PUT_BACK, before=retry_at_once, code=1)
        world.faults.clear()
    if applied:
        world.once()
    world.restore(backup)
    if applied:
        reconcile(world, "INC-2")
    put_back(world)
    assert texts(world) == before
    assert json.dumps(records(world)).count("approved") == 1


def test_a_write_that_is_lost_just_after_its_answer_is_made_again(world):
    world.source.create("old")
    with lost(world):
        world.source.create("created")
        before = texts(world)
    reconcile(world)
    backup = world.qilbee.backup()
    world.faults.add("/commands", after=lambda: world.qilbee.restore(backup))
    put_back(world)
    assert texts(world) == before


def test_a_review_follows_its_new_record_through_a_second_restore(world):
    with lost(world):
        world.source.review(world.source.create(), "approved")
    reconcile(world)
    backup = world.qilbee.backup()
    world.faults.add("/reviews", status=500, times=None)
    world.run(*PUT_BACK, before=retry_at_once, code=1)
    world.faults.clear()
    world.once()
    assert counts(put_back(world)) == [0, 0, 1, 0]
    world.restore(backup)
    reconcile(world, "INC-2")
    assert counts(put_back(world)) == [1, 0, 1, 0]
    assert [record["review"]["disposition"] for record in records(world)] == ["approved"]


def test_a_write_that_the_worker_applies_in_mid_run_is_not_overwritten(world):
    record_id = world.source.create()
    with lost(world):
        world.source.update(record_id, "lost")
    reconcile(world)
    world.source.create()
    world.faults.add("/changes", after=lambda: (world.source.update(record_id, "later"), world.once()))
    # The record's row is now one revision ahead of the feed that put-back has read.
    assert left_alone(put_back(world)) == {record_id: "changed"}


def test_a_second_restore_to_an_older_backup_before_any_put_back(world):
    source = world.source
    updated = source.create("old")
    world.once()
    older = world.qilbee.backup()
    source.create("lost second")
    with lost(world):
        source.update(updated, "lost first")
        before = texts(world)
    reconcile(world)
    world.restore(older)
    reconcile(world, "INC-2")
    assert (counts(put_back(world)), texts(world)) == ([1, 1, 0, 0], before)


@pytest.mark.parametrize("written_since", [False, True])
def test_a_scope_that_is_newer_than_the_backup_comes_back_whole(world, written_since):
    source, backup = world.source, world.qilbee.backup()
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    source.update(updated := source.create(), "updated")
    source.derive([updated], "derived")
    source.create("expires", valid_until_millis=2**50)
    world.once()
    world.restore(backup)
    source.create("since") if written_since else source.activate()
    assert reconcile(world)["causes"]["lost_create"] == 3
    assert put_back(world)["left_alone"] == []
    assert texts(world) == ["derived", "expires", *["since"] * written_since, "updated"]


def test_a_private_scope_needs_its_own_subject(world):
    world.stream["scope"]["visibility"], world.source = "private", world.qilbee.partition(visibility="private")
    with lost(world):
        world.source.create("private")
    reconcile(world)
    other = world.qilbee.issue_key(subject="other", capabilities=["memory_read", "memory_write"])
    assert "subject_id 'other'" in world.run(*PUT_BACK[:3], "--key-env", "KEY", env={"KEY": other}, code=2).err
    assert (counts(put_back(world)), texts(world)) == ([1, 0, 0, 0], ["private"])


def test_a_record_that_the_server_now_refuses_stops_no_other(world):
    deep = world.source.create()
    with lost(world):
        world.source.update(deep, data=msgspec.Raw(b"[" * 20_000 + b"]" * 20_000))
        world.source.create("plain")
    reconcile(world)
    done = world.run(*PUT_BACK, "--json", code=1).json()
    assert (counts(done), left_alone(done)) == ([1, 0, 0, 0], {deep: "refused"})


@pytest.mark.parametrize("reviewed", [False, True])
def test_an_unanswered_update_that_the_mirror_applied_and_a_second_restore_lost(world, reviewed):
    source = world.source
    updated = source.create("old")
    with lost(world):
        source.update(updated, "updated")
        if reviewed:
            source.review(updated, "approved")
        source.derive([updated], "derived")
    reconcile(world)
    backup = world.qilbee.backup()
    world.faults.add("/commands", drop="after", times=None)
    world.run(*PUT_BACK, before=retry_at_once, code=1)
    world.faults.clear()
    world.once()
    world.restore(backup)
    reconcile(world, "INC-2")
    done = put_back(world)
    assert (counts(done), done["left_alone"], texts(world)) == ([1, 1, reviewed, 0], [], ["derived", "updated"])
    world.once()
    assert "primary" not in stored_text(world)


def test_a_copys_unanswered_review_that_the_mirror_applied_and_a_second_restore_lost(world):
    with lost(world):
        world.source.review(created := world.source.create("created"), "approved")
        world.source.derive([created], "derived")
    reconcile(world)
    backup = world.qilbee.backup()
    world.faults.add("/reviews", drop="after", after=lambda: world.faults.add("/identity", status=500, times=None))
    world.run(*PUT_BACK, before=retry_at_once, code=1)
    world.faults.clear()
    world.once()
    world.restore(backup)
    reconcile(world, "INC-2")
    done = put_back(world)
    assert (counts(done), done["left_alone"], texts(world)) == ([2, 0, 1, 0], [], ["created", "derived"])
    world.once()
    assert "primary" not in stored_text(world)


def test_a_hidden_record_that_is_older_than_the_journal_is_not_made_twice(world):
    source = world.source
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    with source.unjournaled():
        source.review(old := source.create("disputed"), "rejected")
        backup = world.qilbee.backup()
    source.review(old, "approved")
    source.update(source.create(), "new")
    world.once()
    world.restore(backup)
    source.activate()
    reconcile(world)
    assert left_alone(put_back(world)) == {old: "unknown"}
    assert texts(world) == ["new"]


def test_a_record_is_derived_again_only_from_sources_with_the_cited_content(world):
    """After the restore, the same revision of the source names other content, which the server would accept."""
    cited = world.source.create()
    with lost(world):
        world.source.update(cited, "lost")
        derived = world.source.derive([cited])
    world.source.update(cited, "later")
    reconcile(world)
    world.run("history", STREAM, "--prune", "--record", cited)
    world.rows("UPDATE witness_displaced SET revision = 9 WHERE record_id = ?", [cited])
    assert (left_alone(put_back(world)), texts(world)) == ({derived: "source_changed"}, ["later"])
