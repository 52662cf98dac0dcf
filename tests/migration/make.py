"""python -m tests.migration.make OLD_CONSUMER has that executable write the fixtures in format1/. It takes minutes."""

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

from tests.migration.story import Story
from tests.support import eventually
from tests.support.destinations import Cluster, PostgresSchema, SqliteFile

FIXTURES = Path(__file__).with_name("format1")
SCHEMA = "old_mirror"


class Recording(Story):
    def __init__(self, folder, destination, executable):
        super().__init__(folder, destination, int(time.time()))
        self.executable, self.requests = executable, []
        self.qilbee.observer = self.note

    def note(self, method, target, body, reply):
        if method == "POST" and "checkpoint" in target and not target.endswith("read") and reply.status == 200:
            self.requests[-1].append([target, body.decode()])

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
        if hook == "full":
            eventually(lambda: self.rows("SELECT 1 FROM witness_backfills WHERE records > 0"))
            process.kill()
        assert process.wait() == (-9 if hook == "full" else 9 if die else code), arguments


def contents(destination):
    if destination.kind == "sqlite":
        with contextlib.closing(sqlite3.connect(destination.path)) as db:
            db.execute("VACUUM")
        return destination.path.read_bytes()
    dump = destination.backup().replace(destination.schema.encode(), SCHEMA.encode())
    return re.sub(rb"(?m)^(--|\\(un)?restrict|SET transaction_timeout).*\n", b"", dump)  # for any server's psql


def make(executable, folder, destination):
    with contextlib.closing(Recording(folder, destination, executable)) as story:
        story.play()
        notes = {"made_at": story.made_at, "requests": story.requests, "received": story.hook.messages}
        (FIXTURES / f"{destination.kind}.json.xz").write_bytes(lzma.compress(json.dumps(notes).encode()))
        (FIXTURES / f"{destination.kind}.xz").write_bytes(lzma.compress(contents(destination)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Cluster()) as cluster:
        make(sys.argv[1], Path(folder), SqliteFile(Path(folder)))
        make(sys.argv[1], Path(folder), PostgresSchema(cluster))
