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
    """Does what docs/webhooks.md asks, and no more."""

    def __init__(self):
        self.cache = {}  # by id: the epoch that put it, and the record
        self._seen = set()

    def handle(self, headers, body):
        message = json.loads(body)
        data = message["data"]
        if headers["webhook-id"] not in self._seen:
            self._seen.add(headers["webhook-id"])
            if message["type"] == "records.changed":
                self.cache.update({put["record_id"]: (data["epoch"], put) for put in data["puts"]})
                for removal in data["removals"]:
                    self.cache.pop(removal["record_id"], None)
            elif message["type"] == "stream.reconciled" and data["full"]:
                self.cache = {key: held for key, held in self.cache.items() if held[0] == data["epoch"]}
        return Reply(204, {}, b"")
