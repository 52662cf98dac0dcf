"""Runs a command's job on the streams that a name or a glob selects, and prints the outcome.

For a plain name, the job may show its own progress, and the command fails if the job does. For a glob, the jobs run
concurrently, and the output has a line for each stream, a total and one next step.
"""

import asyncio
import contextlib
import logging
import sys
import textwrap
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn, TypeVar

from consumer import app, registry
from consumer.base import logs
from consumer.base.runtime import Threads, tune_interpreter
from consumer.base.selection import is_glob, matching
from consumer.cli.terminal import print_error, print_json, print_table, progress_bar, reassurance, say, warn
from consumer.config import Config
from consumer.engine.destination import Destination
from consumer.engine.stream import Stream
from consumer.errors import Blocked, ConsumerError, Halt, Misconfigured, Obstacle, Retryable, Waiting
from consumer.net import Network
from consumer.reasons import advice_for, advice_for_all
from consumer.sources.qilbeedb.settings import QilbeeStream
from consumer.store import Access, database_of, streams
from consumer.store.database import Database, NoMirror, Sql
from consumer.store.streams import StreamRow
from consumer.text import listed, plural


def selected(known: Collection[str], pattern: str) -> list[str]:
    """Returns the names that a name or a glob selects. Raises if there are none."""
    if names := sorted(matching(known, pattern)):
        return names
    raise Misconfigured(f"No stream matches {pattern!r}, so nothing was done. There are: {listed(sorted(known))}.")


T = TypeVar("T")
network_on: Callable[[Any], Network] = cache(app.network_on)
"""Returns the one `Network` of a runtime, so that all of a command's jobs share its connections and limits."""


class NotApplicable(Misconfigured):
    """The command does not apply to this stream. A glob skips the stream silently."""


class NeverLoaded(NotApplicable):
    """The stream has never loaded, like a group's member that nobody has written to. A glob skips it and says so."""


def require_begun(row: StreamRow, action: str) -> None:
    """Raises `NeverLoaded` unless the stream has a witness or a halt."""
    if not (row.progress.witness or row.progress.halt):
        raise NeverLoaded(f"{row.name} has never loaded, so there is nothing to {action}. See `consumer status`.")


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Gives each error that passes through it the advice for the stream of that name."""
    try:
        yield
    except ConsumerError as error:
        error.about(name)
        raise


def run_job(job: Callable[[Network], Awaitable[T]]) -> T:
    """Runs a command's coroutine on an event loop of its own."""

    async def main() -> T:
        with contextlib.closing(Threads()) as runtime:
            return await job(network_on(runtime))

    logs.configure(logging.CRITICAL)
    tune_interpreter()
    return asyncio.run(main())


def open_destination(config: Config, name: str, access: Access) -> contextlib.closing[Database]:
    """Opens the destination for a command on this name or glob. The stream need not be in the config."""
    try:
        return contextlib.closing(database_of(config, access))
    except NoMirror:
        selected(config.streams, name)  # A misspelt name is the likelier mistake, so it is reported first.
        raise


def stored_rows(sql: Sql, config: Config, pattern: str, *, dropped: bool = False) -> dict[str, StreamRow]:
    """Returns the destination's streams that a name or a glob means, whether or not the config still has them."""
    rows = streams.every(sql, 0, dropped=dropped)
    if is_glob(pattern) or pattern in rows:
        return {name: rows[name] for name in selected(rows, pattern)}
    if pattern in config.streams:
        raise ConsumerError(f"The destination holds nothing for {pattern}.")
    known = listed(dict.fromkeys([*config.streams, *rows]))
    raise Misconfigured(f"There is no stream {pattern!r}. The config and the destination have: {known}.")


def erase_now(database: Database) -> None:
    """Erases the remains of text that a command has deleted.

    A failure is only a warning, since the command has done its own work.
    """
    try:
        if database.unerased_text():
            database.erase()
    except Retryable as error:
        warn(f"Warning: {error.message}")


def not_applicable(config: Config, name: str, needs: str) -> NotApplicable:
    source = config.stream(name).source
    return NotApplicable(
        f"This command means nothing for {name}: its source, {source}, has no {needs}. "
        f"Read the `{registry.descriptor(source).view.name}` view, or check the mirror with `consumer verify {name}`."
    )


def with_journal(config: Config, name: str) -> QilbeeStream:
    """Returns the settings of a stream whose source has a journal, and raises for any other."""
    if isinstance(settings := config.stream(name), QilbeeStream):
        return settings
    raise not_applicable(config, name, "journal")


AT_ONCE = 50  # Many jobs can run at once, since each mostly waits for a worker's lock or for the server.
EXIT_CODES = (Halt.exit_code, Blocked.exit_code, 2, 1, 0)  # The worst comes first.

Result = dict[str, Any]
Advance = Callable[[float | None], None]
Job = Callable[[Network, str, Advance], Awaitable[Result]]
Columns = Mapping[str, Callable[[Result], object]]


class Outcome(NamedTuple):
    """The result or the error of a job, for each of the streams that it applies to."""

    names: Sequence[str]
    done: dict[str, Result]
    failed: dict[str, ConsumerError]
    never_loaded: Sequence[str] = ()

    def total(self, key: str) -> int:
        return sum(result[key] for result in self.done.values())

    def totals(self, keys: Iterable[str]) -> dict[str, int]:
        return {key: self.total(key) for key in keys}

    def merged(self, key: str) -> Counter[Any]:
        """Adds up the tables of counts that the results have under this key."""
        return sum((Counter(result.get(key, {})) for result in self.done.values()), Counter())


