"""Our wall clock may be anywhere, and may step either way."""

import time

import pytest

from tests.engine.support import (
    DAY,
    Traffic,
    following,
    in_millis,
    loaded,
    set_skew,
    stored_ids,
    until_idle,
    until_polled,
)
from tests.support import eventually


@pytest.mark.both
def test_a_clock_stepped_both_ways_loses_nothing_and_stops_nothing(world):
    lasting = world.source.create("lasting", valid_until_millis=in_millis(3600))
    daemon = following(world, before=set_skew(world, 0))
    for seconds in (DAY, -DAY, 0):
        set_skew(world, seconds)
        world.source.write(20, "creates")
        world.until_in_step()
        assert lasting in stored_ids(world)
    until_idle(world)
    assert {line["level"] for line in daemon.logs()} == {"info"}


def test_with_our_clock_ahead_a_row_stays_and_the_server_is_not_pestered(world):
    lasting = world.source.create("lasting", valid_until_millis=in_millis(3600))
    child = world.source.derive([lasting])
    ahead = set_skew(world, DAY)
    world.once(before=ahead)
    traffic = Traffic(world)
    world.start(before=ahead)
    until_polled(world, 15)
    assert stored_ids(world) == {lasting, child}
    assert 1 <= len(traffic.to("batch")) <= 2


def test_with_the_servers_clock_ahead_what_it_hides_is_no_drift(world):
    world.source.create("brief", valid_until_millis=in_millis(3600))
    loaded(world)
    world.qilbee.clock = lambda: time.time() + DAY
    world.run("verify", "cache")


def test_a_row_that_expires_while_our_clock_is_stepped_forward_is_removed(world):
    loaded(world)
    following(world, before=set_skew(world, 0))
    brief = world.source.create("brief", valid_until_millis=in_millis(3600))
    until_idle(world)
    world.qilbee.clock = lambda: time.time() + DAY
    set_skew(world, DAY)
    world.source.create()
    eventually(lambda: brief not in stored_ids(world))


def test_a_server_clock_that_steps_back_over_an_expiry_is_no_halt(world):
    record, *_ = loaded(world)
    world.source.update(record, "brief", valid_until_millis=in_millis(3600))
    world.faults.add(
        "/batch",
        before=lambda: setattr(world.qilbee, "clock", lambda: time.time() + DAY),
        after=lambda: setattr(world.qilbee, "clock", time.time),
    )
    world.once()
    assert world.mirror() == world.source.visible()
