"""Reads the small files that people write, such as keys, and creates the files and scratch databases that we write."""

import contextlib
import json
import os
import re
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from consumer.errors import ConsumerError, Misconfigured

if TYPE_CHECKING:
    import sqlite3

SECRET_BYTES_MAX = 16 * 1024
SECRET_LIKE = re.compile(r"\b(?:qdb\d+|whsec)_|\b(?:postgres(?:ql)?|https?|rediss?):/|password=|(?:^|/)[\w+=-]{32,}$")


def shown(path: Path | str) -> str:
    """Returns a path for a message, unless it looks like a secret that was given in place of a path."""
    return "(not shown: it looks like a secret, not a path)" if SECRET_LIKE.search(str(path)) else str(path)


def read_text(path: Path, what: str, bytes_max: int) -> str:
    """Reads a small UTF-8 file. `what` names it in the error if it is unreadable or too large."""
    try:
        with path.open("rb") as file:
            data = file.read(bytes_max + 1)
        if len(data) > bytes_max:
            raise Misconfigured(f"The {what} {path} is over {bytes_max:,} bytes. Check that it is the right file.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise Misconfigured(
            f"Cannot read the {what} {shown(path)}: {error.strerror}. Check its path and its permissions."
        ) from None
    except UnicodeDecodeError:
        raise Misconfigured(f"The {what} {path} is not UTF-8 text. Save it again as UTF-8.") from None


def read_secret(what: str, path: Path | None, variable: str | None = None) -> str:
    """Reads a secret from its file, or with no file from the environment, and strips the space around it."""
    text = read_text(path, f"{what} file", SECRET_BYTES_MAX) if path else os.environ.get(variable or "", "")
    if not text.strip():
        raise Misconfigured(
            f"The {what} file {path} is empty. Put the {what} in it."
            if path
            else f"${variable} is not set. Put the {what} in it, or name a file that holds it."
        )
    return text.strip()


class Key:
    """Holds an API key whose file may be replaced while the worker runs."""

    def __init__(self, path: Path | None, variable: str | None) -> None:
        self._path, self._variable, self.folder = path, variable, path and path.parent
        self.value = self._read()

    def changed(self) -> bool:
        return self._current() != self.value

    def refresh(self) -> None:
        self.value = self._current()

    def _current(self) -> str:
        try:
            return self._read()
        except Misconfigured:  # The file is being replaced.
            return self.value

    def _read(self) -> str:
        key = read_secret("key", self._path, self._variable)
        if not re.fullmatch(r"[!#-&(-~]+", key):
            raise Misconfigured(
                f"{self._path or f'${self._variable}'} does not hold one key: it has spaces, quotes, "
                "several lines or characters outside ASCII. Leave only the key in it."
            )
        return key


def require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise Misconfigured(f"{path} already exists, and is never overwritten. Move it away, or name another file.")


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[IO[str]]:
    """Creates a file with mode 600, and never overwrites one. It gets its name only once it is whole and durable."""
    require_absent(path)
    try:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, suffix=".partial") as draft:
            yield draft
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)  # Unlike a rename, this fails if the name has been taken meanwhile.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise Misconfigured(f"Cannot write {path}: {error.strerror}. Name a file in a writable folder.") from None


POSTGRES = re.compile(r"^postgres(ql)?://|(^|\s)(host|hostaddr|port|dbname|user|password|service)\s*=", re.IGNORECASE)
VARIABLE = re.compile(r"\$[{(A-Za-z_]|^%\w+%|\{\{")
OTHER_SYNTAX = re.compile(r"://|password=|\0|^(postgres(ql)?|sqlite3?|file|jdbc):", re.IGNORECASE)


def is_postgres(url: str) -> bool:
    """Returns whether the destination is a PostgreSQL URL, or has libpq's form `host=db dbname=shop`."""
    return bool(POSTGRES.search(url))


def mistake_in(url: str) -> str | None:
    """Returns what is wrong with a destination, if anything. The message never quotes it, since it may hold a password.

    Any text would do as the name of a SQLite file, so this refuses text that was clearly meant as something else.
    """
    if is_postgres(url):
        return None
    if VARIABLE.search(url):
        return (
            "The destination names a variable, and the config does not expand those. "
            "Set $CONSUMER_DESTINATION__URL to its value, or use destination.url_file."
        )
    if OTHER_SYNTAX.search(url):
        return "The destination must be the path of a SQLite file, a postgresql:// URL, or libpq's host=... dbname=..."
    if os.path.expanduser(Path(url)).startswith("~"):
        return "The destination starts with a home folder that does not exist. Start it with ~/ or give the whole path."
    return None


class Scratch:
    """Holds working data that may be too large for memory, in a private SQLite file. Put no record's text in it.

    The file is created at its first use. It has no name, so it vanishes with the process.
    """

    def __init__(self, schema: str) -> None:
        self._schema = schema

    @cached_property
    def _db(self) -> "sqlite3.Connection":
        import sqlite3  # It takes 1 MB, and a worker on PostgreSQL may never need it.

        db = sqlite3.connect("", check_same_thread=False)
        db.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -512; {self._schema}")
        weakref.finalize(self, db.close)
        return db

    def rows(self, statement: str, *params: object) -> list[Any]:
        try:
            return self._db.execute(statement, params).fetchall()
        except self._db.OperationalError as error:
            raise no_room(error) from None

    def put(self, table: str, rows: Iterable[Sequence[object]]) -> None:
        """Inserts rows. Each replaces any row that has the same key."""
        if found := list(rows):
            try:
                self._db.executemany(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(found[0]))})", found)
            except self._db.OperationalError as error:
                raise no_room(error) from None


class IdSet:
    """Holds a set of ids on disk."""

    def __init__(self) -> None:
        self._scratch = Scratch("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, ids: list[str]) -> None:
        if ids:
            self._scratch.rows("INSERT OR IGNORE INTO ids SELECT value FROM json_each(?)", json.dumps(ids))

    def has_any(self, ids: Collection[str]) -> bool:
        query = "SELECT 1 FROM ids WHERE id IN (SELECT value FROM json_each(?)) LIMIT 1"
        return bool(self._scratch.rows(query, json.dumps(list(ids))))


def no_room(error: Exception) -> ConsumerError:
    return ConsumerError(f"Cannot write a temporary file: {error}. Point TMPDIR at a directory that has room.")
