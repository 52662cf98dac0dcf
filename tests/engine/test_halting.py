"""Each thing that a diagnose can mean, the halt that outlasts a restart, and what `resume` may clear."""

import pytest

from tests.engine.support import following, halts, loaded, move_checkpoint, reconcile, until_idle
from tests.support import eventually

pytestmark = pytest.mark.both


def test_a_restore_written_on_past_our_position_halts_though_the_checkpoint_looks_healthy(world):
    loaded(world, 90)
    backup = world.qilbee.backup()
    loaded(world, 10)
    world.restore(backup)
    world.source.write(15, "creates")
    assert (world.checkpoint(), world.source.tip) == (90, 105)
    said = halts(world, "history_incompatible")
    assert "position 100" in said and "105" in said and "`consumer reconcile cache --config" in said
    assert world.status()["pending_positions"] is None


def test_a_running_daemon_halts_on_a_restore_and_stays_up(world):
    loaded(world)
    backup = world.qilbee.backup()
    world.source.write(5, "creates")
    daemon, before = following(world), world.mirror()
    world.restore(backup)
    world.until_state("halted", "history_incompatible")
    assert daemon.code is None and world.mirror() == before
    assert daemon.stop().code == 0
    assert world.state() == ("halted", "history_incompatible")


def test_a_backup_older_than_the_journal_halts(world):
    backup = world.qilbee.backup()
    loaded(world)
    world.restore(backup)
    assert "no journal" in halts(world, "history_incompatible")


def test_a_checkpoint_from_another_history_halts_though_our_horizon_is_sound(world):
    loaded(world)
    backup = world.qilbee.backup()
    world.source.write(3, "creates")
    move_checkpoint(world, 8)
    world.restore(backup, keep_checkpoints=True)
    assert "another history" in halts(world, "history_incompatible")
    reconcile(world)
    world.once()
    assert world.checkpoint() == world.source.tip


def test_a_blank_destination_with_a_checkpoint_halts(world):
    loaded(world)
    world.destination.lose()
    halts(world, "witness_missing")
    world.run("resume", "cache", code=3)
    assert reconcile(world).json()["added"] == 5
    world.once()
    world.until_in_step()


def test_a_blank_destination_waits_for_a_journal(world):
    assert "`consumer activate cache --key-file writer.key --config" in world.once(code=1).err
    world.start()
    world.until_state("waiting")
    world.source.create()
    world.until_in_step()


def test_a_blank_destination_loads_then_creates_the_checkpoint(world):
    loaded(world, 7)
    assert world.mirror() == world.source.visible()
    assert (world.checkpoint(), world.source.checkpoint("cache")["revision"]) == (7, 1)
    assert world.qilbee.count("/changes") == 0


def test_a_witness_whose_commit_was_never_acknowledged_creates_the_checkpoint(world):
    world.source.write(5, "creates")
    refusal = world.faults.add("/checkpoints", status=503, times=None)
    daemon = world.start()
    eventually(lambda: refusal.fired)
    daemon.kill()
    assert world.witness() == (5, 5) and world.checkpoint() is None
    world.faults.clear()
    world.once()
    assert world.checkpoint() == 5


def test_a_checkpoint_that_vanishes_halts(world):
    world.source.write(5, "creates")
    backup = world.qilbee.backup()
    world.once()
    world.restore(backup)
    halts(world, "checkpoint_missing")
    world.run("resume", "cache", code=3)
    reconcile(world)
    assert world.checkpoint() == 5 and world.source.recoveries("cache") == []


def test_a_restored_destination_halts(world):
    loaded(world)
    backup = world.destination.backup()
    loaded(world, 3)
    world.destination.restore(backup)
    said = halts(world, "checkpoint_ahead")
    assert "position 8" in said and "the 5" in said
    world.run("resume", "cache", code=3)


def test_another_worker_with_our_consumer_id_halts_a_running_daemon(world):
    loaded(world)
    following(world)
    with world.qilbee.lock:
        world.source.write(3, "creates")
        move_checkpoint(world, 8)
    world.until_state("halted", "checkpoint_ahead")


def test_a_rewind_halts_with_its_receipt_and_resume_accepts_it(world):
    loaded(world)
    following(world)
    move_checkpoint(world, 2, evidence="ticket:88")
    world.until_state("halted", "checkpoint_rewound")
    assert "ticket:88" in world.status()["message"]
    assert world.run("resume", "cache", "--json").json()["cleared"] == "checkpoint_rewound"
    until_idle(world)
    assert world.checkpoint() == 5


def test_a_checkpoint_behind_the_mirror_is_brought_up_and_nothing_is_replayed(world):
    loaded(world)
    world.source.write(4, "creates")
    backup = world.qilbee.backup()
    world.once()
    world.restore(backup)
    pages = world.qilbee.count("/changes")
    assert world.checkpoint() == 5
    world.once()
    assert (world.checkpoint(), world.qilbee.count("/changes")) == (9, pages)


def test_a_halt_outlasts_restarts_and_its_cause_until_resume_finds_the_cause_gone(world):
    loaded(world)
    older = world.qilbee.backup()
    loaded(world)
    newer = world.qilbee.backup()
    world.restore(older)
    halts(world, "history_incompatible")
    assert "history_incompatible" in world.run("resume", "cache", code=3).err
    world.restore(newer)
    world.source.create()
    requests = world.qilbee.count()
    halts(world, "history_incompatible")
    world.run("status", code=3)
    assert world.qilbee.count() == requests
    world.run("resume", "cache")
    world.once()
    world.until_in_step()


def test_resume_stores_a_new_cause_in_place_of_the_old(world):
    backup = world.qilbee.backup()
    loaded(world)
    move_checkpoint(world, 2, evidence="ticket:88")
    halts(world, "checkpoint_rewound")
    world.restore(backup)
    world.run("resume", "cache", code=3)
    assert world.state() == ("halted", "history_incompatible")


def test_resume_of_a_rewind_does_not_accept_a_checkpoint_that_is_now_ahead(world):
    loaded(world)
    move_checkpoint(world, 2, evidence="ticket:88")
    halts(world, "checkpoint_rewound")
    world.source.write(3, "creates")
    move_checkpoint(world, 8)
    world.run("resume", "cache", code=3)
    assert world.state() == ("halted", "checkpoint_ahead")


def test_one_halted_stream_does_not_stop_another(world):
    other = world.qilbee.partition(agent_id="porter")
    world.add_stream("other", "porter")
    other.create()
    loaded(world)
    move_checkpoint(world, 2, evidence="ticket:88")
    other.write(20, "mixed")
    world.once(code=3)
    assert world.mirror("other") == other.visible()
