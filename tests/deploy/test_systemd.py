"""The units, checked by systemd's own tools, and started as systemd would start them."""

import os
import pwd
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from consumer.errors import Misconfigured
from tests.deploy.support import DEPLOY, output, replaced
from tests.support import tool
from tests.support.processes import INSTALLED

UNIT = "witness-consumer.service"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="consumer-admin changes user, which needs root")


def install(folder, user="witness-consumer", command=INSTALLED, url=""):
    """Copies the shipped files, with their paths moved into `folder`."""
    moves = {
        "/opt/witness-consumer/bin/consumer": command,
        "/usr/local/sbin": folder,
        "/etc/witness-consumer": folder,
        "/var/lib/witness-consumer": folder / "state",
        "user=witness-consumer": f"user={user}",
        "https://qilbeedb.example:7474": url,
    }
    for file in (DEPLOY / "systemd").iterdir():
        Path(shutil.copy(file, folder)).write_text(replaced(file.read_text(), moves))


def settings(folder, name):
    return re.findall(rf"^{name}=(.*)", (folder / UNIT).read_text(), re.MULTILINE)


def test_the_units_verify_cleanly(tmp_path):
    install(tmp_path)
    units = [UNIT, "witness-consumer-verify@cache.service", "witness-consumer-verify@cache.timer"]
    units += ["witness-consumer-discover.service", "witness-consumer-discover.timer"]
    assert output(tool("systemd-analyze", "systemd"), "verify", *(tmp_path / unit for unit in units)) == ""


def test_the_service_is_rated_1_5_or_lower():
    report = output(tool("systemd-analyze", "systemd"), "security", "--offline=true", DEPLOY / "systemd" / UNIT)
    assert float(re.search(r"Overall exposure level .*: ([\d.]+)", report)[1]) <= 1.5


def test_a_bad_config_is_not_restarted():
    assert settings(DEPLOY / "systemd", "RestartPreventExitStatus") == [str(Misconfigured.exit_code)]


@as_root
def test_the_daemon_starts_and_reloads_as_the_unit_says_and_the_admin_script_works_beside_it(world):
    folder, credentials = world.folder, world.folder / "credentials"
    install(folder, "root", url=world.server.url)
    with (folder / "config.toml").open("a") as config:
        config.write('[defaults.qilbeedb]\napi_key_file = "overridden-by-the-unit"\n')
    for made in (credentials, folder / "state"):
        made.mkdir()
    [(name, source)] = (setting.split(":") for setting in settings(folder, "LoadCredential"))
    shutil.copy(source, credentials / name)
    env = dict(setting.replace("%d", str(credentials)).split("=") for setting in settings(folder, "Environment"))
    world.source.write(20, "creates")
    with subprocess.Popen(
        shlex.split(*settings(folder, "ExecStart")),
        cwd=settings(folder, "WorkingDirectory")[0],
        env=env | {"CONSUMER_OPS__LISTEN": f"127.0.0.1:{world.port}"},
        stderr=subprocess.PIPE,
        text=True,
    ) as daemon:
        try:
            assert any('"event": "following"' in line for line in daemon.stderr)
            output(*settings(folder, "ExecReload"), shell=True, env={"MAINPID": str(daemon.pid)})
            assert any('"event": "reloaded"' in line for line in daemon.stderr)
            assert "no drift in 20 records" in output(folder / "consumer-admin", "verify", "search-cache")
            plan = output(folder / "consumer-admin", "reconcile", "search-cache")
            assert "`sudo consumer-admin reconcile search-cache --apply --evidence REF`" in plan
            world.faults.add("", status=401, times=None)
            assert "`sudo consumer-admin doctor`" in next(it for it in daemon.stderr if '"event": "blocked"' in it)
        finally:
            daemon.terminate()
            daemon.communicate()
    assert daemon.returncode == 0


@as_root
def test_the_admin_script_leaves_only_private_files_of_the_service_user():
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        folder, nobody = Path(name), pwd.getpwnam("nobody")
        folder.chmod(0o755)
        install(folder, "nobody", command="sh")
        (folder / "api.key").touch(0o600)
        (folder / "api.key").write_text("hunter2\n")
        output(folder / "consumer-admin", "-c", 'echo "$QILBEE_API_KEY $0" > made', "two words, $5")
        made = folder / "state/made"
        assert made.read_text() == "hunter2 two words, $5\n"
        assert (made.stat().st_uid, made.stat().st_gid, made.stat().st_mode & 0o777) == (*nobody[2:4], 0o600)


@as_root
def test_the_admin_script_passes_the_writer_s_key_on_to_the_command():
    """The test sets the variable itself, as `sudo --preserve-env=WRITER_KEY` would."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        install(folder, "nobody", command="sh")
        (folder / "api.key").write_text("the reader's key\n")
        env = {"PATH": os.environ["PATH"], "WRITER_KEY": "the writer's $key"}
        seen = output(folder / "consumer-admin", "-c", "id -un; printenv WRITER_KEY QILBEE_API_KEY", env=env)
        assert seen.splitlines() == ["nobody", "the writer's $key", "the reader's key"]
