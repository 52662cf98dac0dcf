"""A config with the members that the destination has recorded for its groups, and how more are recorded."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from consumer import config as settings
from consumer.config import Config
from consumer.config.members import MEMBERS_MAX, Member, ScopeFields, as_text
from consumer.errors import Misconfigured
from consumer.store import database_of, members
from consumer.store.database import NoMirror, Sql
from consumer.store.schema import NeedsMigration

Found = Mapping[str, Iterable[ScopeFields]]
"""By group, the scopes that its subject can read."""


def load(path: Path, *, dropped: bool = False) -> Config:
    """The config as commands see it: each member is one of its streams."""
    config = settings.load(path)
    return config.with_members(recorded(config), dropped=dropped) if config.groups else config


def recorded(config: Config) -> list[Member]:
    with (
        contextlib.suppress(NoMirror, NeedsMigration),
        contextlib.closing(database_of(config, "read")) as database,
        database.read() as sql,
    ):
        return members.every(sql)
    return []


def newcomers(config: Config, known: Sequence[Member], found: Found, returning: Sequence[str] = ()) -> list[Member]:
    """What to record: the dropped members named in `returning`, and the matching scopes that nothing has yet."""
    config, asked = config.with_members(known, dropped=True), set(returning)
    taken = {stream.place for stream in config.streams.values()}
    names, scopes = {*config.streams, *(it.name for it in known)}, {(it.group, as_text(it.scope)) for it in known}
    new = [it._replace(dropped=False, returns=it.returns + 1) for it in known if it.dropped and it.name in asked]
    for name, group in config.groups.items():
        for scope in filter(group.matches, found.get(name, ())):
            if group.place_of(scope) not in taken and (name, as_text(scope)) not in scopes:
                taken.add(group.place_of(scope))
                usual = group.member_name(name, scope)
                new.append(Member(group.member_name(name, scope, digest=usual in names), scope))
    sizes = Counter(it.group for it in [*config.members.values(), *new] if not it.dropped)
    for name in {it.group for it in new}:
        if sizes[name] > MEMBERS_MAX:
            raise Misconfigured(
                f"Group {name} would have {sizes[name]:,} members, and the limit is {MEMBERS_MAX:,}. Nothing was "
                f"recorded. Narrow groups.{name}.scopes, split it into several groups, or drop some members."
            )
    return sorted(new, key=lambda it: it.name)


def record(sql: Sql, config: Config, found: Found, returning: Sequence[str] = ()) -> list[Member]:
    """In a write transaction. Returns those that it added."""
    if new := newcomers(config, members.held(sql), found, returning):
        members.record(sql, new, {name: group.source for name, group in config.groups.items()})
    return new
