"""Whether a reconcile keeps what it must, and whether each cause is true. The truth is the stand-in's own state."""

import json

REVISING = ("created", "derived", "updated", "reviewed", "deleted")


def store_of(state):
    [store] = state.stores.values() or [None]
    return store


def has_version(store, record):
    """Whether this history holds that version of a record, as its present one or an earlier one."""
    theirs = store and store.records.get(record["record_id"])
    if not theirs or theirs.revision < record["revision"]:
        return False
    if theirs.revision == record["revision"]:
        return json.loads(theirs.json) == record
    entries = store.journal.entries(store.journal.baseline, store.journal.tip) if store.journal else []
    changes = (json.loads(entry)["change"] for entry in entries if theirs.id.encode() in entry)
    made = [it for it in changes if it["record_revision"] == record["revision"] and it["kind"] in REVISING]
    return not made or made[0]["committed_at_millis"] == record["modified_at_millis"]  # or it predates the journal


def is_deleted(store, record_id):
    return bool(store and record_id in store.records and store.records[record_id].deleted)


def with_descendants(ids, stores):
    """By any of these histories."""
    links = {(key, it.record_id) for store in stores for key, record in store.records.items() for it in record.sources}
    while more := {key for key, source in links if source in ids} - ids:
        ids = ids | more
    return ids


class Losses:
    """A reconcile that a restore overtakes may have judged by any of the histories since it began."""

    def __init__(self, world):
        self._world, self._earlier, self._began = world, [], (None, 0)
        self._older_than_journal = set()  # in a backup that had no journal
        self.hidden_restore = False  # it can hand us a version that no event ever names

    def restoring(self):
        self._earlier.append(store_of(self._world.qilbee.state))

    def restored(self):
        store = store_of(self._world.qilbee.state)
        if store and not store.journal:
            self._older_than_journal = set(store.records)

    def reconcile_begins(self):
        self._began = self._world.disk.raw, len(self._earlier)

    def must_keep(self, text):
        record, histories = json.loads(text), self._histories()
        needless = (has_version(store, record) or is_deleted(store, record["record_id"]) for store in histories)
        expiry = record["payload"].get("valid_until_millis")
        has_expired = expiry is not None and expiry <= self._world.qilbee.now_millis()  # its end is kept, not its text
        return not (self.hidden_restore or has_expired or any(needless))

    def check_cause(self, record_id, cause, text):
        store, *others = self._histories()
        untold = cause == "lost_create" and record_id in self._older_than_journal  # see docs/runbook.md
        if cause != "unknown" and not (others or untold or self.hidden_restore):
            assert (cause == "lost_create") != (record_id in store.records), f"{record_id} is no {cause}"
            assert not (text and has_version(store, json.loads(text))), f"{record_id} is a {cause}, yet it survived"

    def ever_deleted(self):
        """With all that derives from those."""
        stores = [*filter(None, [store_of(self._world.qilbee.state), *self._earlier])]
        return with_descendants({key for store in stores for key in store.records if is_deleted(store, key)}, stores)

    def _histories(self):
        disk, count = self._began
        return [store_of(self._world.qilbee.state), *self._earlier[count if disk is self._world.disk.raw else 0 :]]
