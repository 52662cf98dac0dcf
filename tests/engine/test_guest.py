"""The worker is a guest on a server that has users of its own."""

import threading
import time

import pytest

from consumer.sources.qilbeedb.budget import IDLE_POLLS_PER_SECOND
from tests.engine.support import Traffic, following, loaded, until_polled
from tests.support import eventually


def several_streams(world, count, **settings):
    sources = {f"s{number}": world.qilbee.partition(agent_id=f"s{number}") for number in range(count)}
    world.config["streams"].clear()
    for name, source in sources.items():
        world.add_stream(name, name, **settings)
        source.activate()
    return sources


@pytest.mark.parametrize("concurrency", [1, 2])
def test_all_streams_together_keep_to_the_batch_reads_allowed(world, concurrency):
    sources = several_streams(world, 4, read_concurrency=concurrency)
    world.once()
    for source in sources.values():
        source.write(300, "creates")
    world.faults.add("/batch", delay=0.03, times=None)
    world.once()
    assert world.qilbee.peak_batch_reads == concurrency


def test_one_query_holds_the_servers_lock_at_a_time(world):
    for source in several_streams(world, 4).values():
        source.write(20, "creates")
    inside, overlaps = threading.Lock(), []

    def occupy():
        overlaps.append(inside.locked())
        with inside:
            time.sleep(0.03)

    world.faults.add("/query", before=occupy, times=None)
    world.once()
    assert len(overlaps) >= 8 and not any(overlaps)


def test_idle_polls_are_limited_over_all_streams(world):
    sources = several_streams(world, 20, poll_seconds=0.02)
    world.once()
    world.start()
    eventually(lambda: all(world.state(name) == ("following", None) for name in sources))
    started, before = time.monotonic(), world.qilbee.count("/diagnose")
    until_polled(world, 60)
    polls, seconds = world.qilbee.count("/diagnose") - before, time.monotonic() - started
    assert polls <= IDLE_POLLS_PER_SECOND * seconds + len(sources)


def test_a_busy_stream_commits_once_a_second_and_once_on_leaving(world):
    del world.stream["commit_seconds"]
    loaded(world)
    daemon = following(world)
    traffic, started = Traffic(world), time.monotonic()
    eventually(lambda: world.source.create() and len(traffic.to("checkpoints")) >= 3)
    assert len(traffic.to("checkpoints")) <= time.monotonic() - started + 2  # one may have been in flight
    world.source.create()
    eventually(lambda: world.witness()[0] == world.source.tip)
    daemon.stop()
    assert world.checkpoint() == world.source.tip


def test_a_run_with_nothing_to_do_commits_nothing(world):
    loaded(world)
    traffic = Traffic(world)
    world.once()
    assert traffic.routes() == ["identity", "diagnose"]
