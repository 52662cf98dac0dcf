"""The soak's rounds. The number of records stays the same, so only marks and kept rows have cause to grow."""

import contextlib
import itertools
import random
import time
from collections import Counter

from consumer.net.listener import Outgoing
from tests.effects.support import Hook
from tests.engine.support import at_rest, in_millis, reconcile
from tests.groups.support import agent, discover, grouped, member
from tests.sinks.support import Redis
from tests.soak.gauges import LASTING_BYTES, sample

RECORDS = 2000
MEMBERS = 3  # of the group, which gains one in each of the first rounds
TICKS_A_ROUND = 150
TICK_SECONDS = 0.05
PATIENCE_SECONDS = 90
ROUTES = ["/diagnose", "/changes", "/batch", "/checkpoints"]
SCAN_ROUTE = "/query"  # only a reconcile and the verify after it ask for this
FAULTS = {
    "503": {"status": 503},
    "429": {"status": 429},
    "500 after the write": {"status": 500, "handled": True},
    "lost request": {"drop": "before"},
    "lost answer": {"drop": "after"},
    "cut answer": {"truncate": True},
    "HTML answer": {"body": "<html>"},
    "slow answer": {"delay": 0.3},
    "closed connection": {"headers": {"Connection": "close"}},
}
REFUSALS = [429, 500, 503]
# Each is counted when it takes effect, not when it is set up.
KINDS = [
    *FAULTS,
    *(f"fault on {route}" for route in [*ROUTES, SCAN_ROUTE]),
    *(f"receiver's {status}" for status in REFUSALS),
    "dropped connections",
    "Redis restart",
    "whole restore",
    "restore that kept checkpoints",
    "reconcile of a sound stream",
]


class Soak(contextlib.ExitStack):
    def __init__(self, world, seed):
        super().__init__()
        self.world, self.source, self.chance = world, world.source, random.Random(seed)
        self.ids = self.source.write(RECORDS, "creates")
        self.counts, self.fired, self.samples = Counter(), dict.fromkeys(KINDS, 0), []
        self.faults, self.routes, self.refusals = map(itertools.cycle, (FAULTS, ROUTES, REFUSALS))
        self.queued = []
        del world.stream["poll_seconds"], world.stream["commit_seconds"]
        grouped(world)
        world.config["streams"]["cache"] = world.stream
        self.members, self.lasting_bytes = {}, 0
        self.hook = self.enter_context(contextlib.closing(Hook(world)))
        self.redis = self.enter_context(contextlib.closing(Redis(world.folder)))
        world.config["sinks"] = {"redis": {"url": self.redis.url}}
        self.daemon = world.start()

    def run(self, seconds):
        deadline = time.monotonic() + seconds
        self.settle()
        while time.monotonic() < deadline:
            if (number := len(self.members)) < MEMBERS:
                self.members[member(number)] = agent(self.world, f"clerk-{number}")
                discover(self.world)
            backup, ids = self.world.qilbee.backup(), list(self.ids)
            crash = self.chance.randrange(TICKS_A_ROUND) if self.counts["rounds"] % 3 == 0 else None
            for number in range(TICKS_A_ROUND):
                self.tick()
                if number == crash:
                    self.restart_redis()
            self.settle()
            self.counts["rounds"] += 1
            if self.counts["rounds"] % 2 == 0:
                self.restore(backup)
                self.ids = ids
            elif self.counts["rounds"] % 3 == 0:
                self.repair()  # the daemon must hand the stream over
                self.fired["reconcile of a sound stream"] += 1
        for name in self.sources():
            self.world.run("verify", name)
            self.world.run("verify", name, "--sink", "redis")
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
        other = chance.choice(list(self.members.values()))
        other.update(chance.choice(list(other.visible())), f"word{chance.randrange(5000)}")
        self.counts["events"] += source.tip - tip + 1
        if chance.random() < 0.05:
            self.add_fault(next(self.routes))
        if chance.random() < 0.01:
            self.fired["dropped connections"] += bool(self.world.server.connections_open)
            self.world.server.drop_connections()
        if chance.random() < 0.01:
            self.hook.before = self.refuse
        elif chance.random() < 0.2:
            self.hook.recover()
        if chance.random() < 0.1:
            page = chance.choice(["/metrics", "/livez", "/status", "/"])
            assert self.world.get(page), f"The daemon did not answer for {page}."
        self.samples.append(sample(self.daemon.pid, self.world.destination.path, self.lasting_bytes))
        time.sleep(TICK_SECONDS)

    def add_fault(self, route):
        kind = next(self.faults)
        self.queued.append((kind, self.world.faults.add(route, **FAULTS[kind])))

    def refuse(self, message):
        status = next(self.refusals)
        self.fired[f"receiver's {status}"] += 1
        return Outgoing(status)

    def restart_redis(self):
        held = self.redis.client.dbsize()
        self.redis.close()
        self.redis.start()  # empty
        self.fired["Redis restart"] += held > 0

    def sources(self):
        return {"cache": self.source} | self.members

    def settle(self):
        """Every copy must come to equal the source."""
        self.world.faults.clear()
        for kind, fault in self.queued:
            self.fired[kind] += fault.fired
            self.fired[f"fault on {fault.route_suffix}"] += fault.fired
        self.queued.clear()
        self.hook.recover()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while behind := list(self.behind()):
            assert time.monotonic() < deadline, f"Still unlike the source: {', '.join(behind)}."
            time.sleep(0.2)
        self.counts["messages"] += len(self.hook.messages)
        del self.hook.messages[:], self.hook.requests[:]
        [(self.lasting_bytes,)] = self.world.rows(LASTING_BYTES)

    def behind(self):
        for name, source in self.sources().items():
            records = source.visible()
            checks = {
                "state": self.world.state(name) == ("following", None) and (name != "cache" or at_rest(self.world)),
                "mirror": self.world.mirror(name) == records,
                "receiver": self.hook.equals(source, name),
                "sink": self.redis.records(name) == records and self.redis.status(name).get("verified_at"),
            }
            yield from (f"{name}'s {what}" for what, right in checks.items() if not right)

    def restore(self, backup):
        partly = self.counts["restores"] % 2 == 1
        self.world.restore(backup, keep_checkpoints=partly)
        for name in self.sources():
            self.world.until_state("halted", "history_incompatible", name, PATIENCE_SECONDS)
        self.fired["restore that kept checkpoints" if partly else "whole restore"] += 1
        evidence = f"restore {self.counts['restores']}"
        self.world.run("reconcile", "support.*", "--all-halted", "--allow-revived", "--apply", "--evidence", evidence)
        self.counts["restores"] += 1
        self.repair()

    def repair(self):
        self.add_fault(SCAN_ROUTE)
        reconcile(self.world)
        for name in self.sources():
            self.world.run("history", name, "--export", f"lost-{name}-{self.counts['reconciles']}.jsonl", "--prune")
        self.counts["reconciles"] += 1
        self.settle()
