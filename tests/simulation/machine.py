"""What replaces the real runtime: executors whose every delay comes from the seed."""

from collections import deque
from random import Random

from consumer.errors import ConsumerError

START = 1_800_000_000.0


class WouldBlock(Exception):
    """A job that has nothing to return yet. Its executor tries it again."""


class Machine:
    """One process's runtime."""

    def __init__(self, world):
        self.world, self.random = world, Random(world.random.random())
        self.dead = False
        self.frozen_until = self.skew = 0.0
        self.steps_to_live = None
        self.task = None
        self.on_death = lambda: None
        self._executors = {}

    def now(self):
        return START + self.world.loop.time() + self.world.our_skew + self.skew

    def executor(self, name, width, watched=True):
        if name.startswith("files"):
            return Immediate()
        return self._executors.get(name) or self._executors.setdefault(name, Executor(self, width))

    def kill(self):
        """Its coroutines unwind, but nothing that they ask for is done any more."""
        if not self.dead:
            self.dead = True
            self.on_death()
            self.task.cancel()

    def step(self):
        if self.steps_to_live is not None:
            self.steps_to_live -= 1
            if self.steps_to_live < 0:
                self.kill()

    def pause(self):
        slow = self.world.faulty and self.random.random() < self.world.slowness
        return self.random.uniform(0.2, 5) if slow else self.random.expovariate(1 / self.world.latency)


class Immediate:
    """For key files and scratch sets, which no fault touches."""

    async def submit(self, job):
        return job()


class Executor:
    def __init__(self, machine, width):
        self._machine, self._free, self._waiting = machine, width, deque()
        self._later = machine.world.loop.call_later

    def submit(self, job):
        future = self._machine.world.loop.create_future()
        self._waiting.append((job, future))
        self._start()
        return future

    def linger(self, ready, seconds):
        """No time passes inside a job, so it goes on with whatever is ready already."""
        return not self._waiting

    def _start(self):
        while self._free and self._waiting:
            job, future = self._waiting.popleft()
            if not future.cancelled():
                self._free -= 1
                self._later(self._machine.pause(), self._run, job, future)

    def _run(self, job, future):
        machine = self._machine
        frozen_for = machine.frozen_until - machine.world.loop.time()
        if frozen_for > 0 and not machine.dead:
            self._later(frozen_for + machine.pause(), self._run, job, future)
            return
        machine.step()
        result = error = None
        try:
            result = None if machine.dead else job()
        except WouldBlock:
            self._later(0.25, self._run, job, future)
            return
        except AssertionError as broken:
            machine.world.fail(broken)
        except Exception as raised:
            error = raised
        self._later(machine.pause(), self._finish, future, result, error)

    def _finish(self, future, result, error):
        self._free += 1
        if self._machine.dead:
            error = ConsumerError("killed")
        if not future.cancelled():
            future.set_exception(error) if error else future.set_result(result)
        self._start()
