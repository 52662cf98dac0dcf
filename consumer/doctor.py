"""Makes the checks of `consumer doctor`, and collects their results."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from consumer import app, registry
from consumer.app.discovery import check_group, directory_of
from consumer.base.files import is_postgres
from consumer.config import Config, load
from consumer.delivery.dispatcher import target_of
from consumer.delivery.handler import handler_of
from consumer.delivery.sinks.target import SinkTarget
from consumer.engine.destination import Destination
from consumer.engine.stream import Stream, find_halt
from consumer.errors import Blocked, ConsumerError, Halt, Misconfigured, Retryable, Waiting
from consumer.net import Network
from consumer.ops.overview import TROUBLED_STATES, SharedProblem, leftovers_note, stored_overview
from consumer.ports import ResumePoint, Source
from consumer.reasons import Reason, State
from consumer.sources.steamcall.deliveries import read_keys
from consumer.sources.steamcall.settings import SteamCallStream
from consumer.store import database_of, streams
from consumer.store.database import NoMirror
from consumer.store.schema import NeedsMigration, require_current
from consumer.store.sqlite.database import has_wal_reset_bug


class Check(NamedTuple):
    stream: str | None
    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    message: str  # for a warning or a failure, it ends with the fix


class Results:
    """Collects the checks of one stream, or with no `stream` those of the set-up as a whole."""

    def __init__(self, stream: str | None = None) -> None:
        self.stream, self.checks = stream, list[Check]()

    @property
    def failed(self) -> bool:
        return any(check.result == "failed" for check in self.checks)

    def passed(self, check: str, message: str) -> None:
        self.checks.append(Check(self.stream, check, "ok", message))

    def warn(self, check: str, message: str) -> None:
        self.checks.append(Check(self.stream, check, "warning", message))

    def fail(self, check: str, message: str) -> None:
        self.checks.append(Check(self.stream, check, "failed", message))

    def skip(self, check: str, message: str) -> None:
        self.checks.append(Check(self.stream, check, "skipped", message))

    @contextlib.contextmanager
    def checking(self, check: str) -> Iterator[None]:
        """Notes an error that is raised inside as this check's failure, so that the other checks go on."""
        try:
            yield
        except Retryable as error:
            self.fail(check, f"{error.message} Check its URL, the way there, and that it is running.")
        except ConsumerError as error:
            self.fail(check, " ".join(error.about(self.stream or "").message.split()))


MIB = 2**20
FREE_BYTES_LEAST = 64 * MIB
FREE_BYTES_ROOMY = 512 * MIB


async def check_up(path: Path, network: Network, *, offline: bool) -> list[Check]:
    """Runs every check. Those of the set-up as a whole come first, and then those of each stream."""
    results = Results()
    with results.checking("config"):
        config = load(path)
        with contextlib.suppress(ConsumerError):  # The check of the destination reports this error.
            if config.groups and not (offline and is_postgres(config.destination_url())):
                config = config.with_members(app.recorded(config))
        results.passed("config", f"{path} is valid. Its streams: {len(config.streams)}.")
    if results.failed:
        return results.checks
    if not (config.streams or config.groups):
        results.fail("config", "It has no stream. Add one, or see `consumer init --help`.")
    with contextlib.ExitStack() as stack:
        return await Doctor(config, network, results, offline=offline).run(stack)


