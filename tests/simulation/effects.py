"""A user's side: a handler that keeps a copy and counts events, and a receiver that keeps a cache."""

import json

from consumer.sandbox import Reply

failures_left = 0


def apply(batch, db):
    global failures_left
    for change in batch.changes:
        db.execute(
            "INSERT INTO counted VALUES (?, ?, ?, ?, 1) ON CONFLICT DO UPDATE SET times = times + 1",
            [batch.stream, change.id, change.kind, change.record_id],
        )
    if failures_left:
        failures_left -= 1
        raise RuntimeError("the handler fails halfway")
    for record in batch.puts:
        db.execute("REPLACE INTO copied VALUES (?, ?, ?)", [batch.stream, record.record_id, record.json])
    for removal in batch.removals:
        db.execute("DELETE FROM copied WHERE stream = ? AND record_id = ?", [batch.stream, removal.record_id])


class Receiver:
    """Follows docs/delivery.md. Without `witness`, it keeps the older rule: ignore what is not above the last."""

    def __init__(self, witness):
        self.witness, self.last = witness, 0
        self.cache = {}  # by id: the epoch that put it, and the record
        self.bodies, self.epoch_seen, self.faults = {}, 0, []

    def handle(self, body):
        data = json.loads(body)["data"]
        if "sequence" in data:
            self._check(data, body)
            follows = data["sequence"] > self.last and (not self.witness or data["previous"] in (self.last, None))
            if follows:
                self._apply(data)
            elif self.witness and data["sequence"] != self.last:
                return Reply(409, {}, json.dumps({"sequence": self.last}).encode())
        return Reply(204, {}, b"")

    def _check(self, data, body):
        if self.bodies.setdefault(data["sequence"], body) != body:
            self.faults.append(f"sequence {data['sequence']} names two bodies")

    def _apply(self, data):
        self.last = data["sequence"]
        if data["previous"] is None and data["epoch"] < self.epoch_seen:
            self.faults.append(f"full epoch {data['epoch']} is below {self.epoch_seen}")
        self.epoch_seen = max(self.epoch_seen, data["epoch"])
        self.cache = self.cache | {put["record_id"]: (data["epoch"], put) for put in data.get("puts", ())}
        for removal in data.get("removals", ()):
            self.cache.pop(removal["record_id"], None)
        if data.get("full"):
            self.cache = {key: held for key, held in self.cache.items() if held[0] == data["epoch"]}
