"""A small HTTP server for our own ports: a thread and one request for each connection, and a bound on everything."""

import contextlib
import ipaddress
import logging
import os
import re
import selectors
import socket
import threading
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import NamedTuple

import h11

from consumer.base.logs import log
from consumer.errors import Misconfigured
from consumer.net.network import host_and_port

HEAD_BYTES_MAX = 32 * 1024
CONNECTIONS_MAX = 256
PEER_SECONDS = 10  # to send the whole request, and again to take the whole answer
LINGER_SECONDS = 1
ACCEPT_RETRY_SECONDS = 0.1


class Incoming(NamedTuple):
    method: str
    path: str  # without the query
    headers: list[tuple[str, str]]  # with lower-case names
    body: bytes


class Outgoing(NamedTuple):
    status: int
    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"
    headers: Sequence[tuple[str, str]] = ()


class Refused(Exception):
    def __init__(self, status: int, why: str) -> None:
        self.outgoing = Outgoing(status, f"{why}\n".encode())


class Listener:
    """Takes the port at once, and answers from `start` to `close`. `answer` runs on many threads at a time.

    `what` names the port in messages, such as "ops.listen".
    """

    def __init__(
        self, address: str, answer: Callable[[Incoming], Outgoing], *, what: str, body_bytes_max: int = 0
    ) -> None:
        self._answer, self._what, self._body_bytes_max = answer, what, body_bytes_max
        self._socket = listening(address, what)
        self._own_name = host_and_port(address)[0].lower()
        self._local_only = is_loopback(self._socket.getsockname()[0])
        self._wake_sender, self._wake_receiver = socket.socketpair()
        self._acceptor = threading.Thread(target=self._accept, name=what, daemon=True)
        self._lock = threading.Lock()
        self._peers: dict[socket.socket, bool] = {}  # oldest first; true while it is the peer that we wait for

    def start(self) -> None:
        self._acceptor.start()

    def close(self) -> None:
        """Frees the port before it returns. A request that is under way is still answered."""
        self._wake_sender.close()
        if self._acceptor.is_alive():
            self._acceptor.join()
        self._socket.close()
        self._wake_receiver.close()

    def has_foreign_host(self, request: Incoming) -> bool:
        """Whether a loopback port was reached by another site's name, as a web page does by DNS rebinding."""
        names = (re.sub(r":\d*$", "", value).strip("[]").lower() for key, value in request.headers if key == "host")
        return self._local_only and not all(
            name in ("localhost", self._own_name) or is_loopback(name) for name in names
        )

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._wake_receiver, selectors.EVENT_READ)
            while all(key.fileobj is self._socket for key, _ in selector.select()):
                try:
                    self._admit(self._socket.accept()[0])
                except OSError:  # out of descriptors, or the peer has left already
                    time.sleep(ACCEPT_RETRY_SECONDS)

    def _admit(self, peer: socket.socket) -> None:
        """When full, closes the peer that has kept us waiting longest, so that none can keep a probe out."""
        with self._lock:
            if len(self._peers) >= CONNECTIONS_MAX:
                slowest = next((other for other, awaited in self._peers.items() if awaited), None)
                if slowest is None:
                    return peer.close()
                del self._peers[slowest]
                with contextlib.suppress(OSError):
                    slowest.shutdown(socket.SHUT_RDWR)
            self._peers[peer] = True
        try:
            threading.Thread(target=self._serve, args=[peer], daemon=True).start()
        except RuntimeError:  # out of threads
            self._drop(peer)

    def _serve(self, peer: socket.socket) -> None:
        exchange = Exchange(peer, self._body_bytes_max)
        try:
            with contextlib.suppress(OSError):
                exchange.send(self._outcome(peer, exchange))
        finally:
            self._drop(peer)

    def _outcome(self, peer: socket.socket, exchange: "Exchange") -> Outgoing:
        try:
            incoming = exchange.receive()
        except Refused as refused:
            return refused.outgoing
        self._awaiting(peer, False)
        try:
            return self._answer(incoming)
        except Exception:
            log(logging.ERROR, "request_failed", f"Could not answer a request to {self._what}.", trace=True)
            return Outgoing(500, b"The worker could not answer. Its log says why.\n")
        finally:
            self._awaiting(peer, True)

    def _awaiting(self, peer: socket.socket, awaited: bool) -> None:
        with self._lock:
            if peer in self._peers:
                self._peers[peer] = awaited

    def _drop(self, peer: socket.socket) -> None:
        with self._lock:
            self._peers.pop(peer, None)
            peer.close()


