"""The server's checkpoint as we last knew it, and the compare-and-set that moves it."""

import msgspec

from consumer.sources.qilbeedb.client import Client
from consumer.sources.qilbeedb.wire import Checkpoint, Cursor


def from_receipt(receipt: str | None) -> Checkpoint | None:
    return msgspec.json.decode(receipt, type=Checkpoint) if receipt else None


def as_receipt(checkpoint: Checkpoint) -> str:
    return msgspec.json.encode(checkpoint).decode()


class ServerCheckpoint:
    def __init__(self, client: Client, current: Checkpoint | None) -> None:
        self._client, self.current = client, current
        self.edges = 0  # counts the start and the end of each commit, so it is odd during one

    def behind(self, applied: Cursor) -> bool:
        return self.current is None or self.current.cursor.sequence < applied.sequence

    def saw(self, checkpoint: Checkpoint | None, edges_when_asked: int) -> None:
        """A diagnose is current state only if no commit of ours overlapped it."""
        if self.edges == edges_when_asked and self.edges % 2 == 0:
            self.current = checkpoint

    async def commit(self, applied: Cursor) -> None:
        """If this fails the outcome is uncertain, and only a new check may follow."""
        self.edges += 1
        self.current, _ = await self._client.move_checkpoint(self._client.command(self.current, applied))
        self.edges += 1
