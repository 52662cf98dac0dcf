"""`init` writes a config that works; `doctor` finds what is wrong with one."""

import shutil
import time
import tomllib
from types import SimpleNamespace

import pytest

from tests.commands.support import halted, loaded, steamcall_stream
from tests.support.world import STREAM

SCOPE = ("--project", "shop", "--agent", "clerk")
READ_ONLY = {"/openapi.json", "/api/v1/identity", "/api/v2/memory/consumers/diagnose", "/api/v1/memory/records/batch"}


def init(world, *options, url=None, code=0):
    arguments = ("init", url or world.server.url, "--config", "new.toml", "--key-file", "api.key", *options)
    done = world.run(*arguments, code=code)
    assert (world.folder / "new.toml").exists() == (code == 0)
    return tomllib.loads((world.folder / "new.toml").read_text()) if code == 0 else done.err


def grant(project, agent, mission=None, visibility="shared"):
    return {"project_id": project, "agent_id": agent, "mission_id": mission, "visibility": visibility}


def test_init_writes_a_working_stream_for_each_grant_whatever_its_text(world):
    owner = {"tenant": 'a "b" \\n 😀', "subject": "x''' #]"}
    grants = [grant("Café", "a.b"), grant("cafe", "a b"), grant("東京", "😀", "m = 1", "private"), grant("東", "京")]
    world.use_key(key := world.qilbee.issue_key(grants=grants, **owner))
    sources = [world.qilbee.partition(**scope, **owner) for scope in grants]
    for source in sources:
        source.write(3, "creates")
    streams = init(world, url=world.server.url + "/")["streams"]
    assert list(streams) == ["cafe-a-b", "cafe-a-b-2", "m-1-private", "memories"]
    assert key not in (world.folder / "new.toml").read_text()
    world.run("run", "--once", "--config", "new.toml")
    assert [world.mirror(name) for name in streams] == [source.visible() for source in sources]


def test_init_finds_the_key_from_a_config_in_another_folder_or_in_the_environment(world):
    (world.folder / "etc").mkdir()
    common = ("init", world.server.url, *SCOPE, "--name", "my.cache", "--config")
    world.run(*common, "etc/file.toml", "--key-file", "api.key")
    world.run("doctor", "--config", "etc/file.toml")
    environment = {"QILBEE_API_KEY": world.qilbee.key}
    assert world.run(*common, "env.toml", "--json", env=environment).json()["streams"] == ["my.cache"]
    world.run("doctor", "--config", "env.toml", env=environment)


def test_init_takes_the_closed_choices_of_a_scope_policy(world):
    def narrow(answer):
        policy = answer["credential"]["spec"]["scope_policy"]
        policy.update(allow_unassigned_mission=False, visibilities=["private"])
        policy.update(projects={"mode": "only", "ids": ["a", "b"]}, missions={"mode": "only", "ids": ["m"]})

    world.faults.add("/identity", rewrite=narrow, times=None)
    assert "no such scope" in init(world, *SCOPE, code=2)
    assert list(init(world, "--agent", "x")["streams"]) == ["a-x-m-private", "b-x-m-private"]


def test_init_never_overwrites(world):
    before = world.save().read_text()
    assert "never overwritten" in world.run("init", world.server.url, "--key-file", "api.key", *SCOPE, code=2).err
    assert (world.folder / "config.toml").read_text() == before


def test_init_explains_what_it_cannot_use_and_writes_nothing(world):
    assert "with --project and --agent" in init(world, code=2)
    assert "--name must be" in init(world, *SCOPE, "--name", "no spaces", code=2)
    assert "secret" not in init(world, url=world.server.url.replace("//", "//me:secret@"), code=2)
    assert "not QilbeeDB" in init(world, url=world.server.url + "/elsewhere", code=2)
    world.use_key(world.qilbee.issue_key(grants=[grant("a", "b"), grant("a", "c")]))
    assert "no such scope" in init(world, *SCOPE, code=2)
    assert "there are 2" in init(world, "--name", "one", code=2)
    world.use_key(world.qilbee.issue_key(capabilities=["memory_read"]))
    assert "lacks memory_checkpoint" in init(world, *SCOPE, code=2)
    world.use_key("qdb1_unknown")
    assert "does not know this key" in init(world, *SCOPE, code=2)


def doctor(world, *options, code=0, **more):
    """Each check that is not plainly fine, except that of SQLite's version, which depends on the machine."""
    checks = world.run("doctor", "--json", *options, code=code, **more).json()["checks"]
    checks = [it for it in checks if it["check"] != "sqlite"]
    return {it["check"]: f"{it['result']}: {it['message']}" for it in checks if it["result"] in ("warning", "failed")}


def free(mebibytes=10_000):
    shutil.disk_usage = lambda path: SimpleNamespace(free=mebibytes * 2**20)


