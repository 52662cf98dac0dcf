"""What a handler, webhooks and Redis cost."""

import contextlib
import sys

from tests.bench.following import catch_up
from tests.bench.rig import STREAM, Rig, report, usage
from tests.sinks.support import Redis
from tests.support import eventually, free_port

HOOK = '\n[webhooks.sink]\nurl = "http://127.0.0.1:{}/"\nsecret_file = "hook.secret"\n'
RECEIVER = """
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Sink(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(204)
        self.end_headers()

HTTPServer(("127.0.0.1", int(sys.argv[1])), Sink).serve_forever()
"""


def with_webhook(rig, listening=True):
    port = free_port()
    (rig.folder / "hook.secret").write_text("whsec_" + "YmVuY2ht" * 4)
    rig.config.write_text(rig.config.read_text() + HOOK.format(port))
    if listening:
        rig.background(sys.executable, "-c", RECEIVER, str(port))


def effects():
    plain, _, _ = catch_up(100_000)
    with Rig() as rig:
        (rig.folder / "idle_handler.py").write_text("def apply(batch, db):\n    pass\n")
        rig.config.write_text(rig.config.read_text() + 'handler = "idle_handler:apply"\n')
        rig.write(100_000)
        rate = 100_000 / rig.once().seconds
        report("An empty handler", f"{rate / plain:.0%}", f"of {plain:,.0f}/s with no effects; target 85%")
    with Rig() as rig:
        with_webhook(rig)
        rig.write(100_000)
        run = rig.once()
        report("A receiver on loopback", f"{100_000 / run.seconds / plain:.0%}", f"{run.cost()}; target 33%")
        [(count,)] = rig.mirror().execute("SELECT count(*) FROM memories")
        run = rig.command("backfill", STREAM, "--to", "sink")
        report("Backfill to it", f"{count / run.seconds:,.0f}/s", run.cost())


def redis():
    plain, _, _ = catch_up(100_000)
    with Rig() as rig, contextlib.closing(Redis(rig.folder)) as cache:
        rig.config.write_text(rig.config.read_text() + f'\n[sinks.cache]\nurl = "{cache.url}"\n')
        rig.write(100_000)
        run = rig.once()
        rig.command("verify", STREAM, "--sink", "cache")
        share = f"{100_000 / run.seconds / plain:.0%}"
        report("Redis on loopback", share, f"of {plain:,.0f}/s with no effects; {run.cost()}; target 70%")
        count = cache.client.dbsize()
        cache.client.flushall()
        run = rig.once()
        report("Refilling it", f"{count / run.seconds:,.0f}/s", run.cost())


def full_outbox():
    with Rig() as rig:
        with_webhook(rig, listening=False)
        rig.write(1_100_000, "creates")
        daemon, mirror = rig.daemon(), rig.mirror()
        eventually(lambda: mirror.execute("SELECT 1 FROM stream_status WHERE state = 'blocked'").fetchall(), 600, 1)
        report("Peak memory with 1,000,000 records in the outbox", f"{usage(daemon.pid)[1]:.0f} MB", "target 100 MB")
