"""Turns messages into calls to a sink, and makes those calls on the sink's own thread.

A message's sequence is the position that the sink stores.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from consumer.base.logs import LogOnce
from consumer.base.runtime import Runtime, monotonic
from consumer.config import SinkSettings
from consumer.delivery.handler import import_sink, place_of, require_sink
from consumer.delivery.plan import POSITION_LIMIT, Alert, Message, MessageRefused, OutOfStep, Target, accepts
from consumer.delivery.sinks import Eviction, Put, Sink, SinkBatch, SinkStatus
from consumer.errors import Misconfigured, Retryable
from consumer.model import Removal

T = TypeVar("T")
EXPIRY_MAX = 2**53  # Every store can hold a number up to this exactly.
REFILLING, DROPPED = "refilling", "dropped"


class SinkTarget(Target):
    """A target that writes to Redis or to a user's own sink."""

    kind = "sink"
    retry_seconds_max = 8
    settings: SinkSettings

    def __init__(
        self, name: str, settings: SinkSettings, folder: Path, runtime: Runtime, earlier: object = None
    ) -> None:
        """This contacts nothing. `earlier` is the target that had this name before a reload."""
        super().__init__(name, settings, streams_max=1)
        self._key = settings, settings.endpoint()
        self._thread: SinkThread = earlier._thread if isinstance(earlier, SinkTarget) else SinkThread(name, runtime)
        if settings.sink:
            self._make: Callable[[], Sink] = import_sink(settings.sink, folder, settings.options)
        else:
            self._make = partial(open_redis, name, settings.endpoint().url, settings)

    async def call(self, job: Callable[[Any], T]) -> T:
        """Runs a job on the sink's thread. It raises only `Retryable`."""
        return await self._thread.run(
            lambda: job(self._thread.sink(self._key, self._make)), self.settings.timeout_seconds
        )

    async def position(self, stream: str) -> int:
        return await self.call(lambda sink: position_in(sink, stream))

    async def eviction(self, stream: str) -> Eviction | None:
        """Looks for records that Redis has evicted. A user's own sink has no such check."""
        return None if self.settings.sink else await self.call(lambda sink: sink.eviction(stream))

    async def report(self, status: SinkStatus) -> None:
        await self.call(lambda sink: report_to(sink, status))

    async def close(self) -> None:
        await self._thread.run(self._thread.close_sink, self.settings.timeout_seconds)

    async def send(self, message: Message | Alert) -> None:
        if isinstance(message, Message):
            await self.call(partial(self._deliver, message))

    def _deliver(self, message: Message, sink: Any) -> None:
        """Writes a message. The last one of a drop also tells the sink to forget the stream."""
        stream, full = message.stream, message.end.full
        asked_for = message.dropping or (full.reason if full else message.notice.get("reason")) == "backfill"
        if message.previous is None and asked_for and not self.settings.sink:
            sink.take_over(stream)
        held, ends_drop = position_in(sink, stream), message.dropping and message.notice.get("full")
        # An earlier try may have written the end of a drop, and failed only in its report.
        if not (ends_drop and held == message.sequence):
            self._write(message, sink, held)
        if ends_drop:
            report_to(sink, SinkStatus(stream, message.sequence, DROPPED))

    def _write(self, message: Message, sink: Sink, held: int) -> None:
        """Writes a message as a batch. The first of a full epoch follows whatever lower position the sink holds."""
        stream = message.stream
        if not accepts(held, message):
            raise OutOfStep(f"It holds position {held}, which this write does not follow.", held)
        if message.previous is None:
            report_to(sink, SinkStatus(stream, held, REFILLING))
        if message.notice.get("full"):
            sink.sweep(stream, message.end.epoch)
        removals = [Removal(it.record_id, it.reason) for it in message.entries if it.reason]
        batch = SinkBatch(stream, held, message.sequence, message.end.epoch, puts_of(message), removals)
        # The store has just answered, so if the sink raises now, one record may be the cause.
        self._thread.guarded(lambda: sink.write(batch), MessageRefused)
        if message.previous is None and position_in(sink, stream) != batch.position:
            raise Retryable("The sink does not report the position of the batch that it has just written.")


