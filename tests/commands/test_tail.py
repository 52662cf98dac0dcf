"""Seeing what the worker does: `tail`, the reader's `changes`, the position in `status`, and the debug log."""

import json

import msgspec
import pytest

from consumer import Mirror, Stale
from tests.commands.support import halted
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
    assert {"452", str(status.position)} <= set(world.run("status").out.split())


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
    assert "ends before" in world.run("tail", STREAM, "--from", 2**70, "--once").err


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
