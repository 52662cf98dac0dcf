"""Builds the parts that a config describes."""

from consumer.config import Config, QilbeeStream, StreamSettings
from consumer.effects import effects_for
from consumer.engine.seat import Site
from consumer.engine.stream import Stream
from consumer.http import HttpLine
from consumer.network import Network
from consumer.ports import Source
from consumer.runtime import Runtime
from consumer.secrets import Key


def network_on(runtime: Runtime) -> Network:
    return Network(runtime, HttpLine)


def source_of(settings: StreamSettings, network: Network, key: Key | None = None) -> Source:
    key, endpoint = key or Key(settings.api_key_file, settings.api_key_env), settings.endpoint()
    network.connect(endpoint).close()  # sends nothing, but shows a bad ca_file now
    if isinstance(settings, QilbeeStream):
        from consumer.sources.qilbeedb.source import Qilbee

        return Qilbee(settings, endpoint, key, network)
    from consumer.sources.steamcall.source import SteamCall

    return SteamCall(settings, endpoint, key, network)


def stream_of(config: Config, name: str, site: Site, network: Network, *, effects: bool = True) -> Stream:
    settings = config.stream(name)
    commit_seconds = settings.commit_seconds if isinstance(settings, QilbeeStream) else 0
    source = source_of(settings, network)
    return Stream(site, name, source, effects_for(config, name) if effects else (), commit_seconds)
