"""`diagnose`: both sides, the verdict, and the fork."""

import math
from itertools import pairwise

import pytest

from consumer.store import open_database, streams
from tests.commands.support import halted, loaded
from tests.support.world import STREAM


def test_a_sound_stream_shows_both_sides_and_no_next_step(world):
    loaded(world)
    world.source.write(7, "creates")
    found = world.run("diagnose", STREAM, "--json").json()
    assert found["witness"] == {"applied": 30, "horizon": 30}
    assert (found["checkpoint"]["position"], found["baseline"], found["tip"]) == (30, 0, 37)
    assert (found["reason"], found["fork"], found["next"]) == (None, None, None)


@pytest.mark.both
def test_the_fork_is_bounded_by_the_witnesses_on_each_side_of_it(world):
    loaded(world, 10)
    world.start()
    for step in range(6):
        with world.qilbee.lock:
            world.source.write(4, "creates")
            if step == 2:
                backup = world.qilbee.backup()  # at 34, between the witnesses 30 and 40
            world.source.write(6, "creates")
        world.until_in_step()
    with world.qilbee.lock:
        world.restore(backup)
        world.source.write(50, "creates")
    world.until_state("halted", "history_incompatible")
    found = world.run("diagnose", STREAM, "--json", code=3).json()
    fork = found["fork"]
    assert (fork["survives"], fork["lost_at_least"], fork["lost_at_most"]) == (30, 31, 40)
    assert fork["survives_at"] < world.run("history", STREAM, "--json").json()["events"][0]["at"]
    assert found["checkpoint_status"] == "compatible"
    assert f"consumer reconcile {STREAM}" in found["next"]


def test_a_tip_below_the_next_witness_tightens_the_least_loss(world):
    world.source.write(10, "creates")
    backup = world.qilbee.backup()
    loaded(world, 90)
    world.restore(backup)
    shown = world.run("diagnose", STREAM, code=3).out
    assert "survive: none" in shown
    assert "at least 90, at most 100" in shown


def test_a_new_journal_loses_every_position(world):
    backup = world.qilbee.backup()
    loaded(world)
    world.restore(backup)
    world.source.write(50, "creates")
    fork = world.run("diagnose", STREAM, "--json", code=3).json()["fork"]
    assert (fork["survives"], fork["lost_at_least"], fork["lost_at_most"]) == (None, 30, 30)


def test_the_trail_is_dense_lately_and_grows_only_with_the_logarithm(tmp_path):
    database, steps = open_database(str(tmp_path / "mirror.db"), "create"), 20_000
    with database.write() as sql:
        for step in range(1, steps + 1):
            streams.extend_trail(sql, 1, step, str(step), step)
        kept = [step for step, _ in streams.trail(sql, 1)]
    database.close()
    assert len(kept) <= 64 + 32 * math.log2(steps / 64) + 32
    assert kept[0] == 1
    assert kept[-64:] == list(range(steps - 63, steps + 1))
    assert all(later - step <= max(1, (steps - step) / 16) for step, later in pairwise(kept))


def test_it_says_that_only_reconcile_clears_drift(world):
    halted(world, "drift_found")
    assert "only `reconcile` clears this halt" in world.run("diagnose", STREAM, code=3).out


def test_a_refused_key_is_reported_as_blocked(world):
    loaded(world)
    world.use_key("qdb1_unknown")
    assert world.run("diagnose", STREAM, "--json", code=4).json()["reason"] == "unauthorized"
