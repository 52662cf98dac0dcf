"""Makes and calls a sink on a thread of its own, so that one that raises or hangs holds up nothing else."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from consumer.base.logs import log
from consumer.base.runtime import Runtime, monotonic
from consumer.delivery.importing import place_of, require_sink
from consumer.delivery.sinks import Sink
from consumer.errors import Misconfigured, Retryable

T = TypeVar("T")


class Raised(Retryable):
    """The sink's own code failed."""


class Runner:
    """It outlasts a reload, since a store may allow only one open client."""

    def __init__(self, name: str, runtime: Runtime) -> None:
        self._name, self._executor = name, runtime.executor(f"sink {name}", 1, watched=False)
        self._open: tuple[object, Sink] | None = None
        self._running: asyncio.Future[Any] | None = None
        self._turn, self._deadline, self._logged = asyncio.Lock(), 0.0, ""

    async def call(self, key: object, make: Callable[[], Sink], job: Callable[[Sink], T], seconds: float) -> T:
        """Callers take turns. The sink is made on first use, and again when `key` changes."""
        async with self._turn:
            await self._until_free(seconds)
            self._running = future = self._executor.submit(lambda: self.guarded(lambda: job(self._sink(key, make))))
            self._deadline = monotonic() + seconds
            future.add_done_callback(lambda done: done.exception())  # after a timeout no one else asks
            await self._until_free(seconds)
        return future.result()

    async def _until_free(self, seconds: float) -> None:
        """A thread cannot be stopped, and a second call beside it could be overwritten by the first."""
        if self._running and not self._running.done():
            await asyncio.wait([self._running], timeout=max(0, self._deadline - monotonic()))
            if not self._running.done():
                raise Retryable(
                    f"A call to the sink has not returned in {seconds:g} s, and the next one waits for it. "
                    "Check its store, and restart the worker if the call never ends."
                )

    def _sink(self, key: object, make: Callable[[], Sink]) -> Sink:
        if self._open and self._open[0] != key:
            (_, old), self._open = self._open, None
            getattr(old, "close", lambda: None)()
        if self._open is None:
            require_sink(sink := make(), self._name)
            self._open = key, sink
        return self._open[1]

    def guarded(self, job: Callable[[], T]) -> T:
        """An exception's text may quote a record or a secret, so it is left out. The traceback is logged once."""
        try:
            return job()
        except Retryable:
            raise
        except Misconfigured as error:
            raise Retryable(error.message) from None
        except BaseException as error:  # `sys.exit()` too
            said = f"The sink raised {type(error).__name__}{place_of(error)}."
            if said != self._logged:
                self._logged = said
                # Critical, since commands log nothing less.
                log(logging.CRITICAL, "sink_raised", f"sink {self._name}: {said}", trace=True, sink=self._name)
            raise Raised(f"{said} Its traceback is in the log.") from None
