"""Where the mirror could quietly converge after a hidden restore, it halts: something was lost that it had shown."""

import pytest

from tests.engine.support import Gate, Traffic, following, loaded, until_idle, until_polled
from tests.support import eventually


@pytest.mark.parametrize("lost", ["update", "rewrite", "delete"])
def test_a_second_read_that_goes_back_halts_until_reconciled(world, lost):
    record, *_ = loaded(world)
    world.source.update(record, "kept")
    backup = world.qilbee.backup()

    def lose():
        world.source.delete(record) if lost == "delete" else world.source.update(record, "lost")

    def restore():
        world.qilbee.restore(backup)
        if lost == "rewrite":
            world.source.update(record, "the same revision, with another body")

    world.faults.add("/batch", before=lose, after=restore)
    assert "went back" in world.once(code=3).logs("halted")[0]["message"]
    assert world.state() == ("halted", "history_incompatible")
    world.run("resume", "cache", code=3)


def test_a_second_read_that_shows_something_new_needs_a_second_read_of_its_own(world):
    record, *_ = loaded(world)
    world.source.review(record, "rejected")  # its null is unsettled
    backup = world.qilbee.backup()
    traffic = Traffic(world)
    world.faults.add(
        "/batch",
        skip=1,
        before=lambda: world.source.update(record, "lost"),
        after=lambda: world.qilbee.restore(backup),
    )
    world.once()
    assert world.mirror() == world.source.visible()
    assert traffic.ids_read().count(record) > 2


def test_a_restore_hidden_between_two_pages_of_a_load_halts(world):
    world.source.write(100, "creates")
    backup = world.qilbee.backup()
    world.source.write(5, "creates")
    world.faults.add("/query", skip=1, before=lambda: world.qilbee.restore(backup))
    world.once(code=3)
    assert world.state() == ("halted", "history_incompatible")
    assert not world.mirror()


def test_two_reads_of_one_record_are_never_in_flight_together(world):
    record, *_ = loaded(world)
    world.stream["read_concurrency"] = 2
    following(world)
    gate, reads = Gate(), world.qilbee.count("/batch")
    world.faults.add("/batch", before=gate)
    world.source.update(record, "first")
    gate.until_reached()
    until_polled(world)
    pages = world.qilbee.count("/changes")
    with world.qilbee.lock:
        world.source.update(record, "second")
        world.source.write(99, "creates")  # enough to fill a read, which would then go at once
    eventually(lambda: world.qilbee.count("/changes") > pages)
    until_polled(world)  # It polls again only once it has fetched every page.
    assert world.qilbee.count("/batch") == reads + 1
    gate.open()
    until_idle(world)


def test_a_second_read_waits_until_the_mirror_reaches_the_horizon_of_the_first(world):
    record, *_ = loaded(world)
    world.stream["page_size"] = 2
    world.source.update(record, "first")
    world.source.write(40, "creates")
    world.source.update(record, "last")
    gate, traffic = Gate(), Traffic(world)
    world.faults.add("/changes", skip=5, before=gate)
    world.start()
    gate.until_reached()
    eventually(lambda: "last" in world.mirror()[record])
    fetched = traffic.to("changes")[-1].answer["page"]["next_cursor"]["sequence"]
    eventually(lambda: world.witness()[0] == fetched)  # A second read that did not wait would be due by now.
    gate.open()
    until_idle(world)
    last_page = traffic.to("changes")[-1]
    assert sum(record in read.request["record_ids"] for read in traffic.to("batch") if read.at < last_page.at) == 1
