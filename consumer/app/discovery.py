"""Finds the members of groups, among a key's own grants or in an administrator's listing."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from consumer import app
from consumer.base import selection
from consumer.base.files import Key
from consumer.base.logs import LogOnce, log
from consumer.base.runtime import Backoff, off_loop, race, retry
from consumer.config import BaseStream, Config
from consumer.config.settings import MEMBERS_MAX, Member, ScopeFields, scope_as_text
from consumer.delivery.dispatcher import target_of
from consumer.delivery.handler import import_handler
from consumer.errors import Blocked, ConsumerError, Misconfigured, Retryable
from consumer.net import Network
from consumer.store import database_of
from consumer.store import members as stored
from consumer.store.database import NoMirror, Sql
from consumer.store.schema import NeedsMigration
from consumer.text import listed

if TYPE_CHECKING:
    from consumer.app.fleet import Fleet
    from consumer.sources.qilbeedb.settings import QilbeeSettings
    from consumer.sources.qilbeedb.setup import ListedScope, ScopeDirectory


Found = Mapping[str, Iterable[ScopeFields]]
"""Maps each group to the scopes that its subject can read."""


def directory_of(settings: BaseStream, network: Network, key: Key | None = None) -> "ScopeDirectory":
    """Opens the list of scopes that a group's members come from. Only QilbeeDB has groups."""
    from consumer.sources.qilbeedb.setup import ScopeDirectory  # A worker with no group never needs it.

    return ScopeDirectory(cast("QilbeeSettings", settings), network, key)


def check_groups(config: Config, patterns: Sequence[str], network: Network) -> None:
    """Checks the files of each group whose members the patterns may select."""
    for name in app.groups_among(config, patterns):
        check_group(config, name, network)


def check_group(config: Config, name: str, network: Network) -> None:
    """Reads every file that a member will need, so that a mistake shows now and not when the first is found."""
    group = config.groups[name]
    directory_of(group, network)
    network.connect(group.endpoint()).close()
    if group.handler and group.handler not in [it.name for it in config.handlers.values()]:
        import_handler(group.handler, config.folder)
    for target, settings in config.targets.items():
        if settings.streams is None or any(selection.could_match(it, (), [name]) for it in settings.streams):
            target_of(config, target, network)


def newcomers(config: Config, known: Sequence[Member], found: Found, returning: Sequence[str] = ()) -> list[Member]:
    """Returns the members to record.

    They are the dropped ones that `returning` names, and the matching scopes that nothing follows yet.
    """
    config, asked = config.with_members(known, dropped=True), set(returning)
    taken = {stream.place for stream in config.streams.values()}
    names, scopes = {*config.streams, *(it.name for it in known)}, {(it.group, scope_as_text(it.scope)) for it in known}
    new = [it._replace(dropped=False, returns=it.returns + 1) for it in known if it.dropped and it.name in asked]
    for name, group in config.groups.items():
        for scope in filter(group.matches, found.get(name, ())):
            if group.place_of(scope) not in taken and (name, scope_as_text(scope)) not in scopes:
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


def record_newcomers(sql: Sql, config: Config, found: Found, returning: Sequence[str] = ()) -> list[Member]:
    """Records the new members, and returns them. Call it in a write transaction."""
    if new := newcomers(config, stored.held(sql), found, returning):
        stored.record(sql, new, {name: group.source for name, group in config.groups.items()})
    return new


GRANTS_SECONDS = 60
GRANTS_RETRY_SECONDS = 5


