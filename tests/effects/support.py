"""Handlers and a receiver for the tests."""

import base64
import contextlib
import json
import runpy
import textwrap
from pathlib import Path

from standardwebhooks import Webhook, WebhookVerificationError

from consumer.net.listener import Listener, Outgoing
from consumer.store import cursors, open_database
from tests.support import free_port

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
SECRET, NEXT_SECRET = (f"whsec_{base64.b64encode(letter * 32).decode()}" for letter in (b"a", b"b"))
Cache = runpy.run_path(EXAMPLES / "cache_receiver.py")["Cache"]

COUNTING = """
    db.execute("CREATE TABLE IF NOT EXISTS counted (event_id TEXT PRIMARY KEY, times INTEGER)")
    for change in batch.changes:
        db.execute(
            "INSERT INTO counted VALUES (?, 1) ON CONFLICT (event_id) DO UPDATE SET times = counted.times + 1",
            [change.id],
        )
"""
NOTING = """
    db.execute("CREATE TABLE IF NOT EXISTS noted (batch TEXT, record_id TEXT, what TEXT)")
    seen = [(put.record_id, "put") for put in batch.puts] + [(r.record_id, r.reason) for r in batch.removals]
    for record_id, what in seen:
        db.execute("INSERT INTO noted VALUES (?, ?, ?)", [batch.reason, record_id, what])
"""
COPYING = """
    db.execute("CREATE TABLE IF NOT EXISTS copied (record_id TEXT PRIMARY KEY, record TEXT)")
    for gone in [*batch.puts, *batch.removals]:
        db.execute("DELETE FROM copied WHERE record_id = ?", [gone.record_id])
    for put in batch.puts:
        db.execute("INSERT INTO copied VALUES (?, ?)", [put.record_id, put.json])
"""


def copied(world):
    return dict(world.rows("SELECT record_id, record FROM copied"))


def use_handler(world, *bodies):
    """Writes `apply(batch, db)` beside the config, and names it there."""
    body = "\n".join(textwrap.indent(textwrap.dedent(part), "    ") for part in bodies)
    header = "import contextlib, os, sys, time\n\ndef apply(batch, db):\n"
    (world.folder / "shop.py").write_text(header + body)
    for stale in world.folder.glob("__pycache__/*"):
        stale.unlink()
    world.stream["handler"] = "shop:apply"


class FiveSteps(Cache):
    """A receiver that keeps no witness: it ignores what is not above its last sequence, and knows no `previous`."""

    def apply(self, message):
        if "sequence" in (data := message["data"]):
            reached = self.db.execute("SELECT sequence FROM reached WHERE stream = ?", [data["stream"]]).fetchone()
            if data["sequence"] > (reached[0] if reached else 0):
                super().apply(message | {"data": data | {"previous": None}})


class Hook:
    """A webhook in the config, and the documented receiver behind it.

    `before` and `after` see each message around its storing, and may return an answer to give instead.
    """

    def __init__(self, world, name="indexer", *, rule=Cache, **settings):
        self.secret, self.cache = SECRET, rule(":memory:")
        self.requests, self.messages = [], []
        self.before = self.after = lambda message: None
        self.address = f"127.0.0.1:{free_port()}"
        self.secret_file = world.folder / f"{name}.secret"
        self.secret_file.write_text(SECRET + "\n")
        self.settings = {"url": f"http://{self.address}/hook", "secret_file": self.secret_file.name, **settings}
        world.config.setdefault("webhooks", {})[name] = self.settings
        self._listener = Listener(self.address, self._answer, what=name, body_bytes_max=2**25)
        self._listener.start()

    def fail(self, status=500, **headers):
        self.before = lambda message: Outgoing(status, headers=[(k.replace("_", "-"), v) for k, v in headers.items()])

    def recover(self):
        self.before = self.after = lambda message: None

    def header(self, name):
        return [dict(request.headers).get(name) for request in self.requests]

    def types(self):
        return [message["type"] for message in self.messages]

    def puts(self):
        return [put for message in self.messages for put in message["data"].get("puts", ())]

    def equals(self, source, stream="cache"):
        with self.cache.turn:
            ours = self.cache.db.execute("SELECT record_id, record FROM cache WHERE stream = ?", [stream]).fetchall()
        return {k: json.loads(v) for k, v in ours} == {k: json.loads(v) for k, v in source.visible().items()}

    def close(self):
        self._listener.close()

    def _answer(self, request):
        self.requests.append(request)
        try:
            message = Webhook(self.secret).verify(request.body, dict(request.headers))
        except WebhookVerificationError:
            return Outgoing(401)
        if refusal := self.before(message):
            return refusal
        if (last := self.cache.apply(message)) is not None:
            return Outgoing(409, json.dumps({"sequence": last}).encode())
        self.messages.append(message)
        return self.after(message) or Outgoing(204)


def queues(world, *arguments):
    return world.run("outbox", *arguments, "--json").json()["queues"]


def waiting(world):
    return [cursor.name for cursor in stored_cursors(world, behind=True)]


def attempts(world):
    return [cursor.state.retry.attempts for cursor in stored_cursors(world)]


def stored_cursors(world, **options):
    if not world.destination.exists():
        return []
    database = open_database(world.destination.url, "read", world.destination.settings.get("schema"))
    with contextlib.closing(database), database.read() as sql:
        return cursors.find(sql, **options)
