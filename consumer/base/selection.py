"""Chooses streams by a name, a glob or a scope."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from consumer.errors import Misconfigured, NoStream
from consumer.text import listed

SPECIAL = re.compile(r"[*?\[]")


def is_glob(pattern: str) -> bool:
    return bool(SPECIAL.search(pattern))


def matching(names: Iterable[str], *patterns: str) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def admits(patterns: Collection[str] | None, name: str, *, private: bool) -> bool:
    """Returns whether a `streams` setting takes this stream. A private one is taken only by its exact name."""
    if private:
        return name in (patterns or ())
    return patterns is None or bool(matching([name], *patterns))


def could_match(pattern: str, streams: Iterable[str], groups: Iterable[str]) -> bool:
    """Returns whether the pattern matches a stream, or may match a member that one of the groups has yet to find."""
    start = SPECIAL.split(pattern)[0]
    return bool(matching(streams, pattern)) or any(
        start.startswith(f"{group}.") or (is_glob(pattern) and group.startswith(start)) for group in groups
    )


Scope = dict[str, str | None]


def shared_scope(project_id: str, agent_id: str, mission_id: str | None) -> Scope:
    return {"project_id": project_id, "agent_id": agent_id, "mission_id": mission_id, "visibility": "shared"}


def only_stream(names: Collection[str], scope: Scope) -> str:
    """Returns the one stream that has the scope. Several can, if they follow different servers or tenants."""
    if not names:
        raise NoStream(f"No stream has the scope {scope}.", advice="check the ids, or wait for the worker to find it")
    if len(names) > 1:
        said = f"Several streams have the scope {scope}: {listed(sorted(names))}."
        raise Misconfigured(said, advice="use one of these names, or drop the others")
    return min(names)
