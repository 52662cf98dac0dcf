"""python -m tests.migration.make FORMAT OLD_CONSUMER has that executable write the fixtures of format 1 or 2."""

import contextlib
import json
import lzma
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.migration.story import Format2Story, Story
from tests.support import eventually
from tests.support.destinations import Cluster, PostgresSchema, SqliteFile

SCHEMA = "old_mirror"
WRITES = ("/commands", "/reviews")


class Recording(Story):
    def __init__(self, folder, destination, executable):
        super().__init__(folder, destination, int(time.time()))
        self.executable, self.requests = executable, []
        self.qilbee.observer = self.note

    def note(self, method, target, body, reply):
        is_write = target.endswith(WRITES)
        if method == "POST" and reply.status < 300 and (is_write or ("checkpoint" in target and target[-4:] != "read")):
            self.requests[-1].append([target, body.decode()])
            self.random.step += is_write  # so that the next record gets an id of its own

    def old(self, *arguments, code=0, die=False, hook=None):
        """`hook` says that the webhook is not in the config, or that it is down, or down with a small outbox too."""
        self.requests.append([])
        if arguments == ("lose",):
            return self.destination.lose()
        self.hook.fail() if hook else self.hook.recover()
        bound = {"outbox_records_max": 100} if hook == "full" else {}
        self.config["webhooks"] = {} if hook == "none" else {"indexer": self.hook.settings | bound}
        self.save()
        process = subprocess.Popen(
            [self.executable, *arguments], cwd=self.folder, env=os.environ | ({"DIE": "1"} if die else {})
        )
        if die == "at its third write":  # The source makes that write, and the answer is lost.
            self.faults.add("/commands", skip=2, after=process.kill)
            assert process.wait() == -9
            return
        if hook == "full":
            eventually(lambda: self.rows("SELECT 1 FROM witness_backfills WHERE records > 0"))
            process.kill()
        assert process.wait() == (-9 if hook == "full" else 9 if die else code), arguments


class Format2Recording(Recording, Format2Story):
    pass


def contents(destination):
    if destination.kind == "sqlite":
        with contextlib.closing(sqlite3.connect(destination.path)) as db:
            db.execute("VACUUM")
        return destination.path.read_bytes()
    dump = destination.backup().replace(destination.schema.encode(), SCHEMA.encode())
    return re.sub(rb"(?m)^(--|\\(un)?restrict|SET transaction_timeout).*\n", b"", dump)  # for any server's psql


def make(recording, executable, folder, destination):
    with contextlib.closing(recording(folder, destination, executable)) as story:
        story.play()
        notes = {"made_at": story.made_at, "requests": story.requests, "received": story.hook.messages}
        (story.fixtures / f"{destination.kind}.json.xz").write_bytes(lzma.compress(json.dumps(notes).encode()))
        (story.fixtures / f"{destination.kind}.xz").write_bytes(lzma.compress(contents(destination)))


if __name__ == "__main__":
    recording = {"1": Recording, "2": Format2Recording}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Cluster()) as cluster:
        make(recording, sys.argv[2], Path(folder), SqliteFile(Path(folder)))
        make(recording, sys.argv[2], Path(folder), PostgresSchema(cluster))
