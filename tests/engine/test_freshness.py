"""`verified_at` is the last time at which the mirror equalled the source."""

import time

import pytest

from consumer import Mirror, Stale
from tests.engine.support import following, loaded, until_polled
from tests.support import eventually
from tests.support.world import STREAM


def verified_at(world):
    lines = world.get("/metrics")[1].splitlines()
    return next((float(it.split()[-1]) for it in lines if it.startswith("consumer_last_verified_timestamp")), 0)


@pytest.mark.both
def test_a_diagnose_does_not_renew_it_until_its_tip_is_applied(world):
    updated, deleted, *_ = loaded(world)
    daemon = following(world)
    world.faults.add("/batch", code="retrieval_busy", times=None)
    world.source.update(updated)
    world.source.delete(deleted)
    deleted_at = time.time()
    until_polled(world, 5)
    assert deleted_at - 10 < verified_at(world) <= deleted_at
    daemon.stop()
    schema, since = world.destination.settings.get("schema"), time.time() - deleted_at
    with Mirror(world.destination.url, schema=schema, verified_within=since) as mirror, pytest.raises(Stale):
        mirror.get(STREAM, deleted)

    world.faults.clear()
    cleared_at = time.time()
    world.once()
    with Mirror(world.destination.url, schema=schema, verified_within=time.time() - cleared_at + 0.5) as mirror:
        assert mirror.get(STREAM, deleted) is None


def test_it_moves_on_a_stream_that_is_never_idle(world):
    loaded(world)
    following(world)
    world.faults.add("/diagnose", before=world.source.create, times=None)
    until_polled(world)
    busy_since = time.time()
    eventually(lambda: verified_at(world) > busy_since)
