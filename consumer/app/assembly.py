"""Builds the parts that a config describes."""

from consumer.base.runtime import Runtime
from consumer.base.secrets import Key
from consumer.config import Config, QilbeeStream, StreamSettings
from consumer.delivery import effects_for
from consumer.engine.handle import Destination
from consumer.engine.stream import Stream
from consumer.net.http import HttpConnection
from consumer.net.network import Network
from consumer.ports import Source


def network_on(runtime: Runtime) -> Network:
    return Network(runtime, HttpConnection)


def source_of(settings: StreamSettings, network: Network, key: Key | None = None) -> Source:
    key, endpoint = key or Key(settings.api_key_file, settings.api_key_env), settings.endpoint()
    network.connect(endpoint).close()  # sends nothing, but shows a bad ca_file now
    if isinstance(settings, QilbeeStream):
        from consumer.sources.qilbeedb.source import Qilbee

        return Qilbee(settings, endpoint, key, network)
    from consumer.sources.steamcall.source import SteamCall

    return SteamCall(settings, endpoint, key, network)


def stream_of(config: Config, name: str, destination: Destination, network: Network, *, effects: bool = True) -> Stream:
    settings = config.stream(name)
    commit_seconds = settings.commit_seconds if isinstance(settings, QilbeeStream) else 0
    source = source_of(settings, network)
    return Stream(destination, name, source, effects_for(config, name) if effects else (), commit_seconds)
