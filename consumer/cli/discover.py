import contextlib
from pathlib import Path
from typing import Any

import click

from consumer.app import assembly, members
from consumer.base import globs
from consumer.base.runtime import Threads
from consumer.base.secrets import Key
from consumer.base.text import listed
from consumer.cli.jobs import explained, run_job
from consumer.cli.options import config_option, json_option, key_options
from consumer.cli.output import print_json, print_table, say
from consumer.config import BaseStream, Config, load
from consumer.config.members import Member, as_text
from consumer.errors import Blocked, Misconfigured
from consumer.sources import registry
from consumer.sources.descriptor import Listed
from consumer.store import database_of
from consumer.store.database import NoMirror

ROWS_MAX = 40


@click.command()
@config_option
@key_options
@click.option("--group", "only", metavar="NAME", help="Only this group. Needed if the groups are on several servers.")
@click.option("--again", metavar="STREAM", help="Bring back dropped members, by name or glob. It needs no key.")
@json_option
def discover(
    path: Path, key_file: Path | None, key_env: str | None, only: str | None, again: str | None, as_json: bool
) -> None:
    """List the tenant's scopes with an administrator's key, and record those that a group matches.

    A running worker follows them within seconds. It also names the scopes that nothing follows.

    \b
    Example: consumer discover --key-file admin.key
    """
    config = load(path)
    if not (key_file or key_env or again):
        raise Misconfigured("Name an administrator's key, with --key-file or --key-env. The worker's own is not used.")
    with explained(""):
        known = members.recorded(config)
    returning = [] if again is None else dropped_among(config, known, again)
    asking = candidates(config, only) if key_file or key_env else {}
    listings = run_job("", lambda runtime: list_scopes(asking, Key(key_file, key_env), runtime)) if asking else {}
    found = {
        name: [it.scope for it in scopes if it.owner in (None, asking[name].subject)]
        for name, scopes in listings.items()
    }
    with explained(""):
        if new := members.newcomers(config, known, found, returning):  # so a refusal creates no mirror
            new = record(config, found, returning)
        known = members.recorded(config)
    report = {"added": [described(it) for it in new]} | accounted(config, known, asking, listings)
    print_json(report) if as_json else show(report)


def dropped_among(config: Config, known: list[Member], pattern: str) -> list[str]:
    dropped = [name for name, it in config.with_members(known, dropped=True).members.items() if it.dropped]
    if names := globs.matching(dropped, pattern):
        return names
    raise Misconfigured(f"No dropped member matches {pattern!r}. Those that were dropped: {listed(dropped)}.")


def candidates(config: Config, only: str | None) -> dict[str, BaseStream]:
    """The groups to list for. With none, the streams say which server to ask."""
    if only is not None and only not in config.groups:
        raise Misconfigured(f"There is no group {only!r}. The config has: {listed(config.groups)}.")
    chosen: dict[str, BaseStream] = {name: it for name, it in config.groups.items() if only in (None, name)}
    chosen = chosen or dict({it.url: (name, it) for name, it in config.streams.items() if it.group_class()}.values())
    if not chosen:
        raise Misconfigured("The config has no group to find members for. Add one: config.example.toml shows how.")
    if len({it.url for it in chosen.values()}) > 1:
        step = "Name one with --group" if config.groups else "Add a group for the one to list"
        raise Misconfigured(f"{listed(chosen)} are on several servers, and the key is sent to only one. {step}.")
    return chosen


async def list_scopes(asking: dict[str, BaseStream], key: Key, runtime: Threads) -> dict[str, list[Listed]]:
    """For those of the key's own tenant."""
    network, by_tenant = assembly.network_on(runtime), dict[str | None, list[Listed]]()
    for tenant, settings in {it.tenant: it for it in asking.values()}.items():
        directory = registry.descriptor(settings.source).directory(settings, network, key)
        try:
            if directory and (scopes := await directory.listed()) is not None:
                by_tenant[tenant] = scopes
        except Blocked as blocked:  # the usual advice is about a stream's key
            raise Misconfigured(f"{blocked.message} Nothing was recorded. Check the key and the url.") from None
    if not by_tenant:
        raise Misconfigured(
            f"The key is of another tenant than {listed(asking)}. Nothing was recorded. Check the key and tenant_id."
        )
    return {name: by_tenant[it.tenant] for name, it in asking.items() if it.tenant in by_tenant}


def record(config: Config, found: members.Found, returning: list[str]) -> list[Member]:
    try:
        database = database_of(config, "write")  # which migrates nothing
    except NoMirror:
        database = database_of(config, "create")
    with contextlib.closing(database), database.write() as sql:
        return members.record(sql, config, found, returning)


def described(member: Member) -> dict[str, Any]:
    return {"stream": member.name, "group": member.group, "scope": member.scope}


def accounted(
    config: Config, known: list[Member], asking: dict[str, BaseStream], listings: dict[str, list[Listed]]
) -> dict[str, Any]:
    """Each listed scope is followed, dropped, unreadable or unfollowed."""
    config = config.with_members(known, dropped=True)
    taken = {it.place for it in config.streams.values()}
    readers = {(it.tenant, it.subject) for it in [*config.streams.values(), *config.groups.values()]}
    left = {
        place: (asking[name].tenant, it)
        for name, scopes in listings.items()
        for it in scopes
        if (place := asking[name].place_of(it.scope, it.owner)) not in taken
    }
    unfollowed, unreadable = list[dict[str, Any]](), list[dict[str, Any]]()
    for tenant, it in sorted(left.values(), key=lambda pair: as_text(pair[1].scope)):
        readable = it.owner is None or (tenant, it.owner) in readers
        (unfollowed if readable else unreadable).append({"scope": it.scope, "private_subject_id": it.owner})
    dropped = [described(it) for it in config.members.values() if it.dropped]
    followed = len(config.members) - len(dropped)
    return {"members": followed, "dropped": dropped, "unfollowed": unfollowed, "unreadable": unreadable}


def show(report: dict[str, Any]) -> None:
    say(f"New members: {len(report['added']):,}. Members in all: {report['members']:,}.")
    headings = {
        "added": "Recorded. A running worker follows them within seconds; if there is none, `consumer run` does:",
        "dropped": "Dropped, and left so. `consumer discover --again STREAM` brings one back:",
        "unfollowed": "Nothing follows these scopes. To follow one, widen a group's scopes or add a stream:",
        "unreadable": "These are private to another subject, so ours cannot read them. Each needs its owner's key:",
    }
    for part, heading in headings.items():
        if entries := report[part]:
            say()
            say(heading)
            rows = [row_of(entry) for entry in entries[:ROWS_MAX]]
            print_table(list(rows[0]), [list(row.values()) for row in rows])
            if len(entries) > ROWS_MAX:
                say(f"... and {len(entries) - ROWS_MAX:,} more (--json lists them).")


def row_of(entry: dict[str, Any]) -> dict[str, object]:
    scope = {field.removesuffix("_id"): value for field, value in entry["scope"].items()}
    return {"stream": entry["stream"]} | scope if "stream" in entry else scope | {"owner": entry["private_subject_id"]}
