"""A small HTTP server for our own ports. A connection carries one request, and everything about it has a limit."""

import asyncio
import contextlib
import logging
import os
import re
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from http import HTTPStatus
from typing import NamedTuple

import h11

from consumer.base.logs import log
from consumer.base.runtime import ThreadExecutor
from consumer.errors import Misconfigured
from consumer.net import host_and_port, is_loopback

HEAD_BYTES_MAX = 32 * 1024
CONNECTIONS_MAX = 256
PEER_SECONDS = 10  # to send the whole request, and again to take the whole answer
LINGER_SECONDS = 1


class Incoming(NamedTuple):
    method: str
    path: str  # without the query
    headers: list[tuple[str, str]]  # with lower-case names
    body: bytes
    query: str = ""


class Outgoing(NamedTuple):
    status: int
    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"
    headers: Sequence[tuple[str, str]] = ()


class BadRequest(Exception):
    """A request that is refused before it reaches the function that answers."""

    def __init__(self, status: int, why: str) -> None:
        self.outgoing = Outgoing(status, f"{why}\n".encode())


class Listener:
    """Binds a port at once, and answers requests from `start` until `close`. `what` is the name of its setting.

    It has an event loop on a thread of its own, so that a probe is answered even while the worker's loop is stuck.
    `answer` may block, and runs on many threads at a time.
    """

    def __init__(
        self, address: str, answer: Callable[[Incoming], Outgoing], *, what: str, body_bytes_max: int = 0
    ) -> None:
        self._answer, self._what, self._body_bytes_max = answer, what, body_bytes_max
        self._socket = listening(address, what)
        self._own_name = host_and_port(address)[0].lower()
        self._local_only = is_loopback(self._socket.getsockname()[0])
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), name=what, daemon=True)
        self._executor = ThreadExecutor(what, CONNECTIONS_MAX)
        self._closing, self._closed = Future[None](), threading.Event()
        self._peers: dict[asyncio.StreamWriter, bool] = {}  # oldest first, and true while we wait for the peer

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Frees the port before it returns. A request that is under way is still answered."""
        if self._thread.is_alive() and not self._closing.done():
            self._closing.set_result(None)
            self._closed.wait()
            self._thread.join(0 if self._peers else LINGER_SECONDS)
        self._socket.close()

    def has_foreign_host(self, request: Incoming) -> bool:
        """Says whether a request to a loopback port names another host, as in a DNS rebinding attack."""
        names = (re.sub(r":\d*$", "", value).strip("[]").lower() for key, value in request.headers if key == "host")
        return self._local_only and not all(name == self._own_name or is_loopback(name) for name in names)

    async def _run(self) -> None:
        try:
            server = await asyncio.start_server(self._serve, sock=self._socket, backlog=CONNECTIONS_MAX)
            await asyncio.wrap_future(self._closing)
            server.close()
        finally:
            self._closed.set()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        self._executor.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answers one connection.

        If there are too many, it first closes the oldest one that is waiting for its peer, so that slow peers cannot
        keep a probe out.
        """
        self._peers[writer] = True
        if len(self._peers) > CONNECTIONS_MAX:
            self._drop(next(peer for peer, awaited in self._peers.items() if awaited))
        exchange = Exchange(reader, writer, self._body_bytes_max)
        with contextlib.suppress(OSError):
            await exchange.send(await self._outcome(writer, exchange))
        self._drop(writer)

    async def _outcome(self, peer: asyncio.StreamWriter, exchange: "Exchange") -> Outgoing:
        try:
            incoming = await exchange.receive()
        except BadRequest as refused:
            return refused.outgoing
        self._peers[peer] = False
        try:
            return await self._executor.submit(lambda: self._answer(incoming))
        except Exception:
            log(logging.ERROR, "request_failed", f"Could not answer a request to {self._what}.", trace=True)
            return Outgoing(500, b"The worker could not answer. Its log says why.\n")
        finally:
            self._peers[peer] = True

    def _drop(self, peer: asyncio.StreamWriter) -> None:
        self._peers.pop(peer, None)
        peer.transport.abort()


class Exchange:
    """Reads one request and writes its answer. Trouble with the connection raises an OSError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, body_bytes_max: int) -> None:
        self._reader, self._writer, self._body_bytes_max = reader, writer, body_bytes_max
        # A head that is still incomplete at HEAD_BYTES_MAX is too long.
        self._parser, self._method = h11.Connection(h11.SERVER, max_incomplete_event_size=HEAD_BYTES_MAX - 1), ""

    async def receive(self) -> Incoming:
        """Reads the whole request under one deadline, so that a peer cannot stay for ever by sending it slowly."""
        try:
            async with asyncio.timeout(PEER_SECONDS):
                head = await self._next_event()
                if not isinstance(head, h11.Request):
                    raise ConnectionAbortedError
                self._method, (path, _, query) = head.method.decode(), head.target.decode().partition("?")
                headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
                self._check_size(int(dict(headers).get("content-length", 0)))
                return Incoming(self._method, path, headers, await self._body(), query)
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
                raise BadRequest(431, f"The request's line and headers are over {HEAD_BYTES_MAX:,} bytes.") from None
            raise BadRequest(400, "That is not a well-formed HTTP/1 request.") from None
        except TimeoutError:
            raise BadRequest(408, f"The request did not arrive within {PEER_SECONDS} s.") from None

    async def send(self, outgoing: Outgoing) -> None:
        headers = [*outgoing.headers, ("Connection", "close"), ("X-Content-Type-Options", "nosniff")]
        if outgoing.status != HTTPStatus.NO_CONTENT:
            headers += [("Content-Type", outgoing.content_type), ("Content-Length", str(len(outgoing.body)))]
        head = h11.Response(status_code=outgoing.status, reason=HTTPStatus(outgoing.status).phrase, headers=headers)
        self._writer.transport.set_write_buffer_limits(0)  # This makes `drain` wait for the last byte.
        self._writer.write(self._parser.send(head) + (b"" if self._method == "HEAD" else outgoing.body))
        await asyncio.wait_for(self._writer.drain(), PEER_SECONDS)
        # Closing on unread bytes resets the connection, and the peer would never see why it was refused.
        self._writer.write_eof()
        async with asyncio.timeout(LINGER_SECONDS):
            while await self._reader.read(HEAD_BYTES_MAX):
                pass

    async def _next_event(self) -> object:
        """Returns the next part of the request. It reads only up to HEAD_BYTES_MAX, so h11 refuses a longer head."""
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            unparsed, _ = self._parser.trailing_data
            self._parser.receive_data(await self._reader.read(HEAD_BYTES_MAX - len(unparsed)))
        return event

    async def _body(self) -> bytes:
        if self._parser.they_are_waiting_for_100_continue:
            self._writer.write(self._parser.send(h11.InformationalResponse(status_code=100, headers=[])))
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, body_bytes: int) -> None:
        if body_bytes > self._body_bytes_max:
            raise BadRequest(413, f"The request's body is over {self._body_bytes_max:,} bytes.")


def listening(address: str, what: str) -> socket.socket:
    """Returns a socket that listens on the address, or raises an error that names the setting `what`."""
    host, port = host_and_port(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=CONNECTIONS_MAX, dualstack_ipv6=host == "::")
    except (OSError, TypeError, ValueError) as error:
        number = getattr(error, "errno", None) or 0  # negative from the resolver
        cause = os.strerror(number) if number > 0 else "No such address"
        raise Misconfigured(
            f"Cannot listen on {address} ({what}): {cause}. Stop whatever has that port, or choose another address."
        ) from None
