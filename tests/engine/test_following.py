"""The mirror converges on what the server's query returns."""

import pytest

from tests.engine.support import DAY, in_millis, shift_clocks, stored_ids

pytestmark = pytest.mark.both


def test_a_load_then_every_kind_of_change(world):
    world.source.write(1500)
    world.once()
    world.until_in_step()
    world.source.write(3000)
    world.once()
    world.until_in_step()
    assert world.rows("SELECT count(*) FROM witness_notes WHERE due IS NOT NULL") == [(0,)]


def test_the_daemon_follows_several_streams_and_stops_cleanly(world):
    other = world.qilbee.partition(agent_id="porter")
    world.add_stream("other", "porter")
    for source in (world.source, other):
        source.write(50, "mixed")
    daemon = world.start()
    for _ in range(3):
        world.until_in_step()
        world.until_in_step("other", other)
        world.source.write(300, "mixed")
        other.write(5, "mixed")
    assert daemon.stop().code == 0
    assert world.state() == world.state("other") == ("stopped", None)


def test_records_older_than_the_journal_are_loaded(world):
    with world.source.unjournaled():
        old = world.source.create("before the journal")
    world.source.activate(baseline=7)
    world.once()
    assert list(world.mirror()) == [old]


def test_sequences_past_63_bits_are_exact(world):
    world.source.activate(baseline=2**63 - 3)
    world.once()
    record = world.source.create("first")
    for number in range(300):
        world.source.update(record, f"revision {number}")
    world.once()
    assert world.checkpoint() == world.source.tip == 2**63 + 298
    assert world.mirror() == world.source.visible()


def test_an_expired_record_leaves_the_view_at_once_and_the_table_after_a_read(world):
    world.source.activate()
    world.once()
    yesterday, until = shift_clocks(world, -DAY), in_millis(-3600)
    brief = world.source.create("brief", valid_until_millis=until)
    child = world.source.derive([brief], "child")
    grandchild = world.source.derive([child], "grandchild")
    world.once(before=yesterday)
    assert world.rows("SELECT expires_at_millis FROM witness_records") == [(until,)] * 3
    assert (world.mirror(), stored_ids(world)) == ({}, {brief, child, grandchild})
    world.once(before=shift_clocks(world, 0))
    assert stored_ids(world) == set()


def test_a_worker_that_has_read_no_record_yet_expires_many_in_few_steps(world):
    world.source.activate()
    world.once()
    yesterday = shift_clocks(world, -DAY)
    world.source.write(4000, "creates", valid_until_millis=in_millis(-3600))
    world.once(before=yesterday)
    assert len(stored_ids(world)) == 4000
    done = world.run("run", "--once", "--log-level", "debug", before=shift_clocks(world, 0))
    assert stored_ids(world) == set() and 0 < len(done.logs("page")) < 20


@pytest.mark.parametrize("move", ["update", "delete", "approve"])
def test_derived_records_go_when_an_ancestor_moves(world, move):
    root, bystander = world.source.create("root"), world.source.create("bystander")
    kept = world.source.derive([bystander], "kept")
    world.source.derive([world.source.derive([root, bystander], "child")], "grandchild")
    world.once()
    assert len(world.mirror()) == 5
    if move == "approve":
        world.source.review(root, "approved")
    else:
        getattr(world.source, move)(root)
    world.once()
    assert stored_ids(world) - {root} == {bystander, kept}
    assert world.mirror() == world.source.visible()


def test_a_source_with_more_dependents_than_one_chunk(world):
    root = world.source.write(1300, "derived")[0]
    world.once()
    world.source.delete(root)
    world.once()
    assert stored_ids(world) == set()


def test_a_rejected_record_returns_when_approved(world):
    record = world.source.create("disputed")
    for disposition, shown in (("rejected", False), ("approved", True), ("rejected", False), ("unreviewed", True)):
        world.source.review(record, disposition)
        world.once()
        assert (record in world.mirror()) == shown


def test_nul_is_kept_in_the_record_and_cleaned_from_its_columns(world):
    world.source.create("a\0b", tags=["x\0y"], episode_type={"Custom": "k\0"})
    world.once()
    assert world.mirror() == world.source.visible()
    assert world.rows("SELECT content, tags, episode_type FROM memories") == [("a\ufffdb", '["x\ufffdy"]', "k\ufffd")]
