"""Runs one of the engine's jobs on a stream, for a command."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from functools import cache
from typing import Any, TypeVar

from consumer.app import assembly
from consumer.base import logs
from consumer.base.globs import is_glob
from consumer.base.runtime import Threads, tune_interpreter
from consumer.base.secrets import Key
from consumer.base.text import listed
from consumer.cli.output import progress_bar
from consumer.cli.selection import selected
from consumer.config import Config
from consumer.engine.handle import Destination
from consumer.engine.stream import Stream
from consumer.errors import Blocked, ConsumerError, Halt, Misconfigured, Retryable, Waiting
from consumer.net.network import Network
from consumer.ports import Journal
from consumer.reasons import ACTIVATE, explain
from consumer.sources import registry
from consumer.store import Access, database_of, streams
from consumer.store.database import Database, NoMirror, Sql
from consumer.store.streams import StreamRow

T = TypeVar("T")
network_on: Callable[[Any], Network] = cache(assembly.network_on)
"""One for each runtime, so that all of a command's jobs share its connections and limits."""


class NotApplicable(Misconfigured):
    """The command means nothing for this stream, so a glob passes over it."""


class NeverLoaded(NotApplicable):
    """Such as a group's member that nobody has written to. A glob says that it passed over it."""


def require_begun(row: StreamRow, action: str) -> None:
    if not (row.progress.witness or row.progress.halt):
        raise NeverLoaded(f"{row.name} has never loaded, so there is nothing to {action}. See `consumer status`.")


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Every failure leaves with the next step for the stream of that name."""
    try:
        yield
    except (Halt, Blocked) as stop:
        raise type(stop)(stop.reason, f"{name}: {stop.reason}. {explain(name, stop.reason, stop.message)}") from None
    except Waiting as waiting:
        raise ConsumerError(f"{waiting.message} {ACTIVATE.format(stream=name)}") from None
    except Retryable as error:
        raise ConsumerError(
            f"{error.message} Nothing is lost: put that right, and run the same command again."
        ) from None
    except KeyboardInterrupt:
        raise ConsumerError("Interrupted. Nothing is lost: run the same command again to finish.") from None


def run_job(name: str, job: Callable[[Threads], Awaitable[T]]) -> T:
    async def main() -> T:
        with contextlib.closing(Threads()) as runtime:
            return await job(runtime)

    logs.configure(logging.CRITICAL)
    tune_interpreter()
    with explained(name):
        return asyncio.run(main())


def on_stream(
    config: Config,
    name: str,
    job: Callable[[Stream], Awaitable[T]],
    *,
    access: Access = "read",
    label: str = "",
    handler: bool = True,
) -> T:
    """With a `label`, a terminal shows the progress of the job's scan."""
    config.stream(name)

    async def prepared(runtime: Threads) -> T:
        with contextlib.closing(database_of(config, access)) as database:
            destination, network = Destination(runtime, database), network_on(runtime)
            stream = assembly.stream_of(config, name, destination, network, handler=handler and access != "read")
            with progress_bar(label) if label else contextlib.nullcontext(stream.on_scan) as stream.on_scan:
                return await job(stream)

    return run_job(name, prepared)


@contextlib.contextmanager
def open_destination(config: Config, name: str, access: Access) -> Iterator[Database]:
    """For a command that needs no source, so that its stream may have left the config."""
    with explained(name):
        try:
            database = database_of(config, access)
        except NoMirror:
            selected(config.streams, name) if is_glob(name) else config.stream(name)  # a misspelt name comes first
            raise
        with contextlib.closing(database):
            yield database


def stored_row(sql: Sql, config: Config, name: str, *, dropped: bool = False) -> StreamRow:
    """Finds a stream in the destination, whether or not the config still has it."""
    rows = streams.every(sql, 0, dropped=dropped)
    if name in rows:
        return rows[name]
    if name in config.streams:
        raise ConsumerError(f"The destination holds nothing for {name}.")
    known = listed(dict.fromkeys([*config.streams, *rows]))
    raise Misconfigured(f"There is no stream {name!r}. The config and the destination have: {known}.")


def stored_rows(sql: Sql, config: Config, pattern: str, *, dropped: bool = False) -> dict[str, StreamRow]:
    """`stored_row` for a name or a glob."""
    if not is_glob(pattern):
        return {pattern: stored_row(sql, config, pattern, dropped=dropped)}
    rows = streams.every(sql, 0, dropped=dropped)
    return {name: rows[name] for name in selected(rows, pattern)}


def not_applicable(config: Config, name: str, needs: str) -> NotApplicable:
    source = config.stream(name).source
    return NotApplicable(
        f"This command means nothing for {name}: its source, {source}, has no {needs}. "
        f"Read the `{registry.descriptor(source).view.name}` view, or check the mirror with `consumer verify {name}`."
    )


def journal_of(config: Config, name: str, network: Network, key: Key | None = None) -> Journal:
    settings = config.stream(name)
    if journal := registry.descriptor(settings.source).journal(settings, network, key):
        return journal
    raise not_applicable(config, name, "journal")
