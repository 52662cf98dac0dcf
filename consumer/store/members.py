"""The members that groups have found. One that was dropped keeps its row, and so stays dropped."""

import json
from collections.abc import Collection, Mapping

from consumer.config.members import Member, as_text
from consumer.store import streams
from consumer.store.database import Sql


def every(sql: Sql) -> list[Member]:
    found = sql.rows("SELECT name, scope, dropped, returns FROM witness_members ORDER BY name")
    return [Member(name, json.loads(scope), bool(dropped), returns) for name, scope, dropped, returns in found]


def version(sql: Sql) -> object:
    """Changes whenever a member is recorded, dropped or brought back."""
    return sql.rows("SELECT count(*), sum(dropped), sum(returns) FROM witness_members")


def held(sql: Sql) -> list[Member]:
    """No one else records a member until this write transaction ends."""
    sql.hold(0)
    return every(sql)


def record(sql: Sql, members: Collection[Member], sources: Mapping[str, str]) -> None:
    """`sources` is by group. One that returns gets its stream's row from a worker, once that has its new settings."""
    sql.run("DELETE FROM witness_members WHERE name = ANY(?)", [[it.name for it in members]])
    rows = [(it.name, as_text(it.scope), 0, it.returns) for it in members]
    sql.insert("witness_members", ("name", "scope", "dropped", "returns"), rows)
    streams.register(sql, {it.name: sources[it.group] for it in members if not it.returns})


def mark_dropped(sql: Sql, name: str) -> None:
    sql.run("UPDATE witness_members SET dropped = 1 WHERE name = ?", [name])
