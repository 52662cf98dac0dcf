"""A sandbox in its own process, and the installed command timed against it."""

import contextlib
import hashlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from consumer.sandbox.host import Remote
from tests.support import eventually, free_port

COMMAND = os.environ.get("CONSUMER") or str(Path(sys.executable).with_name("consumer"))
STREAM = "search-cache"
REAL_PACE = {"latency_ms": 1, "read_ms": 4}  # QilbeeDB's makers measured 4.05 ms for a read of 100 records


class Run(NamedTuple):
    seconds: float  # for the worker, from its first request to its exit; else from a cold start
    cpu: float
    megabytes: float
    server_cpu: float
    log: str

    def until(self, event):
        """Seconds from the first line of the log to that event's."""
        lines = [json.loads(line) for line in self.log.splitlines()]
        return logged_at(next(line for line in lines if line["event"] == event)) - logged_at(lines[0])

    def cost(self):
        return f"{self.megabytes:.0f} MB; CPU {self.cpu:.1f} s, sandbox {self.server_cpu:.1f} s"


def logged_at(line):
    return datetime.fromisoformat(line["time"]).timestamp()


def report(what, figure, note=""):
    print(f"{what:<58} {figure:>16}  {note}", flush=True)


class Rig(contextlib.ExitStack):
    """Its streams have loaded an empty scope, unless `blank`, so that whatever is written is a backlog."""

    def __init__(self, *options, destination=None, settings="", blank=False):
        super().__init__()
        self.folder, self.port = Path(self.enter_context(tempfile.TemporaryDirectory())), free_port()
        self.latency_ms, self.config, self._mirror = 0, self.folder / "config.toml", None
        listen = ["--port", "0", "--records", "0", "--ops-listen", f"127.0.0.1:{self.port}"]
        self.background(COMMAND, "sandbox", "--dir", ".", *listen, *options)
        eventually(self.config.exists)
        self.call = Remote(self.folder).call
        text = self.config.read_text() + settings
        self.config.write_text(text.replace('url = "mirror.db"', destination) if destination else text)
        self.urls = self.call("stats", records=False)["urls"]
        for number in range(text.count('source = "qilbeedb"')):
            self.call("activate", agent_id=f"clerk-{number + 1}" if number else "clerk")
        if not blank:
            self.once()

    def background(self, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, cwd=self.folder, **quiet)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def daemon(self):
        return self.background(COMMAND, "run")

    def write(self, count, mix="mixed", **shape):
        return self.call("write", count=count, mix=mix, **shape)

    def delay(self, latency_ms, **settings):
        self.latency_ms = latency_ms
        self.call("settings", latency_ms=latency_ms, **settings)

    def command(self, *arguments, code=0, executable=COMMAND):
        server_cpu, started = self.call("stats", records=False)["cpu_seconds"], time.time()
        process = subprocess.Popen([executable, *arguments], cwd=self.folder, stdout=subprocess.DEVNULL, stderr=-1)
        log = process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode, ended = os.waitstatus_to_exitcode(status), time.time()
        assert process.returncode == code, log
        if arguments[0] in ("run", "-c"):  # its first line follows its first two requests
            started = logged_at(json.loads(log.splitlines()[0])) - 2 * self.latency_ms / 1000
        server_cpu = self.call("stats", records=False)["cpu_seconds"] - server_cpu
        megabytes = usage.ru_maxrss * 1024 / 1e6
        return Run(ended - started, usage.ru_utime + usage.ru_stime, megabytes, server_cpu, log)

    def once(self):
        return self.command("run", "--once")

    def baseline(self):
        """The baseline's rate on the same backlog."""
        script = Path(__file__).with_name("baseline.py")
        command = [sys.executable, script, self.urls["qilbeedb"], "api.key", "baseline.db", "baseline"]
        result = json.loads(subprocess.run(command, cwd=self.folder, check=True, capture_output=True).stdout)
        return result["events"] / result["seconds"]

    def mirror(self):
        return self.enter_context(contextlib.closing(sqlite3.connect(self.folder / "mirror.db", timeout=30)))

    def seconds_to_show(self, mirror, suffix=""):
        """Writes one record, and waits for it. `suffix` picks another stream, such as "-2"."""
        started, key = time.monotonic(), self.write(1, "creates", agent_id=f"clerk{suffix}")["first_record_id"]
        query = "SELECT 1 FROM memories WHERE stream = ? AND record_id = ?"
        eventually(lambda: mirror.execute(query, [STREAM + suffix, key]).fetchall(), every=0.002)
        return time.monotonic() - started

    def rows(self, query, params=()):
        self._mirror = self._mirror or self.mirror()
        return self._mirror.execute(query, params).fetchall()

    def check(self, rows=None):
        """A figure counts only if the mirror is right. `rows` queries a destination other than the SQLite file."""
        rows, digest, after = rows or self.rows, hashlib.sha256(), ""
        query = """SELECT record_id, record FROM witness_records WHERE record_id > ?
            AND stream_id = (SELECT id FROM witness_streams WHERE name = ?) ORDER BY record_id LIMIT 50"""
        while page := rows(query, [after, STREAM]):  # in pages, since a child's peak memory starts from ours
            digest.update("".join(record + "\n" for _, record in page).encode())
            after = page[-1][0]
        assert digest.hexdigest() == self.call("stats")["digest"], "the mirror differs from the sandbox"


def usage(pid):
    """CPU seconds of all its threads, and peak megabytes, from Linux's /proc."""
    nanoseconds = sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    peak = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM"))
    return nanoseconds / 1e9, int(peak.split()[1]) * 1024 / 1e6


def share_of_a_core(pid, wait):
    (before, _), started = usage(pid), time.monotonic()
    wait()
    return (usage(pid)[0] - before) / (time.monotonic() - started)
