"""The benchmarks' baseline: the vendor's documented procedure, written plainly on the standard library.

    python tests/bench/baseline.py URL KEY_FILE DB_PATH CONSUMER_ID [AGENT_ID]

It catches up from its checkpoint, which it creates at the journal's baseline, and prints the events and
the seconds as JSON. Each request opens a connection, each event is a durable transaction of its own, and
there is no search index.
"""

import json
import sqlite3
import sys
import time
import uuid
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

PAGE_SIZE = 256
BATCH_SIZE = 100
SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS deliveries (delivery_id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS dirty (record_id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS witness (consumer_id TEXT PRIMARY KEY, cursor TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS records (record_id TEXT PRIMARY KEY, revision INTEGER, record TEXT NOT NULL);
"""


class Baseline:
    def __init__(self, url, key_file, db_path, consumer_id, agent_id="clerk"):
        self.address = urlsplit(url).netloc
        self.key = Path(key_file).read_text().strip()
        self.consumer_id = consumer_id
        self.scope = {"project_id": "shop", "mission_id": None, "agent_id": agent_id, "visibility": "shared"}
        self.db = sqlite3.connect(db_path)
        self.db.executescript(SCHEMA)

    def request(self, path, **members):
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        body = json.dumps({"scope": self.scope, **members}).encode() if members else None
        connection = HTTPConnection(self.address, timeout=60)
        try:
            connection.request("POST" if members else "GET", path, body, headers)
            response = connection.getresponse()
            answer = response.read()
        finally:
            connection.close()
        if response.status != 200:
            sys.exit(f"{path} answered {response.status}: {answer.decode()}")
        return json.loads(answer)

    def diagnose(self):
        row = self.db.execute("SELECT cursor FROM witness WHERE consumer_id = ?", [self.consumer_id]).fetchone()
        diagnostics = self.request(
            "/api/v2/memory/consumers/diagnose",
            contract_version=2,
            consumer_id=self.consumer_id,
            witness=json.loads(row[0]) if row else None,
        )["diagnostics"]
        if not diagnostics["active"]:
            sys.exit("the journal is not active")
        if "history_incompatible" in (diagnostics["witness_status"], diagnostics["checkpoint_status"]):
            sys.exit("the history has diverged")
        return diagnostics

    def commit(self, checkpoint, cursor):
        command = {
            "contract_version": 2,
            "idempotency_key": str(uuid.uuid4()),
            "consumer_id": self.consumer_id,
            "expected_revision": checkpoint["revision"] if checkpoint else 0,
            "expected_checkpoint_digest": checkpoint["checkpoint_digest"] if checkpoint else None,
            "cursor": cursor,
        }
        return self.request("/api/v2/memory/checkpoints", command=command)["receipt"]["checkpoint"]

    def deliver(self, entry):
        cursor = entry["cursor"]
        delivery_id = "{journal_id}:{generation}:{sequence}:{prefix_digest}".format_map(cursor)
        with self.db:
            self.db.execute("INSERT OR IGNORE INTO deliveries VALUES (?)", [delivery_id])
            self.db.execute("INSERT OR IGNORE INTO dirty VALUES (?)", [entry["change"]["record_id"]])
            self.db.execute("REPLACE INTO witness VALUES (?, ?)", [self.consumer_id, json.dumps(cursor)])

    def read_dirty(self):
        while ids := [row[0] for row in self.db.execute("SELECT record_id FROM dirty LIMIT ?", [BATCH_SIZE])]:
            batch = self.request("/api/v1/memory/records/batch", contract_version=1, record_ids=ids)["batch"]
            with self.db:
                for entry in batch["entries"]:
                    record_id, record = entry["record_id"], entry["record"]
                    if record:
                        row = [record_id, record["revision"], json.dumps(record)]
                        self.db.execute("REPLACE INTO records VALUES (?, ?, ?)", row)
                    else:
                        self.db.execute("DELETE FROM records WHERE record_id = ?", [record_id])
                    self.db.execute("DELETE FROM dirty WHERE record_id = ?", [record_id])

    def consume_page(self):
        self.request("/api/v1/identity")
        diagnostics = self.diagnose()
        checkpoint = diagnostics["checkpoint"] or self.commit(None, diagnostics["baseline"])
        query = {"limit": PAGE_SIZE, "after": checkpoint["cursor"], "through": diagnostics["high_watermark"]}
        page = self.request("/api/v2/memory/changes", contract_version=2, query=query)["page"]
        for entry in page["changes"]:
            self.deliver(entry)
        if page["changes"]:
            self.commit(checkpoint, page["next_cursor"])
        self.diagnose()
        self.read_dirty()
        return page

    def catch_up(self):
        events = 0
        while True:
            page = self.consume_page()
            events += len(page["changes"])
            if page["complete"]:
                return events


def main(arguments):
    if len(arguments) not in (4, 5):
        sys.exit(__doc__)
    baseline = Baseline(*arguments)
    started = time.perf_counter()
    events = baseline.catch_up()
    baseline.db.close()
    print(json.dumps({"events": events, "seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main(sys.argv[1:])
