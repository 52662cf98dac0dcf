"""Builds deploy/Dockerfile with Podman, and runs scenario.py against the image. It pulls no image."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.container.podman import BASE, IMAGE, PODMAN, ULIMITS
from tests.deploy.support import DEPLOY, ROOT, SUITE, download_wheels


def run(*command):
    subprocess.run(command, check=True)


def make_base(folder):
    """Makes a Debian with Python, in place of python:3.11-slim. Podman keeps it for later runs."""
    if subprocess.run([*PODMAN, "image", "exists", BASE]).returncode == 0:
        return
    archive = folder / "debian.tar"
    run("mmdebstrap", "--variant=essential", "--include=passwd,python3-venv,python-is-python3", SUITE, archive)
    variables = ("PATH=/usr/sbin:/usr/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels")
    run(*PODMAN, "import", "--quiet", *(f"--change=ENV={it}" for it in variables), archive, BASE)


def build(folder):
    """Builds the image with no network. The base's pip takes its packages from a folder that we fill first."""
    download_wheels(folder / "wheels", "postgres", "redis")
    offline = ["--pull=never", "--network=none", f"--volume={folder / 'wheels'}:/wheels:ro"]
    options = ["--quiet", "--layers=false", f"--build-arg=BASE={BASE}", f"--file={DEPLOY / 'Dockerfile'}"]
    run(*PODMAN, "build", *ULIMITS, *offline, *options, f"--tag={IMAGE}", ROOT)


def run_scenario():
    """Runs the test in a new network namespace, where the container can reach nothing but the test's stand-in."""
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    return subprocess.run([*isolated, sys.executable, "-m", "pytest", "-q", ROOT / "tests/container/scenario.py"])


if __name__ == "__main__":
    if os.geteuid() != 0 or not all(map(shutil.which, ("podman", "runc", "mmdebstrap", "ip"))):
        sys.exit("This needs root and four Debian packages: apt-get install podman runc mmdebstrap iproute2")
    with tempfile.TemporaryDirectory() as name:
        make_base(Path(name))
        build(Path(name))
    try:
        sys.exit(run_scenario().returncode)
    finally:
        run(*PODMAN, "rmi", IMAGE)
