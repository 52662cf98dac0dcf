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
from pathlib import Path

from consumer.base.logs import log
from consumer.base.runtime import Backoff, forever, retry
from consumer.config import Config
from consumer.engine.destination import Destination
from consumer.engine.stream import Stream
from consumer.errors import ConsumerError, InvalidDelivery, Misconfigured
from consumer.net import host_and_port
from consumer.net.listener import Incoming, Listener, Outgoing
from consumer.reasons import Reason
from consumer.sources.steamcall.deliveries import BODY_BYTES_MAX, Delivery, accept, read_keys
from consumer.sources.steamcall.settings import SteamCallStream
from consumer.store import streams
from consumer.store.database import Sql
from consumer.store.records import Records

STORE_SECONDS = 10
STORE_TRIES = 3
WARNING_GAP_SECONDS = 10  # Anyone can reach the port, and must not be able to fill the log.


class StreamInbox:
    """Checks and stores the deliveries for one stream."""

    def __init__(
        self,
        name: str,
        settings: SteamCallStream,
        keys_file: Path,
        destination: Destination,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._name, self._settings, self._destination, self._loop = name, settings, destination, loop
        self._keys_file, self._keys = keys_file, read_keys(keys_file)
        self._warned_at: dict[str, float] = {}

    def answer(self, incoming: Incoming) -> Outgoing:
        try:
            self._keys = read_keys(self._keys_file)
        except Misconfigured as error:
            self._warn("webhook_keys_unreadable", f"Still using the earlier keys. {error.message}")
        try:
            now = self._destination.runtime.now()
            delivery = accept(incoming.headers, incoming.body, self._keys, self._settings.project_id, now)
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
        """Stores a delivery, and retries, since a writer that takes over the stream may end this transaction."""
        write = partial(self._destination.write, partial(self._store, delivery))
        await retry(write, Backoff(self._destination.runtime.random), STORE_TRIES)

    def _store(self, delivery: Delivery, sql: Sql) -> None:
        now_millis = self._destination.now_millis()
        row = streams.named(sql, self._name, now_millis, hold=True)  # The hold keeps a `drop` from missing it.
        if row is None or row.halted == Reason.DROPPING or not row.progress.fits(self._settings.binding):
            raise ConsumerError(
                "The stream is dropped, or its mirror was made for another Project. See `consumer status`."
            )
        if not Records(sql, row.id, now_millis).receive(*delivery):
            raise InvalidDelivery("This id came before with another body.")

    def _warn(self, event: str, message: str) -> None:
        """Logs a warning, unless the same event was logged a moment ago."""
        if (now := self._loop.time()) - self._warned_at.get(event, -math.inf) > WARNING_GAP_SECONDS:
            self._warned_at[event] = now
            log(logging.WARNING, event, message, stream=self._name)


class Inbox:
    """Serves the receiver's port.

    Creating one checks the keys and the port, so a bad reload leaves the old one running. The port is not checked if
    the `earlier` inbox, which this one replaces, still listens on it.
    """

    def __init__(
        self,
        config: Config,
        streams: Mapping[str, Stream],
        destination: Destination,
        loop: asyncio.AbstractEventLoop,
        earlier: "Inbox | None",
    ) -> None:
        self._inboxes = {
            f"/steamcall/{name}": StreamInbox(name, settings, settings.webhook_keys_file, destination, loop)
            for name, settings in config.streams.items()
            if name in streams and isinstance(settings, SteamCallStream) and settings.webhook_keys_file
        }
        self._address = config.receiver.listen if config.receiver and self._inboxes else None
        self._port: int | None = host_and_port(self._address)[1] if self._address else None
        if self._address and not (earlier and earlier._port == self._port):
            self._listener(self._address).close()

    async def run(self) -> None:
        """Listens until it is cancelled. If no stream takes deliveries, it opens no port and returns."""
        if self._address:
            with contextlib.closing(self._listener(self._address)) as listener:
                listener.start()
                await forever()

    def _listener(self, address: str) -> Listener:
        return Listener(address, self._answer, what="receiver.listen", body_bytes_max=BODY_BYTES_MAX)

    def _answer(self, incoming: Incoming) -> Outgoing:
        if incoming.path not in self._inboxes:
            return Outgoing(404, b"Deliveries go to /steamcall/STREAM.\n")
        if incoming.method != "POST":
            return Outgoing(405, b"Deliveries come by POST.\n", headers=[("Allow", "POST")])
        return self._inboxes[incoming.path].answer(incoming)
