"""A group's set-up that is wrong in a way that is easy to miss."""

import pytest

from tests.groups.support import DISCOVER, agent, discover, grouped, loaded, member, names
from tests.sinks.support import filed

ONLY_CLERK_0 = {"project_id": "shop", "mission_id": None, "agent_id": "clerk-0", "visibility": "shared"}


@pytest.mark.parametrize(
    "access",
    [
        {"policy": {"missions": {"mode": "only", "ids": []}}},
        {"policy": {"agents": {"mode": "only", "ids": ["clerk-0"]}}},
        {"grants": [ONLY_CLERK_0]},
    ],
)
def test_discover_adds_no_scope_that_the_groups_key_may_not_read(world, access):
    grouped(world, 1)
    agent(world, "clerk-1", mission_id="m1")
    world.use_key(world.qilbee.issue_key(**access))
    found = discover(world)
    assert [it["stream"] for it in found["added"]] == [member(0)] and not found["unfollowed"]
    assert [it["scope"]["mission_id"] for it in found["unreadable"]] == ["m1"]
    world.once()
    assert names(world) == [member(0)] and "may not read" in world.run(*DISCOVER).out


def test_discover_warns_if_it_cannot_read_the_groups_key(world):
    grouped(world, 1)
    (world.folder / "api.key").unlink()
    done = world.run(*DISCOVER)
    assert "could not be checked" in done.err and member(0) in done.out


@pytest.mark.parametrize("idle", [["support.clerk-*"], ["support.shop.clerk-9"], ["support.*.private*"], []])
def test_run_and_doctor_report_a_pattern_that_selects_nothing(world, idle):
    grouped(world, 1, scopes={"project_id": "shop", "agent_id": "*", "visibility": "*"})
    agent(world, "clerk-1", visibility="private")
    discover(world)
    sink = {"sink": "tests.sinks.support:FileSink", "streams": idle and [*idle, member(0)]}
    world.config["sinks"] = {"file": sink}
    [warning] = world.once().logs("selects_nothing")
    said = f"sinks.file.streams has {idle[0] if idle else []!r}, which selects no stream"
    assert said in warning["message"] and said in " ".join(world.run("doctor").out.split())
    sink["streams"] = ["support.shop.clerk-*"]
    assert not world.once().logs("selects_nothing") and len(filed(world)) == 3


def test_globs_pass_over_a_member_with_no_journal_until_it_is_activated(world):
    loaded(world, 1)
    world.use_key(world.qilbee.issue_key(grants=[ONLY_CLERK_0, ONLY_CLERK_0 | {"agent_id": "clerk-1"}]))
    world.once(code=1)
    assert world.run("verify", "*", "--json").json()["never_loaded"] == [member(1)]
    for command in ("resume", "reconcile", "put-back", "history"):
        world.run(command, "*")
    done = world.run("activate", "support.*", "--key-file", "writer.key", "--json").json()["streams"]
    assert [(it["stream"], it["already_active"]) for it in done] == [(member(0), True), (member(1), False)]
    world.once()
    assert "Verified 2 streams" in world.run("verify", "*").out


@pytest.mark.parametrize("value", [True, 3, "url", ["url"]])
def test_defaults_that_are_no_table_are_explained(world, value):
    grouped(world)
    world.config["defaults"] = {"qilbeedb": value}
    assert "defaults.qilbeedb must be a table" in world.once(code=2).err
