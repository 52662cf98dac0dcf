"""Halting, reconciling and verifying, with every gap disclosed."""

import json
import time

import pytest

from tests.support import eventually
from tests.support.world import STREAM


def counts(found):
    return found["added"], found["changed"], found["removed"]


@pytest.mark.both
def test_after_a_restore_the_stream_halts_reconciles_follows_and_still_shows_the_gap(world):
    world.count_events()
    unfinished, redone = world.steam.begin(), world.steam.begin()
    world.follow()
    backup, lost = world.steam.backup(), world.steam.begin()
    events = [world.steam.finish(key) for key in (unfinished, redone, lost)]
    world.until_in_step()
    world.steam.restore(backup)
    world.until_state("halted", "recovery_required")
    assert "restore" in world.status()["message"]
    world.steam.finish(redone, "incomplete")
    missed = world.steam.finish().refresh_id
    world.run("resume", STREAM, code=3)
    assert world.run("diagnose", STREAM, "--json", code=3).json()["witness_status"] == "recovery_required"
    assert counts(world.run("reconcile", STREAM, "--json").json()) == (1, 1, 0)
    assert world.gaps() == []

    assert counts(world.reconcile().json()) == (1, 1, 0)
    world.steam.emit(events[0])
    events.append(world.steam.finish())
    eventually(lambda: world.cursor() == world.steam.cursor())
    kept = dict.fromkeys([unfinished, lost], ("completed", "complete_changed", True))
    assert world.held() == world.served() | kept
    assert missed in world.held()
    assert world.counted() == {event.id: 1 for event in events}
    [(kind, start, end)] = world.rows("SELECT kind, starts_at, ends_at FROM coverage_gaps")
    assert (kind, start) == ("recovery", json.loads(events[2].json)["occurred_at"])
    assert end[:19] >= start[:19]
    world.until_state("following")
    assert world.status()["coverage_gaps"] == 1
    shown = world.run("diagnose", STREAM).out
    assert "recovery" in shown and "seven days" in shown
    world.run("verify", STREAM)


@pytest.mark.parametrize("reason", ["retention", "replay_limit"])
def test_a_cursor_that_died_while_we_were_down_halts_with_its_reason(world, reason):
    world.once()
    cursor = world.cursor()
    world.steam.write(5)
    if reason == "retention":
        world.steam.expire_events()
    else:
        world.steam.limits.replay_events = 2
    assert reason in world.once(code=3).err
    assert world.cursor() == cursor
    world.reconcile()
    world.until_in_step()


def test_events_that_came_with_the_recovery_frame_are_applied_before_the_halt(world):
    world.follow()
    with world.destination.write_lock():  # The events are then still unwritten when the frame comes.
        with world.steam.lock:
            world.steam.write(700)
            world.steam.require_recovery()
        time.sleep(0.5)
    world.until_state("halted", "recovery_required")
    assert world.held() == world.served()


def test_lost_history_does_not_overwrite_a_known_outcome(world):
    key = world.steam.finish().refresh_id
    world.once()
    world.steam.lose_history(key)
    assert counts(world.reconcile().json()) == (0, 0, 0)
    assert world.held() == {key: ("completed", "complete_changed", True)}
    assert world.gaps() == ["history_unavailable", "recovery"]


@pytest.mark.both
def test_verify_tells_drift_from_events_not_yet_applied(world):
    world.once()
    world.steam.write(3)
    world.once()
    world.steam.write(2)
    world.steam.begin()
    found = world.run("verify", STREAM, "--json").json()
    assert (counts(found), found["left_out"], found["unchecked"]) == ((0, 0, 0), 2, 1)
    assert "seven days" in found["limits"][0]
    world.steam.finish(captured=False)
    found = world.run("verify", STREAM, "--json", code=1).json()
    assert counts(found) == (1, 0, 0)
    assert [gap["kind"] for gap in found["coverage_gaps"]] == ["capture_gap"]


def test_unfinished_refreshes_that_the_listing_lacks_are_read_singly(world):
    backup = world.steam.backup()
    listed, unlisted, gone = (world.steam.begin() for _ in range(3))
    world.once()
    assert world.steam.count("{refresh_id}") == 0
    for key in (listed, unlisted):
        world.steam.finish(key, captured=False)
        backup.put(world.steam.history.refreshes[key])
    world.steam.history = backup
    world.faults.add("/refreshes", rewrite=lambda page: page | {"items": page["items"][:1]}, times=None)
    assert counts(world.run("verify", STREAM, "--json", code=1).json()) == (0, 2, 0)
    world.faults.add(unlisted, status=429)
    assert counts(world.reconcile().json()) == (0, 2, 0)
    assert world.held() == world.served() | {gone: ("queued", None, True)}
