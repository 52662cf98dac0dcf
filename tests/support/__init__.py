"""What the tests share: real processes, real databases, and a worker set up against the stand-in."""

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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def tool(name, package, path=None):
    """The program's path. Without it a test is left out, except in CI, where it fails."""
    if found := shutil.which(name) or (path and shutil.which(name, path=path)):
        return found
    message = f"{name} is not installed: apt-get install {package}"
    pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)
