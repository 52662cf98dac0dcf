"""Builds the parts that a config describes."""

from consumer.base.runtime import Runtime
from consumer.config import BaseStream, Config
from consumer.delivery.handler import handler_of
from consumer.engine.handle import Destination
from consumer.engine.stream import Stream
from consumer.net.http import HttpConnection
from consumer.net.network import Network
from consumer.ports import Source
from consumer.sources import registry


def network_on(runtime: Runtime) -> Network:
    return Network(runtime, HttpConnection)


def source_of(settings: BaseStream, network: Network) -> Source:
    return registry.descriptor(settings.source).open(settings, network)


def stream_of(config: Config, name: str, destination: Destination, network: Network, *, handler: bool = True) -> Stream:
    settings = config.stream(name)
    stream = Stream(destination, name, source_of(settings, network), handler_of(config, name) if handler else None)
    stream.indexing = settings.indexing
    return stream
