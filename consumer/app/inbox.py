"""Takes a source's webhook deliveries on a port of their own, and stores them for the stream's writer.

It needs neither the stream's lock nor a healthy stream, so a standby or a halted worker receives too.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Mapping
from concurrent.futures import CancelledError
from functools import partial

from consumer.base.backoff import Backoff, persist
from consumer.base.logs import log
from consumer.base.runtime import forever
from consumer.config import BaseStream, Config
from consumer.engine.handle import Destination
from consumer.engine.stream import Stream
from consumer.errors import ConsumerError, InvalidDelivery, Misconfigured
from consumer.net.listener import Incoming, Listener, Outgoing
from consumer.net.network import host_and_port
from consumer.ports import Delivery, Intake
from consumer.reasons import Reason
from consumer.sources import registry
from consumer.store import inbox, streams
from consumer.store.database import Sql

STORE_SECONDS = 10
STORE_TRIES = 3
WARNING_GAP_SECONDS = 10  # anyone can reach the port, and must not be able to fill the log

ports_held: set[int] = set()


class StreamInbox:
    """One stream's end of the receiver."""

    def __init__(self, name: str, settings: BaseStream, intake: Intake, destination: Destination) -> None:
        self._name, self._settings, self.intake, self._destination = name, settings, intake, destination
        self._loop = asyncio.get_running_loop()
        self._warned_at: dict[str, float] = {}

    def answer(self, incoming: Incoming) -> Outgoing:
        try:
            self.intake.reload()
        except Misconfigured as error:
            self._warn("webhook_keys_unreadable", f"Still using the earlier keys. {error.message}")
        try:
            delivery = self.intake.accept(incoming.headers, incoming.body, self._destination.runtime.now())
            asyncio.run_coroutine_threadsafe(self._keep(delivery), self._loop).result(STORE_SECONDS)
        except InvalidDelivery as invalid:
            self._warn("delivery_refused", f"Refused a webhook delivery. {invalid.message}")
            return Outgoing(400, f"{invalid.message}\n".encode())
        except (ConsumerError, TimeoutError, CancelledError) as error:
            cause = error.message if isinstance(error, ConsumerError) else "The destination did not answer in time."
            self._warn("delivery_not_stored", f"Could not store a webhook delivery. {cause}")
            return Outgoing(503, b"The delivery is not stored. Send it again later.\n")
        return Outgoing(204)

    async def _keep(self, delivery: Delivery) -> None:
        """A writer that takes over ends whichever transaction holds its stream, and that may be this one."""
        write = partial(self._destination.write, partial(self._store, delivery))
        await persist(write, Backoff(self._destination.runtime.random), STORE_TRIES)

    def _store(self, delivery: Delivery, sql: Sql) -> None:
        now_millis = self._destination.now_millis()
        row = streams.named(sql, self._name, now_millis, hold=True)  # held, so that no row outlives a `drop`
        if row is None or row.halted == Reason.DROPPING or not row.progress.fits(self._settings.binding):
            raise ConsumerError(
                "The stream is dropped, or its mirror was made for another Project. See `consumer status`."
            )
        if not inbox.receive(sql, row.id, *delivery, now_millis):
            raise InvalidDelivery("This id came before with another body.")

    def _warn(self, event: str, message: str) -> None:
        if (now := self._loop.time()) - self._warned_at.get(event, -math.inf) > WARNING_GAP_SECONDS:
            self._warned_at[event] = now
            log(logging.WARNING, event, message, stream=self._name)


class Inbox:
    """Making one checks the keys and the port, so that a bad reload leaves the running one as it is."""

    def __init__(self, config: Config, streams: Mapping[str, Stream], destination: Destination) -> None:
        self._inboxes = {
            f"/{settings.source}/{name}": StreamInbox(name, settings, intake, destination)
            for name, settings in config.streams.items()
            if name in streams and (intake := registry.descriptor(settings.source).intake(settings))
        }
        self._address = config.receiver.listen if config.receiver and self._inboxes else None
        if self._address and host_and_port(self._address)[1] not in ports_held:
            self._listener(self._address).close()

    async def run(self) -> None:
        if not self._address:
            return await forever()
        _, port = host_and_port(self._address)
        with contextlib.closing(self._listener(self._address)) as listener:
            listener.start()
            ports_held.add(port)
            try:
                await forever()
            finally:
                ports_held.discard(port)

    def _listener(self, address: str) -> Listener:
        bytes_max = max(each.intake.body_bytes_max for each in self._inboxes.values())
        return Listener(address, self._answer, what="receiver.listen", body_bytes_max=bytes_max)

    def _answer(self, incoming: Incoming) -> Outgoing:
        if incoming.path not in self._inboxes:
            paths = sorted({path.rpartition("/")[0] + "/STREAM" for path in self._inboxes})
            return Outgoing(404, f"Deliveries go to {' or '.join(paths)}.\n".encode())
        if incoming.method != "POST":
            return Outgoing(405, b"Deliveries come by POST.\n", headers=[("Allow", "POST")])
        return self._inboxes[incoming.path].answer(incoming)
