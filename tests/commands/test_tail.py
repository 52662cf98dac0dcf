"""Seeing what the worker does: `tail`, the reader's `changes`, the position in `status`, and the debug log."""

import json

import msgspec
import pytest

from consumer import Mirror, Stale
from tests.commands.support import halted
from tests.groups import support as groups
from tests.support import eventually
from tests.support.world import STREAM


def lines(process):
    return [json.loads(line) for line in process.out.splitlines(keepends=True) if line.endswith("\n")]


@pytest.mark.both
def test_tail_the_reader_the_view_and_status_tell_one_story(world):
    ids = world.source.write(450, "creates")
    world.once()
    loaded = world.status()["position"]
    world.source.delete(ids[0])
    world.source.update(ids[1])
    world.once()
    asked = world.qilbee.count()
    everything = lines(world.run("tail", STREAM, "--from", 0, "--once", "--json"))
    later = lines(world.run("tail", STREAM, "--from", loaded, "--once", "--json"))
    assert len(everything) == 450 and later == everything[-2:] and world.qilbee.count() == asked
    assert {(it["record_id"], it["action"], it["reason"]) for it in later} == {
        (ids[0], "removal", "deleted"),
        (ids[1], "put", None),
    }
    viewed = world.rows("SELECT stream, position, record_id, action FROM changes ORDER BY position")
    assert viewed == [tuple(it.values())[:4] for it in everything]
    with Mirror(world.destination.url, schema=world.destination.settings.get("schema")) as mirror:
        assert msgspec.to_builtins(list(mirror.changes(STREAM))) == everything
        assert msgspec.to_builtins(list(mirror.changes(STREAM, after=loaded))) == later
        status = mirror.status(STREAM)
    assert (status.position, status.source_position) == (later[-1]["position"], 452)
    assert {"452", str(status.position)} & set(world.run("status").out.split()) == {"452"}


def test_tail_follows_from_now_until_it_is_stopped(world):
    world.source.write(5, "creates")
    world.once()
    tail = world.start("tail", STREAM)
    eventually(lambda: "is stopped" in tail.err)
    world.start()
    new = world.source.create("a private text")
    eventually(lambda: new in tail.out)
    assert tail.stop().code == 0
    [line] = tail.out.splitlines()
    assert line.split()[1:] == [STREAM, str(world.status()["position"]), "put", new]


def test_a_halt_is_not_mistaken_for_silence(world):
    halted(world)
    assert "is halted" in world.run("tail", STREAM, "--once", code=3).err
    with Mirror(world.destination.url) as mirror, pytest.raises(Stale):
        next(mirror.changes(STREAM))


def test_bad_input_to_tail(world):
    assert "no mirror" in world.run("tail", STREAM, code=1).err
    world.source.write(1)
    world.once()
    assert "no stream 'other'" in world.run("tail", "other", code=2).err
    assert "--from" in world.run("tail", STREAM, "--from", -1, code=2).err
    world.start()
    world.until_state("following")
    assert "follows in full" in world.run("tail", STREAM, "--from", 2**70, "--once").err
    assert "can only be 0" in world.run("tail", "*", "--from", 5, code=2).err
    assert "No stream matches" in world.run("tail", "other-*", code=2).err


def test_tail_takes_a_glob_with_its_new_members_and_without_its_private_streams(world):
    groups.grouped(world, 2)
    private = {"project_id": "shop", "agent_id": "clerk-0", "visibility": "private"}
    world.add_stream("support-diary", "", scope=private), groups.agent(world, "clerk-0", visibility="private")
    groups.discover(world), world.once()
    shown = [lines(world.run("tail", "support*", "--from", 0, "--once", "--json", *it)) for it in ([], ["--private"])]
    assert [len(it) for it in shown] == [6, 9]
    tail = world.start("tail", "support.*", "--json")
    eventually(lambda: "is stopped" in tail.err)
    source = groups.agent(world, "clerk-2")
    groups.discover(world), world.once()
    eventually(lambda: len(lines(tail)) == 3)
    assert {it["record_id"] for it in lines(tail)} == source.visible().keys()


def test_the_debug_log_has_each_request_and_page_and_no_text_or_key(world):
    world.source.create("a private text")
    assert not world.once().logs("request")
    world.source.create("a private text")
    asked = world.qilbee.count()
    done = world.run("run", "--once", "--log-level", "debug")
    assert 0 <= world.qilbee.count() - asked - len(done.logs("request")) <= 2, "the last may be cut off"
    assert sum(line["puts"] for line in done.logs("page")) == 1
    verify = world.run("--log-level", "debug", "verify", STREAM)
    assert verify.logs("page") and verify.logs("request")
    assert all(secret not in done.err + verify.err for secret in ("private", world.qilbee.key))
    assert not world.run("run", "--once", "--log-level", "error").logs()
