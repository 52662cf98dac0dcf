"""Stores the members that groups have found. A dropped member keeps its row, so that it stays dropped.

This is apart from `streams` because it imports the config, which readers do not need.
"""

import json
from collections.abc import Collection, Mapping

from consumer.config.settings import Member, scope_as_text
from consumer.store import streams
from consumer.store.database import Sql


def every(sql: Sql) -> list[Member]:
    found = sql.rows("SELECT name, scope, dropped, returns FROM witness_members ORDER BY name")
    return [Member(name, json.loads(scope), bool(dropped), returns) for name, scope, dropped, returns in found]


def version(sql: Sql) -> object:
    """Returns a value that changes whenever a member is recorded, dropped or brought back."""
    return sql.rows("SELECT count(*), sum(dropped), sum(returns) FROM witness_members")


def held(sql: Sql) -> list[Member]:
    """Returns every member, and keeps others from recording one until this write transaction ends."""
    sql.hold(0)
    return every(sql)


def record(sql: Sql, members: Collection[Member], sources: Mapping[str, str]) -> None:
    """Stores these members, and adds a stream for each new one. `sources` gives each group's source.

    A member that was dropped and has returned gets its stream later, from a worker that has its new settings.
    """
    sql.run("DELETE FROM witness_members WHERE name = ANY(?)", [[it.name for it in members]])
    rows = [(it.name, scope_as_text(it.scope), 0, it.returns) for it in members]
    sql.insert("witness_members", ("name", "scope", "dropped", "returns"), rows)
    streams.register(sql, {it.name: sources[it.group] for it in members if not it.returns})


def mark_dropped(sql: Sql, name: str) -> None:
    sql.run("UPDATE witness_members SET dropped = 1 WHERE name = ?", [name])


def looks(sql: Sql) -> dict[str, tuple[int | None, str | None]]:
    """Returns, for each group, when it last looked for new members with success, and why its latest look failed."""
    return {name: (at, error) for name, at, error in sql.rows("SELECT name, looked_millis, error FROM witness_groups")}


def note_look(sql: Sql, group: str, looker: str, looked_millis: int | None, error: str | None = None) -> None:
    """Stores the outcome of a look for new members. `looker` is "worker" or "discover".

    With neither a time nor an error, the looker has nothing to look at. That clears only an error of its own.
    """
    sql.run(
        """INSERT INTO witness_groups (name, looker, looked_millis, error) VALUES (?, ?, ?, ?)
        ON CONFLICT (name) DO UPDATE SET looker = excluded.looker, error = excluded.error,
            looked_millis = coalesce(excluded.looked_millis, witness_groups.looked_millis)
        WHERE excluded.looked_millis IS NOT NULL OR excluded.error IS NOT NULL
            OR witness_groups.looker = excluded.looker""",
        [group, looker, looked_millis, error],
    )
