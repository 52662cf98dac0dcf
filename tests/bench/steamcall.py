"""SteamCall's stream, against a plain client that commits once for each event."""

import json
import re
import sqlite3
import time
import urllib.request

from tests.bench.rig import Rig, report, usage
from tests.support import eventually

EVENTS = 100_000
COUNT = "SELECT json_extract(progress, '$.changes') FROM witness_streams"


def get(rig, route, **headers):
    project = re.search(r"prj_\w+", rig.config.read_text())[0]
    headers["X-API-Key"] = (rig.folder / "steamcall.key").read_text().strip()
    request = urllib.request.Request(f"{rig.urls['steamcall']}/v2/projects/{project}/events/{route}", headers=headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


def plain_rate(rig, cursor, count):
    db = sqlite3.connect(rig.folder / "plain.db")
    db.executescript(
        """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE seen (id TEXT PRIMARY KEY);
        CREATE TABLE refreshes (id TEXT PRIMARY KEY, state, outcome); CREATE TABLE witness (id PRIMARY KEY, cursor)"""
    )
    started, left, frame = time.monotonic(), count, {}
    with get(rig, "stream", Accept="text/event-stream", **{"Last-Event-ID": cursor}) as stream:
        while left:
            name, _, value = stream.readline().decode().rstrip("\n").partition(": ")
            frame[name] = value
            if not name and frame.pop("event", "").startswith("inventory."):
                event, left = json.loads(frame["data"]), left - 1
                with db:
                    db.execute("INSERT OR IGNORE INTO seen VALUES (?)", [event["id"]])
                    db.execute("REPLACE INTO refreshes VALUES (:refresh_id, :state, :outcome)", event["data"])
                    db.execute("REPLACE INTO witness VALUES (1, ?)", [frame["id"]])
    db.close()
    return count / (time.monotonic() - started)


def sse():
    with Rig("--source", "steamcall") as rig:
        cursor, mirror = json.load(get(rig, "checkpoint"))["cursor"], rig.mirror()

        def applied():
            return mirror.execute(COUNT).fetchall()[0][0]

        rig.call("write", count=EVENTS)
        daemon = rig.daemon()
        first = eventually(applied, every=0.002)
        started = time.monotonic()
        eventually(lambda: applied() == EVENTS, 120)
        rate, delays = (EVENTS - first) / (time.monotonic() - started), []
        for number in range(1, 51):
            time.sleep(0.05)
            started = time.monotonic()
            rig.call("write", count=1)
            eventually(lambda number=number: applied() == EVENTS + number, every=0.001)
            delays.append(time.monotonic() - started)
        plain = plain_rate(rig, cursor, EVENTS // 4)
        report("An SSE backlog of 100,000", f"{rate:,.0f}/s", f"{usage(daemon.pid)[1]:.0f} MB")
        report("  against a plain client", f"{rate / plain:.1f}x", f"{plain:,.0f}/s")
        report("  a lone event, slowest of 50", f"{max(delays) * 1000:.0f} ms")
