"""Reading small files that people write: the config, and the secrets that it names."""

import os
import re
from pathlib import Path

from consumer.errors import Misconfigured

SECRET_BYTES_MAX = 16 * 1024
SECRET_LIKE = re.compile(r"\b(?:qdb\d+|whsec)_|\b(?:postgres(?:ql)?|https?|rediss?):/|password=|(?:^|/)[\w+=-]{32,}$")


def shown(path: Path | str) -> str:
    """For a file that cannot be read: a secret may have been given in place of its path."""
    return "(not shown: it looks like a secret, not a path)" if SECRET_LIKE.search(str(path)) else str(path)


def read_text(path: Path, what: str, bytes_max: int) -> str:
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
    """From the file if there is one, else from the environment. Space around it is dropped."""
    text = read_text(path, f"{what} file", SECRET_BYTES_MAX) if path else os.environ.get(variable or "", "")
    if not text.strip():
        raise Misconfigured(
            f"The {what} file {path} is empty. Put the {what} in it."
            if path
            else f"${variable} is not set. Put the {what} in it, or name a file that holds it in the config."
        )
    return text.strip()


class Key:
    """An API key whose file may be swapped while we run."""

    def __init__(self, path: Path | None, variable: str | None) -> None:
        self._path, self._variable = path, variable
        self.value = self._read()

    def changed(self) -> bool:
        return self._current() != self.value

    def refresh(self) -> None:
        self.value = self._current()

    def _current(self) -> str:
        try:
            return self._read()
        except Misconfigured:  # in mid-swap
            return self.value

    def _read(self) -> str:
        key = read_secret("key", self._path, self._variable)
        if not re.fullmatch(r"[!#-&(-~]+", key):
            raise Misconfigured(
                f"{self._path or f'${self._variable}'} does not hold one key: it has spaces, quotes, "
                "several lines or characters outside ASCII. Leave only the key in it."
            )
        return key
