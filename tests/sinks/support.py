"""A real Redis, and a user's sink that keeps a SQLite file."""

import contextlib
import json
import sqlite3
import subprocess
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from consumer import Put
from consumer.delivery import sender
from tests.support import eventually, free_port, tool


class Redis:
    def __init__(self, folder, *options):
        self.folder, self.port, self._options = folder, free_port(), options
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis("127.0.0.1", self.port, decode_responses=True, retry=Retry(NoBackoff(), 0))
        self.start()

    def start(self):
        """From its last snapshot, if it has one."""
        command = [tool("redis-server", "redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._process = subprocess.Popen([*command, *self._options], cwd=self.folder, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def close(self):
        self._process.kill()
        self._process.wait()
        self.client.close()

    def records(self, stream="cache"):
        keys = self.client.keys(start := f"memory:{stream}:*")
        return {key.removeprefix(start[:-1]): text for key, text in zip(keys, self.client.mget(keys), strict=True)}

    def status(self, stream="cache"):
        return json.loads(self.client.get(f"memory:{stream}") or "{}")

    def until_equal(self, source, state="following"):
        def in_step():
            status = self.status()
            return status.get("state") == state and status["verified_at"] and self.records() == source.visible()

        eventually(in_step)


COMPARE_OFTEN = {f"{sender.__name__}.CHECK_SECONDS": 0.2}


class FileSink:
    """It fails on a record whose text has "poison", and hangs while there is a file called "hang"."""

    def __init__(self, path="sink.db"):
        self.db = sqlite3.connect(path)
        self.db.executescript("""
            CREATE TABLE IF NOT EXISTS held (stream PRIMARY KEY, position);
            CREATE TABLE IF NOT EXISTS records (stream, id, json, expiry, epoch, PRIMARY KEY (stream, id));
            CREATE TABLE IF NOT EXISTS verified (stream PRIMARY KEY, millis);
            CREATE TABLE IF NOT EXISTS opened (once); INSERT INTO opened VALUES (1)""")

    def position(self, stream):
        return self.db.execute("SELECT coalesce(max(position), 0) FROM held WHERE stream = ?", [stream]).fetchone()[0]

    def write(self, batch):
        eventually(lambda: not Path("hang").exists(), 60)
        if self.position(batch.stream) != batch.previous:
            raise RuntimeError("another position")
        with self.db:
            for put in batch.puts:
                if "poison" in put.json:
                    raise ValueError(put.json)
                row = [batch.stream, put.record_id, put.json, put.expires_at_millis, batch.epoch]
                self.db.execute("REPLACE INTO records VALUES (?, ?, ?, ?, ?)", row)
            for gone in batch.removals:
                self.db.execute("DELETE FROM records WHERE stream = ? AND id = ?", [batch.stream, gone.record_id])
            self.db.execute("REPLACE INTO held VALUES (?, ?)", [batch.stream, batch.position])

    def report(self, status):
        with self.db:
            self.db.execute("REPLACE INTO verified VALUES (?, ?)", [status.stream, status.verified_at_millis])

    def sweep(self, stream, epoch):
        with self.db:
            self.db.execute("DELETE FROM records WHERE stream = ? AND epoch < ?", [stream, epoch])

    def contents(self, stream):
        return [Put(*row) for row in self.db.execute("SELECT id, json, expiry FROM records WHERE stream = ?", [stream])]


def filed(world, query="SELECT id, json FROM records"):
    with contextlib.closing(sqlite3.connect(world.folder / "sink.db")) as db, contextlib.suppress(sqlite3.Error):
        return dict(db.execute(query))
