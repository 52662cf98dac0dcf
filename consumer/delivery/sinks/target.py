"""A sink as a target. A message's sequence is the position that the sink stores."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from consumer.base.runtime import Runtime
from consumer.config import SinkSettings
from consumer.delivery.importing import import_sink
from consumer.delivery.sinks import Put, Sink, SinkBatch, SinkStatus
from consumer.delivery.sinks.runner import Raised, Runner
from consumer.delivery.target import POSITION_LIMIT, Alert, Message, OutOfStep, Refused, accepts
from consumer.errors import Misconfigured, Retryable
from consumer.model import Removal
from consumer.store.log import Entry

T = TypeVar("T")
COMPARE_SECONDS = 10
EXPIRY_MAX = 2**53  # what any store holds exactly
REFILLING, DROPPED = "refilling", "dropped"


class SinkTarget:
    kind, from_now = "sink", False
    retry_seconds_max: float = COMPARE_SECONDS

    def __init__(
        self, name: str, settings: SinkSettings, folder: Path, runtime: Runtime, earlier: object = None
    ) -> None:
        """Contacts nothing. `earlier` is the target that had this name before a reload."""
        self.name, self.bytes_max, self.timeout_seconds = name, settings.bytes_max, settings.timeout_seconds
        self.slots, self._settings, self._key = asyncio.Semaphore(1), settings, (settings, settings.endpoint())
        self._runner: Runner = earlier._runner if isinstance(earlier, SinkTarget) else Runner(name, runtime)
        if settings.sink:
            self._make: Callable[[], Sink] = import_sink(settings.sink, folder, settings.options)
        else:
            self._make = partial(open_redis, settings.endpoint().url, settings)

    def takes(self, message_type: str) -> bool:
        return self._settings.takes(message_type)

    async def call(self, job: Callable[[Any], T]) -> T:
        """Runs on the sink's thread. It raises only `Retryable`."""
        return await self._runner.call(self._key, self._make, job, self.timeout_seconds)

    async def position(self, stream: str) -> int:
        return await self.call(lambda sink: position_in(sink, stream))

    async def report(self, status: SinkStatus) -> None:
        await self.call(lambda sink: report_to(sink, status))

    async def forget(self, stream: str) -> None:
        """For a stream that has been dropped everywhere."""
        await self.report(SinkStatus(stream, await self.position(stream), DROPPED))

    async def send(self, message: Message | Alert) -> None:
        if isinstance(message, Message):
            await self.call(partial(self._write, message))

    def _write(self, message: Message, sink: Sink) -> None:
        """A full epoch follows whatever lower position the sink holds, so its first write is fenced like any other."""
        stream, held = message.stream, position_in(sink, message.stream)
        if not accepts(held, message):
            raise OutOfStep(f"It holds position {held}, which this write does not follow.", held)
        if message.previous is None:
            report_to(sink, SinkStatus(stream, held, REFILLING))
        if message.notice.get("full"):
            sink.sweep(stream, message.end.epoch)
        entries, texts = message.changes or ((), ())
        removals = [Removal(it.record_id, it.reason) for it in entries if it.reason]
        batch = SinkBatch(stream, held, message.sequence, message.end.epoch, list(puts_of(entries, texts)), removals)
        try:
            self._runner.guarded(lambda: sink.write(batch))
        except Raised as error:  # the store has just answered, so one record may be the cause
            raise Refused(error.message, "") from None
        if message.previous is None and position_in(sink, stream) != batch.position:
            raise Retryable("The sink does not report the position of the batch that it has just written.")


def puts_of(entries: Sequence[Entry], texts: Sequence[str]) -> Iterator[Put]:
    for entry, text in zip((it for it in entries if not it.reason), texts, strict=True):
        yield Put(entry.record_id, text, bounded(entry.expires_at_millis))


def bounded(expiry: int | None) -> int | None:
    return None if expiry is None else min(max(expiry, 1), EXPIRY_MAX)


def position_in(sink: Sink, stream: str) -> int:
    held: object = sink.position(stream) or 0
    if not (isinstance(held, int) and 0 <= held < POSITION_LIMIT):
        raise Retryable("The sink's position() must return the int that write() has stored, or 0 if there is none.")
    return held


def report_to(sink: Sink, status: SinkStatus) -> None:
    if report := getattr(sink, "report", None):
        report(status)


def open_redis(url: str, settings: SinkSettings) -> Sink:
    try:
        from consumer.delivery.sinks.redis import RedisSink
    except ImportError:
        raise Misconfigured("It needs the redis extra. In the project's folder, run: pip install '.[redis]'") from None
    return RedisSink(
        url,
        settings.prefix,
        timeout_seconds=settings.timeout_seconds,
        files=(settings.ca_file, settings.client_cert_file, settings.client_key_file),
    )
