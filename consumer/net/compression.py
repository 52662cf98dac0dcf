"""Decodes a body that a proxy has compressed, a bounded piece at a time."""

import zlib
from collections.abc import Iterable, Iterator

from consumer.base.text import printable

PIECE_BYTES = 2**16
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class BadEncoding(Exception):
    pass


def decoded(chunks: Iterable[bytes], content_encoding: str) -> Iterator[bytes]:
    """No piece is empty, and none is inflated before it is asked for, so the caller's size limit holds."""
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
