"""Carries a worker's reports in a file beside the mirror, while SQLite's one write lock keeps its heartbeat out.

It does nothing on PostgreSQL, where a stuck write holds up no heartbeat and the label names no file.
"""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import msgspec

from consumer.store.database import Database
from consumer.store.streams import Report

FRESH_MILLIS = 5000

Entries = dict[str, tuple[int, Report]]  # by the stream's owner, with the time of each


def read(database: Database, now_millis: int) -> dict[str, Report]:
    """By the stream's owner."""
    return {owner: report for owner, (_, report) in fresh(database, now_millis).items()}


def save(database: Database, reports: Mapping[str, Report], now_millis: int) -> None:
    """Keeps those of other workers. Whoever may read the mirror may read the file."""
    path = path_of(database)
    entries = fresh(database, now_millis) | {owner: (now_millis, report) for owner, report in reports.items()}
    with contextlib.suppress(OSError):  # the page and the log still say it
        mirror = os.stat(database.label)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name, buffering=0) as draft:
            draft.write(msgspec.json.encode(entries))
            os.fchmod(draft.fileno(), mirror.st_mode & 0o666)
            with contextlib.suppress(PermissionError):
                os.fchown(draft.fileno(), -1, mirror.st_gid)
            os.replace(draft.name, path)


def clear(database: Database) -> None:
    with contextlib.suppress(OSError):
        path_of(database).unlink()


def fresh(database: Database, now_millis: int) -> Entries:
    try:
        entries = msgspec.json.decode(path_of(database).read_bytes(), type=Entries)
    except (OSError, msgspec.DecodeError):
        return {}
    return {owner: entry for owner, entry in entries.items() if abs(now_millis - entry[0]) < FRESH_MILLIS}


def path_of(database: Database) -> Path:
    return Path(f"{os.path.realpath(database.label)}-late")
