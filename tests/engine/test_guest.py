"""The load that the worker puts on a server, which has users of its own."""

import time
from itertools import pairwise

import pytest

from consumer.sources.qilbeedb.api import IDLE_POLLS_PER_SECOND
from tests.engine.support import Traffic, following, loaded, until_polled
from tests.support import eventually


def several_streams(world, count, **settings):
    sources = {f"s{number}": world.qilbee.partition(agent_id=f"s{number}") for number in range(count)}
    world.config["streams"].clear()
    for name, source in sources.items():
        world.add_stream(name, name, **settings)
        source.activate()
    return sources


@pytest.mark.parametrize("concurrency", [None, 1, 2])
def test_all_streams_together_keep_to_the_batch_reads_allowed(world, concurrency):
    sources = several_streams(world, 4, read_concurrency=concurrency)
    world.once()
    for source in sources.values():
        source.write(300, "creates")
    world.faults.add("/batch", delay=0.03, times=None)
    world.once()
    assert world.qilbee.peak_batch_reads == (concurrency or 1)  # the round trip is short


def test_the_scans_of_all_streams_leave_the_servers_lock_free_half_of_the_time(world):
    for source in several_streams(world, 4).values():
        source.write(20, "creates")
    held = []

    def occupy():
        started = time.monotonic()
        time.sleep(0.05)
        held.append((started, time.monotonic()))

    world.faults.add("/query", before=occupy, times=None)
    world.once()
    gaps = [following - ended for (_, ended), (following, _) in pairwise(sorted(held))]
    assert len(held) >= 8 and min(gaps) > 0.04  # less the quickest answer, which counts as the round trip


def test_idle_polls_are_limited_over_all_streams(world):
    sources = several_streams(world, 20, poll_seconds=0.02)
    world.once()
    world.start()
    eventually(lambda: all(world.state(name) == ("following", None) for name in sources))
    started, before = time.monotonic(), world.qilbee.count("/diagnose")
    until_polled(world, 60)
    polls, seconds = world.qilbee.count("/diagnose") - before, time.monotonic() - started
    assert polls <= IDLE_POLLS_PER_SECOND * seconds + len(sources)


def test_a_run_with_nothing_to_do_commits_nothing(world):
    loaded(world)
    traffic = Traffic(world)
    world.once()
    assert traffic.routes() == ["identity", "diagnose"]


def test_commits_keep_the_stated_distance(world):
    world.stream["commit_seconds"] = 60
    world.source.write(5, "creates")
    following(world)
    world.source.create()
    eventually(lambda: world.mirror() == world.source.visible())
    until_polled(world, 10)
    assert world.checkpoint() == 5
