"""Runs the command in a process of its own. Forking from a loaded server saves its start-up time."""

import contextlib
import contextvars
import itertools
import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import ClassVar, NamedTuple

from tests.support.reuse import Snapshot

INSTALLED = str(Path(sys.executable).with_name("consumer"))

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["tests.support.preload"])
numbers = itertools.count()


def set_constants(constants):
    """Replaces constants of the product, such as {"consumer.engine.leases.HEARTBEAT_SECONDS": 0.5}."""
    for path, value in constants.items():
        module_name, _, name = path.rpartition(".")
        module = import_module(module_name)
        assert hasattr(module, name), f"{path} does not exist, so setting it would change nothing"
        setattr(module, name, value)


class Command(NamedTuple):
    arguments: list[str]
    folder: Path
    environment: dict[str, str]
    out: Path
    err: Path
    constants: dict[str, object]
    before: Callable[[], object] | None

    def run(self):
        """Runs in the child, and ends by raising SystemExit."""
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environment)
        for target, path in ((1, self.out), (2, self.err)):
            with open(path, "ab") as file:
                os.dup2(file.fileno(), target)
        set_constants(self.constants)
        if self.before:
            self.before()
        from consumer.cli import main

        main(self.arguments, prog_name="consumer")


def run_commands(pipe):
    """Runs each command that arrives and sends back its exit code. It exits with that code if it cannot clean up."""
    snapshot = Snapshot()
    while True:
        try:
            command = pipe.recv()
        except EOFError:
            return
        try:
            contextvars.copy_context().run(command.run)
        except SystemExit as ending:
            code = ending.code or 0
        sys.stdout.flush()
        sys.stderr.flush()
        if not isinstance(code, int) or not snapshot.restore():
            sys.exit(code)
        pipe.send(code)


class Process:
    """Starts a command in a new process.

    `constants` replaces timings and limits in that process, as `set_constants` describes. `before` runs there before
    the command, and must be picklable: a module's function, or a partial of one.
    """

    def __init__(self, folder, arguments, env=None, before=None, constants=None):
        stem = folder / f".process-{next(numbers)}"
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        self._out.touch()
        self._err.touch()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("CONSUMER_")} | (env or {})
        words = [str(argument) for argument in arguments]
        self._start(Command(words, folder, environment, self._out, self._err, constants or {}, before))

    def _start(self, command):
        self._process = forks.Process(target=command.run)
        self._process.start()
        self.pid = self._process.pid

    @property
    def code(self):
        return self._process.exitcode

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def json(self):
        return json.loads(self.out)

    def logs(self, event=None):
        lines = [json.loads(line) for line in self.err.splitlines(keepends=True) if line.endswith("}\n")]
        return [line for line in lines if event in (None, line["event"])]

    def wait(self, seconds=60):
        self._process.join(seconds)
        assert self.code is not None, f"still running after {seconds} s:\n{self.err}"
        return self

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            if self.code is None:
                os.kill(self.pid, number)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait(10)

    def kill(self):
        self.signal(signal.SIGKILL)
        return self.wait(10)


class PooledProcess(Process):
    """Runs a command in a process that may have run others. It is for a caller that only waits for the end."""

    idle: ClassVar[list] = []

    def _start(self, command):
        self._code = None
        try:
            self._process, self._pipe = self.idle.pop()
        except IndexError:
            self._pipe, theirs = forks.Pipe()
            self._process = forks.Process(target=run_commands, args=[theirs], daemon=True)
            self._process.start()
            theirs.close()
        self.pid = self._process.pid
        self._pipe.send(command)

    @property
    def code(self):
        return self._code

    def wait(self, seconds=60):
        if self._code is None and self._pipe.poll(seconds):
            try:
                self._code = self._pipe.recv()
                self.idle.append((self._process, self._pipe))
            except (EOFError, ConnectionResetError):
                self._process.join(seconds)
                self._code = self._process.exitcode
        assert self.code is not None, f"still running after {seconds} s:\n{self.err}"
        return self
