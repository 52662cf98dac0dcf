"""Server-sent events from bytes, by the HTML Standard's rules, with a bound that the standard lacks."""

import codecs
from collections.abc import Iterator

from msgspec import Struct

from consumer.sources.steamcall.wire import bad_frame

CHARACTERS_MAX = 32_768
"""In a line, and in the fields of one frame together."""


class Frame(Struct, frozen=True, gc=False):
    """`ids` are the frame's own `id` lines. An earlier frame's id is of no use: we resume from what was applied."""

    name: str
    data: str
    ids: tuple[str, ...] = ()


COMMENT = Frame("", "")
"""Stands for each comment line, since those are the server's heartbeat."""


class Parser:
    """One connection's worth. A frame that still lacks its blank line at the end is never given."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8-sig")("replace").decode
        self._rest = ""  # of an unfinished line
        self._after_cr = False
        self._name = ""
        self._data: list[str] = []
        self._ids: list[str] = []
        self._size = 0

    def feed(self, chunk: bytes) -> Iterator[Frame]:
        """Gives every frame that comes before an oversized one, and then raises."""
        for line in self._lines(self._decode(chunk)):
            if not line:
                if self._data:
                    yield Frame(self._name or "message", "\n".join(self._data), tuple(self._ids))
                self._name, self._data, self._ids, self._size = "", [], [], 0
                continue
            self._size = self._size_with(line)
            name, _, value = line.partition(":")
            if name == "data":
                self._data.append(value.removeprefix(" "))
            elif name == "event":
                self._name = value.removeprefix(" ")
            elif name == "id" and "\0" not in value:
                self._ids.append(value.removeprefix(" "))
            elif not name:
                yield COMMENT
        self._size_with(self._rest)

    def _lines(self, text: str) -> list[str]:
        """Not `splitlines`, which also splits at U+2028 and others that are ordinary content here."""
        if not text:
            return []
        whole = text.removeprefix("\n") if self._after_cr else text
        self._after_cr = text.endswith("\r")
        if "\r" in whole:
            whole = whole.replace("\r\n", "\n").replace("\r", "\n")
        lines = whole.split("\n")
        lines[0] = self._rest + lines[0]
        self._rest = lines.pop()
        return lines

    def _size_with(self, line: str) -> int:
        size = self._size if line[:1] == ":" else self._size + len(line)
        if size > CHARACTERS_MAX or len(line) > CHARACTERS_MAX:
            raise bad_frame(f"a line or a frame is over {CHARACTERS_MAX:,} characters")
        return size
