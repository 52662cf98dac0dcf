"""One seed's world: workers and operators' commands come and go while faults strike, then all must settle."""

import asyncio
import contextlib
import hashlib
import logging
import os
from random import Random

from consumer import app
from consumer.app.fleet import Fleet
from consumer.base.runtime import forever, race
from consumer.config import Config
from consumer.delivery.commands import detach
from consumer.engine.commands import resume, verify
from consumer.engine.destination import Destination
from consumer.errors import ConsumerError
from consumer.net import Network
from consumer.recovery.reconcile import Recovery, reconcile
from tests.simulation import effects
from tests.simulation.disk import Database, Disk, blank
from tests.simulation.loop import Loop
from tests.simulation.machine import START, Machine
from tests.simulation.oracle import Oracle
from tests.simulation.wires import Connection

SETTLE_SECONDS = 150
BUSY_ANSWERS = [(503, {}, b'{"error": {"code": "retrieval_busy"}}'), (503, {}, b"from a proxy"), (429, {}, b"")]


class World:
    """A subclass brings the source: its settings, its own events, and what being in step means."""

    name = "stream"
    losses = None  # for a source whose reconcile tells a loss from a change

    def __init__(self, seed, trace=None):
        self.random, self.loop, self.disk = Random(seed), Loop(), Disk(guarded=seed % 11 == 0)
        self.oracle, self.happened = Oracle(self), set()
        self.faulty, self.restarts, self.our_skew, self.server_skew = True, 0, 0.0, 0.0
        choice = self.random.choice
        self.latency = choice([0.0005, 0.003, 0.02])
        self.flakiness = choice([1e-9, 0.01, 0.05])
        self.slowness = choice([0, 0, 0.003])
        self.closes_connections = self.random.random() < 0.1
        self.busy_share, self.busy_answer = choice([0, 0, 0.1, 0.35]), choice(BUSY_ANSWERS)  # these never stop
        self.workers, self.commands, self._images = [], [], [blank()]
        self._failure, self._evidence = None, 0
        self._digest, self._trace = hashlib.sha256(), trace
        effects.failures_left = 0

    def ever_deleted(self):
        return set()

    def server_time(self):
        return START + self.loop.time() + self.server_skew

    def configure(self, key, stream, **sections):
        os.environ["SIMULATED_KEY"] = key
        shared = {"api_key_env": "SIMULATED_KEY", "handler": "tests.simulation.effects:apply"}
        self.config = Config(destination={"url": "unused"}, streams={self.name: stream | shared}, **sections)
        self._older_share = self.random.choice([0, 0.3, 0.6])

    def some_config(self):
        """While faults last, a process may have an older config, with no webhook and sink, or no handler."""
        config = self.config
        if self.faulty and self.random.random() < self._older_share:
            config = config.model_copy(update={"webhooks": {}, "sinks": {}})
        if self.faulty and self.random.random() < self._older_share / 2:
            stream = config.stream(self.name).model_copy(update={"handler": None})
            config = config.model_copy(update={"streams": {self.name: stream}})
        return config

    def note(self, what):
        line = f"{self.loop.time():10.4f} {what}"
        self._digest.update(line.encode())
        if self._trace:
            self._trace(line)

    def fail(self, error):
        self._failure = self._failure or error

    def run(self):
        """Returns a digest of everything that happened, or raises."""
        logging.disable(logging.NOTSET if self._trace else logging.CRITICAL)
        self.loop.set_exception_handler(self._unhandled)
        try:
            self.loop.run_until_complete(self._story())
        finally:
            for machine in self.workers + self.commands:
                machine.kill()
            self.loop.run_until_complete(self._unwind())
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())
            self.loop.run_until_complete(self._unwind())  # the collector closes a generator in a task of its own
            self.loop.close()
            self.disk.raw.close()
            logging.disable(logging.NOTSET)
        self._raise_failure()
        return self._digest.hexdigest()

    async def _story(self):
        self.start_worker()
        # Each seed leaves out some kinds of event, so that no kind always drowns another.
        events = [(event, weight) for event, weight in self.events() if weight > 5 or self.random.random() < 0.5]
        for _ in range(self.random.randint(10, 40)):
            await asyncio.sleep(self.random.expovariate(1 / self.random.choice([0.01, 0.1, 1])))
            [event] = self.random.choices(*zip(*events, strict=True))
            self.note(event.__name__)
            event()
            if not self._running(self.workers) and self.random.random() < 0.7:
                self.start_worker()
            self._raise_failure()
        await self._settle()

    async def _settle(self):
        self.note("faults stop")
        self.calm()
        await self._until(lambda: not self._running(self.commands), "a command never ended")
        await asyncio.sleep(self.seconds_to_last_expiry())
        for _ in range(3):  # a repair can bring a second cause to light
            await self._catch_up()
            self.oracle.check_effects()
            if not self.oracle.progress().halt:
                self.oracle.check_every_event_was_seen(self.event_ids_since)
                return
            machine = self.reconcile()
            await self._until(machine.task.done, "a reconcile never ended")
            assert isinstance(machine.task.result(), dict), f"reconcile failed: {machine.task.result()}"
        raise AssertionError(f"still halted after reconciling: {self.oracle.progress().halt}")

    async def _catch_up(self):
        def settled():
            progress = self.oracle.progress()
            return progress.halt or (progress.handler and not progress.backfill and self.in_step())

        if self.random.random() < 0.3 or "detach" in self.happened:  # only a start gives a webhook its cursor
            for worker in self.workers:
                worker.kill()
            await self._until(self.start_worker(once=True).task.done, "run --once never ended")
            assert settled(), f"run --once left the mirror wrong: {self.describe()}"
        if not self._running([worker for worker in self.workers if not worker.leaving]):
            self.start_worker()
        await self._until(settled, "silently wrong, or stuck")

    async def _until(self, condition, otherwise):
        deadline = self.loop.time() + SETTLE_SECONDS
        while self._raise_failure() or not condition():
            assert self.loop.time() < deadline, f"{otherwise}: {self.describe()}"
            await asyncio.sleep(0.5)

    async def _unwind(self):
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            _, left = await asyncio.wait(others, timeout=SETTLE_SECONDS)
            assert not left, f"tasks outlived their process: {left}"

    def _unhandled(self, loop, context):
        if str(context.get("exception")) != "killed":
            self.fail(AssertionError(context))

    def _raise_failure(self):
        if self._failure:
            raise self._failure

    def _running(self, machines):
        return [machine for machine in machines if not machine.task.done() and not machine.dead]

    def misses_restores(self):
        """Whether a restore may have gone unseen for a while."""
        return False

    def calm(self):
        self.faulty, self.our_skew, self.server_skew = False, 0.0, max(0.0, self.server_skew)
        effects.failures_left = 0
        for machine in self.workers + self.commands:
            machine.steps_to_live, machine.frozen_until, machine.skew = None, 0, 0
        for worker in self.workers:
            if worker.config is not self.config:
                worker.kill()

    def events(self):
        return [
            (self.crash, 3),
            (self.stop_worker, 1),
            (self.start_standby, 1),
            (self.run_once, 1),
            (self.freeze, 1),
            (self.step_our_clock, 1),
            (self.break_handler, 1),
            (self.back_up_destination, 1),
            (self.restore_destination, 1),
            (self.reconcile, 1),
            (self.answer_halt, 4),
            (self.resume, 1),
            (self.verify, 2),
            (self.detach, 1),
        ]

    def start_worker(self, once=False):
        async def work(destination, network):
            fleet = Fleet(destination, network, (), once=once)
            try:
                await fleet.configure(config)
                await race(fleet.run(), fleet.caught_up() if once else forever())
            finally:
                await fleet.stop()

        config = self.some_config()
        machine = self._spawn(work, self.workers)
        machine.leaving, machine.config = once, config
        return machine

    def start_standby(self):
        if len(self._running(self.workers)) < 2:
            self.start_worker()

    def run_once(self):
        self.stop_worker()
        self.start_worker(once=True)

    def stop_worker(self):
        for worker in self._running(self.workers)[:1]:
            if not worker.leaving:
                worker.leaving = True
                worker.task.cancel()

    def crash(self):
        if running := self._running(self.workers + self.commands):
            self.random.choice(running).steps_to_live = self.random.randrange(25)

    def freeze(self):
        if running := self._running(self.workers):
            running[0].frozen_until = self.loop.time() + self.random.choice([1, 4, 25])

    def step_our_clock(self):
        self.happened.add("our clock")
        self.our_skew += self.random.choice([-1, 1]) * self.random.choice([0.5, 5, 3600])

    def break_handler(self):
        self.happened.add("handler")
        effects.failures_left = self.random.choice([1, 2, 9])

    def back_up_destination(self):
        self._images.append(self.disk.backup())

    def restore_destination(self):
        """To a backup, or to nothing."""
        self.happened.add("our restore")
        for machine in self.workers + self.commands:
            machine.kill()
        self.disk.restore(self.random.choice(self._images))

    def answer_halt(self):
        if self.oracle.progress().halt:
            self.reconcile()

    def reconcile(self):
        self.happened.add("reconcile")
        self._evidence += 1
        machine = self._command(lambda stream: reconcile(stream, Recovery(f"ticket {self._evidence}", True)))
        if self.faulty and self.random.random() < 0.4:
            machine.steps_to_live = self.random.randrange(50)
        return machine

    def resume(self):
        self._command(resume)

    def verify(self):
        async def checked(stream):
            found = await verify(stream)
            assert not found.total or self.happened & self.DRIFTS, f"a false alarm: {found.samples}"

        self._command(checked)

    def detach(self):
        """The next worker that has it adds it again, as new."""

        self.happened.add("detach")

        async def job(stream):
            await detach(
                stream.destination, await stream.stored(), self.random.choice(["handler", "cache", "store"]), None
            )

        self._command(job)

    def _command(self, job):
        config = self.some_config()
        return self._spawn(lambda *parts: job(app.stream_of(config, self.name, *parts)), self.commands)

    def _spawn(self, job, kind):
        machine, database = Machine(self), Database(self)
        machine.on_death = database.close
        if self.faulty and self.random.random() < 0.05:
            machine.skew = self.random.choice([-120, 20, 120])
            self.happened.add("our clock")

        async def process():
            try:
                with contextlib.closing(database):
                    return await job(Destination(machine, database), Network(machine, lambda to: Connection(self, to)))
            except ConsumerError as problem:
                self.note(f"exit: {problem.message}")
                return problem
            except Exception as error:
                self.fail(error)

        machine.task = self.loop.create_task(process())
        kind.append(machine)
        return machine
