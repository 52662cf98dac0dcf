"""How the fixtures came to be. `make.py` plays it with the old build, and the tests replay only the sources' part."""

import contextlib
import hashlib
import json
from pathlib import Path
from random import Random

from consumer.sandbox import Server, SteamCall
from consumer.sandbox.steamcall.history import Cursors
from tests.effects.support import FiveSteps, Hook
from tests.support import free_port
from tests.support.world import World

QILBEE = ("waiting", "backfilling", "rebuilt", "repaired", "halted", "reconciling", "loading")
LARGE = ("backfilling", "reconciling", "loading")  # several pages, so that a job can stop halfway
ODD_TEXTS = ("Café naïve 茶叶卖完了", "before\0after", 'a "quoted" back\\slash\n', "")
HANDLER = """import itertools, os

batches = itertools.count()

def apply(batch, db):
    if os.environ.get("DIE") and next(batches):
        os._exit(9)
    db.execute("CREATE TABLE IF NOT EXISTS copied (stream TEXT, record_id TEXT, record TEXT)")
    for gone in [*batch.puts, *batch.removals]:
        db.execute("DELETE FROM copied WHERE stream = ? AND record_id = ?", [batch.stream, gone.record_id])
    for put in batch.puts:
        db.execute("INSERT INTO copied VALUES (?, ?, ?)", [batch.stream, put.record_id, put.json])
"""


