"""Decodes and checks each frame of the stream."""

import re
from typing import NamedTuple

from consumer.base import jsontext
from consumer.base.privacy import unquoted
from consumer.sources import UNDECODABLE
from consumer.sources.steamcall import wire
from consumer.sources.steamcall.client import refused, unauthorized
from consumer.sources.steamcall.sse import Frame
from consumer.sources.steamcall.wire import bad_frame

Data = wire.Event | wire.Moment | wire.Closing | wire.RecoveryRequired | wire.Revoked

SHAPES: dict[str, type[Data]] = {
    **dict.fromkeys(wire.EVENT_TYPES, wire.Event),
    "checkpoint": wire.Moment,
    "stream.closing": wire.Closing,
    "stream.recovery_required": wire.RecoveryRequired,
    "stream.authorization_revoked": wire.Revoked,
}
is_cursor = re.compile(wire.CURSOR).match


class CheckpointFrame(NamedTuple):
    cursor: str


def meaning(frame: Frame, project_id: str) -> wire.Item | CheckpointFrame | wire.Closing:
    """Raises for a frame that halts or blocks the stream, and for one that the contract does not allow."""
    name, ids = frame.name, frame.ids
    if name not in SHAPES:
        raise bad_frame(f"it has a frame of the unknown kind {name[:60]!r}")
    try:
        data = jsontext.decode(frame.data, SHAPES[name])
    except UNDECODABLE as error:
        raise bad_frame(f"in a frame {name}, {unquoted(error)}") from None
    if isinstance(data, wire.Event | wire.Moment):
        if len(ids) != 1 or not is_cursor(ids[0]):
            raise bad_frame(f"a frame {name} does not have exactly one cursor as its id")
        if isinstance(data, wire.Moment):
            return CheckpointFrame(ids[0])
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
