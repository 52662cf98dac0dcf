"""By default several reads are on the network, and about one is on the server."""

import contextlib
import math
import threading
import time
from itertools import pairwise
from random import Random
from statistics import median

import pytest

from consumer.net import Response
from consumer.sources.qilbeedb import api as pacing
from consumer.sources.qilbeedb.api import BUSY_SECONDS, READS_IN_FLIGHT_MAX, SAMPLES, ReadPacer
from tests.engine.support import Traffic, loaded
from tests.support import eventually


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pacing, "monotonic", lambda: now[0])
    return now


def answer(seconds, status=200):
    return Response(status, {}, b"", 0, 0, seconds)


def taught(round_trip, works, delays=(0,)):
    """Returns a pacer that has seen reads which took the server that long. Every request also meets a delay."""
    pacer = ReadPacer()
    for number, work in enumerate(works):
        delay = delays[number % len(delays)]
        pacer.diagnose_seconds.append(round_trip + delay)
        pacer.learn(answer(round_trip + work + delay), round_trip)
    return pacer


@pytest.mark.parametrize(
    ("round_trip", "work", "width"),
    [
        (0.001, 0.004, 2),
        (0.02, 0.004, READS_IN_FLIGHT_MAX),
        (0.02, 0.025, 2),
        (0.3, 0.002, READS_IN_FLIGHT_MAX),
        (0.001, 0.05, 1),
        (0.0003, 0.0003, 1),
    ],
)
def test_reads_overlap_on_the_network_where_that_gains_something(clock, round_trip, work, width):
    pacer = taught(round_trip, [work] * SAMPLES)
    assert pacer.width == width
    assert width == 1 or pacer.spacing >= work * 0.98


def test_only_half_of_the_delays_that_every_request_meets_counts_as_the_servers_work(clock):
    pacer = taught(0.001, [0.004] * SAMPLES, delays=[0, 0.0005, 0.001, 0.003])
    assert pacer.width == 2 and 0.005 < pacer.spacing < 0.0055


def test_reads_that_vary_as_the_real_servers_do_seldom_hold_both_slots(clock):
    """Its makers measured 4.05 ms at the median, and 8.4 ms at the 95th percentile."""
    random, pacer, round_trip = Random(1), ReadPacer(), 0.001
    overlap = elapsed = 0
    for _ in range(5000):
        work = random.lognormvariate(math.log(0.00405), math.log(8.4 / 4.05) / 1.645)
        until_next = min(work + round_trip, pacer.spacing if pacer.width > 1 else math.inf)
        overlap, elapsed = overlap + max(0, work - until_next), elapsed + until_next
        pacer.learn(answer(work + round_trip), round_trip)
    assert overlap / elapsed < 0.02


def test_a_busy_answer_brings_one_read_at_a_time_for_a_while(clock):
    pacer, widths = taught(0.2, [0.002] * SAMPLES), []
    for clock[0], status in ((0, 200), (1, 503), (BUSY_SECONDS, 200), (BUSY_SECONDS + 2, 200)):
        pacer.learn(answer(0.202, status), 0.2)
        widths.append(pacer.width)
    assert widths == [READS_IN_FLIGHT_MAX, 1, 1, READS_IN_FLIGHT_MAX]


def start_read(pacer):
    """Returns an event that is set when the read has left. It is answered at once."""
    sent = threading.Event()

    def read():
        with pacer.paced():
            sent.set()

    threading.Thread(target=read, daemon=True).start()
    return sent


def test_a_read_waits_for_the_spacing_or_for_the_last_answer():
    pacer = ReadPacer()
    pacer.width, pacer.spacing = 2, 60
    with pacer.paced():
        second = start_read(pacer)
        assert not second.wait(0.05)
    eventually(second.is_set)
    pacer.spacing, started = 0.05, time.monotonic()
    with pacer.paced():
        eventually(start_read(pacer).is_set)
        assert time.monotonic() - started >= 0.05


def test_a_read_that_stalls_on_the_server_is_passed_by_only_one_other():
    pacer = ReadPacer()
    pacer.width = 2
    with contextlib.suppress(TimeoutError), pacer.paced():
        eventually(start_read(pacer).is_set)
        third = start_read(pacer)
        assert not third.wait(0.05)
        raise TimeoutError
    eventually(third.is_set)


@pytest.mark.parametrize("concurrency", [None, 1])
def test_over_a_long_round_trip_only_a_stated_concurrency_keeps_reads_apart(world, concurrency):
    world.stream["read_concurrency"] = concurrency
    loaded(world)
    world.source.write(2400, "creates")
    world.server.latency, traffic = 0.08, Traffic(world)
    world.once()
    assert world.mirror() == world.source.visible()
    usual = median(later.at - read.at for read, later in pairwise(traffic.to("batch")))
    assert (usual < 0.07) == (concurrency is None)