class Exchange:
    """One request and its answer. Trouble with the socket is an OSError."""

    def __init__(self, peer: socket.socket, body_bytes_max: int) -> None:
        self._peer, self._body_bytes_max = peer, body_bytes_max
        self._parser = h11.Connection(h11.SERVER, HEAD_BYTES_MAX)
        self._deadline = time.monotonic() + PEER_SECONDS
        self._method = ""

    def receive(self) -> Incoming:
        try:
            head = self._head()
            self._method = head.method.decode()
            headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
            self._require_room(int(dict(headers).get("content-length", 0)))
            return Incoming(self._method, head.target.decode().partition("?")[0], headers, self._body())
        except h11.RemoteProtocolError:
            raise Refused(400, "That is not a well-formed HTTP/1 request.") from None
        except TimeoutError:
            raise Refused(408, f"The request did not arrive within {PEER_SECONDS} s.") from None

    def send(self, outgoing: Outgoing) -> None:
        headers = [*outgoing.headers, ("Connection", "close"), ("X-Content-Type-Options", "nosniff")]
        if outgoing.status != HTTPStatus.NO_CONTENT:
            headers += [("Content-Type", outgoing.content_type), ("Content-Length", str(len(outgoing.body)))]
        head = h11.Response(status_code=outgoing.status, reason=HTTPStatus(outgoing.status).phrase, headers=headers)
        self._peer.settimeout(PEER_SECONDS)
        self._peer.sendall(self._parser.send(head))
        if self._method != "HEAD":
            self._peer.sendall(outgoing.body)
        # Closing on unread bytes resets the connection, and the peer would never see why it was refused.
        self._peer.shutdown(socket.SHUT_WR)
        self._deadline = time.monotonic() + LINGER_SECONDS
        while self._read(HEAD_BYTES_MAX):
            pass

    def _head(self) -> h11.Request:
        room = HEAD_BYTES_MAX
        while not isinstance(event := self._parser.next_event(), h11.Request):
            if event is not h11.NEED_DATA:
                raise ConnectionAbortedError
            if not room:
                raise Refused(431, f"The request's line and headers are over {HEAD_BYTES_MAX:,} bytes.")
            self._parser.receive_data(data := self._read(room))
            room -= len(data)
        return event

    def _body(self) -> bytes:
        if self._parser.they_are_waiting_for_100_continue:
            self._peer.sendall(self._parser.send(h11.InformationalResponse(status_code=100, headers=[])))
        body = bytearray()
        while not isinstance(event := self._parser.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                body += event.data
                self._require_room(len(body))
            else:
                self._parser.receive_data(self._read(HEAD_BYTES_MAX))
        return bytes(body)

    def _require_room(self, body_bytes: int) -> None:
        if body_bytes > self._body_bytes_max:
            raise Refused(413, f"The request's body is over {self._body_bytes_max:,} bytes.")

    def _read(self, bytes_max: int) -> bytes:
        """A timeout for each read would let a peer that sends a byte now and then stay for ever."""
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._peer.settimeout(seconds)
        return self._peer.recv(bytes_max)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listening(address: str, what: str) -> socket.socket:
    host, port = host_and_port(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        server = socket.create_server((host, port), family=family, backlog=CONNECTIONS_MAX, dualstack_ipv6=host == "::")
    except (OSError, TypeError, ValueError) as error:
        number = getattr(error, "errno", None) or 0  # negative from the resolver
        cause = os.strerror(number) if number > 0 else "No such address"
        raise Misconfigured(
            f"Cannot listen on {address} ({what}): {cause}. Stop whatever has that port, or choose another address."
        ) from None
    server.setblocking(False)
    return server
