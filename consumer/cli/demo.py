"""`consumer demo`: runs a real worker against a stand-in server, and checks each claim before it makes it."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from consumer.cli.terminal import say
from consumer.errors import ConsumerError, Halt, Misconfigured
from consumer.reader import Mirror
from consumer.reasons import State
from consumer.sandbox.host import Options, running
from consumer.sandbox.host.world import World
from consumer.store.database import NoMirror

STREAM = "search-cache"
PATIENCE_SECONDS = 60


class Stage:
    """Runs the worker and the commands as real processes, and inspects the mirror and the server."""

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
        """Runs a command, and returns its output. It raises unless the exit code is `code`."""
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
        """Counts the records on which the mirror and the server disagree."""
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
    """Starts a stand-in server in a temporary folder. On leaving, it kills the worker and removes the folder."""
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


PAUSE_SECONDS = 0.4


class Narrator:
    """Prints the demo's story. On a terminal it pauses, so that a person can read along."""

    def __init__(self) -> None:
        self._chapters, self._pause = 0, PAUSE_SECONDS if sys.stdout.isatty() else 0
        self._width = min(110, shutil.get_terminal_size((110, 24)).columns)

    def chapter(self, title: str) -> None:
        time.sleep(self._pause)
        self._chapters += 1
        click.secho(f"\n{self._chapters}. {title}", bold=True, fg="cyan")

    def tell(self, text: str, colour: str | None = None) -> None:
        for line in textwrap.wrap(text, self._width - 3):
            say(f"   {line}", colour=colour)
        time.sleep(self._pause / 2)

    def prove(self, text: str) -> None:
        self.tell(text, "green")

    def show(self, command: str, output: str) -> None:
        click.secho(f"   $ {command}", bold=True)
        for line in re.sub(r" --config [^`]+`", "`", output).splitlines():  # The demo's config will be deleted.
            if "  " in line:  # This is a table's row, which must not wrap.
                say(f"     {line}"[: self._width])
            else:
                for part in textwrap.wrap(line, self._width - 5, break_on_hyphens=False):
                    say(f"     {part}")
        time.sleep(self._pause * 2)


REFUND = "Refund approved for order POL-358"
WRITES_SINCE = 400


class Story:
    """Tells the demo, with one method for each chapter."""

    def __init__(self, stage: Stage, narrator: Narrator) -> None:
        self._stage, self._source, self._narrator = stage, stage.source, narrator
        self._before_restore: Counter[str] = Counter()

    def load(self) -> None:
        self._narrator.chapter("A worker mirrors a source")
        self._narrator.tell(
            f"A stand-in QilbeeDB at {self._stage.server.url} holds {len(self._source.visible()):,} records."
        )
        self._narrator.tell(f"Started `consumer run` as process {self._stage.start_worker()}.")
        self._in_step("Loaded")

    def kill(self) -> None:
        stage, before = self._stage, self._stage.checkpoint()
        self._narrator.chapter("It is killed in mid-flight")
        stage.server.latency = 0.02  # a network, so that catching up takes long enough to interrupt
        with stage.qilbee.lock:
            written = self._source.write(6000, "mixed")
        stage.until(lambda: stage.checkpoint() != before, "follow")
        stage.kill_worker()
        stage.server.latency = 0
        self._narrator.tell(
            f"{len(written):,} changes arrived. kill -9 left {stage.differing():,} records out of step."
        )
        self._narrator.tell(f"Started it again as process {stage.start_worker()}.")
        self._in_step("Nothing lost")

    def restore(self) -> None:
        stage, source = self._stage, self._source
        self._narrator.chapter("The source is restored from a backup")
        backup, backed_up = stage.qilbee.backup(), source.tip
        source.create(REFUND, tags=["billing"])
        for _ in range(3):
            source.write(100, "mixed")
            stage.until_in_step()
        self._before_restore = contents(source.visible())
        self._narrator.tell(f"A backup is taken at position {backed_up:,}. The worker follows on to {source.tip:,}.")
        with stage.qilbee.lock:
            stage.qilbee.restore(backup)
            source.write(WRITES_SINCE, "creates")
        stage.server.drop_connections()
        self._narrator.tell(f"The server goes back to the backup, and new writes take it to {source.tip:,}.")
        stage.until(lambda: stage.state() == State.HALTED, "halt")
        found = stage.report("diagnose", STREAM, code=Halt.exit_code)
        self._narrator.tell(
            f"Its checkpoint looks healthy: {found['checkpoint_status']}, {found['pending_positions']:,} pending. "
            f"Yet {stage.differing():,} records now differ."
        )
        self._narrator.prove(f"The worker's own witness knows better. It has halted: {found['reason']}.")

    def diagnose(self) -> None:
        self._narrator.chapter("The operator looks")
        self._type("diagnose", STREAM, code=Halt.exit_code)
        self._type("reconcile", STREAM)

    def repair(self) -> None:
        self._narrator.chapter("One command repairs the mirror, and gives the server its lost writes back")
        self._type("reconcile", STREAM, "--apply", "--evidence", "INC-1234", "--put-back", "--key-file", "writer.key")
        self._in_step("In step")
        now = contents(self._source.visible())
        if not (self._before_restore <= now and now.total() == self._before_restore.total() + WRITES_SINCE):
            raise ConsumerError("The server does not hold exactly what it had before the restore, and what came since.")
        lost = self._stage.report("history", STREAM)["put_back"]
        self._narrator.prove(f"All {lost:,} lost writes are back, and the {WRITES_SINCE} made since are untouched.")
        self._narrator.tell(f'Among them is "{REFUND}".')

    def report(self) -> None:
        self._narrator.chapter("One command proves it, and another reports on the incident")
        self._type("verify", STREAM)
        self._type("history", STREAM, "--evidence", "INC-1234")

    def _in_step(self, verdict: str) -> None:
        self._stage.until_in_step()
        records, position = len(self._stage.mirror()), self._stage.checkpoint()
        self._narrator.prove(f"{verdict}: all {records:,} records equal the server's, at position {position:,}.")

    def _type(self, *words: str, code: int = 0) -> None:
        self._narrator.show(" ".join(["consumer", *words]), self._stage.command(*words, code=code))


def contents(records: Mapping[str, str]) -> Counter[str]:
    """Counts the records by content and ignores their ids, since a record that is created again gets a new id."""
    return Counter(json.dumps(json.loads(text)["payload"] | {"metadata": None}) for text in records.values())


@click.command()
def demo() -> None:
    """Watch a real worker load, survive kill -9, catch a restore, and be repaired.

    It runs on loopback against a stand-in server, needs no config, and leaves nothing behind.

    \b
    Example: consumer demo
    """
    for number in (signal.SIGTERM, signal.SIGHUP):  # These then clean up as Ctrl-C does.
        signal.signal(number, signal.default_int_handler)
    started = time.monotonic()
    try:
        with staged(records=2000) as stage:
            story = Story(stage, Narrator())
            for chapter in (story.load, story.kill, story.restore, story.diagnose, story.repair, story.report):
                chapter()
    except KeyboardInterrupt:
        raise ConsumerError("Interrupted. The worker is stopped, and its files are deleted.") from None
    say()
    say(f"That took {time.monotonic() - started:.0f} s, and left nothing behind.")
    say("To rehearse it by hand: `consumer sandbox`. To follow a real server: `consumer init --help`.")
