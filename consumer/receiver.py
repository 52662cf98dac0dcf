from collections.abc import Mapping

from consumer.config import Config
from consumer.engine.seat import Site
from consumer.engine.stream import Stream
from consumer.runtime import forever


class Receiver:
    def __init__(self, config: Config, streams: Mapping[str, Stream], site: Site) -> None: ...

    async def run(self) -> None:
        await forever()
