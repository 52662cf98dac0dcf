"""What must hold at every write and every commit, and at the end."""

import functools
import json

import msgspec

from consumer.store import streams
from consumer.store.search import words
from tests.simulation.machine import START

CAUSES = {
    "checkpoint_missing": {"restore"},
    "checkpoint_ahead": {"our restore", "rival", "newer backup"},
    "witness_missing": {"our restore", "rival"},
    "checkpoint_rewound": {"rewind"},
    "drift_found": {"restore", "clock back"},
    "handler_failed": {"handler"},
    "reconciling": {"reconcile"},
    "recovery_required": {"restore", "retention"},
    "protocol_violation": {"many restores"},
}
NOTE_DELETED = "INSERT OR IGNORE INTO oracle_deleted SELECT record_id FROM witness_marks WHERE reason = 'deleted'"
# What a reconcile installed over a kept row, or a put-back made of it, is no version of its own.
KEPT_BEFORE = "SELECT record_id FROM witness_displaced WHERE epoch < ? UNION SELECT record_id FROM witness_copies"
NEWER_VERSION_KEPT = """SELECT record_id FROM oracle_displaced WHERE was_kept
    UNION SELECT record_id FROM witness_displaced WHERE outcome = 'put_back'"""


@functools.lru_cache(4)
def progress_in(text):
    return msgspec.json.decode(text, type=streams.Progress)


class Oracle:
    def __init__(self, world):
        self._world, self._disk = world, world.disk
        self.halts = []
        self._absent_since = {}
        self._lost_horizons = []  # A later restore may bring one back between a diagnose and its halt.

    def row(self):
        return streams.named(self._disk.connection, self._world.name, 0)

    def progress(self):
        found = self._disk.rows("SELECT progress FROM witness_streams WHERE name = ?", self._world.name)
        return progress_in(found[0][0] if found else "{}")

    def stored(self):
        return dict(self._disk.rows("SELECT record_id, record FROM witness_records"))

    def before_write(self):
        progress = self.progress()
        return progress, self.stored() if progress.halt else None, self._kept() if progress.scan else set()

    def _kept(self):
        return set(self._disk.rows("SELECT record_id, cause, record FROM witness_displaced WHERE outcome = 'kept'"))

    def after_write(self, before):
        """Notes go in the simulated database, so that a restore of it takes them back too."""
        (was, rows, kept), now, name, losses = before, self.progress(), self._world.name, self._world.losses
        if now.halt and (not was.halt or was.halt.reason != now.halt.reason):
            self._check_cause(now)
        self._check_verified_at(now)
        if now.scan or now.handler != was.handler:
            self._disk.rows("REPLACE INTO oracle_scanned VALUES (?, ?)", name, now.witness)
        if not now.handler:
            self._disk.rows("INSERT OR IGNORE INTO oracle_unhandled SELECT event_id FROM witness_seen")
        self._disk.rows(NOTE_DELETED)
        if losses and now.scan and not was.scan:
            losses.reconcile_begins()
        for row in self._kept() - kept if losses and was.scan else ():
            losses.check_cause(*row)
        if rows is not None:
            stored = self.stored()
            assert stored == rows or (now.scan and now.scan.purpose == "reconcile"), "a halted mirror changed"
            earlier = {key for (key,) in self._disk.rows(KEPT_BEFORE, now.scan.epoch if now.scan else 0)}
            for key, text in rows.items():
                if stored.get(key) != text and (not losses or losses.must_keep(text)):
                    self._disk.rows("INSERT INTO oracle_displaced VALUES (?, ?, ?, ?)", name, key, text, key in earlier)

    def checkpoint_moved(self, checkpoint):
        witness = self.progress().witness
        applied = json.loads(witness)["applied"]["sequence"] if witness else -1
        assert checkpoint["cursor"]["sequence"] <= applied, "the checkpoint passed what is applied"

    def restoring(self):
        witness = self.progress().witness
        if witness and not self._world.holds(horizon := json.loads(witness)["horizon"]):
            self._lost_horizons.append(horizon)

    def source_changed(self):
        """A row that came back is absent anew if it goes again."""
        visible = self._world.source.visible()
        self._absent_since = {key: since for key, since in self._absent_since.items() if key not in visible}

    def _check_verified_at(self, progress):
        """A reader never gets a row that the source had dropped by its `verified_at`."""
        world = self._world
        if progress.halt:  # a row may come back and go again meanwhile
            self._absent_since = {}
        if not progress.loaded or progress.halt or world.happened & {"our clock", "clock back"}:
            return
        if world.config.streams[world.name].source != "qilbeedb" or world.misses_restores():
            return
        lasting = self._disk.rows("SELECT record_id FROM witness_records WHERE expires_at_millis IS NULL")
        absent, now_millis = (
            {key for (key,) in lasting} - world.source.visible().keys(),
            (START + world.loop.time()) * 1000,
        )
        self._absent_since = {key: self._absent_since.get(key, now_millis) for key in absent}
        if absent:
            verified_millis = self.row().report.verified_millis or 0
            assert min(self._absent_since.values()) >= verified_millis, "verified with a dropped row"

    def _check_cause(self, progress):
        halt, world = progress.halt, self._world
        self.halts.append(halt.reason)
        if halt.reason != "history_incompatible":
            caused = CAUSES[halt.reason] & world.happened
        elif halt.needs_reconcile:
            caused = "restore" in world.happened
        else:
            horizon = json.loads(progress.witness)["horizon"]
            caused = "partial restore" in world.happened or not world.holds(horizon) or horizon in self._lost_horizons
        assert caused, f"a halt with no cause: {halt.seen}"

    def check_effects(self):
        """Holds between any two transactions."""
        rows, stored = self._disk.rows, self.stored()
        assert self.progress().records == len(stored), "the count of records is wrong"
        self._check_index()
        erased = {key for (key,) in rows("SELECT record_id FROM oracle_deleted")}
        lost = rows(
            "SELECT record_id, record FROM oracle_displaced EXCEPT SELECT record_id, record FROM witness_displaced"
        )
        erased.update(key for (key,) in rows(NEWER_VERSION_KEPT))
        assert {key for key, _ in lost} <= erased | self._world.ever_deleted(), "a displaced row was lost"
        if self.progress().handler and not self.progress().backfill:
            assert dict(rows("SELECT record_id, record FROM copied")) == stored, "the handler's copy differs"
        assert not rows("SELECT 1 FROM counted WHERE times > 1"), "the handler saw an event twice"

    def check_every_event_was_seen(self, event_ids_since):
        [(scanned,)] = self._disk.rows("SELECT witness FROM oracle_scanned")
        counted = {event_id for (event_id,) in self._disk.rows("SELECT event_id FROM counted")}
        assert set(event_ids_since(scanned)) <= counted, "the handler missed an event"

    def _check_index(self):
        rows = self._disk.rows
        texts = dict(rows("SELECT id, record ->> '$.payload.content.primary' FROM witness_records"))
        for word in ("the", "tea"):
            hits = {key for (key,) in rows("SELECT rowid FROM witness_search WHERE words MATCH ?", word)}
            assert hits == {key for key, text in texts.items() if word in words(text or "")}, "the search index differs"
