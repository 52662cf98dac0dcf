"""The soak's rounds. The number of records stays the same, so nothing in the worker has cause to grow."""

import random
import time
from collections import Counter

from tests.engine.support import at_rest, in_millis, reconcile
from tests.soak.gauges import sample
from tests.support import eventually

RECORDS = 2000
TICKS_A_ROUND = 150
TICK_SECONDS = 0.05
PATIENCE_SECONDS = 90
ROUTES = ["/diagnose", "/changes", "/batch", "/query", "/checkpoints"]
FAULTS = [
    {"status": 503},
    {"status": 429},
    {"status": 500, "handled": True},
    {"drop": "before"},
    {"drop": "after"},
    {"truncate": True},
    {"body": "<html>"},
    {"delay": 0.3},
    {"headers": {"Connection": "close"}},
]


class Soak:
    def __init__(self, world, seed):
        self.world, self.source, self.chance = world, world.source, random.Random(seed)
        self.ids = self.source.write(RECORDS, "creates")
        self.counts, self.samples = Counter(), []
        del world.stream["poll_seconds"], world.stream["commit_seconds"]
        self.daemon = world.start()

    def run(self, seconds):
        deadline = time.monotonic() + seconds
        self.settle()
        while time.monotonic() < deadline:
            backup, ids = self.world.qilbee.backup(), list(self.ids)
            for _ in range(TICKS_A_ROUND):
                self.tick()
            self.settle()
            self.counts["rounds"] += 1
            if self.counts["rounds"] % 2 == 0:
                self.restore(backup)
                self.ids = ids
            elif self.counts["rounds"] % 3 == 0:
                self.repair()  # of a stream that is sound, and that the daemon must hand over
        self.world.run("verify", "cache")
        assert self.daemon.stop().code == 0
        return self.samples

    def tick(self):
        source, chance, tip = self.source, self.chance, self.source.tip
        for record in chance.sample(self.ids, 8):
            source.update(record, " ".join(f"word{chance.randrange(5000)}" for _ in range(40)))
        source.delete(self.ids.pop(chance.randrange(RECORDS)))
        self.ids += source.write(1, "creates")
        source.derive(self.ids[-1:], valid_until_millis=in_millis(1))
        source.review(chance.choice(self.ids), chance.choice(["approved", "rejected"]))
        self.counts["events"] += source.tip - tip
        if chance.random() < 0.05:
            self.world.faults.add(chance.choice(ROUTES), **chance.choice(FAULTS))
            self.counts["faults"] += 1
        if chance.random() < 0.01:
            self.world.server.drop_connections()
        if chance.random() < 0.1:
            self.world.get(chance.choice(["/metrics", "/livez", "/status", "/"]))
        self.samples.append(sample(self.daemon.pid, self.world.destination.path))
        time.sleep(TICK_SECONDS)

    def settle(self):
        self.world.faults.clear()
        eventually(lambda: self.world.state() == ("following", None) and at_rest(self.world), PATIENCE_SECONDS, 0.2)

    def restore(self, backup):
        self.world.restore(backup, keep_checkpoints=self.chance.random() < 0.5)
        self.world.until_state("halted", "history_incompatible", seconds=PATIENCE_SECONDS)
        self.counts["restores"] += 1
        self.repair()

    def repair(self):
        reconcile(self.world)
        self.world.run("history", "cache", "--export", f"lost-{self.counts['reconciles']}.jsonl", "--prune")
        self.counts["reconciles"] += 1
        self.settle()
