"""Reads that no event vouches for, kept as notes in the mirror."""

from collections.abc import Mapping

import msgspec

from consumer.ports import Note


class Unsettled(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A read that is made again once the mirror has reached `horizon`."""

    alive: bool
    revision: int  # for a null: the highest revision that it is known to follow
    before: int  # the tip diagnosed before the read
    horizon: int  # the tip diagnosed after it
    evaluated_at_millis: int

    @property
    def note(self) -> Note:
        return Note(self.horizon, msgspec.json.encode(self).decode())


decode = msgspec.json.Decoder(Unsettled).decode


def from_notes(notes: Mapping[str, str]) -> dict[str, Unsettled]:
    return {record_id: decode(text) for record_id, text in notes.items()}