def for_each(pattern: str, names: Sequence[str], job: Job, label: str) -> Outcome:
    """Runs a job on each stream. A glob goes on after a failure, and skips the streams that raise `NotApplicable`."""
    alone, outcome, waiting = not is_glob(pattern), Outcome(names, {}, {}), iter(names)

    async def work_through_names(network: Network) -> None:
        for name in waiting:
            try:
                outcome.done[name] = await job(network, name, advance if alone else lambda fraction: None)
            except ConsumerError as error:
                outcome.failed[name] = error.about(name)
            advance((len(outcome.done) + len(outcome.failed)) / len(names))

    with progress_bar(f"{label} {pattern if alone else f'{len(names):,} streams'}") as advance:
        run_job(lambda network: asyncio.gather(*(work_through_names(network) for _ in range(AT_ONCE))))
    failed = {name: error for name, error in outcome.failed.items() if not isinstance(error, NotApplicable)}
    if not outcome.done and (alone or not failed):
        raise outcome.failed[names[0]]
    unloaded = [name for name in names if isinstance(outcome.failed.get(name), NeverLoaded)]
    return Outcome([name for name in names if name in outcome.done or name in failed], outcome.done, failed, unloaded)


def destination_on(network: Network, database: Database) -> Destination:
    """Returns the one `Destination` of a command, so that its jobs share limits and clocks."""
    return network.shared(database, lambda: Destination(network.runtime, database))


def on_each(
    config: Config,
    streams: str | Sequence[str],
    job: Callable[[Stream], Awaitable[Result]],
    label: str,
    *,
    access: Access = "read",
    handler: bool = True,
    loaded_only: bool = False,
) -> Outcome:
    """Runs a job that needs a stream's source. `streams` is a name, a glob, or a list that is treated as a glob.

    A glob passes over a stream that has never had a journal, and with `loaded_only` over any that has never loaded.
    """
    pattern, names = (streams, selected(config.streams, streams)) if isinstance(streams, str) else ("*", streams)

    async def on_stream(network: Network, name: str, advance: Advance) -> Result:
        destination = destination_on(network, database)
        stream = app.stream_of(config, name, destination, network, handler=handler and access != "read")
        stream.on_scan = advance
        if loaded_only and is_glob(pattern):
            require_begun(await stream.stored(), "work on")
        try:
            return await job(stream)
        except Waiting:
            if is_glob(pattern):
                require_begun(await stream.stored(), "work on")
            raise

    with open_destination(config, pattern, access) as database:
        return for_each(pattern, names, on_stream, label)


def report(
    pattern: str,
    outcome: Outcome,
    columns: Columns,
    total: str,
    step: str | None = None,
    *,
    as_json: bool,
    show: Callable[[Result], None],
    code: int = 0,
) -> NoReturn:
    """Prints the outcome, and exits with the worst of `code` and the failures' codes.

    `show` prints the result for a plain name. The columns, the total and the step are for a glob.
    """
    names, done, failed, unloaded = outcome
    if not is_glob(pattern):
        print_json(done[pattern]) if as_json else show(done[pattern])
    elif as_json:
        more = {"never_loaded": unloaded} if unloaded else {}
        print_json({"streams": [done.get(it) or {"stream": it, "error": str(failed[it])} for it in names], **more})
    else:
        print_rows(outcome, columns, total)
        if step:
            say(f"Next: {step}.")
    errors = sorted(failed.items(), key=lambda it: (EXIT_CODES.index(it[1].exit_code), it[0]))
    if errors:
        name, error = errors[0]
        usual = [it for name, it in errors if isinstance(it, Halt) and it.advice in (None, advice_for(name, it.reason))]
        step = advice_for_all(pattern, [it.reason for it in usual]) if error in usual else None
        said = f"Next: {step}." if step else f"{name}: {error.message}{reassurance(error)}"
        print_error(f"{len(errors):,} of {len(names):,} streams failed. {said}")
    sys.exit(min([code, *(error.exit_code for _, error in errors)], key=EXIT_CODES.index))


def print_rows(outcome: Outcome, columns: Columns, total: str) -> None:
    """Prints a glob's table and total. A row that is all zero is only counted, so the few that matter stand out."""
    names, done, failed, unloaded = outcome
    cells = {name: [*(column(result) for column in columns.values()), ""] for name, result in done.items()}
    cells |= {name: [*[None] * len(columns), cause_of(error)] for name, error in failed.items()}
    if shown := [name for name in names if any(cells[name])]:
        headers = ["stream", *columns, "failed" if failed else ""]
        print_table(
            headers, [[name, *cells[name]] for name in shown], ["red" if it in failed else None for it in shown]
        )
        say()
    zeros = f" Not listed: {len(names) - len(shown):,} with nothing to show." if len(shown) < len(names) else ""
    say(total + zeros + (f" Passed over {len(unloaded):,} that never loaded: {listed(unloaded)}." if unloaded else ""))


def fields(*keys: str) -> Columns:
    """Returns a table's columns for these keys of a result."""
    return {key.replace("_", " "): itemgetter(key) for key in keys}


def cause_of(error: ConsumerError) -> str:
    """Returns a few words for the table. The line below the table has the whole message of the worst failure."""
    return f"{error.state} ({error.reason})" if isinstance(error, Obstacle) else textwrap.shorten(error.seen, 80)


def counted(outcome: Outcome) -> str:
    """Returns "3 streams", or "2 of 3 streams" if some failed."""
    done, asked = len(outcome.done), len(outcome.names)
    return (f"{done:,} of " if done < asked else "") + plural(asked, "stream")
