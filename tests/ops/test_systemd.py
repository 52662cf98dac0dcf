"""The notices, as systemd's socket receives them from a real daemon."""

import contextlib
import socket
import tempfile

import pytest

from tests.engine.support import Gate
from tests.ops.support import following, hanging_handler, lose_history
from tests.support import eventually


class Supervisor:
    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address)
        self.socket.settimeout(20)
        self.env = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "200000"}

    def next(self):
        return self.socket.recv(4096).decode()

    def until(self, *run):
        """Reads on until these notices come in a row."""
        seen = []
        eventually(lambda: seen.append(self.next()) or tuple(seen[-len(run) :]) == run, every=0)


@pytest.fixture
def supervisor():
    with tempfile.TemporaryDirectory() as short, contextlib.closing((made := Supervisor(f"{short}/notify")).socket):
        yield made


def test_systemd_hears_of_readiness_then_the_states_and_is_fed_through_retries_and_a_halt(world, supervisor):
    daemon = following(world, env=supervisor.env)
    assert supervisor.next() == "READY=1"
    supervisor.until("STATUS=Streams: 1 following", "WATCHDOG=1")
    world.faults.add("", status=503, times=None)
    supervisor.until("STATUS=Streams: 1 retrying", "WATCHDOG=1")
    world.faults.clear()
    lose_history(world)
    supervisor.until("STATUS=Streams: 1 halted", "WATCHDOG=1")
    assert daemon.stop().code == 0


def test_the_watchdog_is_fed_through_a_long_load(world, supervisor):
    world.source.write(5, "creates")
    world.faults.add("/query", before=(gate := Gate()))
    world.start(env=supervisor.env)
    gate.until_reached()
    supervisor.until(*["STATUS=Streams: 1 loading", "WATCHDOG=1"] * 4)
    gate.open()


def test_the_watchdog_starves_while_a_handler_hangs(world, supervisor):
    hang = hanging_handler(world)
    following(world, env=supervisor.env)
    hang.touch()
    world.source.write(1, "creates")
    supervisor.until(*["STATUS=Streams: 1 following"] * 5)
    hang.unlink()
    supervisor.until("WATCHDOG=1")


def test_a_destination_that_is_refused_never_reports_ready(world, supervisor):
    world.destination.path.write_text("not a database" * 100)
    world.run("run", code=2, env=supervisor.env)
    supervisor.socket.setblocking(False)
    with pytest.raises(BlockingIOError):
        supervisor.next()
