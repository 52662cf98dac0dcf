"""Runs one of the engine's jobs on a stream, for a command."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

from consumer import assembly, logs
from consumer.cli.output import progress_bar
from consumer.config import Config
from consumer.engine.seat import Site
from consumer.engine.stream import Stream
from consumer.errors import Blocked, Halt, Problem, Trouble, Waiting
from consumer.reasons import explain
from consumer.runtime import SWITCH_SECONDS, Threads
from consumer.store import Access

T = TypeVar("T")


def run_job(name: str, job: Callable[[Threads], Awaitable[T]]) -> T:
    """Every failure leaves with the next step for the stream of that name."""

    async def main() -> T:
        with contextlib.closing(Threads()) as runtime:
            return await job(runtime)

    logs.configure(logging.CRITICAL)
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        return asyncio.run(main())
    except (Halt, Blocked) as stop:
        raise type(stop)(stop.reason, f"{name}: {stop.reason}. {explain(name, stop.reason, stop.message)}") from None
    except Waiting as waiting:
        raise Problem(f"{waiting.message} Next: run `consumer activate {name}`.") from None
    except Trouble as trouble:
        raise Problem(f"{trouble.message} Nothing is lost: put that right, and run the same command again.") from None
    except KeyboardInterrupt:
        raise Problem("Interrupted. Nothing is lost: run the same command again to finish.") from None


def on_stream(
    config: Config,
    name: str,
    job: Callable[[Stream], Awaitable[T]],
    *,
    access: Access = "read",
    label: str = "",
) -> T:
    """With a `label`, a terminal shows the progress of the job's scan."""
    config.stream(name)

    async def prepared(runtime: Threads) -> T:
        with contextlib.closing(assembly.database_of(config, access)) as database:
            site, network = Site(runtime, database), assembly.network_on(runtime)
            stream = assembly.stream_of(config, name, site, network, effects=access != "read")
            with progress_bar(label) if label else contextlib.nullcontext(stream.on_scan) as stream.on_scan:
                return await job(stream)

    return run_job(name, prepared)