class SinkThread:
    """Makes and calls a sink on a thread of its own, so that one that raises or hangs holds up nothing else.

    It outlasts a reload of the config, since a store may allow only one open client.
    """

    def __init__(self, name: str, runtime: Runtime) -> None:
        self._name, self._executor = name, runtime.executor(f"sink {name}", 1, watched=False)
        self._open: tuple[object, Sink] | None = None
        self._running: asyncio.Future[Any] | None = None
        self._one_at_a_time, self._deadline, self._log_once = asyncio.Lock(), 0.0, LogOnce()

    async def run(self, job: Callable[[], T], seconds: float) -> T:
        """Runs a job on the thread, for one caller at a time. Only such a job may call `sink` or `close_sink`."""
        async with self._one_at_a_time:
            await self._until_free(seconds)
            self._running = future = self._executor.submit(lambda: self.guarded(job))
            self._deadline = monotonic() + seconds
            future.add_done_callback(lambda done: done.exception())  # After a timeout, nobody else reads the result.
            await self._until_free(seconds)
        return future.result()

    async def _until_free(self, seconds: float) -> None:
        """Waits for the running call, and raises if it is overdue.

        A thread cannot be stopped. We make no second call beside it, since the first call could then overwrite what the
        second one wrote.
        """
        if self._running and not self._running.done():
            await asyncio.wait([self._running], timeout=max(0, self._deadline - monotonic()))
            if not self._running.done():
                raise Retryable(
                    f"A call to the sink has not returned in {seconds:g} s, and the next one waits for it. "
                    "Check its store, and restart the worker if the call never ends."
                )

    def sink(self, key: object, make: Callable[[], Sink]) -> Sink:
        """Returns the sink. It is made on first use, and again when `key` changes."""
        if self._open and self._open[0] != key:
            self.close_sink()
        if self._open is None:
            require_sink(sink := make(), self._name)
            self._open = key, sink
        return self._open[1]

    def close_sink(self) -> None:
        was_open, self._open = self._open, None
        getattr(was_open and was_open[1], "close", lambda: None)()

    def guarded(self, job: Callable[[], T], failure: type[Retryable] = Retryable) -> T:
        """Runs a job, and turns an exception of the sink's own code into `failure`. It raises only `Retryable`.

        The traceback is logged once. The exception's own text is left out, since it may quote a record or a secret.
        """
        try:
            return job()
        except Retryable:
            raise
        except Misconfigured as error:
            raise Retryable(error.message) from None
        except BaseException as error:  # This catches `sys.exit()` too.
            said = f"The sink raised {type(error).__name__}{place_of(error)}."
            # It is logged as critical because commands log nothing of a lower level.
            self._log_once(logging.CRITICAL, "sink_raised", f"sink {self._name}: {said}", trace=True, sink=self._name)
            raise failure(f"{said} Its traceback is in the log.") from None


def puts_of(message: Message) -> list[Put]:
    pairs = zip((it for it in message.entries if not it.reason), message.texts, strict=True)
    return [Put(entry.record_id, text, bounded(entry.expires_at_millis)) for entry, text in pairs]


def bounded(expiry: int | None) -> int | None:
    """Returns the expiry, limited to the range that every store can hold."""
    return None if expiry is None else min(max(expiry, 1), EXPIRY_MAX)


def position_in(sink: Sink, stream: str) -> int:
    """Returns the position that a sink holds, and raises if that is not a valid one."""
    held: object = sink.position(stream) or 0
    if not (isinstance(held, int) and 0 <= held < POSITION_LIMIT):
        raise Retryable("The sink's position() must return the int that write() has stored, or 0 if there is none.")
    return held


def report_to(sink: Sink, status: SinkStatus) -> None:
    if report := getattr(sink, "report", None):
        report(status)


def open_redis(name: str, url: str, settings: SinkSettings) -> Sink:
    try:
        from consumer.delivery.sinks.redis import RedisSink
    except ImportError:
        raise Misconfigured("It needs the redis extra. In the project's folder, run: pip install '.[redis]'") from None
    return RedisSink(
        url,
        settings.prefix,
        name=name,
        batch_bytes=settings.bytes_max,
        timeout_seconds=settings.timeout_seconds,
        files=(settings.ca_file, settings.client_cert_file, settings.client_key_file),
    )
