"""Up to four restores of the source or the mirror, to any backup and in any order, judged as a user would judge them.

Each client write carries its record's name and its own number, in the text or in a review's reference. So the oracle
can tell what any record is a version of, and which of two versions is the later, without asking the code under test.
"""

import asyncio
import contextlib
import json
import math
import re
from collections import Counter
from typing import NamedTuple

from consumer import app
from consumer.errors import Halt, Refetch
from consumer.recovery.reconcile import Recovery, Revived, reconcile
from consumer.sandbox import Refusal
from tests.simulation.losses import store_of
from tests.simulation.put_back_world import PutBackWorld, put_back_of

TABLES = """
CREATE TABLE IF NOT EXISTS oracle_seen (number PRIMARY KEY);
CREATE TABLE IF NOT EXISTS oracle_served (record_id, number, PRIMARY KEY (record_id, number));
CREATE TABLE IF NOT EXISTS oracle_passed (digest PRIMARY KEY);
CREATE TABLE IF NOT EXISTS oracle_allowed (number PRIMARY KEY);
"""
HELD = "SELECT record_id FROM oracle_served UNION SELECT record_id FROM witness_copies"
NOTED_DELETES = """SELECT record_id FROM oracle_deleted
    UNION SELECT record_id FROM witness_displaced WHERE cause = 'lost_delete'"""
ENDS = ("delete", "reject", "expire")


class Written(NamedTuple):
    """One write by a client."""

    number: int
    name: int  # the number of the write that created its record
    kind: str
    record_id: str
    digest: str


def number_of(text):
    """Returns the number of the latest client write that a record's JSON shows, or 0 for a deleted record."""
    return max(map(int, re.findall(r"write (\d+)", text)), default=0)


