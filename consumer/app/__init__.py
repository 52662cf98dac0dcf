"""Builds what a config describes, for the commands and for the running worker that this package holds."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from consumer import config as settings
from consumer import registry
from consumer.base import selection
from consumer.base.runtime import Runtime
from consumer.config import BaseStream, Config
from consumer.config.settings import Member
from consumer.engine.destination import Destination
from consumer.engine.stream import Stream
from consumer.net import Network
from consumer.net.http import Connections
from consumer.ports import Source
from consumer.store import database_of, members
from consumer.store.database import NoMirror
from consumer.store.schema import NeedsMigration
from consumer.store.transaction import Handler


def load(path: Path, *, dropped: bool = False) -> Config:
    """Loads a config, and adds each recorded member of its groups as a stream.

    With `dropped`, it adds dropped ones too.
    """
    config = settings.load(path)
    return config.with_members(recorded(config), dropped=dropped) if config.groups else config


def recorded(config: Config) -> list[Member]:
    """Returns the groups' members that the mirror has recorded.

    There are none if it is missing or of an older format.
    """
    with (
        contextlib.suppress(NoMirror, NeedsMigration),
        contextlib.closing(database_of(config, "read")) as database,
        database.read() as sql,
    ):
        return members.every(sql)
    return []


def network_on(runtime: Runtime) -> Network:
    return Network(runtime, Connections())


def source_of(settings: BaseStream, network: Network) -> Source:
    """Opens a stream's source. It reads the files that the settings name, and sends nothing."""
    return registry.descriptor(settings.source).open(settings, network)


def stream_of(config: Config, name: str, destination: Destination, network: Network, *, handler: bool = True) -> Stream:
    """Builds a stream with its source, and with its handler unless `handler` is False."""
    settings = config.stream(name)
    stream = Stream(destination, name, source_of(settings, network), handler_of(config, name) if handler else None)
    stream.indexing = settings.indexing
    return stream


def handler_of(config: Config, name: str) -> Handler | None:
    """Returns the stream's handler, if it has one. The code that imports and calls handlers is loaded only then."""
    if not (config.stream(name).handler or config.handlers):
        return None
    from consumer.delivery import handler

    return handler.handler_of(config, name)


def groups_among(config: Config, patterns: Sequence[str]) -> list[str]:
    """Returns the groups that may have a member which the patterns select. No pattern selects everything."""
    return [name for name in config.groups if any(selection.could_match(it, (), [name]) for it in patterns or ["*"])]
