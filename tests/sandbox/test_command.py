"""`consumer sandbox`, its directory and its control routes."""

import json
import signal
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest
from click.testing import CliRunner

from consumer.cli.sandbox import sandbox
from consumer.sandbox import Qilbee, Server
from consumer.sandbox.host import Options, Remote, SandboxError, running
from tests.support import eventually


def invoke(*arguments):
    result = CliRunner().invoke(sandbox, [str(argument) for argument in arguments], catch_exceptions=False)
    return result.exit_code, result.output


def start_and_stop(directory, **options):
    with running(Options(directory, **options)):
        return (directory / "config.toml").read_text()


def test_it_serves_until_a_signal(tmp_path):
    options = ["--dir", tmp_path, "--port", "0", "--records", "5", "--streams", "2", "--source", "both"]
    with subprocess.Popen(
        [sys.executable, "-m", "consumer", "sandbox", *options], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert "QilbeeDB is at http://127.0.0.1:" in process.stdout.readline()
            config = tomllib.loads((tmp_path / "config.toml").read_text())
            assert list(config["streams"]) == ["search-cache", "search-cache-2", "inventory"]
            for stream in config["streams"].values():
                assert (tmp_path / stream["api_key_file"]).stat().st_mode & 0o777 == 0o600
            assert "Take one with `consumer sandbox backup`" in invoke("restore", "--dir", tmp_path)[1]
            assert invoke("--dir", tmp_path, "backup")[0] == 0
            assert invoke("write", 3, "--dir", tmp_path)[1].count("position 8") == 2
            assert invoke("restore", "--dir", tmp_path)[1].count("position 5") == 2
            record_id = Remote(tmp_path).call("write", mix="creates")["first_record_id"]
            assert "qilbeedb is at position 7" in invoke("delete", record_id, "--dir", tmp_path)[1]
            code, output = invoke("delete", record_id, "--dir", tmp_path)
            assert code == 1 and "Traceback" not in output and "does not answer" not in output
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(5) == 0
    code, output = invoke("write", 1, "--dir", tmp_path)
    assert (code, "No sandbox is running" in output) == (1, True)


@pytest.mark.parametrize("name", ["config.toml", "api.key"])
def test_it_leaves_other_peoples_files_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(SandboxError, match="not written by the sandbox"):
        start_and_stop(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_it_rewrites_its_own_config_until_that_is_edited(tmp_path):
    assert start_and_stop(tmp_path) != start_and_stop(tmp_path, seed=1, streams=2)
    (tmp_path / "config.toml").write_text("# edited")
    assert start_and_stop(tmp_path) == start_and_stop(tmp_path) == "# edited"


def test_what_stops_a_start_is_explained(tmp_path):
    with Server(Qilbee()) as taken, pytest.raises(SandboxError, match=r"in use.*--port"):
        start_and_stop(tmp_path, port=taken.port)
    with running(Options(tmp_path)), pytest.raises(SandboxError, match="already running"):
        start_and_stop(tmp_path)
    with pytest.raises(SandboxError, match=r"Cannot write.*--dir"):
        start_and_stop(tmp_path / "config.toml" / "below")


def test_a_benchmark_can_steer_it(tmp_path):
    remote = Remote(tmp_path)
    with running(Options(tmp_path)) as world:
        assert remote.call("activate", agent_id="b", baseline=7)["tips"] == {"qilbeedb": 7}
        source = remote.call("write", agent_id="b", count=5, mix="derived")["first_record_id"]
        lines = "".join(text + "\n" for text in world.qilbee.partition(agent_id="b").visible().values())
        assert remote.call("stats", agent_id="b")["digest"] == sha256(lines.encode()).hexdigest()
        remote.call("delete", agent_id="b", record_id=source)
        assert remote.call("stats", agent_id="b")["visible"] == 0
        remote.call("settings", rate=1000, latency_ms=20)
        eventually(lambda: remote.call("settings")["tips"]["qilbeedb"])
        assert world.servers["qilbeedb"].latency == 0.02
        with pytest.raises(SandboxError, match="unknown field"):
            remote.call("write", cuont=1)


def test_the_baseline_catches_up(tmp_path):
    script = Path(__file__).parents[1] / "bench" / "baseline.py"
    with running(Options(tmp_path, records=300, mix="mixed")) as world:
        arguments = [world.servers["qilbeedb"].url, tmp_path / "api.key", tmp_path / "plain.db", "plain"]
        assert json.loads(subprocess.check_output([sys.executable, script, *arguments]))["events"] == 300
    partition = world.qilbee.partition()
    with closing(sqlite3.connect(tmp_path / "plain.db")) as db:
        assert {row[0] for row in db.execute("SELECT record_id FROM records")} == set(partition.visible())
    assert partition.checkpoint("plain")["cursor"] == partition.cursor()
