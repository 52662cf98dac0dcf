"""A user's sink that follows docs/delivery.md, over a store that fails, is flushed and goes back to snapshots."""


class Store:
    def __init__(self, world):
        self.world, self.snapshots = world, [(0, {}, None)]
        self.held, self.records, self.status = self.snapshots[0]  # by id, the epoch and the put

    def position(self, stream):
        self._maybe_fail()
        return self.held

    def write(self, batch):
        self._maybe_fail()
        self.world.note(f"sink {batch.previous} to {batch.position}")
        if batch.previous != self.held:
            raise RuntimeError("another position")
        self._require(batch.position > self.held, "the sink's position went back")
        gone = {removal.record_id for removal in batch.removals}
        kept = {key: held for key, held in self.records.items() if key not in gone}
        self.held, self.records = batch.position, kept | {put.record_id: (batch.epoch, put) for put in batch.puts}
        if self.status and self.status.verified_at_millis:
            mixed = any(epoch < batch.epoch for epoch, _ in self.records.values())
            self._require(not mixed, "the sink shows verified_at during a refill")
        self._maybe_fail()

    def sweep(self, stream, epoch):
        self.records = {key: held for key, held in self.records.items() if held[0] >= epoch}
        self._maybe_fail()

    def report(self, status):
        self._maybe_fail()
        if status.position == self.held:
            self.status = status

    def back_up(self):
        self.snapshots.append((self.held, self.records, self.status))

    def restore(self):
        self.held, self.records, self.status = self.world.random.choice(self.snapshots)

    def describe(self, visible):
        """What is not in step. An expiry must be the mirror's, inherited or not."""
        puts = [put for _, put in self.records.values()]
        if {it.record_id: it.json for it in puts} != visible:
            return f"the sink differs: {sorted(self.records.keys() ^ visible.keys())[:3]}"
        expiries = dict(self.world.disk.rows("SELECT record_id, expires_at_millis FROM witness_records"))
        if {it.record_id: it.expires_at_millis for it in puts} != expiries:
            return "the sink has another expiry"
        sound = self.status and self.status.state in ("following", "stopped") and self.status.verified_at_millis
        return "" if sound else f"the sink's status is {self.status}"

    def _maybe_fail(self):
        if self.world.faulty and self.world.random.random() < self.world.flakiness:
            raise ConnectionError

    def _require(self, holds, otherwise):
        """The worker would take an exception for the sink's own failure."""
        if not holds:
            self.world.fail(AssertionError(otherwise))


def opened(store):
    return store