class Doctor:
    """Checks everything that a valid config names. With `offline`, it contacts no server."""

    def __init__(self, config: Config, network: Network, results: Results, *, offline: bool) -> None:
        self._config, self._network, self._results, self._offline = config, network, results, offline
        self._destination: Destination | None = None  # It is set if there is a mirror that can be read.
        self._no_mirror = False  # If neither is set, there may be a mirror whose witnesses cannot be read.

    async def run(self, stack: contextlib.ExitStack) -> list[Check]:
        await self._check_targets()
        with self._results.checking("destination"):
            self._check_destination(stack)
        of_streams = [Results(name) for name in self._config.streams]
        groups = map(self._check_group, self._config.groups)
        await asyncio.gather(*groups, *map(self._check_stream, self._config.streams, of_streams))
        checks = [check for each in (self._results, *of_streams) for check in each.checks]
        return checks + (stored_problems(self._config, checks) if self._destination else [])

    async def _check_targets(self) -> None:
        """Checks the webhooks and the sinks. Only Redis is contacted, since a user's class might write as it starts."""
        config, results = self._config, self._results
        for warning in config.idle_patterns():
            results.warn("streams", warning)
        if used := {name for stream in config.streams for name in config.targets_of(stream)} & config.webhooks.keys():
            with results.checking("webhooks"):
                for name in sorted(used):
                    target_of(config, name, self._network)
                results.passed("webhooks", "Their secrets and certificates can be used. Nothing was sent.")
        writers: dict[object, str] = {}
        for name, settings in config.sinks.items():
            with results.checking("sinks"):
                target = SinkTarget(name, settings, config.folder, self._network.runtime)
                if settings.sink:
                    results.passed("sinks", f"{name}: {settings.sink} imports. It was not started.")
                elif self._offline:
                    results.skip("sinks", f"{name}: Redis is not contacted with --offline.")
                else:
                    await check_redis(results, config, target, writers)

    def _check_destination(self, stack: contextlib.ExitStack) -> None:
        """Checks the destination and its disk, and leaves it open for the streams' checks until `stack` closes."""
        results, url = self._results, self._config.destination_url()
        if not is_postgres(url):
            require_writable(Path(url))
            check_disk(results, Path(url))
            check_sqlite_version(results)
        elif self._offline:
            return results.skip("destination", "PostgreSQL is not contacted with --offline.")
        else:
            results.skip("disk", "The free space of PostgreSQL cannot be seen from here.")
        try:
            database = stack.enter_context(contextlib.closing(database_of(self._config, "check")))
        except NoMirror:
            self._no_mirror = True
            return results.passed("destination", "It holds no mirror yet; `consumer run` creates one.")
        except NeedsMigration:
            return results.passed(
                "destination", "It holds a mirror of an earlier format, which `consumer run` migrates."
            )
        with database.read() as sql:
            require_current(sql, writing=True)
        results.passed("destination", f"{database.label} holds a mirror that this build can use.")
        self._destination = Destination(self._network.runtime, database)

    async def _check_group(self, name: str) -> None:
        """Checks a group's files and its key. Its members are checked as streams."""
        config, results = self._config, self._results
        group, count = config.groups[name], sum(it.group == name for it in config.members.values())
        with results.checking("group"):
            check_group(config, name, self._network)
            if self._offline:
                return results.passed("group", f"The files that {name} names can be used.")
            try:
                granted = await directory_of(group, self._network).granted()
            except Blocked as blocked:  # The usual advice is about a stream, so it is replaced.
                raise Misconfigured(blocked.seen, advice=f"correct the key, or [groups.{name}]") from None
            if count or any(map(group.matches, granted or ())):
                results.passed("group", f"The server accepts the key of {name}. Members so far: {count:,}.")
            elif granted is None:
                find = "Find them with `consumer discover --key-file admin.key`."
                results.warn("group", f"{name} has no member yet. {find}")
            else:
                results.warn(
                    "group", f"No grant of its key matches {name}. Check groups.{name}.scopes, or grant it one."
                )

    async def _check_stream(self, name: str, results: Results) -> None:
        """Checks the files that a stream names, and then has its source check the server."""
        settings = self._config.stream(name)
        descriptor, source = registry.descriptor(settings.source), None
        if settings.handler:
            with results.checking("handler"):
                handler_of(self._config, name)
                results.passed("handler", f"{settings.handler} imports, and takes a batch and a database.")
        with results.checking("receiver"):
            if isinstance(settings, SteamCallStream) and settings.webhook_keys_file:
                read_keys(settings.webhook_keys_file)
                results.passed("receiver", f"{settings.webhook_keys_file} holds signing keys.")
        with results.checking("key"):
            source = app.source_of(settings, self._network)
            results.passed("key", f"{settings.api_key_file or f'${settings.api_key_env}'} holds one key.")
        if source and not self._offline:
            await descriptor.doctor(
                source, self._network, results, partial(self._check_position, name, source, results)
            )

    async def _check_position(self, name: str, source: Source, results: Results) -> None:
        """Checks that the server accepts the key and the mirror's witness."""
        with results.checking("position"):
            try:
                if self._destination and await self._has_sound_witness(Stream(self._destination, name, source)):
                    return results.passed("position", "The server accepts the key and the mirror's witness.")
                await source.diagnose(ResumePoint(None, None))
                results.passed("position", "The server accepts the key, and nothing hinders a first load.")
            except Waiting as waiting:
                results.warn("position", waiting.about(name).message)
            except Halt as halt:
                if halt.reason == Reason.WITNESS_MISSING and not (self._destination or self._no_mirror):
                    return results.skip(
                        "position", "The server accepts the key. The mirror's witness cannot be read yet."
                    )
                if halt.reason == Reason.WITNESS_MISSING:
                    halt.advice = (
                        "if it is another worker's, give this stream another consumer_id. If this mirror was lost, "
                        f"run `consumer run --once`, which halts, and then `consumer reconcile {name}`"
                    )
                raise

    async def _has_sound_witness(self, stream: Stream) -> bool:
        """Returns False if the stream has no witness yet. Raises if it is halted, or would halt."""
        if await stream.destination.read(lambda sql: streams.named(sql, stream.name, 0)) is None:
            return False
        found = await find_halt(stream)
        if halt := stream.progress.halt:
            raise ConsumerError(f"The stream is halted ({halt.reason}). {halt.seen}", advice=halt.advice)
        if found:
            raise found
        stream.progress.require_handler(stream.name, self._config.stream(stream.name).handler)
        return stream.progress.witness is not None


