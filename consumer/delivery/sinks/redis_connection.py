"""One connection to Redis. hiredis speaks the protocol: importing redis-py would take 8 MB, for six commands."""

import re
import select
import socket
import ssl
from typing import Any
from urllib.parse import unquote, urlsplit

import hiredis

from consumer.errors import Retryable
from consumer.net.tls import TlsFiles

CAUSES = {
    "WRONGPASS|NOAUTH|ERR AUTH": "refuses the user or the password. Correct the sink's url",
    "NOPERM|ERR The user executing|ERR ACL": "denies this user a command or a key. Correct its ACL",
    "OOM": "is full. Raise its maxmemory, or free some memory",
    "READONLY": "is a read-only replica. Point the sink's url at the primary",
    "LOADING": "is still loading its data",
    "ERR DB index": "has no database of that number. Correct the end of the sink's url",
    "ERR max number of clients": "has too many clients. Raise its maxclients",
}
ADVICE = "It must be Redis 7 or later, or Valkey, and not a cluster"


class RedisConnection:
    """For one thread at a time. It connects when it must, repeats no command, and fails with `Retryable`."""

    def __init__(self, url: str, timeout_seconds: float, tls: TlsFiles) -> None:
        self._url, self._timeout_seconds, self._tls = urlsplit(url), timeout_seconds, tls
        self.place = self._url.netloc.rpartition("@")[2]
        self._socket: socket.socket | None = None

    def call(self, *command: str | int | bytes) -> Any:
        try:
            if self._socket is None or has_hung_up(self._socket):
                self.close()
                self._socket = self._connect()
                self._log_in(self._socket)
            return exchange(self._socket, *command)
        except BaseException as error:
            self.close()  # or a late answer would pass for the next command's
            if isinstance(error, OSError | hiredis.HiredisError):
                raise Retryable(f"Redis at {self.place} {cause(error)}.") from None
            raise

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _connect(self) -> socket.socket:
        host, context = self._url.hostname, self._context() if self._url.scheme == "rediss" else None
        plain = socket.create_connection((host, self._url.port or 6379), self._timeout_seconds)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return context.wrap_socket(plain, server_hostname=host) if context else plain

    def _context(self) -> ssl.SSLContext:
        context = self._tls.trusting()
        context.load_default_certs()
        self._tls.present(context)
        return context

    def _log_in(self, opened: socket.socket) -> None:
        user, password = unquote(self._url.username or ""), unquote(self._url.password or "")
        if user or password:
            exchange(opened, "AUTH", *([user] if user else []), password)
        if database := int(self._url.path[1:] or 0):
            exchange(opened, "SELECT", database)


def has_hung_up(idle: socket.socket) -> bool:
    """Redis sends nothing unasked, so whatever can be read is the connection's end."""
    poll = select.poll()
    poll.register(idle, select.POLLIN)
    return bool(poll.poll(0))


def exchange(opened: socket.socket, *command: str | int | bytes) -> Any:
    reader = hiredis.Reader()
    opened.sendall(hiredis.pack_command(command))  # type: ignore[arg-type]
    while (answer := reader.gets()) is False:
        if not (received := opened.recv(2**16)):
            raise ConnectionError
        reader.feed(received)
    if isinstance(answer, hiredis.ReplyError):
        raise answer
    return answer


def cause(error: Exception) -> str:
    """What a server says may echo a password or a record, so only its code is quoted."""
    if isinstance(error, TimeoutError):
        return "did not answer in time"
    if isinstance(error, OSError):
        return f"cannot be reached: {error.strerror or 'the connection closed'}"
    if isinstance(error, hiredis.ProtocolError):
        return f"answered in another protocol. Check the sink's url. {ADVICE}"
    code = re.match("[A-Z]{3,12}(?= )", str(error))
    other = f"answered with an error ({code[0] if code else 'no code'}). See its log. {ADVICE}"
    return next((said for start, said in CAUSES.items() if re.match(start, str(error))), other)
