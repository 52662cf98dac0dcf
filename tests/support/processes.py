"""Runs the command in a process of its own. Forking from a loaded server saves its start-up time."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

INSTALLED = str(Path(sys.executable).with_name("consumer"))

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["tests.support.preload"])
numbers = itertools.count()


def child(arguments, folder, environment, out, err, before):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    if before:
        before()
    from consumer.cli import main

    main(arguments, prog_name="consumer")


class Process:
    """`before` runs in the child first, and must be picklable: a module's function, or a partial of one."""

    def __init__(self, folder, arguments, env=None, before=None):
        stem = folder / f".process-{next(numbers)}"
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        self._out.touch()
        self._err.touch()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("CONSUMER_")} | (env or {})
        words = [str(argument) for argument in arguments]
        self._process = forks.Process(target=child, args=(words, folder, environment, self._out, self._err, before))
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