def stored_problems(config: Config, checks: list[Check]) -> list[Check]:
    """Warns of what `consumer status` shows, unless a check has just found it. A worker may be stopped on purpose."""
    results, faults = Results(), [check for check in checks if check.result in ("warning", "failed")]
    with results.checking("destination"):
        overview = stored_overview(config)
        if overview.leftovers:
            results.warn("streams", leftovers_note(overview.leftovers))
        for problem in overview.problems:
            stream = problem.streams[0] if problem.kind == "stream" else None
            same_check = "position" if problem.condition in TROUBLED_STATES else problem.kind
            repeated = any(
                it.stream == stream and (it.check == same_check or it.message == problem.seen) for it in faults
            )
            if not (repeated or problem.condition == State.STOPPED):
                said = f"{SharedProblem([problem]).title}. {problem.message}"
                results.checks.append(Check(stream, f"{problem.kind}s", "warning", said))
    return results.checks


def require_writable(path: Path) -> None:
    if not os.path.isdir(path.parent):
        raise Misconfigured(f"There is no folder {path.parent}. Create it, or correct destination.url.")
    for needed in (path.parent, path):
        if os.path.exists(needed) and not os.access(needed, os.W_OK):
            raise Misconfigured(f"{needed} is not writable. Run as the worker's user, or correct its permissions.")


def check_disk(results: Results, path: Path) -> None:
    free, size = shutil.disk_usage(path.parent).free, path.stat().st_size if path.exists() else 0
    said = f"{free // MIB:,} MiB is free, and the mirror takes {size // MIB:,} MiB."
    if free < FREE_BYTES_LEAST:
        results.fail("disk", f"{said} Free some space: the worker stalls when it cannot write.")
    elif free < max(FREE_BYTES_ROOMY, 2 * size):
        results.warn("disk", f"{said} Free some space: an erasure needs twice the mirror's size.")
    else:
        results.passed("disk", said)


def check_sqlite_version(results: Results) -> None:
    if has_wal_reset_bug(sqlite3.sqlite_version_info):
        results.warn(
            "sqlite",
            f"SQLite {sqlite3.sqlite_version} has the WAL-reset bug, which can corrupt a file that two programs write "
            "at once. Our own processes avoid it. Have every other program open the mirror read-only, or upgrade "
            "them all to SQLite 3.51.3 or later.",
        )
    else:
        results.passed("sqlite", f"SQLite {sqlite3.sqlite_version} does not have the WAL-reset bug.")


async def check_redis(results: Results, config: Config, target: SinkTarget, writers: dict[object, str]) -> None:
    """Makes a real write, checks that no other sink has the same keys, and warns of a policy that evicts.

    `writers` has the sink of each stream's keys so far. Redis's run id shows one server behind two host names.
    """
    name = target.name
    streams = [it for it in config.streams if name in config.targets_of(it)]
    try:
        await target.call(lambda sink: sink.try_out(min(streams, default="")))
        server = await target.call(lambda sink: sink.server())
        for stream in streams:
            await target.position(stream)
            place = server.run_id or name, (config.sinks[name].keyspace() or ())[-2:], stream
            if (other := writers.setdefault(place, name)) != name:
                raise Retryable(f"The sink {other} writes {stream} to the same keys. Give one of them another prefix.")
    except Retryable as error:
        return results.fail("sinks", f"{name}: {error.message}")
    if server.may_evict:
        said = f"Redis has the policy {server.maxmemory_policy}, so it evicts records when it is short of memory"
        results.warn("sinks", f"{name}: {said}. Readers are refused meanwhile. Set maxmemory-policy to noeviction.")
    elif not server.run_id:
        said = "This user may not run INFO, so the policy is unknown, and each check for evictions reads every key"
        results.warn("sinks", f"{name}: {said}. Add +info to its ACL.")
    else:
        results.passed("sinks", f"{name}: Redis took a trial write. Its policy is {server.maxmemory_policy}.")