class Fixed(Random):
    """Every draw depends on `step` alone, so it does not matter how many the sandbox makes, or in what order."""

    step = 0

    def getrandbits(self, k):
        return int.from_bytes(hashlib.shake_128(b"%d" % self.step).digest(k // 8 + 1)) % 2**k


class Story(World):
    """A subclass says what `old` does: run the old build, or repeat what it asked of the source."""

    names, fixtures = QILBEE, Path(__file__).with_name("format1")
    seconds_per_step = 0

    def __init__(self, folder, destination, made_at):
        super().__init__(folder, destination)
        self.made_at, self.steam = made_at, SteamCall()
        self.random = self.qilbee.random = self.steam.random = Fixed()
        self.qilbee.writer_id = "00000000-0000-4000-8000-000000000001"
        self.key = self.qilbee.issue_key()
        self.use_key(self.key)
        self.steam.project_id, self.steam.cursors = "prj_" + "a" * 32, Cursors(b"fixed")
        self.steam.limits.retention_seconds = 1e10
        self.steam_server = Server(self.steam, port=free_port()).start()
        (folder / "steam.key").write_text(self.steam.key)
        (folder / "shop.py").write_text(HANDLER)
        self.config["streams"] = {}
        for name in self.names:
            self.add_stream(name, name, handler="shop:apply")
        steam = {"url": self.steam_server.url, "api_key_file": "steam.key", "project_id": self.steam.project_id}
        self.config["streams"]["refreshes"] = {"source": "steamcall", "poll_seconds": 0.05, **steam}
        self.sources = {name: self.qilbee.partition(agent_id=name) for name in self.names}
        self.hook = Hook(self, rule=FiveSteps, streams=list(self.config["streams"]), message_bytes_max=16384)

    def old(self, *arguments, code=0, die=False, hook=None):
        raise NotImplementedError

    def do(self, write, *arguments, **options):
        self.random.step += 1
        return write(*arguments, **options)

    def create(self, name, count):
        return [self.do(self.sources[name].create, f"{name} {self.random.step}") for _ in range(count)]

    def play(self):
        with contextlib.ExitStack() as stack:
            for server in (self.qilbee, self.steam):
                stack.callback(setattr, server, "clock", server.clock)
                server.clock = lambda: self.made_at + self.random.step * self.seconds_per_step
            self._play()

    def old_once(self, *names, **options):
        self.old("run", "--once", *(f"--streams={name}" for name in names), **options)

    def old_reconcile(self, name, **options):
        self.old("reconcile", name, "--apply", "--evidence", "INC-1", **options)

    def _play(self):
        once, reconcile = self.old_once, self.old_reconcile
        do, sources, waiting = self.do, self.sources, self.sources["waiting"]
        ids = {name: self.create(name, 230 if name in LARGE else 6) for name in QILBEE}
        for text in ODD_TEXTS:
            do(waiting.create, text, tags=["odd\0", "茶"], secondary="zebra", metadata={"é": ["nul\0", 1]})
        do(waiting.create, "soon gone", valid_until_millis=self.made_at * 1000 + 120_000)
        do(waiting.create, "long lived", valid_until_millis=4_102_444_800_000)
        for source_id in ids["waiting"][:2]:
            do(waiting.derive, [source_id])
        self.cited = ids["waiting"][1]
        for _ in range(3):
            do(self.steam.finish)

        once("rebuilt")  # the receiver keeps a record that only a full notice can remove
        self.old("lose")
        do(sources["rebuilt"].delete, ids["rebuilt"][0])
        once("rebuilt", code=3)
        once("waiting", "repaired", "halted", "reconciling", "refreshes")
        once("backfilling", hook="none")
        backup = self.qilbee.backup()
        for name in ("repaired", "halted", "reconciling"):
            self.create(name, 12)
            do(sources[name].update, ids[name][0], "lost in the restore")
        once("repaired", "halted", "reconciling")
        self.restore(backup)

        for name in ("repaired", "halted", "reconciling"):
            self.create(name, 2)
        self.create("waiting", 3)
        do(waiting.update, ids["waiting"][0], "takes its derived record with it")
        do(waiting.delete, ids["waiting"][2])
        do(waiting.review, ids["waiting"][3], "rejected")
        do(waiting.review, ids["waiting"][4], "rejected")
        do(self.steam.finish)
        once("waiting", "refreshes", "repaired", "halted", "reconciling", hook="down", code=3)
        do(waiting.review, ids["waiting"][4], "approved")  # a put waits behind its own removal
        once("waiting", hook="down", code=1)
        reconcile("repaired", hook="down")
        reconcile("rebuilt", hook="down")
        reconcile("reconciling", hook="down", die=True)
        self.old("backfill", "backfilling", "--to", "indexer", hook="full")
        self.old("backfill", "backfilling", "--to", "handler", hook="down", die=True)
        once("loading", hook="down", die=True)

    def handled(self, name):
        return dict(self.rows("SELECT record_id, record FROM copied WHERE stream = ?", [name]))

    def received_refreshes(self):
        found = self.hook.cache.db.execute("SELECT record_id, record FROM cache WHERE stream = 'refreshes'")
        return {key: json.loads(record)["state"] for key, record in found}

    def close(self):
        super().close()
        self.hook.close()
        self.steam_server.stop()


class Format2Story(Story):
    """One restore, and a stream at each stage of the recovery from it."""

    names = ("waiting", "loading", "halted", "kept", "finished", "unfinished")
    fixtures = Path(__file__).with_name("format2")
    seconds_per_step = 0.002

    def _play(self):
        do, sources, once, restored = self.do, self.sources, self.old_once, self.names[2:]
        self.writer_key = do(self.qilbee.issue_key, capabilities=("memory_read", "memory_write", "memory_review"))
        (self.folder / "writer.key").write_text(self.writer_key)
        self.ids = ids = {name: self.create(name, 230 if name == "loading" else 6) for name in self.names}
        for text in ODD_TEXTS:
            do(sources["waiting"].create, text, secondary="zebra")
        do(sources["waiting"].derive, [ids["waiting"][0]])
        do(self.steam.finish)
        once("waiting", "refreshes", *restored)

        backup = self.qilbee.backup()
        for name in restored:
            lost = self.create(name, 3)
            do(sources[name].derive, [lost[0]], f"{name} derived")
            do(sources[name].update, ids[name][0], "lost in the restore")
            do(sources[name].delete, ids[name][1])
            do(sources[name].review, ids[name][2], "rejected")
        once(*restored)
        self.texts_before_the_restore = {name: self.texts(name) for name in restored}
        self.restore(backup)
        once(*restored, code=3)

        for name in restored[1:]:
            do(self.old_reconcile, name)
        put_back = ("--apply", "--key-file", "writer.key")
        do(self.old, "put-back", "finished", *put_back)
        once("kept", "finished", "unfinished")
        do(self.old, "put-back", "unfinished", *put_back, die="at its third write")
        self.create("waiting", 3)
        do(sources["waiting"].delete, ids["waiting"][1])
        once("waiting", hook="down", code=1)
        once("loading", hook="down", die=True)

    def texts(self, name):
        return sorted(json.loads(it)["payload"]["content"]["primary"] for it in self.sources[name].visible().values())
