"""Serves a stand-in on a loopback socket, one thread for each connection."""

import selectors
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Self

from . import http1
from .reply import Reply, Stream
from .service import Service

if TYPE_CHECKING:
    from ssl import SSLContext

HOST = "127.0.0.1"
CONTROL_PREFIX = "/sandbox/"


class Server:
    """`latency` is the least time from a request to its answer, the time spent on it included.

    It stands for the network, so no read slot is held meanwhile. One is held for a reply's `delay`, which comes on top.

    `control` answers the paths under /sandbox/, with no added latency. After `stop`, `start` listens
    on the same port again.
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
        """Hang up on every client, as the restart in a real restore does."""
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
            # The first read shakes hands, so that a silent client holds up only its own thread.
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
            # Not the TLS socket's own method, which would pull its state from under the serving thread.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        if self._stream:
            self._stream.close()

    def serve(self) -> None:
        with self._socket, self._socket.makefile("rb") as reader:
            handshake = self._server.latency  # a new connection costs a round trip of its own
            while line := reader.readline(http1.MAX_LINE_BYTES):
                arrived = time.monotonic()
                try:
                    message = http1.read_request(reader, line)
                except http1.Malformed:
                    self._socket.sendall(http1.response_head(Reply(400, {}, b""), keep_alive=False))
                    return
                if not message.target.startswith(CONTROL_PREFIX):
                    arrived, handshake = arrived + handshake, 0
                if self._dropped.is_set() or not self._exchange(message, arrived):
                    return

    def _exchange(self, message: http1.Message, arrived: float) -> bool:
        """Answer one request, and say whether the connection stays open."""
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
        head = http1.response_head(reply, keep_alive)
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
                    self._send(b"", http1.chunk(data), reply.drip)
                else:
                    stream.wait()
            if not reply.truncated:
                self._socket.sendall(http1.chunk(b""))
        finally:
            stream.close()
