"""The one user of httpx: a single connection with a wall-clock deadline, a size cap and our errors."""

import contextlib
import functools
import math
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from typing import Any

import httpx

from consumer.errors import Misconfigured, Retryable, TooLarge
from consumer.net.compression import BadEncoding, decoded
from consumer.net.network import Endpoint, Request, Response
from consumer.net.tls import TlsFiles

RESPONSE_BYTES_MAX = 16 * 2**20
KEEP_ALIVE_SECONDS = 60


@functools.lru_cache(256)
def tls_context(files: TlsFiles) -> ssl.SSLContext:
    context = files.trusting() if files.ca_file else httpx.create_ssl_context(trust_env=False)
    files.present(context)
    return context


class Deadlines:
    """Cuts off overdue requests. httpx times each read alone, so a dripping peer would never end."""

    def __init__(self) -> None:
        self.due: dict[HttpConnection, float] = {}
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(1)
            for connection, deadline in self.due.copy().items():
                if deadline < time.monotonic():
                    connection.abort()


deadlines = functools.cache(Deadlines)


class HttpConnection:
    """Uses httpx's transport directly: it follows no redirect and reads no proxy variable."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._socket: socket.socket | None = None
        self._reopened_at = self._sent_at = -math.inf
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
        known, url = self._socket, parsed_url(self._endpoint.url + request.target)
        # A socket with a timeout is polled before each call. A whole answer needs none, since it has a deadline.
        timeout = {"connect": request.seconds, "read": request.seconds if request.streamed else None}
        with self._guarded(request.seconds):
            self._open = answer = self._transport.handle_request(
                httpx.Request(
                    request.method,
                    url,
                    headers=self._headers(request, url),
                    stream=httpx.ByteStream(request.body or b""),
                    extensions={"timeout": timeout, "trace": self._trace},
                )
            )
            seconds, headers = time.monotonic() - self._sent_at, dict(answer.headers.items())
            # Only a caller that reads the body names an encoding, and a proxy may ignore which.
            encoding = headers.get("content-encoding", "") if "Accept-Encoding" in request.headers else ""
            self._chunks = decoded(answer.iter_raw(), encoding)
            body = b"" if request.streamed and answer.status_code == 200 else self._whole_body()
        new = self._socket is not known
        return Response(answer.status_code, headers, body, self._reopened_at, time.monotonic(), seconds, new)

    def receive(self) -> bytes:
        with self._guarded(None):
            return next(self._chunks, b"")

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            if self._socket:
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._transport.close()

    def _headers(self, request: Request, url: httpx.URL) -> list[tuple[str, str]]:
        """Ours come last, so that they replace an extra header of the same name."""
        pairs = [("Host", url.netloc.decode()), *self._endpoint.headers, ("User-Agent", "witness-consumer")]
        pairs += request.headers.items()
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
        due = deadlines().due
        if seconds:
            due[self] = time.monotonic() + seconds
        try:
            yield
            if due.get(self, math.inf) < time.monotonic():  # being cut off can look like the body's end
                raise httpx.ReadTimeout("")
        except (httpx.TransportError, BadEncoding, TooLarge) as error:
            if self._open:
                self._open.close()
            if isinstance(error, TooLarge):
                raise
            late = due.get(self, math.inf) < time.monotonic() or isinstance(error, httpx.TimeoutException)
            raise Retryable(f"{self._endpoint.origin}: {'no answer in time' if late else cause(error)}.") from None
        finally:
            due.pop(self, None)

    def _trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith("send_request_headers.started"):
            self._sent_at = time.monotonic()
        elif event.endswith(("connect_tcp.complete", "start_tls.complete")):
            if self._socket and "connect_tcp" in event:
                self._reopened_at = time.monotonic()
            self._socket = info["return_value"].get_extra_info("socket")


parsed_url = functools.lru_cache(64)(httpx.URL)


def cause(error: Exception) -> str:
    # A protocol error quotes what was sent or received, which may hold the key.
    if isinstance(error, httpx.ProtocolError):
        return "the connection closed early, or the answer was not HTTP"
    if refusal := re.search(r"certificate verify failed: (.{,200}?)\.? \(_ssl", str(error)):
        return f"its certificate was refused: {refusal[1]}. Check the url, and set ca_file if its authority is private"
    if re.search("CERTIFICATE_REQUIRED|ALERT_(BAD_CERTIFICATE|UNKNOWN_CA|CERTIFICATE_)", str(error)):
        return "it wants a client certificate that it trusts. Check client_cert_file and client_key_file"
    return str(error)[:200].rstrip(".") or type(error).__name__
