"""Commands over many streams."""

import contextlib
import json
import re
import shlex

import pytest

from tests.effects.support import COPYING, Hook, copied, use_handler
from tests.groups.support import discover, grouped, loaded, member, names, until_mirrored

ALL = "support.*"


def streams(world, *arguments, code=0):
    return {it["stream"]: it for it in world.run(*arguments, "--json", code=code).json()["streams"]}


def next_command(done, lines):
    """Checks the shape of a command's text, and returns the one command that it suggests."""
    table, total = done.out.split("\n\n")
    assert len(table.splitlines()) == 1 + lines and len(total.splitlines()) <= 2
    [command] = re.findall(r"`consumer ([^`]+)`", done.out + done.err)
    return [word.replace("REF", "INC-1") for word in shlex.split(command)]


def lose_writes(world, sources):
    backup = world.qilbee.backup()
    for source in sources:
        source.write(2, "creates", words=5)
    world.once()
    world.restore(backup)
    world.once(code=3)


@pytest.mark.both
def test_each_command_of_a_repair_names_the_next(world):
    sources = loaded(world)
    lose_writes(world, [sources[member(0)], sources[member(1)]])
    plan = next_command(world.run("diagnose", ALL, code=3), 3)
    assert shlex.split(re.findall("`consumer ([^`]+)`", world.run("status", ALL, code=3).out)[0]) == plan
    assert next_command(world.run("verify", ALL, code=3), 3) == plan
    for command in ("resume", "put-back"):  # the third stream's row would be all zero
        assert next_command(done := world.run(command, ALL, code=3), 2) == plan
        assert member(2) not in done.out and "Not listed: 1 " in done.out
    applying = next_command(world.run(*plan), 2)
    putting_back = next_command(world.run(*applying), 2)
    assert sources[member(2)].recoveries(member(2)) == []
    assert next_command(world.run("history", ALL), 2) == putting_back
    found = streams(world, "history", ALL, "--export", "lost.jsonl")
    assert [it["exported"] for it in found.values()] == [2, 2, 0]
    rows = map(json.loads, (world.folder / "lost.jsonl").read_text().splitlines())
    assert [it["scope"] for it in rows] == [sources[member(number)].scope for number in (0, 0, 1, 1)]
    assert "4 creates" in world.run(*next_command(world.run(*putting_back), 2)).out
    world.once()
    assert [it["compared"] for it in streams(world, "verify", ALL).values()] == [5, 5, 3]
    assert [it["pruned"] for it in streams(world, "history", ALL, "--prune", "--yes").values()] == [2, 2, 0]


def test_commands_pass_over_a_member_that_nobody_has_written_to(world):
    world.config["sinks"] = {"file": {"sink": "tests.sinks.support:FileSink"}}
    [source] = loaded(world, 1).values()
    lose_writes(world, [source])
    world.run("reconcile", ALL, "--all-halted", "--allow-revived", "--apply", "--evidence", "INC-1")
    world.use_key(world.qilbee.issue_key(grants=[source.scope, source.scope | {"agent_id": "clerk-new"}]))
    assert world.once(code=1).logs("waiting")
    done = streams(world, "put-back", ALL, "--apply", "--key-file", "writer.key")
    assert {name: it["creates"] for name, it in done.items()} == {member(0): 2}
    of_sink = ["backfill", ALL, "--to", "file"], ["verify", ALL, "--sink", "file"]
    for command in (*of_sink, ["put-back", ALL], ["audit", ALL]):
        assert f"Passed over 1 that never loaded: {member('new')}." in world.run(*command).out
    assert world.run("put-back", ALL, "--json").json()["never_loaded"] == [member("new")]


def test_drift_in_one_stream_fails_a_glob_and_a_failure_leaves_the_rest_done(world):
    sources = loaded(world)
    with sources[member(1)].unjournaled():
        sources[member(1)].create()
    assert next_command(world.run("verify", ALL, code=1), 3)[:2] == ["reconcile", member(1)]
    world.use_key(world.qilbee.issue_key(grants=[sources[member(0)].scope]))
    found = streams(world, "audit", "support.shop.clerk-[01]", code=4)
    assert found[member(0)]["intact"] and "unauthorized" in found[member(1)]["error"] and len(found) == 2


@pytest.mark.both
def test_effects_are_refilled_retired_and_emptied_beside_a_worker(world):
    use_handler(world, COPYING)
    sources = grouped(world, 3)
    discover(world)
    with contextlib.closing(Hook(world, streams=["*-[01]"])) as hook, contextlib.closing(Hook(world, "old")):
        world.once()
        sent = len(hook.puts())
        assert list(streams(world, "backfill", ALL, "--to", "indexer")) == [member(0), member(1)]
        assert len(hook.puts()) == 2 * sent == 12
        del world.config["webhooks"]["old"]
        assert list(streams(world, "detach", ALL, "old")) == list(sources)
        assert "called 'old'" in world.run("detach", ALL, "old", code=2).err
        world.start()
        world.until_state("following", stream=member(2))
        assert "Sent 9 records of 3 streams" in world.run("backfill", ALL, "--to", "handler").out
        assert "2 streams" in world.run("drop", "*-[01]", code=2).err
        until_mirrored(world, sources)
        assert "Dropped 2 streams: 6 records" in world.run("drop", "*-[01]", "--everywhere", "--yes").out
        assert hook.cache.db.execute("SELECT count(*) FROM cache").fetchall() == [(0,)]
    assert copied(world) == sources[member(2)].visible()
    assert names(world, ALL) == names(world, member(2)) == [member(2)]


def test_a_drop_that_lacks_a_handler_names_the_stream_and_not_the_glob(world):
    """With the glob, the suggested command would also retire the handlers that the config still has."""
    use_handler(world, COPYING)
    loaded(world, 2)
    del world.config["groups"]["support"]["handler"]
    refusal = world.run("drop", ALL, "--everywhere", "--yes", code=4).err
    assert f"`consumer detach {member(0)} handler" in refusal


def test_a_glob_that_matches_nothing_is_refused(world):
    loaded(world, 1)
    plain = ("status", "diagnose", "reconcile", "resume", "verify", "audit", "history", "put-back")
    for name, *more in (*zip(plain), ["backfill", "--to=x"], ["detach", "x"], ["drop", "--yes"]):
        assert "No stream matches 'sales.*'" in world.run(name, "sales.*", *more, code=2).err
    world.config["webhooks"] = {"x": {"url": "http://127.0.0.1:1", "secret_file": "x", "streams": ["sales.*"]}}
    assert "'sales.*', which is no stream" in world.run("status", code=2).err
