"""Follows docs/deploying.md, as root, in the virtual machine. It has only the standard library."""

import contextlib
import html
import re
import subprocess
import time
import traceback
import urllib.request
from pathlib import Path

SOURCE = Path("/src")
PASSED = "Every check under systemd passed."
CONSUMER = "/opt/witness-consumer/bin/consumer"
CONFIG = Path("/etc/witness-consumer/config.toml")
STATE = "/var/lib/witness-consumer"
MIRROR = f"{STATE}/mirror.db"
HANG = Path("/etc/witness-consumer/hang")
WATCHDOG_SECONDS, STUCK_SECONDS, RESTART_SECONDS = 30, 60, 5
KILLED_WITHIN_SECONDS = STUCK_SECONDS + WATCHDOG_SECONDS + 15
HANDLER = f"""
import os, time

def apply(batch, db):
    while os.path.exists("{HANG}"):
        time.sleep(1)
"""
STREAM = """
[streams.{name}]
source = "qilbeedb"
url = "http://127.0.0.1:{port}"
tenant_id = "{tenant}"
subject_id = "search-service"
scope = {{ project_id = "shop", agent_id = "clerk", visibility = "shared" }}
"""


def block(root, heading, page="deploying.md"):
    """The first code block under a heading."""
    text = (root / "docs" / page).read_text()
    return re.search(rf"^###? {heading}$.*?^```\w+\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]


def install_steps(root):
    """Those that fill the virtualenv, and the rest."""
    steps = block(root, "systemd").splitlines()
    return steps[:2], steps[2:]


def sh(script, code=0, cwd="/"):
    done = subprocess.run(["sh", "-ec", script], cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == code, f"{script}\nexit code {done.returncode}:\n{done.stdout}"
    return done.stdout.strip()


def unit(name):
    return sh(f"systemctl show --value -p {name} witness-consumer")


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(1)


def until_status(words):
    until(lambda: words in unit("StatusText"))


def sandbox(folder, *options):
    subprocess.Popen([CONSUMER, "sandbox", "--dir", folder, "--records", "20", *options], stdout=subprocess.DEVNULL)
    until(Path(folder, "config.toml").exists)


@contextlib.contextmanager
def config(change):
    before = CONFIG.read_text()
    CONFIG.write_text(change(before))
    try:
        yield
    finally:
        CONFIG.write_text(before)


def restarted():
    sh("systemctl restart witness-consumer")
    until_status("1 following")
    return unit("MainPID")


def until_killed_by_watchdog(pid, seconds, cure="true"):
    """Returns what that process logged."""
    try:
        until(lambda: unit("Result") == "watchdog", seconds)
    finally:
        sh(cure)
    until(lambda: unit("MainPID") not in (pid, "0"))
    until_status("1 following")
    return sh(f"journalctl -o cat _PID={pid}")


def the_install_works():
    sandbox("/sandbox")
    sh(f"cp /sandbox/api.key {SOURCE}")
    editor = 'editor() { sed -i s,https://qilbeedb.example,http://127.0.0.1, "$1"; }'
    sh("\n".join([editor, *install_steps(SOURCE)[1]]), cwd=SOURCE)
    until_status("1 following")
    assert sh(f"stat -c '%U %a' {MIRROR}") == "witness-consumer 600"


def the_nightly_verify_runs():
    sh(block(SOURCE, "Verify every night"))
    sh("systemctl start witness-consumer-verify@search-cache.service")
    until(lambda: "no drift" in sh("journalctl -o cat -u witness-consumer-verify@search-cache"))
    sh("systemctl stop witness-consumer-verify@search-cache.timer")


def a_crash_is_restarted_after_5_seconds():
    pid = unit("MainPID")
    sh(f"kill -KILL {pid}")
    killed = time.monotonic()
    until(lambda: unit("MainPID") not in (pid, "0"))
    assert RESTART_SECONDS - 0.5 < int(unit("ExecMainStartTimestampMonotonic")) / 1e6 - killed < RESTART_SECONDS + 3
    until_status("1 following")


def a_stopped_event_loop_starves_the_watchdog():
    pid = unit("MainPID")
    sh(f"kill -STOP {pid}")
    assert "most recent call first" in until_killed_by_watchdog(pid, WATCHDOG_SECONDS + 5)


def a_stuck_handler_starves_the_watchdog():
    CONFIG.with_name("hanging.py").write_text(HANDLER)
    with config(lambda text: text + 'handler = "hanging:apply"\n'):
        pid = restarted()
        HANG.touch()
        sh(f"{CONSUMER} sandbox write 1 --mix creates --dir /sandbox")
        assert 'hanging.py", line' in until_killed_by_watchdog(pid, KILLED_WITHIN_SECONDS, f"rm {HANG}")
    sh("systemctl reload witness-consumer")
    until_status("1 blocked")
    sh("consumer-admin detach search-cache handler")
    until_status("1 following")


def a_stuck_write_starves_the_watchdog():
    """The state moves to the spare disk, which can be frozen alone."""
    sh(f"systemctl stop witness-consumer; mount /dev/vdb /mnt; cp -a {STATE}/. /mnt; mount --bind /mnt {STATE}")
    pid = restarted()
    sh(f"fsfreeze --freeze /mnt; {CONSUMER} sandbox write 1 --mix creates --dir /sandbox")
    assert "most recent call first" in until_killed_by_watchdog(pid, KILLED_WITHIN_SECONDS, "fsfreeze --unfreeze /mnt")


def a_refused_config_or_destination_exits_2_and_is_not_restarted():
    for change in (lambda text: text + "[oops", lambda text: text.replace(MIRROR, str(CONFIG))):
        with config(change):
            sh("systemctl restart witness-consumer", code=1)
            time.sleep(RESTART_SECONDS + 2)
            assert (unit("ActiveState"), unit("ExecMainStatus"), unit("NRestarts")) == ("failed", "2", "0")


def an_unreachable_destination_starts_and_is_retried():
    with config(lambda text: text.replace(MIRROR, "postgresql://worker@127.0.0.1:5432/mirror")):
        sh("systemctl restart witness-consumer")
        until_status("Cannot reach the destination")
        until(lambda: sh(f"journalctl -o cat _PID={unit('MainPID')}").count("destination_unreachable") > 1)
        assert unit("ActiveState") == "active"


def loading_retrying_blocked_and_halted_streams_feed_the_watchdog():
    pid = restarted()
    sh(f"{CONSUMER} sandbox backup --dir /sandbox; {CONSUMER} sandbox write 5 --mix creates --dir /sandbox")
    time.sleep(10)
    sh(f"{CONSUMER} sandbox restore --dir /sandbox")
    sandbox("/slow", "--port", "7475", "--latency-ms", "6000")  # After 7 s, a server counts as silent.
    others = [("loading", 7475, "acme"), ("retrying", 7476, "acme"), ("blocked", 7474, "another")]
    with config(lambda text: text + "".join(STREAM.format(name=n, port=p, tenant=t) for n, p, t in others)):
        sh("systemctl reload witness-consumer")
        until(lambda: unit("StatusText") == "Streams: 1 halted, 1 blocked, 1 retrying, 1 loading", 120)
        time.sleep(WATCHDOG_SECONDS + 5)
        assert (unit("MainPID"), unit("ActiveState")) == (pid, "active")
    sh("systemctl reload witness-consumer")
    until(lambda: unit("StatusText") == "Streams: 1 halted")
    for name, _, _ in others:  # Until it is dropped, a stream that has left the config can fail a query of all streams.
        sh(f"consumer-admin drop {name} --yes")


def the_printed_commands_repair_the_halt():
    page = html.unescape(re.sub("</?span>", "", urllib.request.urlopen("http://127.0.0.1:9464/").read().decode()))
    diagnose, preview = re.findall(r'class="command"[^>]*>([^<]*)', page)[:2]
    assert diagnose == "sudo consumer-admin diagnose search-cache"
    sh(diagnose, code=3)
    [procedure] = re.findall(r"`([^`]* runbook [^`]*)`", sh("consumer-admin status", code=3))
    assert "## history_incompatible" in sh(procedure)
    [repair] = re.findall(r"`(.*)`", sh(preview))
    sh(repair.replace("REF", "INC-1"))
    until_status("1 following")


def a_group_reads_the_mirror_with_the_service_up_or_down_but_not_the_config():
    sh("groupadd readers; useradd -G readers app")
    sh(block(SOURCE, "Admitting a group", "reading.md"), cwd=STATE)
    drop_in = Path("/etc/systemd/system/witness-consumer.service.d/override.conf")
    drop_in.parent.mkdir()
    drop_in.write_text(block(SOURCE, "Let an application read the mirror"))
    sh("systemctl daemon-reload")
    restarted()
    count = f"sqlite3.connect('file:{MIRROR}?mode=ro', uri=True).execute('SELECT count(*) FROM memories').fetchone()[0]"
    for step in ("true", "systemctl stop witness-consumer", "consumer-admin verify search-cache"):
        sh(step)
        assert int(sh(f'runuser -u app -- python3 -c "import sqlite3; print({count})"')) > 0
    sh(f"runuser -u app -- cat {CONFIG}", code=1)


CHECKS = [
    the_nightly_verify_runs,
    a_crash_is_restarted_after_5_seconds,
    a_stopped_event_loop_starves_the_watchdog,
    a_stuck_handler_starves_the_watchdog,
    a_stuck_write_starves_the_watchdog,
    a_refused_config_or_destination_exits_2_and_is_not_restarted,
    an_unreachable_destination_starts_and_is_retried,
    loading_retrying_blocked_and_halted_streams_feed_the_watchdog,
    the_printed_commands_repair_the_halt,
    a_group_reads_the_mirror_with_the_service_up_or_down_but_not_the_config,
]


def passes(check):
    try:
        check()
    except Exception:
        print(f"FAILED {check.__name__}\n{traceback.format_exc()}{unit('StatusText')}")
        print(sh("journalctl -n 25 -o cat -u 'witness-consumer*'"))
        return False
    print(f"ok     {check.__name__}")
    return True


if __name__ == "__main__":
    print(sh("systemctl --version").splitlines()[0])
    if passes(the_install_works) and not [check for check in CHECKS if not passes(check)]:
        print(PASSED)
    time.sleep(1)  # for the console, before the power goes
