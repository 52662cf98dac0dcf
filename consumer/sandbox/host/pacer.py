"""Repeats an action at a steady rate, on a thread of its own."""

import threading
import time
from collections.abc import Callable

SHORTEST_PAUSE_SECONDS = 0.001


class Pacer:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def set_rate(self, per_second: float) -> None:
        """Once this returns with 0, the action has run for the last time."""
        if self._thread:
            self._stop.set()
            self._thread.join()
            self._stop.clear()
            self._thread = None
        if per_second:
            self._thread = threading.Thread(target=self._run, args=(1 / per_second,), daemon=True)
            self._thread.start()

    def _run(self, interval: float) -> None:
        due = time.monotonic() + interval
        while not self._stop.wait(min(max(due - time.monotonic(), SHORTEST_PAUSE_SECONDS), 60)):
            while due <= time.monotonic() and not self._stop.is_set():
                self._action()
                due += interval
