"""What the tests share: real processes, real databases, and a worker set up against the stand-in."""

import contextlib
import itertools
import os
import shutil
import socket
import time

import pytest


def eventually(condition, seconds=20, every=0.02):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(every)
    return value


def own_ports():
    """Each test process has a range to itself, below those that the kernel gives to outgoing connections."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    for turn in itertools.count(os.getpid() * 37):  # so that two runs at once seldom meet
        yield 10_000 + worker % 22 * 1000 + turn % 1000


ports = own_ports()


def free_port():
    for port in itertools.islice(ports, 1000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def tool(name, package, path=None):
    """The program's path. Without it a test is left out, except in CI, where it fails."""
    if found := shutil.which(name) or (path and shutil.which(name, path=path)):
        return found
    message = f"{name} is not installed: apt-get install {package}"
    pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)
