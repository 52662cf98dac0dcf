"""A command over many streams: they run at once in one process, and print a line each, a total and one next step."""

import asyncio
import contextlib
import copy
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

from consumer.app import assembly
from consumer.base.runtime import Threads
from consumer.base.text import listed
from consumer.cli.jobs import NeverLoaded, NotApplicable, explained, network_on, run_job
from consumer.cli.output import print_error, print_json, print_table, progress_bar, say
from consumer.cli.selection import bulk_step
from consumer.config import Config
from consumer.engine.handle import Destination
from consumer.engine.stream import Stream
from consumer.errors import Blocked, ConsumerError, Halt
from consumer.net.network import Network
from consumer.store import Access, database_of
from consumer.store.database import Database

AT_ONCE = 50  # most of a job is waiting, for a worker to let go or for its turn at the server
EXIT_CODES = (Halt.exit_code, Blocked.exit_code, 2, 1, 0)  # the worst first

Result = dict[str, Any]
Columns = Mapping[str, Callable[[Result], object]]


class Outcome(NamedTuple):
    names: Sequence[str]
    done: dict[str, Result]
    failed: dict[str, ConsumerError]
    never_loaded: Sequence[str] = ()

    def total(self, key: str) -> int:
        return sum(result[key] for result in self.done.values())

    def totals(self, keys: Iterable[str]) -> dict[str, int]:
        return {key: self.total(key) for key in keys}

    def merged(self, key: str) -> Counter[Any]:
        """The sum of a table of counts that each result has."""
        return sum((Counter(result.get(key, {})) for result in self.done.values()), Counter())


def for_each(names: Sequence[str], job: Callable[[Network, str], Awaitable[Result]], label: str) -> Outcome:
    """One stream's trouble does not stop the others. Those that the job does not apply to are left out."""
    outcome = Outcome(names, {}, {})

    async def all_jobs(runtime: Threads) -> None:
        network, waiting = network_on(runtime), iter(names)

        async def take_turns() -> None:
            for name in waiting:
                try:
                    with explained(name):
                        outcome.done[name] = await job(network, name)
                except ConsumerError as error:
                    if isinstance(error.__context__, KeyboardInterrupt):
                        raise
                    outcome.failed[name] = error
                advance((len(outcome.done) + len(outcome.failed)) / len(names))

        await asyncio.gather(*(take_turns() for _ in range(AT_ONCE)))

    with progress_bar(f"{label} {len(names):,} streams") as advance:
        run_job("", all_jobs)
    failed = {name: error for name, error in outcome.failed.items() if not isinstance(error, NotApplicable)}
    if not (outcome.done or failed):
        raise outcome.failed[names[0]]
    unloaded = [name for name in names if isinstance(outcome.failed.get(name), NeverLoaded)]
    return Outcome([name for name in names if name in outcome.done or name in failed], outcome.done, failed, unloaded)


def destination_on(network: Network, database: Database) -> Destination:
    """The jobs share its limits and clocks. Each has a copy, since each may listen to its own writes."""
    return copy.copy(network.shared(database, lambda: Destination(network.runtime, database)))


def on_each(
    config: Config,
    names: Sequence[str],
    job: Callable[[Stream], Awaitable[Result]],
    label: str,
    *,
    access: Access = "read",
    handler: bool = True,
) -> Outcome:
    """`jobs.on_stream` for many."""

    def prepared(network: Network, name: str) -> Awaitable[Result]:
        destination = destination_on(network, database)
        return job(assembly.stream_of(config, name, destination, network, handler=handler and access != "read"))

    if not names:
        return Outcome(names, {}, {})
    with explained(""), contextlib.closing(database_of(config, access)) as database:
        return for_each(names, prepared, label)


def report(
    pattern: str,
    outcome: Outcome,
    columns: Columns,
    total: str,
    step: str | None = None,
    *,
    as_json: bool,
    code: int = 0,
) -> NoReturn:
    """Exits with the worst of `code` and the failures' codes."""
    names, done, failed, unloaded = outcome
    if as_json:
        more = {"never_loaded": unloaded} if unloaded else {}
        print_json({"streams": [done.get(it) or {"stream": it, "error": failed[it].message} for it in names], **more})
    else:
        rows = [
            [name, *(column(done[name]) for column in columns.values()), ""]
            if name in done
            else [name, *[None] * len(columns), cause_of(failed[name])]
            for name in names
        ]
        headers = ["stream", *columns, "failed" if failed else ""]
        print_table(headers, rows, ["red" if name in failed else None for name in names])
        say()
        say(total + (f" Passed over {len(unloaded):,} that never loaded: {listed(unloaded)}." if unloaded else ""))
        if step:
            say(f"Next: {step}.")
    errors = sorted(failed.items(), key=lambda it: (EXIT_CODES.index(it[1].exit_code), it[0]))
    if errors:
        name, error = errors[0]
        step = bulk_step(pattern, [it.reason for _, it in errors if isinstance(it, Halt)])
        said = f"Next: {step}." if step else f"{name}: {error.message.removeprefix(f'{name}: ')}"
        print_error(f"{len(errors):,} of {len(names):,} streams failed. {said}")
    sys.exit(min([code, *(error.exit_code for _, error in errors)], key=EXIT_CODES.index))


def fields(*keys: str) -> Columns:
    return {key.replace("_", " "): itemgetter(key) for key in keys}


def cause_of(error: ConsumerError) -> str:
    if isinstance(error, Halt | Blocked):
        return f"{'halted' if isinstance(error, Halt) else 'blocked'} ({error.reason})"
    return error.message.partition(". ")[0]


def counted(outcome: Outcome) -> str:
    done, asked = len(outcome.done), len(outcome.names)
    return (f"{done:,} of " if done < asked else "") + f"{asked:,} stream{'s' * (asked != 1)}"
