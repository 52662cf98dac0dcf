"""Groups: how members are found, named, kept and dropped."""

import contextlib
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from consumer.app import discovery, load
from consumer.config import values
from consumer.config.settings import name_for
from consumer.reader import Mirror
from tests.effects.support import COPYING, Hook, copied, use_handler
from tests.fleet.support import reload, replica, states, until_shown
from tests.groups.support import DISCOVER, agent, discover, grouped, loaded, member, names
from tests.support import eventually

IDS = st.text("a.-_ é/中", min_size=1, max_size=4) | st.sampled_from(["private", "x" * 256, "x" * 255 + "y"])


@given(st.sets(st.tuples(st.lists(IDS, min_size=2, max_size=3).map(tuple), st.booleans()), min_size=20))
def test_each_scope_gets_a_valid_name_of_its_own(scopes):
    found = {name_for("g" * 48, {"ids": ids, "private": private}, ids, private=private) for ids, private in scopes}
    assert len(found) == len(scopes)
    for name in found:
        assert TypeAdapter(values.Name).validate_python(name).startswith("g" * 48 + ".")


@pytest.mark.both
def test_a_worker_with_no_member_is_ready_and_its_standby_too_gets_each_that_is_discovered(world):
    grouped(world)
    with contextlib.closing(Hook(world, streams=["support.*"], start="now")) as hook:
        workers = [replica(world), replica(world)]
        for worker in workers:
            eventually(lambda worker=worker: world.get("/readyz", worker.port) == (200, "ok\n"))
        source = agent(world, "clerk-0")
        assert [it["stream"] for it in discover(world)["added"]] == [member(0)]
        eventually(lambda: {states(world, it).get(member(0)) for it in workers} == {"following", "standby"})
        eventually(lambda: hook.equals(source, member(0)))
    assert discover(world)["added"] == []
    with Mirror(world.destination.url, schema=world.destination.settings.get("schema")) as mirror:
        assert {it.record_id for it in mirror.records(member(0))} == set(source.visible())


def test_discover_accounts_for_every_scope_before_the_first_run(world):
    sources = grouped(world, 102, scopes={"agent_id": "clerk-*", "visibility": "*"})  # more than a page
    world.add_stream("own", "clerk-0")
    odd = agent(world, "clerk-é/\u202e*", mission_id="m 1")
    agent(world, "clerk-1", visibility="private")
    agent(world, "clerk-1", visibility="private", subject="billing")
    agent(world, "porter")
    found = discover(world)
    added = {it["stream"].partition("--")[0]: it["stream"] for it in found["added"]}
    assert added.keys() == sources.keys() - {member(0)} | {"support.shop.clerk-e.m-1", f"{member(1)}.private"}
    assert [it["scope"]["agent_id"] for it in found["unfollowed"]] == ["porter"]
    assert [it["private_subject_id"] for it in found["unreadable"]] == ["billing"]
    said = world.run(*DISCOVER).out
    assert "porter" in said and "billing" in said
    world.run("run", "--once", "--streams", "*.m-1--*")
    assert world.mirror(added["support.shop.clerk-e.m-1"]) == odd.visible()


def test_a_glob_never_sends_a_private_member_to_a_webhook(world):
    grouped(world, 1, scopes={"visibility": "*"})
    private = agent(world, "clerk-0", visibility="private")
    _, name = (it["stream"] for it in discover(world)["added"])
    with (
        contextlib.closing(Hook(world, streams=["support.*"])) as wide,
        contextlib.closing(Hook(world, "named", streams=[name])) as named,
    ):
        world.once()
        assert {it["data"]["stream"] for it in wide.messages} == {member(0)}
        assert named.equals(private, name)


def test_the_worker_takes_members_from_its_keys_grants(world):
    sources = grouped(world, 2)
    world.use_key(world.qilbee.issue_key(grants=[sources[member(0)].scope, agent(world, "porter").scope]))
    world.once()
    assert world.mirror(member(0)) == sources[member(0)].visible()
    daemon = world.start(constants={f"{discovery.__name__}.GRANTS_SECONDS": 0.2})
    world.until_state("following", stream=member(0))
    world.use_key(world.qilbee.issue_key(grants=[it.scope for it in sources.values()]))
    world.until_state("following", stream=member(1))
    assert names(world) == list(sources)
    assert [it["stream"] for it in daemon.logs("following")] == list(sources)  # the first was not restarted


def test_a_first_group_and_a_first_webhook_can_come_with_a_reload(world):
    daemon = world.start()
    world.source.create()
    world.until_state("following")
    [source] = grouped(world, 1).values()
    world.use_key(world.qilbee.issue_key(grants=[source.scope]))
    with contextlib.closing(Hook(world, streams=["support.*"])) as hook:
        world.save()
        reload(world, daemon)
        eventually(lambda: hook.equals(source, member(0)))


def test_a_key_that_is_not_the_groups_finds_nothing_and_fails_a_single_run(world):
    [source] = grouped(world, 1).values()
    world.use_key(world.qilbee.issue_key(subject="billing", grants=[source.scope]))
    assert "billing" in world.once(code=4).logs("discovery_failed")[0]["message"]
    assert "billing" in world.run("doctor", code=1).out
    assert names(world) == []


