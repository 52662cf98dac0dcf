"""What rests on SteamCall's clock: `verified_at` on a busy stream, and the numbers of a webhook's messages."""

import contextlib
import time

import pytest

from tests.effects.support import FiveSteps, Hook
from tests.engine.support import set_skew
from tests.engine.test_freshness import verified_at
from tests.support import eventually


def test_on_a_stream_that_is_never_quiet_verified_at_is_the_time_of_the_last_applied_event(world):
    world.steam.limits.heartbeat_seconds = 600
    world.follow()
    time.sleep(1.5)  # past the one stamp that an open stream earns by being quiet
    occurred = int(time.time()) + 1
    world.steam.clock = lambda: occurred
    time.sleep(occurred + 0.3 - time.time())
    world.steam.write(3)
    eventually(lambda: verified_at(world) >= occurred)
    assert verified_at(world) == occurred


def test_an_event_from_the_future_does_not_stamp_the_future(world):
    world.follow()
    world.steam.clock = lambda: time.time() + 3600
    written_at = time.time()
    world.steam.write(1)
    world.until_in_step()
    assert eventually(lambda: (at := verified_at(world)) >= written_at - 0.001 and at) <= time.time()


@pytest.mark.parametrize("clock", [time.time, lambda: int(time.time())], ids=["milliseconds", "whole seconds"])
def test_a_rebuilt_mirror_numbers_its_messages_above_those_of_a_worker_whose_clock_was_fast(world, clock):
    world.steam.clock, started = clock, time.time()
    world.steam.write(3)
    with contextlib.closing(Hook(world, rule=FiveSteps)) as hook:
        world.once(before=set_skew(world, 120))
        world.destination.lose()
        world.steam.write(1)
        world.once()
        held = hook.cache.db.execute("SELECT record_id FROM cache").fetchall()
    assert {key for (key,) in held} == set(world.served())
    assert all(started <= message["data"]["sequence"] / 1e6 <= time.time() for message in hook.messages)
