"""An incident stays open until its rows are put back or pruned, and `history` reports on it."""

import json

import pytest

from consumer.text import timestamp
from tests.losses.support import kept, lost, put_back, reconcile, recover
from tests.support.world import STREAM


def report(world, evidence="INC-1"):
    return world.run("history", "*", "--evidence", evidence, "--json").json()


@pytest.mark.both
def test_the_report_follows_an_incident_from_its_halt_until_it_is_closed(world):
    source, start = world.source, world.qilbee.now_millis() + 3_600_000
    deleted, disputed, erased = source.create(), source.create(), source.create()
    with lost(world):
        world.qilbee.clock = lambda: start / 1000 + 1
        source.delete(deleted)
        source.update(disputed)
        source.update(erased)
        world.qilbee.clock = lambda: start / 1000 + 2
        created = source.create()
    source.update(disputed, "since the restore")
    world.once(code=3)
    verified_at = world.status()["verified_at"]
    reconcile(world)
    halt, *_ = world.run("history", STREAM, "--json").json()["events"]
    found = report(world)
    assert (found["kept"], found["halted_at"], found["verified_at"]) == (4, halt["at"], verified_at)
    assert (found["first_lost_write_at"], found["last_lost_write_at"]) == (
        timestamp(start + 1000),
        timestamp(start + 2000),
    )
    plan = world.run("put-back", STREAM).out
    assert f"missed writes made after {verified_at}" in plan and "vectors stale" in plan
    source.delete(erased)
    put_back(world)
    world.once()
    assert (report(world)["kept"], world.status()["kept"]) == (1, {"conflict": 1})
    rows = {key: (row["evidence"], row["outcome"], bool(row["record"])) for key, row in kept(world).items()}
    back = ("INC-1", "put_back", False)
    assert rows == {deleted: back, created: back, disputed: ("INC-1", "kept", True)}
    world.run("history", STREAM, "--export", "lost.jsonl", "--prune")
    [stream] = report(world)["streams"]
    assert stream["counts"] == {
        "conflict": {"pruned": 1},
        "lost_create": {"put_back": 1},
        "lost_delete": {"put_back": 1},
        "lost_update": {"deleted": 1},
    }
    assert [it["subject"] for it in stream["put_backs"]] == ["search-service"]
    said = world.run("history", STREAM, "--evidence", "INC-1").out
    assert "is closed" in said and "lost_delete" in said and verified_at in said
    assert "They cite: 'INC-1'" in world.run("history", STREAM, "--evidence", "INC-9", code=2).err


def test_the_evidence_picks_one_incidents_rows_to_export_and_prune(world):
    ids = []
    for evidence in ("INC-1", "INC-2"):
        with lost(world):
            ids.append(world.source.create())
        reconcile(world, evidence)
    done = world.run("history", STREAM, "--evidence", "INC-2", "--export", "two.jsonl", "--prune", "--json").json()
    assert (done["exported"], done["pruned"], list(kept(world))) == (1, 1, ids[:1])
    assert json.loads((world.folder / "two.jsonl").read_text())["record_id"] == ids[1]


def test_a_put_back_is_in_the_report_of_each_incident_whose_rows_it_wrote_and_no_other(world):
    for evidence in ("INC-1", "INC-2", "INC-3"):
        with lost(world):
            world.source.create()
        reconcile(world, evidence)
    world.run("history", STREAM, "--evidence", "INC-3", "--prune", "--yes")
    assert put_back(world)["creates"] == 2
    assert [len(report(world, it)["streams"][0]["put_backs"]) for it in ("INC-1", "INC-2", "INC-3")] == [1, 1, 0]


def test_a_bare_prune_needs_yes_away_from_a_terminal_and_says_where_text_lives_on(world):
    with lost(world):
        original = world.source.create("jane roe")
    recover(world)
    world.once()
    [copy] = world.mirror()
    assert "--yes" in world.run("history", STREAM, "--prune", code=2).err
    assert list(kept(world)) == [original]
    mirror = world.destination.backup()
    assert f"in the mirror, as {copy}. To erase" in world.run("history", STREAM, "--prune", "--record", original).out
    world.destination.restore(mirror)
    closing = world.run("history", STREAM, "--export", "lost.jsonl", "--prune").out
    assert closing.endswith(f"lives on at the source and in the mirror, as {copy}.\n")


def test_a_glob_export_leaves_out_private_streams_and_prunes_only_what_it_exported(world):
    world.add_stream("diary", "clerk")["scope"]["visibility"] = "private"
    diary = world.qilbee.partition(visibility="private")
    diary.activate()
    with lost(world):
        world.source.create("shared")
        diary.create("secret")
    world.run("reconcile", "*", "--apply", "--evidence", "INC-1")
    done = world.run("history", "*", "--export", "lost.jsonl", "--prune")
    assert "leaves out private streams: diary" in done.err
    assert "secret" not in (world.folder / "lost.jsonl").read_text()
    assert (world.status()["kept"], world.status("diary")["kept"]) == ({}, {"lost_create": 1})
    assert "Add --private" in world.run("history", "d*", "--export", "diary.jsonl", code=2).err
    assert not (world.folder / "diary.jsonl").exists()
    assert "secret" in world.run("history", "*", "--export", "-", "--private").out
