"""Globs over the names of streams. No name holds a character that is special in one."""

import re
import string
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

SPECIAL = re.compile(r"[*?\[]")
ATOM = re.compile(r"\[[^]]+\]|.")


def is_glob(pattern: str) -> bool:
    return bool(SPECIAL.search(pattern))


def matching(names: Iterable[str], *patterns: str) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def admits(patterns: Collection[str] | None, name: str, *, private: bool) -> bool:
    """Whether a `streams` setting takes this stream. A private one is taken only by its exact name."""
    if private:
        return name in (patterns or ())
    return patterns is None or bool(matching([name], *patterns))


def could_match(pattern: str, streams: Iterable[str], groups: Iterable[str]) -> bool:
    """Whether it matches one of the streams, or may match a member that one of the groups has yet to find."""
    start = SPECIAL.split(pattern)[0]
    return bool(matching(streams, pattern)) or any(
        start.startswith(f"{group}.") or (is_glob(pattern) and group.startswith(start)) for group in groups
    )


def overlap(one: str, other: str) -> bool:
    """Whether some name matches both."""
    ours, theirs = ([*ATOM.findall(pattern), ""] for pattern in (one, other))
    work, seen = [(0, 0)], set()
    while work:
        i, j = work.pop()
        if (i, j) not in seen:
            seen.add((i, j))
            a, b = ours[i], theirs[j]
            if "*" in (a, b):  # it ends here, or takes what the other has
                work += [(i + 1, j)] * bool(a) + [(i, j + 1)] * bool(b)
            elif any(fnmatchcase(it, a) and fnmatchcase(it, b) for it in string.printable):
                work.append((i + 1, j + 1))
    return (len(ours) - 1, len(theirs) - 1) in seen