def nearly_full():
    free(10)


@pytest.mark.both
def test_doctor_passes_a_sound_set_up_and_writes_nothing_anywhere(world):
    world.source.write(5)
    assert doctor(world, "--offline", before=free) == {}
    assert world.qilbee.count() == 0
    assert doctor(world, before=free) == {}
    assert set(world.qilbee.counts) == READ_ONLY
    assert not world.destination.exists()
    assert not list(world.folder.glob("mirror.db*"))
    world.once()
    stored = world.rows("SELECT * FROM witness_streams")
    assert "Failed: 0" in world.run("doctor").out
    assert world.rows("SELECT * FROM witness_streams") == stored


def keyed(**spec):
    return lambda world: world.use_key(world.qilbee.issue_key(**spec))


def skewed(seconds):
    return lambda world: setattr(world.qilbee, "clock", lambda: time.time() + seconds)


FAULTS = {
    "misspelt": (lambda world: world.stream.update(pagesize=1), "config", "Did you mean page_size"),
    "no key": (lambda world: world.use_key(""), "key", "Put the key in it"),
    "bad key": (lambda world: world.use_key("qdb1_unknown"), "identity", "put a valid key in place"),
    "tenant": (keyed(tenant="other"), "identity", "correct tenant_id"),
    "capability": (keyed(capabilities=["memory_read"]), "capabilities", "lacks memory_checkpoint"),
    "grant": (keyed(grants=[grant("a", "b")]), "capabilities", "this scope"),
    "route": (lambda world: world.qilbee.routes.pop("/api/v1/memory/query"), "routes", "lacks /api/v1/memory/query"),
    "down": (lambda world: world.faults.add("", drop="before", times=None), "routes", "that it is running"),
    "clock": (skewed(-600), "clock", "s behind ours"),
    "handler": (lambda world: world.stream.update(handler="absent:apply"), "handler", "absent"),
    "webhook": (
        lambda world: world.config.update(webhooks={"hook": {"url": world.server.url, "secret_file": "absent"}}),
        "webhooks",
        "Cannot read",
    ),
    "folder": (lambda world: world.config["destination"].update(url="no/mirror.db"), "destination", "Create it"),
    "foreign": (lambda world: (world.folder / "mirror.db").write_text("x" * 999), "destination", "not a SQLite"),
    "taken": (lambda world: (loaded(world), world.destination.lose()), "position", "another consumer_id"),
    "halted": (halted, "position", "consumer diagnose cache"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_doctor_names_each_failure_and_its_fix(world, fault):
    cause, check, said = FAULTS[fault]
    world.source.activate()
    cause(world)
    [(name, message)] = doctor(world, code=2 if check == "config" else 1, before=free).items()
    assert (name, message.split(":")[0]) == (check, "failed")
    assert said in message


def test_doctor_does_not_take_a_mirror_that_it_cannot_read_for_a_lost_one(world):
    loaded(world)
    world.run("move", "--to", "moved.db")
    assert list(doctor(world, code=1, before=free)) == ["destination"]


def test_doctor_sees_a_full_disk(world):
    assert "10 MiB is free" in doctor(world, "--offline", code=1, before=nearly_full)["disk"]


def test_doctor_warns_of_what_does_not_stop_a_worker_yet(world):
    keyed(expires_at_millis=int(time.time() + 3600) * 1000)(world)
    skewed(40)(world)
    del world.qilbee.routes["/openapi.json"]
    warnings = doctor(world, before=free)
    assert list(warnings) == ["routes", "identity", "clock", "position"]
    assert f"consumer activate {STREAM}" in warnings["position"]


def test_init_and_doctor_know_steamcall(world):
    with steamcall_stream(world) as steamcall:
        options, url = ("--source", "steamcall", "--project"), world.stream["url"]
        assert "give --project" in init(world, *options[:2], url=url, code=2)
        assert "32 hex digits" in init(world, *options, "shop", url=url, code=2)
        assert "404" in init(world, *options, "prj_" + "0" * 32, url=url, code=2)
        assert list(init(world, *options, steamcall.project_id, url=url)["streams"]) == ["inventory"]
        assert doctor(world, "--config", "new.toml", before=free) == {}
        world.run("run", "--once", "--config", "new.toml")
        assert world.rows("SELECT 1 FROM refreshes")
        assert doctor(world, "--config", "new.toml", before=free) == {}
        steamcall.faults.add("/stream", status=502, times=None)
        assert 'follow = "replay"' in doctor(world, code=1)["events"]


@pytest.mark.parametrize("command", [["activate", STREAM], ["audit", STREAM], ["search", STREAM, "tea"]])
def test_a_command_that_means_nothing_for_steamcall_says_so(world, command):
    with steamcall_stream(world) as steamcall:
        assert "means nothing for cache" in world.run(*command, code=2).err
        assert steamcall.count() == 0
