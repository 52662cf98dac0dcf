"""Each mistake in a set-up gets one message with the cause and the next step, and costs nothing."""

import contextlib
import socket
import sqlite3

import pytest

from tests.support.processes import Process

SECRET = "hunter2"


def refused(world, *said, code=2):
    done = world.run("run", code=code)
    assert done.err.count("Error: ") == 1 and all(words in done.err for words in said), done.err
    assert SECRET not in done.err + done.out


@pytest.mark.parametrize(
    ("text", "said"),
    [(None, "`consumer init --help`"), ("[destination", "not valid TOML"), ("", "destination is missing")],
)
def test_a_config_that_is_missing_or_malformed(tmp_path, text, said):
    if text is not None:
        (tmp_path / "config.toml").write_text(text)
    done = Process(tmp_path, ["run"]).wait()
    assert done.code == 2 and said in done.err and "Traceback" not in done.err


def test_the_config_is_found_by_option_then_variable(world):
    world.save().rename(world.folder / "other.toml")
    for arguments, variable in ((["--config", "other.toml"], "absent.toml"), ([], "other.toml")):
        assert "cache" in Process(world.folder, ["status", *arguments], {"CONSUMER_CONFIG": variable}).wait().out


@pytest.mark.parametrize(
    ("text", "said"),
    [(None, "No such file"), (" \n", "is empty"), (f"Bearer {SECRET}", "one key"), (f"{SECRET}\n{SECRET}", "one key")],
)
def test_a_key_file_that_holds_no_key(world, text, said):
    path = world.folder / "api.key"
    path.unlink() if text is None else path.write_text(text)
    refused(world, "api.key", said)
    assert not world.destination.path.exists()


def test_a_key_may_come_from_the_environment(world):
    del world.stream["api_key_file"]
    assert "$QILBEE_API_KEY is not set" in world.once(code=2, env={"QILBEE_API_KEY": ""}).err
    world.source.create()
    world.once(env={"QILBEE_API_KEY": world.qilbee.key + "\n"})


@pytest.mark.parametrize("url", ["absent/mirror.db", "api.key/mirror.db", "."])
def test_a_database_that_cannot_be_written(world, url):
    world.config["destination"]["url"] = url
    refused(world, "Cannot use", "Check its folder")


def test_another_programs_database_is_left_untouched(world):
    with contextlib.closing(sqlite3.connect(world.destination.path)) as theirs:
        theirs.execute("CREATE TABLE orders (id)")
    before = world.destination.path.read_bytes()
    refused(world, "another program's database")
    assert world.destination.path.read_bytes() == before


def test_a_destination_of_another_kind(world):
    world.config["destination"]["url"] = f"mysql://root:{SECRET}@127.0.0.1/mirror"
    refused(world, "postgresql://")


def test_a_port_in_use(world):
    with socket.create_server(("127.0.0.1", world.port)):
        refused(world, str(world.port), "in use")


@pytest.mark.parametrize("setting", [{"ca_file": "absent.pem"}, {"ca_file": "api.key"}])
def test_a_ca_file_that_holds_no_certificate(world, setting):
    world.stream.update(setting, url=f"https://127.0.0.1:{world.server.port}")
    refused(world, "ca_file", "PEM")


@pytest.mark.parametrize("setting", ["url", "proxy"])
def test_a_host_that_is_malformed(world, setting):
    world.stream.update({setting: "http://127.0.0.999", "allow_plain_http": True})
    refused(world, "malformed host")


@pytest.mark.parametrize(
    "answer",
    [
        {"status": 404, "body": "<h1>Not Found</h1>"},
        {"body": "<h1>Welcome</h1>", "headers": {"Content-Type": "text/html"}},
        {"body": '{"hello": "world"}'},
    ],
)
def test_a_url_that_is_no_qilbeedb(world, answer):
    world.faults.add("", times=None, **answer)
    [said] = world.once(code=4).logs("blocked")
    assert "not QilbeeDB" in said["message"] and "correct the url" in said["message"]


def test_a_server_that_echoes_the_key_does_not_get_it_logged_or_stored(world):
    world.source.create()
    key = world.qilbee.key
    world.faults.add("/identity", status=500, body=f'{{"error": {{"code": "{key}", "message": "{key}"}}}}')
    world.faults.add("/diagnose", status=401, body=key)
    done = world.once(code=4)
    assert key not in done.err and key.encode() not in world.destination.path.read_bytes()
