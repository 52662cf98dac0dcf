"""Puts a process back as it was before it ran a command, so that it can run the next one.

A new process spends most of a short command's time on copying the memory pages that it shares with its parent. One that
has already run a command has its own copies.
"""

import copy
import gc
import logging
import os
import signal
import sqlite3
import sys
import threading
from contextlib import closing

from consumer.net.http import Connections

THREAD_EXIT_SECONDS = 0.05
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def open_files():
    return set(os.listdir("/dev/fd"))


def has_users_module(known):
    """Returns whether a module that is not among the `known` names came from the folder in which the command ran."""
    files = [getattr(sys.modules[name], "__file__", None) or "" for name in sys.modules.keys() - known]
    folder = os.path.join(os.getcwd(), "")
    return any(file.startswith(folder) for file in files)


class Snapshot:
    """Records the state of a process that has not run a command yet."""

    def __init__(self):
        ours = [module for name, module in sys.modules.items() if name.partition(".")[0] == "consumer"]
        self._globals = [(vars(module), vars(module).copy()) for module in ours]
        values = [value for names, _ in self._globals for name, value in names.items() if not name.startswith("__")]
        self._containers = [(it, copy.copy(it)) for it in values if type(it) in (list, set, dict)]
        self._caches = [it for it in values if hasattr(type(it), "cache_clear")]
        self._handlers = {number: signal.getsignal(number) for number in SIGNALS}
        self._path, self._excepthook, self._files = sys.path.copy(), sys.excepthook, open_files()
        self._modules, self._switch_seconds = set(sys.modules), sys.getswitchinterval()
        gc.freeze = lambda: None  # A frozen connection would never be collected, and so would stay open.

    def restore(self):
        """Returns False if the process must exit instead: a thread or a file is left, or a user's code was loaded."""
        if sys.path != self._path or has_users_module(self._modules) or not self._end_threads():
            return False
        self._restore_modules()
        self._restore_settings()
        gc.collect()
        return open_files() == self._files

    def _end_threads(self):
        for leftover in gc.get_objects():
            if type(leftover) is Connections:  # A command leaves these open, since its process is about to exit.
                leftover.close()
        for thread in set(threading.enumerate()) - {threading.main_thread()}:
            if isinstance(thread, threading.Timer):  # The worker sets one to force its exit.
                thread.cancel()
            thread.join(THREAD_EXIT_SECONDS)
            if thread.is_alive():
                return False
        return True

    def _restore_modules(self):
        for names, saved in self._globals:
            names.update(saved)
        for container, saved in self._containers:
            if container != saved:
                container.clear()
                container.extend(saved) if isinstance(container, list) else container.update(saved)
        for cache in self._caches:
            cache.cache_clear()

    def _restore_settings(self):
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        logging.root.handlers.clear()
        logging.getLogger("consumer").setLevel(logging.NOTSET)
        sys.excepthook = self._excepthook
        sys.setswitchinterval(self._switch_seconds)
        with closing(sqlite3.connect(":memory:")) as db:
            db.execute("PRAGMA temp_store_directory = ''")
