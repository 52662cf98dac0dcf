"""Serves a stand-in over HTTP/1.1 on a loopback socket, with one thread for each connection."""

import selectors
import socket
import threading
import time
from contextlib import ExitStack, suppress
from http import HTTPStatus
from io import BufferedIOBase
from typing import TYPE_CHECKING, NamedTuple, Self

from .service import Reply, Service, Stream

if TYPE_CHECKING:
    from ssl import SSLContext


# We parse HTTP ourselves, because http.server takes longer to parse a request than we take to answer it.


MAX_LINE_BYTES = 65_536
MAX_HEADERS = 100
MAX_BODY_BYTES = 16 << 20
PHRASES = {status.value: status.phrase for status in HTTPStatus}


class MalformedRequest(Exception):
    """The bytes are not a request that we can read."""


class RawRequest(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    body: bytes


def read_request(reader: BufferedIOBase, first_line: bytes) -> RawRequest:
    parts = first_line.decode("latin-1").split()
    if len(parts) != 3 or not parts[2].startswith("HTTP/1."):
        raise MalformedRequest
    headers = read_headers(reader)
    if parts[2] == "HTTP/1.0":
        headers["connection"] = "close"
    length = headers.get("content-length", "0")
    if "transfer-encoding" in headers or not length.isdecimal() or len(length) > 9:
        raise MalformedRequest
    body = reader.read(min(int(length), MAX_BODY_BYTES))
    if len(body) != int(length):
        raise MalformedRequest
    return RawRequest(parts[0], parts[1], headers, body)


def read_headers(reader: BufferedIOBase) -> dict[str, str]:
    headers: dict[str, str] = {}
    for _ in range(MAX_HEADERS):
        line = reader.readline(MAX_LINE_BYTES)
        if line in (b"\r\n", b"\n"):
            return headers
        name, colon, value = line.decode("latin-1").partition(":")
        if not colon:
            break
        name, value = name.lower(), value.strip()
        # Repeated headers are joined. An API key that is sent twice thus becomes invalid, and is refused.
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    raise MalformedRequest


def response_head(reply: Reply, keep_alive: bool) -> bytes:
    headers = {"transfer-encoding": "chunked"} if reply.stream else {"content-length": str(len(reply.body))}
    if not keep_alive:
        headers["connection"] = "close"
    lines = "".join([f"{name}: {value}\r\n" for name, value in (headers | reply.headers).items()])
    return f"HTTP/1.1 {reply.status} {PHRASES.get(reply.status, 'Unknown')}\r\n{lines}\r\n".encode("latin-1")


def chunk(data: bytes) -> bytes:
    """Encodes one piece of a chunked body. An empty piece ends the body."""
    return b"%x\r\n%b\r\n" % (len(data), data)


HOST = "127.0.0.1"
CONTROL_PREFIX = "/sandbox/"


class Server:
    """Serves one stand-in. After `stop`, `start` listens on the same port again.

    `latency` imitates the network. It is the least time from a request to its answer, and includes the time spent on
    the request. No read slot is held while it passes. A reply's `delay` is added to it, and does hold a slot.

    `control` answers the paths under /sandbox/, with no added latency.
    """

    def __init__(
        self,
        service: Service,
        latency: float = 0.0,
        port: int = 0,
        keep_alive: bool = True,
        ssl_context: "SSLContext | None" = None,
        control: Service | None = None,
    ) -> None:
        self.service = service
        self.latency = latency
        self.port = port
        self.keep_alive = keep_alive
        self.ssl_context = ssl_context
        self.control = control
        self.connections_accepted = 0
        self._connections: set[Connection] = set()
        self._running: ExitStack | None = None

    @property
    def url(self) -> str:
        return f"{'https' if self.ssl_context else 'http'}://{HOST}:{self.port}"

    @property
    def connections_open(self) -> int:
        return len(self._connections)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        if self._running:
            return self
        with ExitStack() as stack:
            listener = stack.enter_context(socket.create_server((HOST, self.port), backlog=1024))
            listener.setblocking(False)
            self.port = listener.getsockname()[1]
            stop_signal, stop_sender = socket.socketpair()
            stack.enter_context(stop_signal)
            acceptor = threading.Thread(target=self._accept, args=(listener, stop_signal), daemon=True)
            acceptor.start()
            stack.callback(acceptor.join)
            stack.enter_context(stop_sender)
            self._running = stack.pop_all()
        return self

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running.close()
            for connection in self._connections.copy():
                connection.drop()

    def drop_connections(self) -> None:
        """Closes every client's connection, as the restart in a real restore does. Control connections stay open."""
        for connection in self._connections.copy():
            if not connection.is_control:
                connection.drop()

    def _accept(self, listener: socket.socket, stop_signal: socket.socket) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            selector.register(stop_signal, selectors.EVENT_READ)
            while all(key.fileobj is listener for key, _ in selector.select()):
                with suppress(OSError):
                    self._adopt(listener.accept()[0])

    def _adopt(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.ssl_context:
            # The TLS handshake waits for the first read, so that a silent client blocks only its own thread.
            sock = self.ssl_context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        connection = Connection(self, sock)
        self.connections_accepted += 1
        self._connections.add(connection)
        threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: "Connection") -> None:
        try:
            with suppress(OSError):  # a client may hang up at any moment
                connection.serve()
        finally:
            self._connections.discard(connection)


class Connection:
    def __init__(self, server: Server, sock: socket.socket) -> None:
        self.is_control = False
        self._server = server
        self._socket = sock
        self._stream: Stream | None = None
        self._dropped = threading.Event()

    def drop(self) -> None:
        self._dropped.set()
        with suppress(OSError):
            # The TLS socket's own `shutdown` would discard state that the serving thread is still using.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        if self._stream:
            self._stream.close()

    def serve(self) -> None:
        with self._socket, self._socket.makefile("rb") as reader:
            handshake = self._server.latency  # a new connection costs a round trip of its own
            while line := reader.readline(MAX_LINE_BYTES):
                try:
                    message = read_request(reader, line)
                except MalformedRequest:
                    self._socket.sendall(response_head(Reply(400, {}, b""), keep_alive=False))
                    return
                arrived = time.monotonic()
                if not message.target.startswith(CONTROL_PREFIX):
                    arrived, handshake = arrived + handshake, 0
                if self._dropped.is_set() or not self._exchange(message, arrived):
                    return

    def _exchange(self, message: RawRequest, arrived: float) -> bool:
        """Answers one request, and returns whether the connection stays open."""
        service, latency = self._server.service, self._server.latency
        if self._server.control and message.target.startswith(CONTROL_PREFIX):
            service, latency, self.is_control = self._server.control, 0.0, True
        with ExitStack() as held:
            reply = service.handle_holding(held, *message)
            if reply.delay:
                self._dropped.wait(reply.delay)
        if (remaining := arrived + latency + reply.delay - time.monotonic()) > 0:
            self._dropped.wait(remaining)
        if reply.dropped:
            return False
        keep_alive = self._server.keep_alive and message.headers.get("connection", "").lower() != "close"
        head = response_head(reply, keep_alive)
        if reply.stream:
            self._send_stream(head, reply, reply.stream)
            return False
        self._send(head, b"" if message.method == "HEAD" else reply.body, reply.drip)
        return keep_alive and not reply.truncated

    def _send(self, head: bytes, body: bytes, drip: float) -> None:
        if not drip:
            self._socket.sendall(head + body)
            return
        self._socket.sendall(head)
        for offset in range(len(body)):
            self._socket.sendall(body[offset : offset + 1])
            self._dropped.wait(drip)

    def _send_stream(self, head: bytes, reply: Reply, stream: Stream) -> None:
        self._stream = stream
        try:
            self._socket.sendall(head)
            while (data := stream.pull()) is not None:
                if data:
                    self._send(b"", chunk(data), reply.drip)
                else:
                    stream.wait()
            if not reply.truncated:
                self._socket.sendall(chunk(b""))
        finally:
            stream.close()
