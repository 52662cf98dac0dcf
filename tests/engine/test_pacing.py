"""By default several reads are on the network, and about one is on the server."""

import asyncio
import contextlib
from itertools import pairwise
from statistics import median

import pytest

from consumer.base.runtime import monotonic
from consumer.net.network import Response
from consumer.sources.qilbeedb.pacer import BUSY_SECONDS, READS_IN_FLIGHT_MAX, ReadPacer
from tests.engine.support import Traffic, loaded
from tests.simulation.loop import Loop


def reads(round_trip, work, count=200, busy_at=None):
    """When each read was sent and answered, on a simulated clock, with ten always waiting."""
    spans = []

    async def send():
        sent = monotonic()
        await asyncio.sleep(round_trip + work)
        spans.append((sent, monotonic()))
        return Response(503 if len(spans) == busy_at else 200, {}, b"", 0, monotonic(), round_trip + work)

    async def run():
        pacer, one = ReadPacer(lambda: round_trip), asyncio.Lock()

        async def single():
            async with one:
                return await send()

        async def reader():
            for _ in range(count // 10):
                await pacer.send(single, send)

        await asyncio.gather(*(reader() for _ in range(10)))

    with contextlib.closing(Loop()) as loop:
        loop.run_until_complete(run())
    return sorted(spans)


def in_flight(spans, since=0, until=float("inf")):
    starts = [at for at, _ in spans if since < at < until]
    return max(sum(sent <= at < answered for sent, answered in spans) for at in starts)


@pytest.mark.parametrize(
    ("round_trip", "work", "most"),
    [(0.02, 0.002, READS_IN_FLIGHT_MAX), (0.02, 0.011, 2), (0.02, 0.05, 1), (0.002, 0.0001, 1), (0.3, 0.002, 4)],
)
def test_reads_overlap_on_the_network_and_never_on_the_server(round_trip, work, most):
    spans = reads(round_trip, work)
    assert in_flight(spans) == most
    assert min(later - sent for (sent, _), (later, _) in pairwise(spans)) > work


def test_a_busy_answer_brings_one_read_at_a_time_for_a_while():
    spans = reads(0.2, 0.002, busy_at=20)
    busy = spans[19][1]
    assert in_flight(spans, until=busy) == in_flight(spans, since=busy + BUSY_SECONDS) == READS_IN_FLIGHT_MAX
    assert in_flight(spans, busy, busy + BUSY_SECONDS) == 1


@pytest.mark.parametrize("concurrency", [None, 1])
def test_over_a_long_round_trip_only_a_stated_concurrency_keeps_reads_apart(world, concurrency):
    world.stream["read_concurrency"] = concurrency
    loaded(world)
    world.source.write(1200, "creates")
    world.server.latency, traffic = 0.08, Traffic(world)
    world.once()
    assert world.mirror() == world.source.visible()
    usual = median(later.at - read.at for read, later in pairwise(traffic.to("batch")))
    assert (usual < 0.07) == (concurrency is None)


def test_pages_that_are_answered_together_share_a_diagnose(world):
    world.stream["page_size"] = 1
    loaded(world)
    world.source.write(40, "creates")
    world.faults.add("/diagnose", delay=0.05, times=None)
    traffic = Traffic(world)
    world.once()
    assert len(traffic.to("diagnose")) < len(traffic.to("changes")) == 40
    assert world.mirror() == world.source.visible()
