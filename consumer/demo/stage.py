"""What the story is played on: a stand-in QilbeeDB, a worker's process, and the commands."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from consumer.errors import ConsumerError, Misconfigured
from consumer.reader import Mirror
from consumer.sandbox.host import Options, running
from consumer.sandbox.host.world import World
from consumer.store.database import NoMirror

STREAM = "search-cache"
PATIENCE_SECONDS = 60


class Stage:
    def __init__(self, folder: Path, world: World) -> None:
        self.folder, self.qilbee, self.server = folder, world.qilbee, world.servers["qilbeedb"]
        self.source = world.qilbee.partition()
        self._worker: subprocess.Popen[bytes] | None = None
        # The user's own settings must not reach these processes, or point them at a real mirror.
        self._environment = {name: it for name, it in os.environ.items() if not name.upper().startswith("CONSUMER_")}

    def start_worker(self) -> int:
        with (self.folder / "worker.log").open("ab") as log:
            self._worker = self._start(["run"], log)
        return self._worker.pid

    def kill_worker(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker.wait()

    def command(self, *words: str, code: int = 0) -> str:
        with self._start(words, subprocess.PIPE) as process:
            try:
                output = process.communicate(timeout=PATIENCE_SECONDS)[0].decode()
            except subprocess.TimeoutExpired:
                raise ConsumerError(f"`consumer {words[0]}` did not end within {PATIENCE_SECONDS} s.") from None
            finally:
                process.kill()
        if process.returncode != code:
            raise ConsumerError(f"`consumer {words[0]}` exited {process.returncode}, not {code}:\n{output}")
        return output

    def report(self, *words: str, code: int = 0) -> Any:
        return json.loads(self.command(*words, "--json", code=code))

    def mirror(self) -> dict[str, str]:
        with contextlib.suppress(NoMirror, Misconfigured), Mirror(self.folder / "mirror.db", allow_stale=True) as it:
            return {record.record_id: record.json for record in it.records(STREAM)}
        return {}

    def state(self) -> str:
        with Mirror(self.folder / "mirror.db") as mirror:
            return mirror.status(STREAM).state

    def differing(self) -> int:
        """How many records the mirror and the server disagree on."""
        return len({record_id for record_id, _ in self.mirror().items() ^ self.source.visible().items()})

    def checkpoint(self) -> int | None:
        found = self.source.checkpoint(STREAM)
        return int(found["cursor"]["sequence"]) if found else None

    def until_in_step(self) -> None:
        self.until(lambda: self.checkpoint() == self.source.tip and not self.differing(), "catch up")

    def until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline or (self._worker and self._worker.poll() is not None):
                log = (self.folder / "worker.log").read_text(errors="replace")
                raise ConsumerError(f"The worker did not {what}. Its log ends:\n{log[-2000:]}")
            time.sleep(0.01)

    def _start(self, words: Any, output: Any) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-m", "consumer", *words],
            cwd=self.folder,
            env=self._environment | {"PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )


@contextlib.contextmanager
def staged(records: int) -> Iterator[Stage]:
    """On leaving, however that happens, the worker is gone and so is the folder."""
    with tempfile.TemporaryDirectory(prefix="consumer-demo-") as name:
        options = Options(Path(name), records=records, mix="creates", ops_listen="127.0.0.1:0")
        with running(options) as world:
            with (options.directory / "config.toml").open("a") as config:
                config.write("poll_seconds = 0.1\ncommit_seconds = 0.1\n")  # so that nobody waits for a timer
            stage = Stage(options.directory, world)
            try:
                yield stage
            finally:
                stage.kill_worker()
