import re
import shutil
import signal
import sys
import textwrap
import time

import click

from consumer.cli.terminal import say
from consumer.demo import play
from consumer.errors import ConsumerError

PAUSE_SECONDS = 0.4


class Terminal:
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
        play(Terminal())
    except KeyboardInterrupt:
        raise ConsumerError("Interrupted. The worker is stopped, and its files are deleted.") from None
    say()
    say(f"That took {time.monotonic() - started:.0f} s, and left nothing behind.")
    say("To rehearse it by hand: `consumer sandbox`. To follow a real server: `consumer init --help`.")
