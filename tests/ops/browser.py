"""Headless Chromium, on pages that the tests serve on loopback."""

import os
import subprocess
import tempfile

from tests.support import tool

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # it will not start as root otherwise
]


def browse(port, *options):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [tool("chromium", "chromium"), *FLAGS, f"--user-data-dir={profile}", *options]
        done = subprocess.run([*command, f"http://127.0.0.1:{port}/"], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout
