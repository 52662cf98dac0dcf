"""A restore, more writes, a reconcile and a put-back, with kills throughout, and sometimes a second restore."""

import asyncio
import json
import os
from collections import Counter

from consumer import app
from consumer.base.files import Key
from consumer.errors import Halt, Refetch
from consumer.recovery.put_back import Choice, PutBack
from consumer.sources.qilbeedb.writes import WriteClient
from tests.simulation.losses import store_of, with_descendants
from tests.simulation.qilbee_world import QilbeeWorld


def content(record):
    """All that a put-back can keep, but for a derivation's sources."""
    review = record.get("review", {})
    kept = record["payload"] | {"metadata": None}, review.get("disposition"), review.get("evidence_ref")
    return json.dumps([*kept, "derivation" in record], sort_keys=True)


def put_back_of(world, stream, network):
    keyed = stream.descriptor.open(world.config.stream(world.name), network, Key(None, "SIMULATED_WRITER_KEY"))
    return PutBack(stream, stream.source, WriteClient(keyed), Choice())


class PutBackWorld(QilbeeWorld):
    def __init__(self, seed, trace=None):
        super().__init__(seed, trace)
        os.environ["SIMULATED_WRITER_KEY"] = self.qilbee.issue_key(
            subject="operator", capabilities=["memory_read", "memory_write", "memory_review"]
        )
        self.source.activate()
        self.source.emit = lambda *_: None  # an unknown kind of change is rightly `unknown`
        self._older_share = 0
        self._touched, self._before, self._fork = {}, {}, None  # the first has each record as the application left it

    async def _story(self):
        await self._while(self.write, self.rework, self.crash)
        await self._quietly(self._in_step_or_halted)
        await self._while(self.write, self.rework, self.crash)
        backup = self.qilbee.backup()
        await self._while(self.write, self.rework, self.rework, self.crash)
        await self._quietly(self._in_step_or_halted)
        self._before, self._fork = self.oracle.stored(), store_of(backup)
        lost = store_of(self.qilbee.backup())
        await self._restore(backup)
        await self._while(self.write_on, self.crash)
        await self._reconciled()
        self._check_causes(lost)
        second = self.qilbee.backup() if self.random.random() < 0.3 else None
        for _ in range(self.random.randrange(4)):
            machine = self.put_back()
            machine.steps_to_live = self.random.randrange(120)
            await self._while(self.crash, self.wait, *([] if second else [self.write_on]))
        if second:
            await self._restore(second)
        self.calm()
        await self._until(lambda: not self._running(self.commands), "a command never ended")
        left = await self._finish_put_back()
        self._check_outcome(lost, left)
        await self._settle()
        assert not self.disk.rows(
            "SELECT 1 FROM witness_displaced WHERE outcome = 'kept' AND record_id NOT IN "
            "(SELECT value FROM json_each(?))",
            json.dumps(list(left)),
        ), "text that was put back is still kept"

    def wait(self):
        pass

    def write_on(self):
        """Only on records that the application knows, so never on a copy."""
        store = store_of(self.qilbee.state)
        before = dict(store.records)
        self._rewrite([key for key in self._ids[-40:] if key in before])
        self._ids.append(self.source.create(f"new {self.random.random()}"))
        self._touched |= {key: record for key, record in store.records.items() if record is not before.get(key)}

    def put_back(self):
        async def job(destination, network):
            job = put_back_of(self, app.stream_of(self.config, self.name, destination, network), network)
            async with job.permission():
                return await job.apply()

        return self._spawn(job, self.commands)

    async def _while(self, *events):
        for _ in range(self.random.randint(1, 6)):
            if not self._running(self.workers) and self.random.random() < 0.7:
                self.start_worker()
            await asyncio.sleep(self.random.expovariate(1 / self.random.choice([0.01, 0.1])))
            event = self.random.choice(events)
            self.note(event.__name__)
            event()
            self._raise_failure()

    async def _quietly(self, condition):
        def supervised():
            """A worker that is starting may yet exit, from a fault that came before the calm."""
            if not self._running(self.workers):
                self.start_worker()
            return condition()

        self.calm()
        await self._until(supervised, "stuck")
        self.faulty = True

    def _in_step_or_halted(self):
        return self.oracle.progress().halt or self.in_step()

    async def _restore(self, backup):
        self.note("restore")
        self._go_back(backup)
        self.restarts += 1
        await asyncio.sleep(0.01)

    async def _reconciled(self):
        for attempt in range(20):
            self.faulty = attempt < 3
            machine = self.reconcile()
            await self._until(machine.task.done, "a reconcile never ended")
            if not machine.task.cancelled() and isinstance(machine.task.result(), dict):
                self.faulty = True
                return
        raise AssertionError("no reconcile finished")

    async def _finish_put_back(self):
        """Returns the reason for each row that it left alone."""
        for _ in range(5):
            await self._quietly(self._in_step_or_halted)
            self.calm()
            machine = self.put_back()
            await self._until(machine.task.done, "a put-back never ended")
            if isinstance(result := machine.task.result(), Refetch):  # a proxy's 503s go on
                continue
            if not isinstance(result, Halt):
                assert isinstance(result, dict), f"put-back failed: {result}"
                return {row["record_id"]: row["reason"] for row in result["left_alone"]}
            await self._reconciled()
        raise AssertionError(f"no put-back finished: {result}")

    def _check_causes(self, lost):
        """The mirror was in step, so every cause must be known."""
        now = store_of(self.qilbee.state).records
        # A lost write that changed nothing, such as a second approval, counts as put back at once.
        kept = self.disk.rows("SELECT record_id, cause FROM witness_displaced WHERE outcome IN ('kept', 'put_back')")
        expected, deleted = {}, {key for key in now if now[key].deleted}
        erased = deleted | (with_descendants(deleted, [lost]) & self._before.keys())
        for key, ours in lost.records.items():
            then = self._fork.records.get(key)
            if ours == then or key in erased:
                continue
            if key in self._before and not then:
                expected[key] = {"lost_create"}
            elif then and (key in self._before or ours.deleted):
                untouched = {"lost_delete"} if ours.deleted else {"lost_update", "lost_review"}
                # A write that came before our version expired cannot be ordered against that expiry.
                rewritten = {"conflict", "unknown"} if ours.valid_until is not None else {"conflict"}
                expected[key] = rewritten if now[key] is not then else untouched
        for key, cause in kept:
            assert lost.records[key] != self._fork.records.get(key), f"{key} is kept, and nothing of it was lost"
            assert cause in expected.pop(key, {cause}), f"{key} is no {cause}"
        assert not expected, f"lost, and not kept: {expected}"

    def _check_outcome(self, lost, left):
        store, now = store_of(self.qilbee.state), self.qilbee.now_millis()
        for key, record in self._touched.items():
            assert store.records[key] == record, f"a later write to {key} was overwritten"
        origins = {}
        for key in store.ids:
            record = json.loads(store.records[key].json)
            if origin := record["payload"] and record["payload"]["metadata"].get("restored_from"):
                origins[key] = origin
        visible = {key: json.loads(text) for key, text in self.source.visible().items()}
        shown = Counter(content(record) for key, record in visible.items() if key not in self._touched)
        was = Counter(content(json.loads(text)) for text in self._before.values())
        copies = Counter(content(visible[key]) for key in origins if key in visible)
        assert copies <= was, "a record was doubled, or a deleted one has returned"
        for key, text in self._before.items():
            if not self._excused(key, lost, now):
                assert shown[content(json.loads(text))], f"{key} is not as it was: {left.get(key)}"
        for key, ours in lost.records.items():
            if ours.deleted and key in store.records and not self._excused(key, lost, now):
                assert store.records[key].deleted, f"{key} is not deleted again: {left.get(key)}"

    def _excused(self, key, lost, now):
        """It has expired, or it or an ancestor was touched after the restore, or is needed by something that was."""
        record, present = lost.records[key], store_of(self.qilbee.state).records
        if key in self._touched or (record.valid_until is not None and record.valid_until <= now):
            return True
        needed = [it for it in self._touched if it not in lost.records]
        while needed:
            sources = [source.record_id for source in present[needed.pop()].sources]
            if key in sources:
                return True
            needed += sources
        return any(self._excused(source.record_id, lost, now) for source in record.sources)
