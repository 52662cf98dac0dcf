"""A receiver that keeps a cache equal to the source. Run: python cache_receiver.py PORT SECRET_FILE CACHE_FILE"""

import json
import sqlite3
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from standardwebhooks import Webhook, WebhookVerificationError

BODY_BYTES_MAX = 32 * 2**20


class Cache:
    def __init__(self, path):
        self.turn = threading.Lock()
        self.db = sqlite3.connect(path, check_same_thread=False)
        self.db.execute(
            "CREATE TABLE IF NOT EXISTS cache (stream, record_id, epoch, record, UNIQUE (stream, record_id))"
        )
        self.db.execute("CREATE TABLE IF NOT EXISTS reached (stream PRIMARY KEY, sequence)")

    def apply(self, message):
        """Returns None, or the last sequence that it stored if this message cannot follow that."""
        kind, data = message["type"], message["data"]
        if kind not in ("records.changed", "stream.reconciled"):
            return None
        stream, epoch = data["stream"], data["epoch"]
        with self.turn, self.db as db:  # the records and the sequence commit together
            [last] = db.execute("SELECT sequence FROM reached WHERE stream = ?", [stream]).fetchone() or [0]
            if data["sequence"] == last:
                return None  # a repeat
            if data["sequence"] < last or data["previous"] not in (last, None):
                return last
            db.execute("REPLACE INTO reached VALUES (?, ?)", [stream, data["sequence"]])
            if kind == "records.changed":
                puts = [(stream, id_of(record), epoch, json.dumps(record)) for record in data["puts"]]
                db.executemany("REPLACE INTO cache VALUES (?, ?, ?, ?)", puts)
                removals = [(stream, removal["record_id"]) for removal in data["removals"]]
                db.executemany("DELETE FROM cache WHERE stream = ? AND record_id = ?", removals)
            elif data["full"]:  # this epoch has put every record that exists
                db.execute("DELETE FROM cache WHERE stream = ? AND epoch != ?", [stream, epoch])
        return None


def id_of(record):
    return record.get("record_id") or record["refresh_id"]  # QilbeeDB, or SteamCall


def serve(port, secret, cache):
    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                body = self.rfile.read(max(0, min(int(self.headers.get("content-length", 0)), BODY_BYTES_MAX)))
                message = Webhook(secret).verify(body, dict(self.headers))
            except (WebhookVerificationError, ValueError):
                return self.send_error(401)
            last = cache.apply(message)
            answer = b"" if last is None else json.dumps({"sequence": last}).encode()
            self.send_response(200 if last is None else 409)  # 2xx only once it is stored
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    ThreadingHTTPServer(("127.0.0.1", port), Hook).serve_forever()


if __name__ == "__main__":
    port, secret_file, cache_file = sys.argv[1:]
    serve(int(port), Path(secret_file).read_text().split()[0], Cache(cache_file))
