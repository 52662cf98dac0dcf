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
        self.before_restore = Counter[str]()  # The server's contents, which the repair must bring back.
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
            # The worker polls and commits often, so that the demo does not stand still between its steps.
            with (options.directory / "config.toml").open("a") as config:
                config.write("poll_seconds = 0.1\ncommit_seconds = 0.1\n")
            stage = Stage(options.directory, world)
            try:
                yield stage
            finally:
                stage.kill_worker()


PAUSE_SECONDS = 0.4


def pause(beats: float) -> None:
    """Waits if the output is a terminal, so that a person can read along."""
    if sys.stdout.isatty():
        time.sleep(PAUSE_SECONDS * beats)


def width() -> int:
    return min(110, shutil.get_terminal_size((110, 24)).columns)


def tell(text: str, colour: str | None = None) -> None:
    """Prints a line of the story. A claim that has just been checked is green."""
    for line in textwrap.wrap(text, width() - 3):
        say(f"   {line}", colour=colour)
    pause(0.5)


def show_command(stage: Stage, *words: str, code: int = 0) -> None:
    """Runs a command, and prints it with its output as if a person had typed it."""
    output = stage.command(*words, code=code)
    click.secho(f"   $ consumer {' '.join(words)}", bold=True)
    for line in re.sub(r" --config [^`]+`", "`", output).splitlines():  # The demo's config will be deleted.
        if "  " in line:  # This is a table's row, which must not wrap.
            say(f"     {line}"[: width()])
        else:
            for part in textwrap.wrap(line, width() - 5, break_on_hyphens=False):
                say(f"     {part}")
    pause(2)


def prove_in_step(stage: Stage, verdict: str) -> None:
    stage.until_in_step()
    records, position = len(stage.mirror()), stage.checkpoint()
    tell(f"{verdict}: all {records:,} records equal the server's, at position {position:,}.", "green")


REFUND = "Refund approved for order POL-358"
WRITES_SINCE = 400


def load(stage: Stage) -> None:
    tell(f"A stand-in QilbeeDB at {stage.server.url} holds {len(stage.source.visible()):,} records.")
    tell(f"Started `consumer run` as process {stage.start_worker()}.")
    prove_in_step(stage, "Loaded")


def kill(stage: Stage) -> None:
    before = stage.checkpoint()
    stage.server.latency = 0.02  # With this delay, catching up takes long enough to interrupt.
    with stage.qilbee.lock:
        written = stage.source.write(6000, "mixed")
    stage.until(lambda: stage.checkpoint() != before, "follow")
    stage.kill_worker()
    stage.server.latency = 0
    tell(f"{len(written):,} changes arrived. kill -9 left {stage.differing():,} records out of step.")
    tell(f"Started it again as process {stage.start_worker()}.")
    prove_in_step(stage, "Nothing lost")


def restore(stage: Stage) -> None:
    source = stage.source
    backup, backed_up = stage.qilbee.backup(), source.tip
    source.create(REFUND, tags=["billing"])
    for _ in range(3):
        source.write(100, "mixed")
        stage.until_in_step()
    stage.before_restore = contents(source.visible())
    tell(f"A backup is taken at position {backed_up:,}. The worker follows on to {source.tip:,}.")
    with stage.qilbee.lock:
        stage.qilbee.restore(backup)
        source.write(WRITES_SINCE, "creates")
    stage.server.drop_connections()
    tell(f"The server goes back to the backup, and new writes take it to {source.tip:,}.")
    stage.until(lambda: stage.state() == State.HALTED, "halt")
    found = stage.report("diagnose", STREAM, code=Halt.exit_code)
    tell(
        f"Its checkpoint looks healthy: {found['checkpoint_status']}, {found['pending_positions']:,} pending. "
        f"Yet {stage.differing():,} records now differ."
    )
    tell(f"The worker's own witness knows better. It has halted: {found['reason']}.", "green")


def diagnose(stage: Stage) -> None:
    show_command(stage, "diagnose", STREAM, code=Halt.exit_code)
    show_command(stage, "reconcile", STREAM)


def repair(stage: Stage) -> None:
    show_command(
        stage, "reconcile", STREAM, "--apply", "--evidence", "INC-1234", "--put-back", "--key-file", "writer.key"
    )
    prove_in_step(stage, "In step")
    now = contents(stage.source.visible())
    if not (stage.before_restore <= now and now.total() == stage.before_restore.total() + WRITES_SINCE):
        raise ConsumerError("The server does not hold exactly what it had before the restore, and what came since.")
    lost = stage.report("history", STREAM)["put_back"]
    tell(f"All {lost:,} lost writes are back, and the {WRITES_SINCE} made since are untouched.", "green")
    tell(f'Among them is "{REFUND}".')


def report(stage: Stage) -> None:
    show_command(stage, "verify", STREAM)
    show_command(stage, "history", STREAM, "--evidence", "INC-1234")


CHAPTERS = {
    "A worker mirrors a source": load,
    "It is killed in mid-flight": kill,
    "The source is restored from a backup": restore,
    "The operator looks": diagnose,
    "One command repairs the mirror, and gives the server its lost writes back": repair,
    "One command proves it, and another reports on the incident": report,
}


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
    for ending in (signal.SIGTERM, signal.SIGHUP):  # These then clean up as Ctrl-C does.
        signal.signal(ending, signal.default_int_handler)
    started = time.monotonic()
    try:
        with staged(records=2000) as stage:
            for number, (title, chapter) in enumerate(CHAPTERS.items(), 1):
                pause(1)
                click.secho(f"\n{number}. {title}", bold=True, fg="cyan")
                chapter(stage)
    except KeyboardInterrupt:
        raise ConsumerError("Interrupted. The worker is stopped, and its files are deleted.") from None
    say()
    say(f"That took {time.monotonic() - started:.0f} s, and left nothing behind.")
    say("To rehearse it by hand: `consumer sandbox`. To follow a real server: `consumer init --help`.")
