"""Ways to watch the worker's requests, to hold one up, and to act as another client of the server."""

import json
import threading
import time
import uuid
from functools import partial
from typing import Any, NamedTuple

from tests.support import eventually
from tests.support.world import STREAM

DAY = 86400


class Exchange(NamedTuple):
    route: str  # the last word of the path
    request: Any
    status: int
    answer: Any
    at: float
    path: str


class Traffic(list):
    """Every request from now on, in the order answered."""

    def __init__(self, world):
        world.qilbee.observer = self._note

    def _note(self, method, path, body, reply):
        answer = None if reply.injected else reply.json()
        route = path.rpartition("/")[2]
        self.append(Exchange(route, json.loads(body or "null"), reply.status, answer, time.monotonic(), path))

    def to(self, route):
        return [exchange for exchange in self if exchange.route == route]

    def routes(self):
        return [exchange.route for exchange in self]

    def ids_read(self):
        return [key for read in self.to("batch") for key in read.request["record_ids"]]


class Gate:
    """A fault's `before` or `after` that holds its request until the test opens it."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()

    def __call__(self):
        self._reached.set()
        self._opened.wait(60)

    def until_reached(self):
        eventually(self._reached.is_set)

    def open(self):
        self._opened.set()


def in_millis(seconds):
    return int((time.time() + seconds) * 1000)


def skew_clock(path):
    true_time = time.time
    time.time = lambda: true_time() + float(path.read_text())


def set_skew(world, seconds):
    """A worker started with this as its `before` has a wall clock that is off by the last seconds given."""
    (world.folder / "skew.new").write_text(str(seconds))
    return partial(skew_clock, (world.folder / "skew.new").replace(world.folder / "skew"))


def shift_clocks(world, seconds):
    """As `set_skew`, and the server's clock moves too."""
    world.qilbee.clock = lambda: time.time() + seconds
    return set_skew(world, seconds)


def loaded(world, count=5):
    """Leaves a mirror that is in step, and returns its records' ids."""
    ids = world.source.write(count, "creates")
    world.once()
    return ids


def following(world, **options):
    """Starts the daemon, and waits until it has nothing left to do."""
    daemon = world.start(**options)
    until_idle(world)
    return daemon


def at_rest(world):
    unsettled = world.rows("SELECT 1 FROM witness_notes WHERE due IS NOT NULL LIMIT 1")
    owed = unsettled or world.progress().get("verify_due", True)
    return not owed and world.checkpoint() == world.source.tip and world.mirror() == world.source.visible()


def until_idle(world):
    eventually(lambda: world.state() == ("following", None) and at_rest(world))


def until_polled(world, times=3):
    """Lets a running daemon make some more diagnoses: a way to wait for something not to happen."""
    wanted = world.qilbee.count("/diagnose") + times
    eventually(lambda: world.qilbee.count("/diagnose") >= wanted)


def stored_ids(world):
    return {row[0] for row in world.rows("SELECT record_id FROM witness_records")}


def halts(world, reason):
    """Runs once, to a halt that leaves the mirror and the server's checkpoint alone. Returns its message."""
    before = world.mirror(), world.source.checkpoint(STREAM)
    said = world.once(code=3).logs("halted")[-1]["message"]
    assert world.state() == ("halted", reason)
    assert (world.mirror(), world.source.checkpoint(STREAM)) == before
    return said


def reconcile(world, **options):
    return world.run(
        "reconcile", STREAM, "--allow-revived", "--apply", "--evidence", str(uuid.uuid4()), "--json", **options
    )


def move_checkpoint(world, sequence, evidence=None):
    """As another holder of the key would: a commit or, with evidence, a recovery."""
    current = world.source.checkpoint(STREAM) or {"revision": 0, "checkpoint_digest": None}
    command = {
        "contract_version": 2,
        "idempotency_key": str(uuid.uuid4()),
        "consumer_id": STREAM,
        "expected_revision": current["revision"],
        "expected_checkpoint_digest": current["checkpoint_digest"],
        "cursor": world.source.cursor(sequence),
    } | ({"evidence_ref": evidence} if evidence else {})
    headers = {"authorization": f"Bearer {world.qilbee.key}", "content-type": "application/json"}
    body = json.dumps({"scope": world.source.scope, "command": command}).encode()
    reply = world.qilbee.handle("POST", "/api/v2/memory/checkpoints" + ("/recover" if evidence else ""), headers, body)
    assert reply.status == 200, reply.body