class Discovery:
    """Finds new members for a running worker's groups, and has its fleet start them."""

    def __init__(self, fleet: "Fleet", network: Network) -> None:
        self._fleet, self._destination, self._network = fleet, fleet.destination, network
        self.error: ConsumerError | None = None  # Why `find_members` last failed. It decides the exit code of `--once`.
        self.starting: set[asyncio.Task[None]] = set()  # The tasks of `find_members` that are starting members.
        self._log_once = defaultdict[str, LogOnce](LogOnce)  # There is one for each group.

    async def run(self, patterns: Sequence[str]) -> None:
        """Keeps finding and starting members until it is cancelled."""
        await race(self._watch_members(), self._watch_grants(patterns))

    async def find_members(self, patterns: Sequence[str]) -> ConsumerError | None:
        """Looks for new members of the groups that may match, and starts them. Returns a failure that will not pass."""

        async def attempt() -> ConsumerError | None:
            errors = await self._look_at_groups(patterns)
            self.starting.add(task := asyncio.create_task(self._fleet.start_members()))
            task.add_done_callback(self.starting.discard)
            await asyncio.shield(task)  # A caller who gives up must not leave the fleet half changed.
            self.error = next(iter(errors), None)
            if isinstance(self.error, Retryable):
                raise self.error
            return self.error

        return await retry(attempt, Backoff(self._destination.runtime.random), math.inf)

    async def _watch_members(self) -> None:
        """Applies, once a second, the members that any process has recorded or dropped."""
        log_once = LogOnce()
        while True:
            await self._fleet.leases.next_tick()
            try:
                with contextlib.suppress(Retryable):  # The leases report a destination that is down.
                    await self._fleet.start_members()
                log_once.reset()
            except ConsumerError as error:
                log_once(logging.ERROR, "members_failed", f"New members cannot start. {error.message}")

    async def _watch_grants(self, patterns: Sequence[str]) -> None:
        """Asks the server for each group's grants, once a minute and after each reload."""
        fleet = self._fleet
        while True:
            reloads, errors = fleet.reloads, await self._look_at_groups(patterns)
            seconds = GRANTS_RETRY_SECONDS if any(isinstance(it, Retryable) for it in errors) else GRANTS_SECONDS
            await fleet.reloaded.until(partial(lambda seen: fleet.reloads != seen, reloads), seconds)

    async def _look_at_groups(self, patterns: Sequence[str]) -> list[ConsumerError]:
        if not (config := self._fleet.config):
            return []
        errors = [await self.look(config, name) for name in app.groups_among(config, patterns)]
        return [error for error in errors if error]

    async def look(self, config: Config, name: str) -> ConsumerError | None:
        """Records the group's new members. A failure is logged and returned: the members that it has carry on."""
        looked_millis, failure = None, None
        try:
            looked_millis = await self._look(config, name)
        except ConsumerError as error:
            said = f"Group {name} cannot look for new members. {error.message}"
            self._log_once[name](logging.WARNING, "discovery_failed", said, group=name)
            failure = error
        with contextlib.suppress(Retryable):  # The streams report a destination that is down.
            seen = failure.seen if failure else None
            await self._destination.write(lambda sql: stored.note_look(sql, name, "worker", looked_millis, seen))
        return failure

    async def _look(self, config: Config, name: str) -> int | None:
        """Returns the time of the look, or None if the group's key names no scopes to look among."""
        group = config.groups[name]
        open_directory = partial(directory_of, group, self._network)
        directory = await off_loop(self._network.runtime, open_directory, f"of group {name}")
        if (scopes := await directory.granted()) is None:
            said = f"Group {name}'s key lists no scopes. Find members with `consumer discover --key-file admin.key`."
            self._log_once[name](logging.INFO, "discovery_needed", said, group=name)
            return None
        if newcomers(config, await self._destination.read(stored.every), {name: scopes}):
            new = await self._destination.write(partial(record_newcomers, config=config, found={name: scopes}))
            log(logging.INFO, "discovered", f"New members of {name}: {listed([it.name for it in new])}.", group=name)
        self._log_once[name].reset()
        return self._destination.now_millis()


class Listing(NamedTuple):
    """Holds the scopes of a group's tenant, as an administrator's key lists them."""

    settings: BaseStream
    scopes: list["ListedScope"]
    forbidden: Sequence[ScopeFields] = ()  # Those that the group matches, and that its own key may not read.
    warning: str | None = None  # Why that could not be found out.

    def readable(self) -> list[ScopeFields]:
        """Returns the scopes that the group's own key can read."""
        ours = (it.scope for it in self.scopes if it.owner in (None, self.settings.subject))
        forbidden = set(map(scope_as_text, self.forbidden))
        return [scope for scope in ours if scope_as_text(scope) not in forbidden]


def dropped_among(config: Config, pattern: str) -> list[str]:
    """Returns the dropped members that a name or a glob matches, and raises if there are none."""
    every = config.with_members(app.recorded(config), dropped=True).members
    dropped = [name for name, it in every.items() if it.dropped]
    if names := selection.matching(dropped, pattern):
        return names
    raise Misconfigured(f"No dropped member matches {pattern!r}. Those that were dropped: {listed(dropped)}.")


