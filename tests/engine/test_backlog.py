"""In a backlog each page has its own diagnose, many share a transaction, and what is held stays bounded."""

import asyncio
import json
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from consumer.base.runtime import Threads
from consumer.engine.stream import Stream
from consumer.model import Change
from consumer.sources.qilbeedb import feed
from consumer.sources.qilbeedb.settle import Page
from tests.engine.support import Gate, Traffic, loaded, until_idle
from tests.engine.test_decisions import cursor
from tests.support import eventually

# It notes the witness that is committed, which tells one transaction from the next.
HANDLER = """
def apply(batch, db):
    [(committed,)] = db.execute("SELECT progress FROM witness_streams").fetchall()
    db.execute("INSERT INTO batches VALUES (?, ?)", [committed, len(batch.changes)])
    if any(record.text == "poison" for record in batch.puts):
        raise ValueError
"""


def with_handler(world):
    loaded(world, 0)
    world.rows("CREATE TABLE batches (committed TEXT, events INTEGER)")
    (world.folder / "noting.py").write_text(HANDLER)
    world.stream["handler"] = "noting:apply"


def batches_by_transaction(world):
    rows = world.rows("SELECT committed FROM batches WHERE events > 0")
    return Counter(json.loads(progress)["witness"] for (progress,) in rows)


@pytest.fixture(autouse=True)
def small_pages(world):
    world.source.activate()
    world.stream["page_size"] = 2


def test_each_page_has_a_diagnose_of_its_own(world):
    loaded(world)
    world.source.write(80, "creates")
    world.faults.add("/diagnose", delay=0.01, times=None)  # so that pages wait for it together
    traffic = Traffic(world)
    world.once()
    assert len(traffic.to("diagnose")) > len(traffic.to("changes")) == 40


@pytest.mark.both
def test_a_transaction_takes_several_batches(world):
    with_handler(world)
    world.source.write(400, "mixed")
    world.once()
    assert max(batches_by_transaction(world).values()) > 1
    assert world.mirror() == world.source.visible()
    assert world.rows("SELECT sum(events) FROM batches") == [(400,)]


def test_a_transaction_takes_no_more_batches_once_it_is_nearly_a_second_old():
    stream = Mock()
    stream.destination.writes.linger.return_value = True  # The next pages are always ready.
    for age_millis, takes_more in ((0, True), (500, True), (950, False), (-1, False)):  # The clock may step back.
        stream.now_millis.return_value = 5000 + age_millis
        assert Stream._linger(stream, 5000, lambda: True) is takes_more


@pytest.mark.both
def test_an_open_transaction_does_not_wait_for_a_page_that_is_late(world):
    loaded(world)
    world.source.write(400, "creates")
    gate = Gate()
    world.faults.add("/changes", skip=70, before=gate)
    world.start()
    eventually(lambda: world.witness()[0] == 5 + 70 * 2)
    gate.open()
    until_idle(world)


def test_a_page_that_fails_does_not_hold_back_those_before_it(world):
    with_handler(world)
    world.source.write(100, "creates")
    world.source.create("poison")
    world.source.write(20, "creates")
    world.once(code=3)
    assert world.witness()[0] == len(world.mirror()) == 100


def test_a_job_stops_lingering_when_another_waits_for_its_thread():
    async def run():
        executor = runtime.executor("writes", 1)
        alone = await executor.submit(partial(executor.linger, lambda: False, 0.01))
        lingering, waiting = executor.submit(partial(executor.linger, lambda: False, 60)), executor.submit(time.time)
        async with asyncio.timeout(20):
            return alone, await lingering, bool(await waiting)

    runtime = Threads()
    assert asyncio.run(run()) == (True, False, True)
    runtime.close()


def with_budget(size):
    return {f"{feed.__name__}.HELD_BYTES_MAX": size}


def test_fetching_stops_at_the_budget(world):
    loaded(world)
    world.source.write(200, "creates")
    gate = Gate()
    world.faults.add("/diagnose", skip=1, before=gate)
    traffic = Traffic(world)
    world.start(constants=with_budget(3 * 2 * feed.EVENT_BYTES))
    gate.until_reached()
    time.sleep(0.2)  # nothing shows that it has stopped, but a worker that had not would be far ahead by now
    assert len(traffic.to("changes")) <= 3
    gate.open()
    until_idle(world)


def test_a_stream_goes_on_a_page_at_a_time_when_others_hold_the_whole_budget(world):
    loaded(world)
    world.source.write(30, "mixed")
    world.once(constants=with_budget(0))
    assert world.mirror() == world.source.visible()


@pytest.mark.parametrize(("remembered", "times_read"), [(1000, 1), (0, 2)])
def test_a_record_is_read_once_unless_too_many_reads_are_remembered(world, remembered, times_read):
    loaded(world)
    record = world.source.create()
    world.source.write(200, "creates")
    world.source.update(record)
    traffic = Traffic(world)
    world.once(constants={f"{feed.__name__}.REMEMBERED_MAX": remembered})
    assert traffic.ids_read().count(record) == times_read
    assert world.mirror() == world.source.visible()


@pytest.mark.parametrize(("position", "unread"), [(20, []), (21, ["r"])])
def test_a_read_answers_only_for_the_events_that_were_diagnosed_before_it(position, unread):
    stage = feed.Reads(Mock(), SimpleNamespace(tip=cursor(20)), Mock(), Mock())
    first, later = (Page(events={"r": (at, Change("e", "updated", "r", at, 0))}) for at in (5, position))
    stage.add(first)
    stage.add(later)
    assert (first.unread, later.unread) == (["r"], unread)


def test_reads_are_filled_across_pages(world):
    loaded(world)
    world.source.write(120, "creates")
    world.faults.add("/batch", delay=0.05, times=None)
    traffic = Traffic(world)
    world.once()
    assert len(traffic.to("batch")) < len(traffic.to("changes")) / 2


def test_a_read_that_fails_drops_the_pages_before_it_too(world):
    """The failure may be the only sign of a restore that followed their reads."""
    loaded(world)
    world.source.write(40, "creates")
    diagnosing, reading = Gate(), Gate()
    world.faults.add("/diagnose", skip=1, before=diagnosing)
    world.faults.add("/batch", skip=1, before=reading, status=502)
    world.faults.add("/identity", skip=1, status=502, times=None)
    world.start()
    diagnosing.until_reached()
    reading.open()
    world.until_state("retrying")
    diagnosing.open()
    assert len(world.mirror()) == 5


@pytest.mark.both
def test_a_deleted_record_that_returns_halts_the_stream_though_the_positions_agree(world):
    loaded(world)
    without = world.qilbee.backup()
    record = world.source.create()
    alive = world.qilbee.backup()
    world.source.delete(record)
    world.once()
    world.restore(without)
    world.run("reconcile", "cache", "--apply", "--evidence", "the first restore")
    world.restore(alive, keep_checkpoints=True)
    said = world.once(code=3).logs("halted")[0]["message"]
    assert f"Record {record} was deleted" in said and record not in world.mirror()
    assert world.state() == ("halted", "history_incompatible")
    world.run("resume", "cache", code=3)
