"""What a handler, webhooks and Redis cost."""

import contextlib
import sys
import time

from tests.bench.following import catch_up
from tests.bench.rig import STREAM, Rig, report
from tests.sinks.support import Redis
from tests.support import eventually, free_port

HOOK = '\n[webhooks.sink]\nurl = "http://127.0.0.1:{}/"\nsecret_file = "hook.secret"\n'
RECEIVER = """
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

tally = open("received", "wb", buffering=0)

class Sink(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    records = 0

    def do_POST(self):
        Sink.records += self.rfile.read(int(self.headers["content-length"])).count(b'"record_id"')
        tally.seek(0)
        tally.write(b"%d" % Sink.records)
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
        report("An empty handler", f"{rate / plain:.0%}", f"of {plain:,.0f}/s with no effects")
    with Rig() as rig:
        with_webhook(rig)
        rig.write(100_000)
        run = rig.once()
        assert int((rig.folder / "received").read_text()) >= rig.call("stats")["visible"]
        report("A receiver on loopback", f"{100_000 / run.seconds / plain:.0%}", f"{run.cost()}")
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
        report("Redis on loopback", share, f"of {plain:,.0f}/s with no effects; {run.cost()}")
        count = cache.client.dbsize()
        cache.client.flushall()
        run = rig.once()
        report("Refilling it", f"{count / run.seconds:,.0f}/s", run.cost())


def dead_receiver():
    """`run --once` would wait for the receiver, so both rates are a daemon's."""
    plain, dead = daemon_rate(webhook=False), daemon_rate(webhook=True)
    report("A dead receiver", f"{dead / plain:.0%}", f"of {plain:,.0f}/s with no effects")


def daemon_rate(webhook):
    with Rig() as rig:
        if webhook:
            with_webhook(rig, listening=False)
        rig.write(100_000)
        tip = rig.call("stats", records=False)["tips"]["qilbeedb"]
        rig.daemon()

        def applied():
            return rig.rows("SELECT json_extract(progress, '$.changes') FROM witness_streams")[0][0]

        first = eventually(applied, every=0.002)
        started = time.monotonic()
        eventually(lambda: applied() == tip, 120, 0.01)
        rate = (tip - first) / (time.monotonic() - started)
        rig.check()
        return rate


def delivering():
    runs = []
    for count in (100_000, 1_000_000):
        with Rig() as rig:
            rig.write(count, "creates")
            rig.once()
            with_webhook(rig)  # a new webhook gets the whole mirror
            runs.append(rig.once())
            assert int((rig.folder / "received").read_text()) >= rig.call("stats")["visible"]
    small, large = runs
    note = f"{large.megabytes / small.megabytes - 1:+.0%} on 100,000; {1_000_000 / large.seconds:,.0f}/s"
    report("Delivering 1,000,000", f"{large.megabytes:.0f} MB", note)