def groups_to_list(config: Config, only: str | None) -> dict[str, BaseStream]:
    """Returns the groups to list for. If the config has none, its streams say which server to ask."""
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


async def list_scopes(config: Config, only: str | None, admin_key: Key, network: Network) -> dict[str, Listing]:
    """Returns a listing for each group that is on the administrator's own tenant."""
    asking, by_tenant = groups_to_list(config, only), dict[str | None, list["ListedScope"]]()
    for tenant, settings in {it.tenant: it for it in asking.values()}.items():
        directory = directory_of(settings, network, admin_key)
        try:
            if (scopes := await directory.listed()) is not None:
                by_tenant[tenant] = scopes
        except Blocked as blocked:  # The usual advice is about a stream's key, so it is left out.
            raise Misconfigured(f"{blocked.message} Nothing was recorded. Check the key and the url.") from None
    if not by_tenant:
        raise Misconfigured(
            f"The key is of another tenant than {listed(asking)}. Nothing was recorded. Check the key and tenant_id."
        )
    listings = {name: Listing(it, by_tenant[it.tenant]) for name, it in asking.items() if it.tenant in by_tenant}
    for name in listings.keys() & config.groups.keys():
        group, listing = config.groups[name], listings[name]
        try:
            matched = [it.scope for it in listing.scopes if group.matches(it.scope)]
            listings[name] = listing._replace(forbidden=await directory_of(group, network).forbidden(matched))
        except (Misconfigured, Blocked) as error:  # A timer that runs this command may not have the group's key.
            said = f"The key of group {name} could not be checked, so a member that it may not read will be blocked."
            listings[name] = listing._replace(warning=f"{said} {error.message}")
    return listings


def record(config: Config, listings: dict[str, Listing], returning: list[str]) -> list[Member]:
    """Records the new members, and brings back those in `returning`. With nothing to add, it creates no mirror."""
    found, added = {name: listing.readable() for name, listing in listings.items()}, []
    if newcomers(config, app.recorded(config), found, returning):
        try:
            database = database_of(config, "write")  # Unlike "create", this never migrates a mirror.
        except NoMirror:
            database = database_of(config, "create")
        with contextlib.closing(database), database.write() as sql:
            added = record_newcomers(sql, config, found, returning)
    note_look(config, listings.keys())
    return added


def note_look(config: Config, groups: Collection[str], error: str | None = None) -> None:
    """Stores that these groups were looked at just now, or why that failed, for `status` and the workers to show."""
    with (
        contextlib.suppress(NoMirror, NeedsMigration),
        contextlib.closing(database_of(config, "write")) as database,
        database.write() as sql,
    ):
        for name in config.groups.keys() & groups:
            stored.note_look(sql, name, "discover", None if error else int(time.time() * 1000), error)


def summary(config: Config, listings: dict[str, Listing], added: list[Member]) -> dict[str, Any]:
    """Returns the command's JSON, in which each listed scope is followed, dropped, unreadable or unfollowed."""
    config = config.with_members(app.recorded(config), dropped=True)
    taken = {it.place for it in config.streams.values()}
    readers = {(it.tenant, it.subject) for it in [*config.streams.values(), *config.groups.values()]}
    forbidden = {(it.settings.tenant, scope_as_text(scope)) for it in listings.values() for scope in it.forbidden}
    left = {
        place: (listing.settings.tenant, it)
        for listing in listings.values()
        for it in listing.scopes
        if (place := listing.settings.place_of(it.scope, it.owner)) not in taken
    }
    unfollowed, unreadable = list[dict[str, Any]](), list[dict[str, Any]]()
    for tenant, it in sorted(left.values(), key=lambda pair: scope_as_text(pair[1].scope)):
        ours = it.owner is None or (tenant, it.owner) in readers
        readable = ours and (tenant, scope_as_text(it.scope)) not in forbidden
        (unfollowed if readable else unreadable).append({"scope": it.scope, "private_subject_id": it.owner})
    dropped = [described(it) for it in config.members.values() if it.dropped]
    return {
        "added": [described(it) for it in added],
        "members": len(config.members) - len(dropped),
        "dropped": dropped,
        "unfollowed": unfollowed,
        "unreadable": unreadable,
    }


def described(member: Member) -> dict[str, Any]:
    return {"stream": member.name, "group": member.group, "scope": member.scope}
