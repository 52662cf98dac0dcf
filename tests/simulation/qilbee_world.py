"""QilbeeDB's part of the story: writes of every kind, restores, clock steps and a rival."""

import contextlib
import json
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

from consumer.sandbox import Qilbee, Refusal, Reply
from consumer.sources.qilbeedb import feed
from tests.simulation.effects import Receiver
from tests.simulation.losses import Losses
from tests.simulation.sink import Store
from tests.simulation.wires import HOOK
from tests.simulation.world import World


@cache
def secret_folder():
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "secret").write_text("whsec_" + "c2ltdWxhdGVk" * 3)
    return folder


class QilbeeWorld(World):
    DRIFTS = frozenset({"restore", "clock back"})

    def __init__(self, seed, trace=None):
        super().__init__(seed, trace)
        choice = self.random.choice
        self.qilbee = Qilbee(self.server_time, seed)
        self.source, self.receiver = self.qilbee.partition(), choice([None, None, Receiver(False), Receiver(True)])
        self._receiver_backups = [(0, {})]
        self.qilbee.limits.dependency_lookups = choice([64, 4096])
        self._backups, self._ids, self._restores = [self.qilbee.backup()], [], 0
        self._hiding = self._hidden = None
        self.losses = Losses(self)
        self._latest_server_time = self.server_time()
        if self.random.random() < 0.3:
            with self.source.unjournaled():
                self.write()
            self.server_skew += 0.001
        if self.random.random() < 0.8:
            self.source.activate(choice([0, 0, 2**63 - 20]))
            self.write()
        stream = {
            "source": "qilbeedb",
            "url": "http://127.0.0.1:1/qilbee",
            "tenant_id": "acme",
            "subject_id": "search-service",
            "consumer_id": self.name,
            "scope": self.source.scope,
            "page_size": choice([2, 7, 256]),
            "read_concurrency": choice([None, None, 1, 3]),
        }
        hook = {
            "url": HOOK,
            "secret_file": Path(secret_folder().name, "secret"),
            "message_bytes_max": choice([2048, 2**18]),
        }
        self.store = choice([None, Store(self)])
        sink = {
            "sink": "tests.simulation.sink:opened",
            "options": {"store": self.store},
            "batch_bytes_max": choice([2048, 2**18]),
        }
        webhooks, sinks = {"cache": hook} if self.receiver else {}, {"store": sink} if self.store else {}
        self.configure(self.qilbee.key, stream, webhooks=webhooks, sinks=sinks)

    def run(self):
        """Some seeds leave the pipeline almost no memory, as other streams or a huge backlog would."""
        with (
            mock.patch.object(feed, "HELD_BYTES_MAX", self.random.choice([0, 20_000, *[feed.HELD_BYTES_MAX] * 3])),
            mock.patch.object(feed, "REMEMBERED_MAX", self.random.choice([0, 5, feed.REMEMBERED_MAX])),
        ):
            return super().run()

    def serve(self, url, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        if url == HOOK:
            self.note("webhook")
            return (
                Reply(413, {}, b"")
                if self.faulty and self.random.random() < 0.03
                else self.receiver.handle(request.body)
            )
        hiding = self._hiding == request.route and self.random.random() < 0.6
        if hiding:
            backup, named = self.qilbee.backup(), json.loads(request.body).get("record_ids") or self._ids
            self._rewrite(named)
        before = self.source.checkpoint(self.name) if request.route in ("commit", "recover") else None
        reply = self.qilbee.handle(request.method, request.target, headers, request.body or b"")
        self.note(f"{request.route} {reply.status} {len(reply.body)}")
        if request.route in ("commit", "recover") and (after := self.source.checkpoint(self.name)) != before:
            self.oracle.checkpoint_moved(after)
        if hiding:
            self.note("a hidden restore")
            self._hiding, self.losses.hidden_restore = None, True
            self._go_back(backup)
            if self.random.random() < 0.6:
                self._rewrite(named)
        return reply

    def events(self):
        return [
            *super().events(),
            (self.write, 14),
            (self.rework, 8),
            (self.back_up, 3),
            (self.restore, 2),
            (self.restore_partly, 1),
            (self.hide_restore, 3),
            (self.step_server_clock, 1),
            (self.rival_commits, 1),
            (self.rewind, 1),
            (self.back_up_receiver, 1),
            (self.restore_receiver, 1),
            *([(self.store.back_up, 2), (self.store.restore, 2)] if self.store else []),
        ]

    def write(self):
        count = self.random.choice([1, 1, 3, 10, 40, 130][: 5 + (self.random.random() < 0.2)])
        self._ids += self.source.write(count, "all", 3)

    def rework(self):
        self._rewrite(self._ids[-6:])

    def _rewrite(self, ids):
        """Changes a few of these records, perhaps several times each."""
        source, random = self.source, self.random
        for record_id in random.choices(ids, k=random.randint(1, 4)) if ids else ():
            soon = self.qilbee.now_millis() + random.randint(1, 3000)
            with contextlib.suppress(Refusal, KeyError):
                match random.randrange(9):
                    case 0:
                        source.delete(record_id)
                    case 1 | 2:
                        source.review(record_id, random.choice(["approved", "rejected"]))
                    case 3:
                        self._ids.append(source.derive([record_id]))
                    case 4:
                        source.update(record_id, "tea for now", valid_until_millis=soon)
                    case 5:
                        source.emit("a_later_kind", record_id)
                    case _:
                        source.update(record_id, f"the tea {random.random()}")

    def restore_destination(self):
        super().restore_destination()
        if self.oracle.progress().scan:
            self.happened.add("scan forgotten")

    def back_up_receiver(self):
        if self.receiver:
            self._receiver_backups.append((self.receiver.last, dict(self.receiver.cache)))

    def restore_receiver(self):
        """Only one that keeps a witness can heal."""
        if self.receiver and self.receiver.witness:
            self.receiver.last, self.receiver.cache = self.random.choice(self._receiver_backups)

    def back_up(self):
        self._backups.append(self.qilbee.backup())

    def restore(self, keep_checkpoints=False):
        """Later backups belong to the lost history, and go with it."""
        del self._backups[self.random.randrange(len(self._backups)) + 1 :]
        self._go_back(self._backups[-1], keep_checkpoints)
        self.restarts += 1

    def restore_partly(self):
        self.happened.add("partial restore")
        self.restore(keep_checkpoints=True)

    def hide_restore(self):
        """Once a seed: two in a row can show a first read and its second the same lost state."""
        if not self._hidden:
            self._hiding = self._hidden = self.random.choice(["batch", "batch", "query"])
            self.rework() if self._hiding == "batch" else self.reconcile()

    def _go_back(self, backup, keep_checkpoints=False):
        self._restores += 1
        self.happened |= {"restore", "many restores"} if self._restores >= 4 else {"restore"}
        self.losses.restoring()
        self.oracle.restoring()
        self.qilbee.restore(backup, keep_checkpoints)
        self.losses.restored()
        self.oracle.source_changed()

    def misses_restores(self):
        return self._hidden and "restore" in self.happened

    def step_server_clock(self):
        self._latest_server_time = max(self._latest_server_time, self.server_time())
        step = self.random.uniform(-4, 4)
        self.server_skew += step
        if step < 0:
            self.happened.add("clock back")

    def rival_commits(self):
        self.happened.add("rival")
        if self.source.tip is not None:
            self._move_checkpoint("checkpoints", self.source.cursor())

    def rewind(self):
        if checkpoint := self.source.checkpoint(self.name):
            self.happened |= {"rewind", "rival"}
            with contextlib.suppress(LookupError):
                earlier = self.source.cursor(checkpoint["cursor"]["sequence"] - 1)
                self._move_checkpoint("checkpoints/recover", earlier, evidence_ref="on purpose")

    def _move_checkpoint(self, route, cursor, **more):
        current = self.source.checkpoint(self.name) or {"revision": 0, "checkpoint_digest": None}
        command = {
            "contract_version": 2,
            "idempotency_key": str(self.random.random()),
            "consumer_id": self.name,
            "expected_revision": current["revision"],
            "expected_checkpoint_digest": current["checkpoint_digest"],
            "cursor": cursor,
        }
        body = json.dumps({"scope": self.source.scope, "command": command | more}).encode()
        headers = {"authorization": f"Bearer {self.qilbee.key}", "content-type": "application/json"}
        self.qilbee.handle("POST", f"/api/v2/memory/{route}", headers, body)

    def calm(self):
        self._latest_server_time = max(self._latest_server_time, self.server_time())
        super().calm()
        self._hiding = None
        self.source.activate()
        if self.receiver and self.receiver.witness:
            self.source.create()  # it heals with its next message

    def seconds_to_last_expiry(self):
        """By both clocks. No write expires more than five seconds on."""
        return self._latest_server_time + 5.1 - (self.server_time() - self.server_skew)

    def ever_deleted(self):
        return self.losses.ever_deleted()

    def holds(self, cursor):
        try:
            return self.source.cursor(cursor["sequence"]) == cursor
        except LookupError:
            return False

    def event_ids_since(self, witness):
        first = json.loads(witness)["applied"]["sequence"] + 1
        return [self.source.cursor(sequence)["prefix_digest"] for sequence in range(first, self.source.tip + 1)]

    def in_step(self):
        return not self.describe()

    def describe(self):
        """What is not in step."""
        progress, checkpoint = self.oracle.progress(), self.source.checkpoint(self.name)
        if not (progress.loaded and checkpoint and self.source.tip is not None):
            return f"not started: {self.oracle.row()}"
        tip = self.source.cursor()
        if not checkpoint["cursor"] == json.loads(progress.witness)["applied"] == tip:
            return f"not at {tip}: {checkpoint}, {self.oracle.row()}"
        if progress.verify_due or self.disk.rows("SELECT 1 FROM witness_notes WHERE due IS NOT NULL"):
            return "a verify or a second read is still owed"
        ours, theirs = self.oracle.stored(), self.source.visible()
        if ours != theirs:
            return f"the mirror differs: {sorted(set(ours.items()) ^ set(theirs.items()))[:2]}"
        if self.store and (wrong := self.store.describe(theirs)):
            return wrong
        if not self.receiver:
            return ""
        # These can leave no trace of what was sent; docs/guarantees.md lists them.
        forgotten = "our restore" in self.happened and self.happened & {"restore", "scan forgotten", "clock back"}
        if (forgotten or self.happened >= {"detach", "clock back"}) and not self.receiver.witness:
            return ""
        if self.receiver.faults and not self.happened >= {"our restore", "clock back"}:
            return self.receiver.faults[0]
        cached = {key: record for key, (_, record) in self.receiver.cache.items()}
        if cached != {key: json.loads(text) for key, text in theirs.items()}:
            return f"the receiver differs: {sorted(cached.keys() ^ theirs.keys())[:3]}"
        return ""
