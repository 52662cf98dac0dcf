"""Behind a proxy, a restore can fall between a read and its diagnose with no error and no reconnect."""

import pytest

from tests.engine.support import at_rest, loaded, reconcile
from tests.support import eventually

LOSSES = ["update", "delete", "rejection", "rewritten", "deleted, then updated", "updated, then deleted"]


@pytest.fixture(autouse=True)
def default_settings(world):
    del world.stream["poll_seconds"], world.stream["commit_seconds"]


def hide_restore(world, route, record, loss):
    """The next answer on that route shows a write to `record`, and the write is gone before it arrives."""
    source, backups = world.source, []

    def write():
        backups.append(world.qilbee.backup())
        if loss == "create":
            source.create("lost")
        elif loss.startswith("delete"):
            source.delete(record)
        elif loss == "rejection":
            source.review(record, "rejected")
        else:
            source.update(record, "lost")

    def restore():
        world.qilbee.restore(backups[0])
        if loss in ("rewritten", "deleted, then updated"):
            source.update(record, "written again")
        elif loss == "updated, then deleted":
            source.delete(record)

    return world.faults.add(route, before=write, after=restore)


def halts_or_converges(world, mode, fault, reason):
    if mode == "once":
        assert world.start("run", "--once").wait().code in (0, 3)
    else:
        world.start()
        eventually(lambda: fault.fired and (world.state()[0] == "halted" or at_rest(world)))
    assert fault.fired
    if world.state()[0] == "halted":
        assert world.state()[1] == reason
        world.run("resume", "cache", code=3)
        assert "only `reconcile`" in world.run("diagnose", "cache", code=3).out
        reconcile(world)
    assert world.mirror() == world.source.visible()


@pytest.mark.parametrize("mode", ["once", "daemon"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_restore_hidden_after_a_read(world, loss, mode):
    record, *_ = loaded(world)
    world.source.update(record, "kept")
    halts_or_converges(world, mode, hide_restore(world, "/batch", record, loss), "history_incompatible")


@pytest.mark.parametrize("mode", ["once", "daemon"])
@pytest.mark.parametrize("loss", [*LOSSES, "create"])
def test_a_restore_hidden_after_a_page_of_the_load(world, loss, mode):
    record, *_ = world.source.write(5, "creates")
    halts_or_converges(world, mode, hide_restore(world, "/query", record, loss), "drift_found")


@pytest.mark.parametrize("loss", ["update", "delete", "rewritten"])
def test_a_restore_hidden_after_a_page_of_a_reconcile(world, loss):
    record, *_ = loaded(world)
    fault = hide_restore(world, "/query", record, loss)
    reconcile(world)
    assert world.mirror() != world.source.visible()
    halts_or_converges(world, "once", fault, "drift_found")


def test_an_unsettled_read_is_made_again_after_a_kill(world):
    record, *_ = loaded(world)
    world.source.update(record, "kept")
    fault = hide_restore(world, "/batch", record, "update")
    held = world.faults.add("/batch", delay=60)
    daemon = world.start()
    eventually(lambda: held.fired and "lost" in world.mirror()[record])
    daemon.kill()
    world.faults.clear()
    halts_or_converges(world, "once", fault, "history_incompatible")


def test_a_restore_hidden_after_a_read_that_is_far_ahead_of_its_page(world):
    world.stream["page_size"] = 2
    record, *_ = loaded(world)
    for number in range(20):
        world.source.update(record, f"kept {number}")
        world.source.create()
    halts_or_converges(world, "once", hide_restore(world, "/batch", record, "rewritten"), "history_incompatible")


def test_a_lost_delete_of_a_source_does_not_take_its_dependents_for_good(world):
    root = world.source.create("root")
    world.source.review(root, "approved")
    world.once()
    world.source.update(root, "kept")
    world.source.derive([root], "child")
    halts_or_converges(world, "once", hide_restore(world, "/batch", root, "delete"), "history_incompatible")


def test_once_on_a_busy_source_does_not_pass_a_row_that_a_read_spoilt(world):
    record, *_ = loaded(world)
    world.source.update(record, "kept")
    hide_restore(world, "/batch", record, "update")
    world.faults.add("/diagnose", before=lambda: world.source.write(5, "creates"), times=None)
    world.once(code=3)
    assert world.state() == ("halted", "history_incompatible")
