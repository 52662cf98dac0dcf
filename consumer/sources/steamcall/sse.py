"""Reads SteamCall's stream of server-sent events, and uses it to check a cursor."""

import asyncio
import codecs
import contextlib
import re
from collections.abc import Iterator

from msgspec import Struct

from consumer.base import jsontext
from consumer.base.logs import unquoted
from consumer.errors import ConsumerError
from consumer.model import Gap
from consumer.sources import UNDECODABLE
from consumer.sources.steamcall import wire
from consumer.sources.steamcall.client import Client, gaps_of, refused, unauthorized
from consumer.sources.steamcall.wire import bad_frame

CHARACTERS_MAX = 32_768
"""The limit for one line, and for all the fields of one frame together."""


class Frame(Struct, frozen=True, gc=False):
    """One server-sent event.

    `ids` holds only this frame's own `id` lines: we resume from the last applied event, so an earlier frame's id is not
    carried over.
    """

    name: str
    data: str
    ids: tuple[str, ...] = ()


COMMENT = Frame("", "")
"""Stands for each comment line, since those are the server's heartbeat."""


class Parser:
    """Splits the bytes of one connection into frames. A frame that the connection cuts short is never yielded."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8-sig")("replace").decode
        self._rest = ""  # of an unfinished line
        self._after_cr = False
        self._name = ""
        self._data: list[str] = []
        self._ids: list[str] = []
        self._size = 0

    def feed(self, chunk: bytes) -> Iterator[Frame]:
        """Yields the frames that this chunk completes.

        If one is too large, it yields those before it and then raises.
        """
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
        """Returns the lines that this text completes.

        It avoids `splitlines`, which also splits at characters such as U+2028 that are ordinary content here.
        """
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
        """Returns the frame's size with this line added, and raises if that is over the limit."""
        size = self._size if line[:1] == ":" else self._size + len(line)
        if size > CHARACTERS_MAX or len(line) > CHARACTERS_MAX:
            raise bad_frame(f"a line or a frame is over {CHARACTERS_MAX:,} characters")
        return size


Data = wire.RefreshEvent | wire.CheckpointTime | wire.Closing | wire.RecoveryRequired | wire.Revoked

SHAPES: dict[str, type[Data]] = {
    **dict.fromkeys(wire.EVENT_TYPES, wire.RefreshEvent),
    "checkpoint": wire.CheckpointTime,
    "stream.closing": wire.Closing,
    "stream.recovery_required": wire.RecoveryRequired,
    "stream.authorization_revoked": wire.Revoked,
}
is_cursor = re.compile(wire.CURSOR).match


def interpret(frame: Frame, project_id: str) -> wire.Item | wire.Checkpoint | wire.Closing:
    """Decodes and checks a frame.

    Raises for one that halts or blocks the stream, or that the contract does not allow.
    """
    name, ids = frame.name, frame.ids
    if name not in SHAPES:
        raise bad_frame(f"it has a frame of the unknown kind {name[:60]!r}")
    try:
        data = jsontext.decode(frame.data, SHAPES[name])
    except UNDECODABLE as error:
        raise bad_frame(f"in a frame {name}, {unquoted(error)}") from None
    if isinstance(data, wire.RefreshEvent | wire.CheckpointTime):
        if len(ids) != 1 or not is_cursor(ids[0]):
            raise bad_frame(f"a frame {name} does not have exactly one cursor as its id")
        if isinstance(data, wire.CheckpointTime):
            return wire.Checkpoint(data.as_of, ids[0])
        if data.type != name:
            raise bad_frame(f"a frame {name} holds an event of another type")
        if data.project_id != project_id:
            raise bad_frame(f"event {data.id} belongs to another Project")
        return wire.Item(ids[0], data)
    if ids:
        raise bad_frame(f"a frame {name} has an id")
    if isinstance(data, wire.Closing):
        return data
    said = f"The stream ended with {name} ({data.reason})"
    raise refused(said) if isinstance(data, wire.RecoveryRequired) else unauthorized(said)


OPENING_SECONDS = 1  # a stream need not begin with a frame, so silence is no refusal


async def check_cursor(client: Client, cursor: str) -> None:
    """Raises `CursorRefused` unless events can continue from this cursor."""
    if client.settings.follow == "replay":
        await client.coverage(cursor)
        return
    parser = Parser()
    async with client.stream(cursor) as chunks:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(OPENING_SECONDS):
                async for chunk in chunks:
                    if frame := next((frame for frame in parser.feed(chunk) if frame is not COMMENT), None):
                        interpret(frame, client.settings.project_id)
                        return


async def checked_gaps(client: Client, cursor: str) -> list[Gap]:
    """Checks the cursor, and returns its coverage notices as gaps.

    Only the replay route has notices, so a stream that follows by SSE tolerates a failure of that route.
    """
    if client.settings.follow == "replay":
        return gaps_of(await client.coverage(cursor))
    await check_cursor(client, cursor)
    try:
        return gaps_of(await client.coverage(cursor))
    except ConsumerError:  # The feed asks again, and logs it if that fails too.
        return []