class RestoresWorld(PutBackWorld):
    def __init__(self, seed, trace=None):
        self._writes, self._names, self._sources, self._unread_from = [None], {}, {}, 0
        super().__init__(seed, trace)
        self.disk.raw.executescript(TABLES)
        self._backups, self._images, self._restores_left = [self.qilbee.backup()], [self.disk.backup()], 4
        self._served, self._allowing, self.left_alone = {}, [], Counter()
        self.losses.hidden_restore = True  # that oracle knows only one line of history, so this one takes its place
        self._check_write, self.oracle.after_write = self.oracle.after_write, self._after_write

    async def _story(self):
        for _ in range(self.random.randint(2, 5)):
            for _ in range(self.random.randint(1, 3)):
                await self._while(self.write, self.rework, self.rework, self.rework, self.crash)
                if self.random.random() < 0.7:
                    await self._quietly(self._in_step_or_halted)
                self.random.choice([self.back_up, self.back_up, self.back_up_destination])()
            await self._while(self.rework, self.rework, self.wait)
            if self.random.random() < 0.8:
                await self._quietly(self._in_step_or_halted)
            await self._restore_either()
            await self._while(self.rework, self.wait, self.wait)
            for _ in range(self.random.randrange(3)):
                machine = self.random.choice([self.recover, self.recover, self.put_back])()
                machine.steps_to_live = self.random.choice([None, None, self.random.randrange(150)])
                await self._while(self.wait, self.wait, self.rework)
                if self.random.random() < 0.8:
                    await self._until(machine.task.done, "a command never ended")
        self.calm()
        await self._until(lambda: not self._running(self.commands), "a command never ended")
        self.left_alone = Counter((await self._finish_put_back()).values())
        await self._settle()
        self._check_back_or_listed()

    async def _restore_either(self):
        if self._restores_left:
            self._restores_left -= 1
            if self.random.random() < 0.75:
                self._forget_undone_events()
                self.happened.update(["newer backup"] if "restore" in self.happened else [])
                await self._restore(self.random.choice(self._backups[-4:]))
            else:
                self.note("restore the mirror")
                self.restore_destination()
                self._served = self.oracle.stored()
                await asyncio.sleep(0.01)

    def _forget_undone_events(self):
        """A handler must see an event again if a reconcile undid it, and the next restore brings it back."""
        witness = self.oracle.progress().witness
        if witness and self.holds(json.loads(witness)["horizon"]):
            undone = "event_id NOT IN (SELECT value FROM json_each(?))"
            self.disk.rows(f"UPDATE counted SET times = 0 WHERE {undone}", json.dumps(self._digests()))

    def _digests(self, through=math.inf):
        """Returns the digests of the source's events, up to a position."""
        journal = store_of(self.qilbee.state).journal
        positions = range(journal.baseline + 1, min(journal.tip, through) + 1)
        return [self.source.cursor(sequence)["prefix_digest"] for sequence in positions]

    def write(self):
        for _ in range(self.random.randint(1, 4)):
            self._client("create", None)

    def rework(self):
        """Clients write to any record that has a name, and that includes our copies."""
        store = store_of(self.qilbee.state)
        ids = [key for key in store.ids if key in self._names and not store.records[key].deleted]
        kinds = ["create", "update", "update", "update", "approve", "derive", *ENDS, "delete"]
        for key in self.random.choices(ids[-12:], k=self.random.randint(1, 4)) if ids else ():
            with contextlib.suppress(Refusal):
                self._client(self.random.choice(kinds), key)

    def _client(self, kind, key):
        source, number = self.source, len(self._writes)
        text, self.server_skew = f"write {number}", self.server_skew + 0.002  # no two writes share a millisecond
        if kind in ("create", "derive"):
            cited = [key] if kind == "derive" else []
            key = source.derive(cited, text) if cited else source.create(text)
            self._names[key], self._sources[number] = number, [self._names[it] for it in cited]
        elif kind == "delete":
            source.delete(key)
        elif kind in ("approve", "reject"):
            source.review(key, "approved" if kind == "approve" else "rejected", text)
        else:
            source.update(key, text, valid_until_millis=self.qilbee.now_millis() if kind == "expire" else None)
        digest = "" if source.tip is None else source.cursor()["prefix_digest"]  # some are older than the journal
        self._writes.append(Written(number, self._names[key], kind, key, digest))
        self.note(f"{text}: {kind} {self._names[key]} as {key[:4]}")
        self.oracle.source_changed()

    def recover(self, putting_back=None, allowing=None):
        """Reconciles with any of the options. A person who allows revived records allows all that are back by then."""
        putting_back = self.random.random() < 0.6 if putting_back is None else putting_back
        allowing = self.random.random() < 0.25 if allowing is None else allowing
        self.happened.add("reconcile")
        self._evidence += 1
        self.note(f"reconcile {self._evidence}: {putting_back=} {allowing=}")

        async def job(destination, network):
            stream = app.stream_of(self.config, self.name, destination, network)
            put_back = put_back_of(self, stream, network) if putting_back else None
            async with put_back.permission() if put_back else contextlib.nullcontext():
                done = await reconcile(stream, Recovery(f"ticket {self._evidence}", allowing, put_back))
                return done | (await put_back.apply() if put_back else {})

        machine = self._spawn(job, self.commands)
        self._allowing += [machine] * allowing
        return machine

    def reconcile(self):
        """Follows the runbook: tries --put-back alone, and allows revived records only if that has refused."""
        last = self.commands[-1].task if self.commands else None
        refused = last and last.done() and not last.cancelled() and isinstance(last.result(), Revived)
        self.left_alone.update(["revived"] if refused else [])
        return self.recover(True, bool(refused))

    async def _reconciled(self):
        self.calm()
        for _ in range(10):
            machine = self.reconcile()
            await self._until(machine.task.done, "a reconcile never ended")
            if not isinstance(result := machine.task.result(), Halt | Refetch):  # a proxy's 503s go on
                assert isinstance(result, dict), f"reconcile failed: {result}"
                return
        raise AssertionError(f"no reconcile finished: {result}")

    def serve(self, url, request):
        if request.route == "changes":
            self._unread_from = len(self._writes)
        if request.route not in ("command", "review"):
            return super().serve(url, request)
        store, visible = store_of(self.qilbee.state), self.source.visible()
        before = dict(store.records)
        reply = super().serve(url, request)
        for key in [key for key, record in store.records.items() if record is not before.get(key)]:
            if key in self._names or number_of(store.records[key].json.decode()):  # or it is a nudge to a receiver
                self._check_our_write(key, before, store.records[key], visible)
        return reply

    def _has_unlinked_copy(self, name):
        """Returns whether the record has a copy that nothing connects with it any more.

        That takes a restored mirror which has forgotten the put-back. It must also have forgotten the original, or a
        client's update must have dropped the copy's metadata.
        """
        rows, original = self.disk.rows, self._writes[name].record_id
        linked = {key for (key,) in rows("SELECT record_id FROM witness_copies WHERE origin = ?", original)}
        copies = {key for key, it in self._names.items() if it == name}
        if rows("SELECT 1 FROM witness_displaced WHERE record_id = ? AND action = 'removed'", original):
            copies = {it.record_id for it in self._writes[1:] if it.name == name and it.kind in ("update", "expire")}
        return "our restore" in self.happened and bool(copies - linked - {original})

    def _check_our_write(self, key, before, record, was_visible):
        text = record.json.decode()
        name = self._names[key] = self._names.get(key) or self._writes[number_of(text)].name
        self.note(f"we write {key[:4]} of {name}: {number_of(text)}, {record.deleted=} {record.rejected=}")
        ends = [it.number for it in self._writes[1:] if self._ends(it, name)]
        is_end = record.deleted or record.rejected or record.valid_until is not None
        number = max([number_of(text), *(ends if is_end else ())])
        if key in before:
            # An update may have to come before the review that makes it the later version.
            later = [it for it in self._writes[number + 1 :] if it.name == name and it.kind == "approve"]
            number = later[-1].number if later and "review" not in json.loads(text) else number
            assert number_of(before[key].json.decode()) <= number, f"a later write to {name} was overwritten"
        elif not self._has_unlinked_copy(name):
            assert name not in {self._names.get(it) for it in before}, f"{name} was created, though the source has it"
            last = self._last_seen().get(name)
            assert not (last and last.kind == "delete" and last.number > number), f"{name} was deleted, and is created"
        for gone in was_visible.keys() - self.source.visible().keys() - {key}:
            # The server cannot make a write conditional on what derives from the record, so the last moment is open.
            is_later = number < self._names.get(gone, 0) < self._unread_from and not self._saw_end_with_source(gone)
            assert not is_later, f"a later derived record, {self._names[gone]}, was ended"

    def _ends(self, write, name):
        """Returns whether a write ends the record. Any later write to one of its ancestors does."""
        if write.name == name:
            return write.kind in ENDS
        return write.number > name and write.name in self._ancestors(name)

    def _ancestors(self, name):
        return {it for source in self._sources[name] for it in (source, *self._ancestors(source))}

    def _was_written_after(self, end):
        """Returns whether a client wrote an ended record again, and a reconcile has noted that."""
        conflict = "SELECT 1 FROM witness_displaced WHERE cause = 'conflict' AND record_id = ?"
        is_written = any(it.name == end.name for it in self._writes[end.number + 1 :])
        return is_written and bool(self.disk.rows(conflict, end.record_id))

    def _saw_end_with_source(self, key):
        return self.disk.rows("SELECT 1 FROM witness_marks WHERE record_id = ? AND reason = 'source_changed'", key)

    def _after_write(self, before):
        """Notes what the mirror has seen inside the mirror itself, so that a restore of it forgets that too."""
        self._check_write(before)
        rows, stored = self.disk.rows, self.oracle.stored()
        new = {key: text for key, text in stored.items() if self._served.get(key) != text and key in self._names}
        last_seen, allowed = self._last_seen(), {number for (number,) in rows("SELECT * FROM oracle_allowed")}
        for key, text in new.items():
            last = last_seen.get(self._names[key])
            if last and last.kind in ENDS and last.number > number_of(text) and last.number not in allowed:
                is_allowed = self.oracle.progress().scan and self._running(self._allowing)
                is_allowed = is_allowed or self._has_unlinked_copy(last.name)
                is_allowed = is_allowed or (last.kind != "delete" and self._was_written_after(last))
                assert is_allowed, f"{last.name} is served again after {last.kind} {last.number}"
                rows("INSERT INTO oracle_allowed VALUES (?)", last.number)
            rows("REPLACE INTO oracle_served VALUES (?, ?)", key, number_of(text))
        for key in self._served.keys() - stored.keys() if self.oracle.progress().scan else ():
            # A reconcile applies no events. The mark that it leaves names the event that explained the removal.
            for (text,) in rows("SELECT evidence FROM witness_marks WHERE record_id = ?", key):
                digits = (text or "").split(" ")[4:5]
                explained = [it for it in self._writes[1:] if it.record_id == key and digits and digits[0]]
                for it in explained:
                    if it.digest.startswith(digits[0][:4]):
                        rows("REPLACE INTO oracle_seen VALUES (?)", it.number)
        self._served = stored
        if scan := before[0].scan:
            self._note_scanned_past(is_reconcile_done=bool(scan.lost.witness) and not self.oracle.progress().scan)

    def _note_scanned_past(self, *, is_reconcile_done):
        """Notes the writes that a scan has taken into account, though it applies no events.

        A finished reconcile has read the feed, so it has seen each delete of a record that the mirror knows.
        """
        rows, witness = self.disk.rows, json.loads(self.oracle.progress().witness or "null")
        if not (witness and self.holds(witness["horizon"])):
            return
        digests = self._digests(witness["horizon"]["sequence"])
        rows("INSERT OR IGNORE INTO oracle_passed SELECT value FROM json_each(?)", json.dumps(digests))
        held = {key for (key,) in rows(HELD)} if is_reconcile_done else ()
        for it in self._writes[1:]:
            if it.kind == "delete" and it.record_id in held and it.digest in digests:
                rows("REPLACE INTO oracle_seen VALUES (?)", it.number)

    def _last_seen(self):
        """Returns, by name, the latest client write that the mirror has served or has applied the event of."""
        rows = self.disk.rows
        numbers = {number for (number,) in rows("SELECT number FROM oracle_served UNION SELECT * FROM oracle_seen")}
        digests = {digest for (digest,) in rows("SELECT event_id FROM counted")}
        # Nothing connects a copy with its original if we neither got its receipt nor ever read it.
        known = {key for (key,) in rows(HELD)}
        known.update(it.record_id for it in self._writes[1:] if it.number == it.name)
        seen = [
            it for it in self._writes[1:] if it.number in numbers or (it.digest in digests and it.record_id in known)
        ]
        return {it.name: it for it in seen}

    def _check_back_or_listed(self):
        rows, store = self.disk.rows, store_of(self.qilbee.state)
        present = {self._names[key]: record for key, record in store.records.items() if key in self._names}
        listed = rows("SELECT record_id, record FROM witness_displaced WHERE outcome = 'kept'")
        listed = {(self._names.get(key), text and number_of(text)) for key, text in listed}
        served = {number for (number,) in rows("SELECT number FROM oracle_served")}
        # A write excuses a loss only if the source still has it, or the mirror has applied it or reconciled past it.
        recorded = {digest for (digest,) in rows("SELECT event_id FROM counted UNION SELECT * FROM oracle_passed")}
        recorded.update(self._digests())
        writes = [it for it in self._writes[1:] if it.digest in recorded or it.number in served]
        deleted = {it.name for it in writes if it.kind == "delete"}
        # An interrupted reconcile may have read a delete that the next restore lost. The mirror then records it.
        noted = {key for (key,) in rows(NOTED_DELETES)}
        deleted.update(it.name for it in self._writes[1:] if it.kind == "delete" and it.record_id in noted)

        def was_ended(name):
            """Returns whether a client deleted the record or an ancestor, or ended it by writing to an ancestor."""
            by_ancestor = any(it.name != name and self._ends(it, name) for it in writes)
            return by_ancestor or not deleted.isdisjoint({name, *self._ancestors(name)})

        def was_ended_unseen(last):
            """Returns whether a client later ended a copy, so that the mirror never got to hold that copy."""
            held = {key for (key,) in rows("SELECT record_id FROM oracle_served")}
            later = [it for it in writes if it.number > last.number and it.name == last.name]
            return any(it.kind in ENDS and it.record_id not in held for it in later)

        for name, last in self._last_seen().items():
            record = present.get(name)
            if record and (record.deleted or number_of(record.json.decode()) >= last.number):
                continue
            if last.kind in ENDS:
                may_be_hidden = last.kind != "delete" or self._was_written_after(last)
                is_back = record is None or (may_be_hidden and record.id not in self.source.visible())
                is_listed = any(it == name for it, _ in listed)
                assert is_back or is_listed, f"{last.kind} {last.number} of {name} is neither back nor listed"
            elif last.number in served and not (was_ended(name) or was_ended_unseen(last)):
                is_listed = (name, last.number) in listed or self._has_unlinked_copy(name)
                assert is_listed, f"write {last.number} of {name} is neither back nor listed"
