"""Builds the webhooks and sinks that a config names."""

from collections.abc import Iterable

from consumer.config import Config
from consumer.delivery.sinks.target import SinkTarget
from consumer.delivery.target import Route, Target
from consumer.delivery.webhook import Webhook
from consumer.net.network import Network


def target_of(config: Config, name: str, network: Network, earlier: Target | None = None) -> Target:
    if name in config.sinks:
        return SinkTarget(name, config.sinks[name], config.folder, network.runtime, earlier)
    return Webhook(name, config.webhooks[name], network)


def targets_of(
    config: Config, streams: Iterable[str], network: Network, earlier: Iterable[Target] = ()
) -> dict[Route, Target]:
    """Only the secrets that these streams need are read. `earlier` are those in use before a reload."""
    routes, known = [(it, name) for it in streams for name in config.targets_of(it)], {it.name: it for it in earlier}
    targets = {name: target_of(config, name, network, known.get(name)) for name in dict.fromkeys(n for _, n in routes)}
    return {(stream, name): targets[name] for stream, name in routes}
