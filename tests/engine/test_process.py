"""The daemon as a process: its logs, its signals, and its end."""

import os
import pty
import re
import signal
import socket
import subprocess
from functools import partial
from pathlib import Path

import pytest

from tests.engine.support import Gate, following, halts, loaded, move_checkpoint
from tests.support import eventually, tool
from tests.support.processes import INSTALLED


def test_logs_in_a_pipe_are_json_lines(world):
    world.source.write(7, "creates")
    done = world.once()
    assert done.out == "" and len(done.logs()) == len(done.err.splitlines())
    [line] = done.logs("loaded")
    assert (line["level"], line["stream"], line["message"]) == ("info", "cache", "loaded 7 records")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", line["time"])


def log_to(path):
    os.dup2(os.open(path, os.O_WRONLY | os.O_NOCTTY), 2)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_logs_on_a_terminal_are_sentences_and_a_servers_text_cannot_drive_it(world, no_color):
    world.faults.add("/identity", rewrite=lambda answer: answer["credential"].update(tenant_id="\x1b[2J\nforged"))
    ours, theirs = pty.openpty()
    world.once(code=4, before=partial(log_to, os.ttyname(theirs)), env={"NO_COLOR": no_color})
    [line] = os.read(ours, 65536).decode().splitlines()
    os.close(ours)
    os.close(theirs)
    colour = "" if no_color else r"\x1b\[31;1m"
    assert re.match(rf"\d\d:\d\d:\d\d {colour}cache: blocked \(identity_mismatch\): The key belongs", line)
    assert "\x1b[2J" not in line


def test_trouble_that_repeats_is_logged_once(world):
    world.source.create()
    world.faults.add("/identity", status=502, times=3)
    assert len(world.once().logs("retrying")) == 1


def in_request(route):
    def arrange(world):
        gate = Gate()
        world.faults.add(route, before=gate)
        daemon = world.start()
        gate.until_reached()
        return daemon

    return arrange


def in_state(state, reason=None, **fault):
    def arrange(world):
        if fault:
            world.faults.add("/identity", times=None, **fault)
        daemon = world.start()
        world.until_state(state, reason)
        return daemon

    return arrange


def halted(world):
    move_checkpoint(world, 2, evidence="ticket:88")
    halts(world, "checkpoint_rewound")
    daemon = world.start()
    eventually(lambda: daemon.logs("halted"))
    return daemon


def standing_by(world):
    following(world)
    world.config["ops"]["listen"] = "127.0.0.1:0"
    daemon = world.start()
    eventually(lambda: daemon.logs("standby"))
    return daemon


def loading(world):
    world.destination.lose()
    world.stream["consumer_id"] = "fresh"
    return in_request("/query")(world)


STATES = {
    "starting": in_request("/identity"),
    "loading": loading,
    "reading": in_request("/batch"),
    "committing": in_request("/checkpoints"),
    "following": following,
    "retrying": in_state("retrying", status=429, headers={"Retry-After": "120"}),
    "blocked": in_state("blocked", "unauthorized", status=401),
    "halted": halted,
    "standby": standing_by,
}


def stops_in_time(daemon, number=signal.SIGTERM):
    daemon.signal(number)
    assert daemon.wait(5).code == 0
    assert "Traceback" not in daemon.err


@pytest.mark.parametrize("state", STATES)
def test_sigterm_exits_0_within_5_seconds(world, state):
    loaded(world)
    world.source.write(3, "creates")
    stops_in_time(STATES[state](world))
    assert len(world.mirror()) == (world.witness()[0] if state != "loading" else 0)


def test_a_once_that_is_stopped_early_does_not_claim_to_have_caught_up(world):
    world.source.create()
    gate = Gate()
    world.faults.add("/query", before=gate)
    once = world.start("run", "--once")
    gate.until_reached()
    assert once.stop().code == 1 and once.logs("interrupted")
    gate.open()


def test_sigint_stops_a_daemon_that_is_waiting(world):
    stops_in_time(in_state("waiting")(world), signal.SIGINT)


def test_sigterm_does_not_wait_for_a_server_that_never_answers(world):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        world.stream["url"] = f"https://127.0.0.1:{silent.getsockname()[1]}"
        daemon = world.start()
        silent.settimeout(20)
        with silent.accept()[0]:
            stops_in_time(daemon)


@pytest.mark.slow
def test_sigterm_does_not_wait_for_a_destination_that_is_locked(world):
    loaded(world)
    daemon = following(world)
    with world.destination.write_lock():
        stops_in_time(daemon)


def test_sigterm_as_pid_1(world):
    unshare = [tool("unshare", "util-linux"), "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no PID namespace")  # no package would change that
    world.source.create()
    parent = subprocess.Popen([*unshare, INSTALLED, "run", "--config", world.save()])
    try:
        world.until_in_step()
        [pid] = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
        assert re.search(r"NSpid:.*\t1\n", Path(f"/proc/{pid}/status").read_text())
        os.kill(int(pid), signal.SIGTERM)
        assert parent.wait(5) == 0
    finally:
        parent.kill()
        parent.wait()


def break_when(flag, method, error):
    """In the worker's process, a method that runs on an executor's thread fails as no one expects."""
    from consumer.net.http import HttpConnection
    from consumer.store.fencing import Writer

    owner = {"send": HttpConnection, "write": Writer}[method]
    sound = getattr(owner, method)

    def broken(*arguments):
        if flag.exists():
            raise error
        return sound(*arguments)

    setattr(owner, method, broken)


@pytest.mark.parametrize(
    ("method", "error"), [("send", MemoryError), ("send", StopIteration), ("send", SystemExit), ("write", KeyError)]
)
def test_the_process_does_not_outlive_a_dead_worker(world, method, error):
    loaded(world)
    daemon = following(world, before=partial(break_when, world.folder / "flag", method, error))
    (world.folder / "flag").touch()
    world.source.create()
    assert daemon.wait(10).code == 1
