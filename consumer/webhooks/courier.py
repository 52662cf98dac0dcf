from collections.abc import Collection
from dataclasses import dataclass

from consumer.config import Config
from consumer.engine.seat import Site
from consumer.network import Network
from consumer.runtime import forever


@dataclass(frozen=True)
class Queue:
    """What waits for one receiver from one stream."""

    stream: str
    webhook: str
    messages: int
    records: int
    oldest_millis: int | None
    failures: int  # by this process


class Courier:
    def __init__(self, config: Config, streams: Collection[str], site: Site, network: Network) -> None:
        self.queues: list[Queue] = []
        self.delivered = 0

    async def run(self) -> None:
        await forever()

    async def drained(self) -> None:
        return None
