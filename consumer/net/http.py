"""Sends requests with httpx, and decompresses the answers."""

import contextlib
import functools
import math
import re
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakSet

import httpx

from consumer.errors import Misconfigured, Retryable, TooLarge
from consumer.net import Endpoint, Request, Response, TlsFiles
from consumer.text import printable

PIECE_BYTES = 2**16
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class BadEncoding(Exception):
    """An answer could not be decompressed."""


def decoded(chunks: Iterable[bytes], content_encoding: str) -> Iterator[bytes]:
    """Yields the body in decompressed pieces, none of them empty.

    Each piece is inflated only when it is asked for, so the caller can stop at its size limit. httpx would inflate a
    whole chunk at once, however large the result.
    """
    name = content_encoding.strip().lower()
    if name in ("", "identity"):
        yield from chunks
    elif name in ("gzip", "x-gzip", "deflate"):
        try:
            yield from inflated(chunks)
        except zlib.error:
            raise BadEncoding(f"its answer is marked as {name}, and is damaged or is not {name}") from None
    else:
        raise BadEncoding(f"its answer is encoded as {printable(name[:40])!r}. Let the proxy send gzip, or plain text")


def inflated(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields a gzip or zlib body in pieces of at most `PIECE_BYTES`."""
    member = None  # a gzip body may be several members, one after another
    for chunk in chunks:
        rest, piece = chunk, b""
        while rest or (member and len(piece) == PIECE_BYTES):
            member = member or zlib.decompressobj(GZIP_OR_ZLIB)
            if piece := member.decompress(rest, PIECE_BYTES):
                yield piece
            rest, member = (member.unused_data, None) if member.eof else (member.unconsumed_tail, member)
    if member:
        raise BadEncoding("its compressed answer ended early")


RESPONSE_BYTES_MAX = 16 * 2**20
KEEP_ALIVE_SECONDS = 60


@functools.lru_cache(256)
def tls_context(files: TlsFiles) -> ssl.SSLContext:
    """Returns a context that trusts `ca_file`, or else the usual authorities, and presents any client certificate."""
    if files.ca_file:
        try:
            context = ssl.create_default_context(cafile=files.ca_file)
        except OSError as error:
            raise Misconfigured(
                f"Cannot use ca_file {files.ca_file}: {error}. Name a file of PEM certificates."
            ) from None
    else:
        context = httpx.create_ssl_context(trust_env=False)
    try:
        if files.client_cert_file:  # With no password given, OpenSSL would ask the terminal for one.
            context.load_cert_chain(files.client_cert_file, files.client_key_file, password="")
    except OSError:
        raise Misconfigured(
            f"Cannot use client_cert_file {files.client_cert_file} with the key in "
            f"{files.client_key_file or 'the same file'}. Both must be PEM, the key must be the certificate's own, "
            "and it must have no passphrase."
        ) from None
    return context


class Connections:
    """Opens the connections of one worker or command, cuts off their overdue requests, and closes them at the end.

    httpx's timeout applies to each read separately. Without our own deadline, a peer that sends a byte now and then
    could keep a request open for ever.
    """

    def __init__(self) -> None:
        self._open, self._lock, self._closed = WeakSet[HttpConnection](), threading.Lock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="consumer deadlines", daemon=True)
        self._watcher.start()

    def __call__(self, endpoint: Endpoint) -> "HttpConnection":
        connection = HttpConnection(endpoint)
        with self._lock:
            self._open.add(connection)
        return connection

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        with self._lock:
            for connection in self._open:
                connection.abort()
                connection.close()

    def _watch(self) -> None:
        while not self._closed.wait(1):
            with self._lock:
                for connection in self._open:
                    if connection.is_overdue():
                        connection.abort()


class HttpConnection:
    """One connection to one endpoint.

    It uses httpx's transport directly, so it follows no redirect and reads no proxy variable.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._socket: socket.socket | None = None
        self._reopened_at = self._sent_at = -math.inf
        self._deadline = math.inf
        self._open: httpx.Response | None = None
        self._chunks: Iterator[bytes] = iter(())
        secure = endpoint.url.startswith("https:")
        proxy = None
        try:
            for url in filter(None, (endpoint.url, endpoint.proxy)):
                httpx.Request("GET", parsed_url(url))
        except (httpx.InvalidURL, UnicodeError):
            raise Misconfigured(
                f"The url or the proxy for {endpoint.origin} has a malformed host. Correct it."
            ) from None
        if endpoint.proxy:
            anonymous = endpoint.tls._replace(client_cert_file=None, client_key_file=None)
            context = tls_context(anonymous) if endpoint.proxy.startswith("https:") else None
            proxy = httpx.Proxy(endpoint.proxy, ssl_context=context)
        self._transport = httpx.HTTPTransport(
            verify=tls_context(endpoint.tls) if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            proxy=proxy,
            trust_env=False,
            limits=httpx.Limits(max_connections=1, keepalive_expiry=KEEP_ALIVE_SECONDS),
        )

    def send(self, request: Request) -> Response:
        """Sends a request and reads the whole answer.

        If a streamed request succeeds, its body is left for `receive`.
        """
        known, url = self._socket, parsed_url(self._endpoint.url + request.target)
        # A socket timeout costs a poll before each read. Only a stream needs one: other answers have a deadline.
        timeout = {"connect": request.seconds, "read": request.seconds if request.streamed else None}
        extensions = {"timeout": timeout, "trace": self._trace}
        with self._guarded(request.seconds):
            with contextlib.ExitStack() as pacing:
                content = self._paced_body(request, pacing) if request.body else None
                self._open = answer = self._transport.handle_request(
                    httpx.Request(
                        request.method, url, headers=self._headers(request), content=content, extensions=extensions
                    )
                )
            seconds, headers = time.monotonic() - self._sent_at, dict(answer.headers.items())
            # Only callers that read the body send Accept-Encoding. A proxy may use another encoding than they ask for.
            encoding = headers.get("content-encoding", "") if "Accept-Encoding" in request.headers else ""
            self._chunks = decoded(answer.iter_raw(), encoding)
            body = b"" if request.streamed and answer.status_code == 200 else self._whole_body()
        new = self._socket is not known
        return Response(answer.status_code, headers, body, self._reopened_at, time.monotonic(), seconds, new)

    def receive(self) -> bytes:
        with self._guarded(None):
            return next(self._chunks, b"")

    def is_overdue(self) -> bool:
        return self._deadline < time.monotonic()

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            if self._socket:
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._transport.close()

    def _paced_body(self, request: Request, pacing: contextlib.ExitStack) -> Iterator[bytes]:
        """Yields the body as soon as its pacing allows.

        The headers have been sent by then, so little else can delay the request.
        """
        pacing.enter_context(request.pacing())
        self._sent_at = time.monotonic()
        yield request.body or b""

    def _headers(self, request: Request) -> list[tuple[str, str]]:
        """Returns the headers to send. Ours replace any extra header of the same name from the config."""
        pairs = [*self._endpoint.headers, ("User-Agent", "witness-consumer"), *request.headers.items()]
        if request.body is not None:
            pairs.append(("Content-Length", str(len(request.body))))
        return list({name.lower(): (name, value) for name, value in pairs}.values())

    def _whole_body(self) -> bytes:
        parts, size = [], 0
        for part in self._chunks:
            size += len(part)
            if size > RESPONSE_BYTES_MAX:
                raise TooLarge(f"{self._endpoint.origin} sent more than {RESPONSE_BYTES_MAX >> 20} MiB at once.")
            parts.append(part)
        return b"".join(parts)

    @contextlib.contextmanager
    def _guarded(self, seconds: float | None) -> Iterator[None]:
        """Gives the block a deadline, and turns any failure of the transport into `Retryable`."""
        self._deadline = time.monotonic() + (seconds or math.inf)
        try:
            yield
            if self.is_overdue():  # A connection that we cut off can look like the end of the body.
                raise httpx.ReadTimeout("")
        except (httpx.TransportError, BadEncoding, TooLarge) as error:
            if self._open:
                self._open.close()
            if isinstance(error, TooLarge):
                raise
            late = self.is_overdue() or isinstance(error, httpx.TimeoutException)
            raise Retryable(f"{self._endpoint.origin}: {'no answer in time' if late else cause(error)}.") from None
        finally:
            self._deadline = math.inf

    def _trace(self, event: str, info: dict[str, Any]) -> None:
        """Notes when the request left and which socket carries it, from httpcore's trace events."""
        if event.endswith("send_request_headers.started"):
            self._sent_at = time.monotonic()
        elif event.endswith(("connect_tcp.complete", "start_tls.complete")):
            if self._socket and "connect_tcp" in event:
                self._reopened_at = time.monotonic()
            self._socket = info["return_value"].get_extra_info("socket")


parsed_url = functools.lru_cache(64)(httpx.URL)


def cause(error: Exception) -> str:
    """Describes a failed request for an operator, without quoting anything that may be secret."""
    # A protocol error quotes what was sent or received, which may hold the key.
    if isinstance(error, httpx.ProtocolError):
        return "the connection closed early, or the answer was not HTTP"
    if refusal := re.search(r"certificate verify failed: (.{,200}?)\.? \(_ssl", str(error)):
        return f"its certificate was refused: {refusal[1]}. Check the url, and set ca_file if its authority is private"
    if re.search("CERTIFICATE_REQUIRED|ALERT_(BAD_CERTIFICATE|UNKNOWN_CA|CERTIFICATE_)", str(error)):
        return "it wants a client certificate that it trusts. Check client_cert_file and client_key_file"
    return str(error)[:200].rstrip(".") or type(error).__name__
