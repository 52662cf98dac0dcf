"""Globs over the names of streams. No name holds a character that is special in one."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

SPECIAL = re.compile(r"[*?\[]")


def is_glob(pattern: str) -> bool:
    return bool(SPECIAL.search(pattern))


def matching(names: Iterable[str], *patterns: str) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