def test_a_scope_that_vanishes_halts_and_stays_a_member(world):
    grouped(world)
    backup = world.qilbee.backup()
    source = agent(world, "clerk-0")
    discover(world)
    world.once()
    held = source.visible()
    world.restore(backup)
    assert discover(world)["members"] == 1
    world.once(code=3)
    assert world.mirror(member(0)) == held


@pytest.mark.both
def test_a_dropped_member_stays_dropped_until_it_is_asked_for_again(world):
    use_handler(world, COPYING)
    sources = grouped(world, 2)
    world.use_key(world.qilbee.issue_key(grants=[it.scope for it in sources.values()]))
    daemon = replica(world)
    eventually(lambda: all(world.checkpoint(name, it) for name, it in sources.items()))
    assert "--again" in world.run("drop", member(0), "--yes").out
    eventually(lambda: list(states(world, daemon)) == [member(1)])
    world.run("drop", member(0), "--everywhere", "--yes")
    assert copied(world) == sources[member(1)].visible()
    reload(world, daemon)
    assert [it["stream"] for it in discover(world)["dropped"]] == [member(0)]
    assert names(world) == [member(1)]
    world.run("discover", "--again", "support.*")
    until_shown(world, daemon, "following", member(0))
    assert len(copied(world)) == 6


def test_a_member_follows_its_groups_settings_and_yields_to_a_stream(world):
    loaded(world)
    daemon = replica(world)
    until_shown(world, daemon, "following", member(2))
    world.add_stream("own", "clerk-0")
    world.config["groups"]["support"]["scopes"]["agent_id"] = ["clerk-0", "clerk-1"]
    world.save()
    reload(world, daemon)
    assert sorted(states(world, daemon)) == ["own", member(1)]
    eventually(lambda: f"{member(0)}, {member(2)}" in world.run("status").out)  # their rows are still there
    del world.config["streams"]["own"]
    world.save()
    reload(world, daemon)
    until_shown(world, daemon, "following", member(0))


def test_a_scope_belongs_to_one_group_and_a_name_to_one_scope(world):
    grouped(world, 1)
    agent(world, "porter")
    world.add_stream(member(0), "someone-else")
    world.config["groups"]["rest"] = world.config["groups"]["support"] | {"scopes": {}}
    rest, clerk = (it["stream"] for it in discover(world)["added"])
    assert rest == "rest.shop.porter" and clerk.startswith(f"{member(0)}--")


def test_bad_input_to_discover_changes_nothing(world):
    grouped(world, 3)
    (world.folder / "other.key").write_text(world.qilbee.issue_admin_key("globex"))
    assert "credential_admin" in world.run("discover", "--key-file", "api.key", code=2).err
    assert "another tenant" in world.run("discover", "--key-file", "other.key", code=2).err
    assert "--key-file" in world.run("discover", code=2).err
    assert "No dropped member" in world.run("discover", "--again", "support.*", code=2).err
    two = {f"{discovery.__name__}.MEMBERS_MAX": 2}
    assert "3 members, and the limit is 2" in world.run(*DISCOVER, code=2, constants=two).err
    world.config["groups"]["far"] = world.config["groups"]["support"] | {"url": world.server.url + "/far"}
    assert "--group" in world.run(*DISCOVER, code=2).err
    assert not world.destination.exists()


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ({"consumer_id": "x"}, "groups.support.consumer_id does not belong"),
        ({"scopes": {"agent_id": 7}}, "must be a glob"),
        ({"source": "steamcall"}, "no scopes to make a group of"),
        ({"handler": "nowhere:apply"}, "nowhere"),
        ({"api_key_file": "none.key"}, "none.key"),
    ],
)
def test_a_mistake_in_a_group_shows_before_it_has_a_member(world, setting, said):
    grouped(world, **setting)
    assert said in world.run("run", code=2).err
    assert not world.destination.exists()


def test_a_group_takes_defaults_and_the_environment(world, monkeypatch):
    loaded(world, 1)
    world.config["defaults"] = {"qilbeedb": {"timeout_seconds": 7, "scope": {"project_id": "depot"}}}
    monkeypatch.setenv("CONSUMER_GROUPS__SUPPORT__PAGE_SIZE", "9")
    monkeypatch.setenv("CONSUMER_GROUPS__SUPPORT__SCOPES__AGENT_ID", "*")
    stream = load(world.save()).stream(member(0))
    assert (stream.timeout_seconds, stream.page_size, stream.scope.project_id) == (7, 9, "shop")


@pytest.mark.parametrize("agents", [["clerk-*"], ["clerk-0", "clerk-1"]])
def test_init_writes_a_group_for_a_glob_or_several_agents(world, agents):
    sources = grouped(world, 2)
    agent(world, "porter")
    options = ["--key-file", "api.key", "--name", "support", *(f"--agent={it}" for it in agents)]
    assert "consumer discover" in world.run("init", world.server.url, "--config", "new", *options).out
    assert list(tomllib.loads((world.folder / "new").read_text())["groups"]) == ["support"]
    assert "no member yet" in world.run("doctor", "--config", "new").out
    assert [it["stream"] for it in discover(world, "--config", "new")["added"]] == list(sources)
