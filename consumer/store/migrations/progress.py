"""Keeps saying what a long migration is doing, even inside one statement."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from consumer.base.logs import log
from consumer.base.runtime import long_job

LOG_SECONDS = 2

Note = Callable[[str], None]
"""Takes what is being done now."""


@contextlib.contextmanager
def reporting(version: int) -> Iterator[Note]:
    notes, done, started = ["preparing"], threading.Event(), time.monotonic()

    def report() -> None:
        said = f"Migrating to format {version}, {time.monotonic() - started:.0f} s so far: {notes[0]}."
        log(logging.INFO, "migrating", said)

    def repeat() -> None:
        while not done.wait(LOG_SECONDS):
            report()

    report()
    threading.Thread(target=repeat, daemon=True).start()
    try:
        with long_job():
            yield lambda doing: notes.__setitem__(0, doing)
        report()
    finally:
        done.set()
