from typing import Any

from consumer.config import Config
from consumer.network import Network
from consumer.runtime import forever


class Ops:
    def __init__(self, config: Config, worker: Any, network: Network) -> None:
        """Takes the port."""

    async def run(self) -> None:
        await forever()

    def close(self) -> None: ...
