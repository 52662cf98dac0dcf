"""How a worker finds members by itself: among the exact grants of each group's own key."""

import logging
from collections.abc import Sequence
from functools import partial

from consumer.app import members
from consumer.base import globs
from consumer.base.logs import log
from consumer.base.text import listed
from consumer.config import Config
from consumer.delivery.importing import import_handler
from consumer.delivery.targets import target_of
from consumer.engine.handle import Destination
from consumer.errors import ConsumerError
from consumer.net.network import Network
from consumer.sources import registry
from consumer.store import members as stored


def groups_among(config: Config, patterns: Sequence[str]) -> list[str]:
    """Those whose members `run --streams` may select."""
    return [name for name in config.groups if any(globs.could_match(it, (), [name]) for it in patterns or ["*"])]


def check_group(config: Config, name: str, network: Network) -> None:
    """Reads every file that a member will need, so that a mistake shows now and not when the first is found."""
    group = config.groups[name]
    registry.descriptor(group.source).directory(group, network)
    network.connect(group.endpoint()).close()
    if group.handler:
        import_handler(group.handler, config.folder)
    for target, settings in config.targets.items():
        if settings.streams is None or any(globs.could_match(it, (), [name]) for it in settings.streams):
            target_of(config, target, network)


class Discovery:
    def __init__(self, destination: Destination, network: Network) -> None:
        self._destination, self._network = destination, network
        self._said: dict[str, str] = {}

    async def look(self, config: Config, name: str) -> ConsumerError | None:
        """Records the group's new members. A failure is logged and returned: the members that it has carry on."""
        try:
            await self._look(config, name)
        except ConsumerError as error:
            said = f"Group {name} cannot look for new members. {error.message}"
            self._say_once(logging.WARNING, "discovery_failed", name, said)
            return error
        return None

    async def _look(self, config: Config, name: str) -> None:
        group = config.groups[name]
        directory = registry.descriptor(group.source).directory(group, self._network)
        if directory is None or (scopes := await directory.granted()) is None:
            said = f"The key of group {name} names no scopes, so `consumer discover --key-file admin.key` must."
            return self._say_once(logging.INFO, "discovery_needed", name, said)
        if members.newcomers(config, await self._destination.read(stored.every), {name: scopes}):
            new = await self._destination.write(partial(members.record, config=config, found={name: scopes}))
            log(logging.INFO, "discovered", f"New members of {name}: {listed([it.name for it in new])}.", group=name)
        self._said.pop(name, None)

    def _say_once(self, level: int, event: str, name: str, said: str) -> None:
        if self._said.get(name) != said:
            self._said[name] = said
            log(level, event, said, group=name)
