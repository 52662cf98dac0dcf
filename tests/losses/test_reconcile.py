"""A reconcile tells a loss from a delete."""

import pytest

from consumer.text import timestamp
from tests.commands.support import APPLY, steamcall_stream
from tests.losses.support import causes, kept, lost, put_back, reconcile, stored_text
from tests.support.world import STREAM


@pytest.mark.both
def test_each_kept_row_has_its_cause_and_a_mere_change_is_not_kept(world):
    source = world.source
    names = "updated reviewed rejected deleted hidden conflict changed erased lost_and_erased".split()  # noqa: SIM905
    ids = {name: source.create(name) for name in names}
    source.review(ids["hidden"], "rejected")
    with lost(world):
        source.update(created := source.create(), "created, then updated")
        source.delete(source.create("created, then deleted"))
        source.review(ids["reviewed"], "approved")
        source.review(ids["rejected"], "rejected")
        for name in ("updated", "conflict", "lost_and_erased"):
            source.update(ids[name], f"{name} by us")
        source.delete(ids["deleted"])
        source.delete(ids["hidden"])
    for name in ("conflict", "conflict", "changed"):
        source.update(ids[name], "since the restore")
    source.delete(ids["erased"])
    source.delete(ids["lost_and_erased"])
    source.create("new since the restore")
    expected = {"lost_create": 1, "lost_update": 1, "lost_review": 2, "lost_delete": 2, "conflict": 1, "unknown": 0}
    assert world.run("reconcile", STREAM, "--json").json()["causes"] == expected
    said = world.run(*APPLY).out
    assert "revived 2 records" in said
    assert f"consumer put-back {STREAM}" in said
    history = world.run("history", STREAM, "--json").json()
    assert history["causes"] == history["events"][-1]["causes"] == expected
    assert causes(world) == {
        created: "lost_create",
        ids["updated"]: "lost_update",
        ids["reviewed"]: "lost_review",
        ids["rejected"]: "lost_review",
        ids["deleted"]: "lost_delete",
        ids["hidden"]: "lost_delete",
        ids["conflict"]: "conflict",
    }
    assert "erased" not in stored_text(world)
    assert world.mirror() == source.visible()


def test_the_feed_is_read_only_from_the_fork(world):
    world.source.write(2000, "creates", words=2)
    with lost(world):
        world.source.create()
    world.qilbee.counts.clear()
    world.source.create()
    assert reconcile(world)["causes"]["lost_create"] == 1
    assert world.qilbee.count("/changes") == 1


def test_a_restore_to_before_the_first_load(world):
    source = world.source
    updated, changed = source.create(), source.create()
    backup = world.qilbee.backup()
    source.update(updated)
    source.update(created := source.create())
    world.once()
    world.restore(backup)
    source.update(changed)
    reconcile(world)
    assert causes(world) == {updated: "lost_update", created: "lost_create"}


def test_a_second_restore_to_before_a_record_that_only_a_reconcile_saw(world):
    world.source.create()
    with lost(world):
        first = world.source.create()
    backup = world.qilbee.backup()
    world.source.update(second := world.source.create())
    reconcile(world)
    world.restore(backup)
    reconcile(world, "INC-2")
    assert causes(world) == {first: "lost_create", second: "lost_create"}


@pytest.mark.both
def test_a_mirror_that_went_back_has_lost_nothing(world):
    ids = world.source.write(3, "creates")
    world.once()
    backup = world.destination.backup()
    world.source.delete(ids[0])
    world.source.update(ids[1])
    world.source.create()
    world.once()
    world.destination.restore(backup)
    done = reconcile(world)
    assert (done["added"], done["changed"], done["removed"], kept(world)) == (1, 1, 1, {})


def test_a_delete_while_halted_erases_what_an_earlier_reconcile_kept(world):
    record_id = world.source.create()
    with lost(world):
        world.source.update(record_id, "jane roe")
    reconcile(world)
    assert "jane roe" in stored_text(world)
    with lost(world):
        world.source.create()
    world.source.delete(record_id)
    reconcile(world, "INC-2")
    assert "jane roe" not in stored_text(world)


@pytest.mark.both
@pytest.mark.parametrize("halted", [True, False])
def test_a_delete_erases_the_kept_rows_that_derive_from_it(world, halted):
    source = world.source
    erased, other = source.create(), source.create()
    surviving = [source.derive([erased]) for _ in range(8)]
    source.derive([source.create()])
    with lost(world):
        for key in (erased, *surviving):
            source.derive([source.derive([key, other], "jane roe")], "jane roe")
        stays = source.derive([other])
    source.update(erased)  # so the mirror loses the rows that link the generations
    if not halted:
        reconcile(world)
        assert len(kept(world)) == 19
    source.delete(erased)
    reconcile(world) if halted else world.once()
    assert list(kept(world)) == [stays] and "jane roe" not in stored_text(world)
    assert world.rows("SELECT record_id, source_id FROM witness_lineage") == [(stays, other)]


@pytest.mark.both
def test_deleting_a_copy_erases_the_kept_rows_that_derive_from_its_original(world):
    source = world.source
    with lost(world):
        original = source.create()
        later = world.qilbee.now_millis() + 1000
        world.qilbee.clock = lambda: later / 1000
        source.derive([original], "jane roe")
    reconcile(world)
    put_back(world, "--before", timestamp(later))
    world.once()
    assert "jane roe" in stored_text(world)
    source.delete(copy := kept(world)[original]["new_record_id"])
    world.once()
    assert {key: row["new_record_id"] for key, row in kept(world).items()} == {original: copy}


@pytest.mark.both
def test_a_delete_erases_a_derived_row_that_a_restore_took_during_the_reconcile(world):
    source = world.source
    erased = source.create()
    with lost(world):
        source.create()
    backup, derived = world.qilbee.backup(), source.derive([erased], "jane roe")
    world.faults.add("/recover", before=lambda: world.qilbee.restore(backup))
    reconcile(world)
    assert derived in kept(world)
    source.delete(erased)
    world.once()
    assert "jane roe" not in stored_text(world)


def test_a_source_with_no_evidence_keeps_every_row_as_unknown(world):
    with steamcall_stream(world) as steamcall:
        world.once()
        steamcall.write(10)
        assert reconcile(world)["causes"]["unknown"] == len(kept(world)) > 0
        assert "Nothing can be written back" in world.run("put-back", STREAM, code=2).err


@pytest.mark.both
def test_one_kept_row_can_be_erased(world):
    with lost(world):
        first, second = world.source.create("jane roe"), world.source.create()
    reconcile(world)
    assert "--prune" in world.run("history", STREAM, "--record", first, code=2).err
    assert world.run("history", STREAM, "--prune", "--record", first, "--json").json()["pruned"] == 1
    assert list(kept(world)) == [second]
    assert "no kept row" in world.run("history", STREAM, "--prune", "--record", first).out
