"""Writes a new private file: whole or not at all, and never in place of another."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from consumer.errors import Misconfigured


def require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise Misconfigured(f"{path} already exists, and is never overwritten. Move it away, or name another file.")


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[IO[str]]:
    """The file has mode 600, and is durable by the time that it has its name."""
    require_absent(path)
    try:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, suffix=".partial") as draft:
            yield draft
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)  # unlike a rename, it fails if the name has been taken meanwhile
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise Misconfigured(f"Cannot write {path}: {error.strerror}. Name a file in a writable folder.") from None
