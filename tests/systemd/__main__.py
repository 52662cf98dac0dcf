"""Boots Debian in qemu, with no network, and runs guest.py in it. Needs root, mmdebstrap and qemu."""

import os
import platform
import shutil
import subprocess
import sys

from tests.deploy.support import ROOT, SUITE, download_wheels
from tests.systemd.guest import PASSED, SOURCE, install_steps

CACHE = ROOT / ".systemd_cache"
DEBIAN, WHEELS, DISK, SPARE = (CACHE / name for name in ("debian", "wheels", "root.img", "spare.img"))
PACKAGES = "systemd-sysv,udev,dbus,python3-venv,procps,sudo"
MACHINES = {  # Debian's name, the serial console, and qemu's options
    "aarch64": ("arm64", "ttyAMA0", ["-machine", "virt", "-cpu", "cortex-a57"]),
    "x86_64": ("amd64", "ttyS0", ["-machine", "q35", "-cpu", "Nehalem"]),
}
ARCH, CONSOLE, MACHINE = MACHINES[platform.machine()]
QEMU = f"qemu-system-{platform.machine()}"
SECONDS_MAX = 3600
UNIT = f"""\
[Unit]
After=basic.target
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
ExecStart=/usr/bin/python3 -u {SOURCE}/tests/systemd/guest.py
StandardOutput=tty
TTYPath=/dev/{CONSOLE}
"""


def run(*command):
    subprocess.run(command, check=True)


def bootstrap():
    """Done once. Delete the cache for a newer Debian."""
    if not DEBIAN.exists():
        partial = CACHE / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        CACHE.mkdir(exist_ok=True)
        run("mmdebstrap", "--variant=apt", f"--include={PACKAGES},linux-image-cloud-{ARCH}", SUITE, partial)
        partial.rename(DEBIAN)


def make_disks():
    """The steps that fill the virtualenv need no systemd, and are far quicker in a chroot than under emulation."""
    root = CACHE / "root"
    shutil.rmtree(root, ignore_errors=True)
    run("cp", "-a", DEBIAN, root)
    source = root / SOURCE.relative_to("/")
    for folder in ("consumer", "deploy", "docs", "tests/systemd"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    shutil.copytree(WHEELS, root / "wheels")
    steps = [f"cd {SOURCE}", *install_steps(ROOT)[0], "/opt/witness-consumer/bin/pip install '.[postgres]'"]
    offline = ["env", "-i", "PATH=/usr/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels", "PIP_QUIET=1"]
    run("chroot", root, *offline, "sh", "-ec", "\n".join(steps))
    (root / "etc/systemd/system/guest.service").write_text(UNIT)
    run("mke2fs", "-qF", "-t", "ext4", "-d", root, DISK, "2G")
    run("mke2fs", "-qF", "-t", "ext4", SPARE, "256M")
    shutil.rmtree(root)


def boot():
    """Whether every check passed. With -icount the guest's clock counts instructions, so a busy host fails none."""
    [kernel], [initrd] = (list(DEBIAN.glob(f"boot/{name}-*")) for name in ("vmlinuz", "initrd.img"))
    arguments = f"root=/dev/vda rw quiet console={CONSOLE} panic=-1 systemd.wants=guest.service"
    arguments += f" systemd.mask=serial-getty@{CONSOLE}.service"
    command = ["timeout", "--foreground", str(SECONDS_MAX), QEMU, *MACHINE, "-smp", "1", "-m", "1G", "-icount", "0"]
    command += ["-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]
    for disk in (DISK, SPARE):
        command += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
    command += ["-kernel", kernel, "-initrd", initrd, "-append", arguments]
    passed = False
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace") as qemu:
        for line in qemu.stdout:
            print(line, end="", flush=True)
            passed |= PASSED in line
    DISK.unlink()
    SPARE.unlink()
    return passed


if __name__ == "__main__":
    if os.geteuid() != 0 or not all(map(shutil.which, ("mmdebstrap", "mke2fs", QEMU))):
        sys.exit(f"This needs root, and the programs mmdebstrap, mke2fs and {QEMU}.")
    bootstrap()
    download_wheels(WHEELS, "postgres")
    make_disks()
    sys.exit(0 if boot() else "The run under systemd failed.")
