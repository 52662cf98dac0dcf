"""The witness on SteamCall."""

from typing import Self

import msgspec
from msgspec import Struct

from consumer.model import Witness
from consumer.sources.steamcall.wire import Checkpoint, Item


class Position(Struct, frozen=True, omit_defaults=True):
    cursor: str
    at: str  # by the server's clock. It only dates a gap: nothing but the cursor marks progress
    provisional: bool = False  # the C of an unfinished handover, which starts over if C is refused
    unasked: str | None = None  # coverage notices have been asked for only up to this cursor

    @classmethod
    def of(cls, witness: Witness) -> Self:
        return msgspec.json.decode(witness, type=cls)

    @classmethod
    def after(cls, item: Item, asked: str | None = None) -> Self:
        return cls(item.cursor, item.event.occurred_at, unasked=None if asked == item.cursor else asked)

    @classmethod
    def at_checkpoint(cls, checkpoint: Checkpoint, *, provisional: bool = False) -> Self:
        return cls(checkpoint.cursor, checkpoint.as_of, provisional)

    @property
    def witness(self) -> Witness:
        return Witness(msgspec.json.encode(self).decode())
