"""Just enough HTTP/1.1, because http.server takes longer to parse a request than we take to answer it."""

from http import HTTPStatus
from io import BufferedIOBase
from typing import NamedTuple

from .reply import Reply

MAX_LINE_BYTES = 65_536
MAX_HEADERS = 100
MAX_BODY_BYTES = 16 << 20
PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Malformed(Exception):
    """The bytes are not a request that we can read."""


class Message(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    body: bytes


def read_request(reader: BufferedIOBase, first_line: bytes) -> Message:
    parts = first_line.decode("latin-1").split()
    if len(parts) != 3 or not parts[2].startswith("HTTP/1."):
        raise Malformed
    headers = read_headers(reader)
    if parts[2] == "HTTP/1.0":
        headers["connection"] = "close"
    length = headers.get("content-length", "0")
    if "transfer-encoding" in headers or not length.isdecimal() or len(length) > 9:
        raise Malformed
    body = reader.read(min(int(length), MAX_BODY_BYTES))
    if len(body) != int(length):
        raise Malformed
    return Message(parts[0], parts[1], headers, body)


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
        # Joined, a repeated key is no longer a valid one, and is refused as it should be.
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    raise Malformed


def response_head(reply: Reply, keep_alive: bool) -> bytes:
    headers = {"transfer-encoding": "chunked"} if reply.stream else {"content-length": str(len(reply.body))}
    if not keep_alive:
        headers["connection"] = "close"
    lines = "".join([f"{name}: {value}\r\n" for name, value in (headers | reply.headers).items()])
    return f"HTTP/1.1 {reply.status} {PHRASES.get(reply.status, 'Unknown')}\r\n{lines}\r\n".encode("latin-1")


def chunk(data: bytes) -> bytes:
    """One piece of a chunked body; an empty one ends it."""
    return b"%x\r\n%b\r\n" % (len(data), data)
