"""Reads that no event vouches for, kept as notes in the mirror."""

from collections.abc import Mapping

import msgspec

from consumer.model import Note, StoredNote


class Unsettled(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A read that is made again once the mirror has reached `horizon`."""

    alive: bool
    revision: int  # for a null: the highest revision that it is known to follow
    before: int  # the tip diagnosed before the read
    horizon: int  # the tip diagnosed after it
    evaluated_at_millis: int

    @property
    def note(self) -> Note:
        return Note(self.horizon, encode(self).decode())


encode, decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(Unsettled).decode


def from_notes(notes: Mapping[str, StoredNote]) -> dict[str, Unsettled]:
    return {record_id: decode(note.text) for record_id, note in notes.items() if note.text}
