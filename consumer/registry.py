"""Finds each kind of source by its name, and describes what the rest of the program may know about one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from consumer.base.files import Key
from consumer.errors import Misconfigured
from consumer.model import Record, Witness
from consumer.ports import Source, View
from consumer.reasons import Reason

if TYPE_CHECKING:
    from consumer.config.settings import BaseStream
    from consumer.doctor import Results
    from consumer.net import Endpoint, Network

Settings = TypeVar("Settings", bound="BaseStream")
Opened = TypeVar("Opened", bound=Source)
Table = dict[str, Any]
Asked = Mapping[str, str | None]
"""The scope options that were given to `init`, by the name of their setting."""


class Descriptor(ABC, Generic[Settings, Opened]):
    """Describes one kind of source. Each source's package has an instance named DESCRIPTOR.

    Readers of a mirror load it too, and must start quickly. So each method imports what it needs only when it is
    called.
    """

    view: View
    complete_listing = False  # whether a record that a scan does not list is gone
    takes_put_back = False  # whether lost writes can be written back to it
    searchable = False  # whether its records have text
    limits: Sequence[str] = ()  # what it can never cover, as sentences
    history_window_seconds: int | None = None  # how far back its listing goes
    halts_needing_dry_run: Collection[Reason] = (Reason.PROTOCOL_VIOLATION,)  # a clean diagnose does not clear these
    halts_barring_reconcile: Collection[Reason] = ()

    @abstractmethod
    def settings(self) -> type[Settings]:
        """Returns the class of a stream's settings."""

    @abstractmethod
    def factory(self) -> Callable[[Settings, Endpoint, Key, Network], Opened]:
        """Returns the class that implements `Source`."""

    def open(self, settings: Settings, network: Network, key: Key | None = None) -> Opened:
        """Creates the source for one stream. It reads the files that the settings name, and sends nothing."""
        key, endpoint = key or Key(settings.api_key_file, settings.api_key_env), settings.endpoint()
        network.connect(endpoint).close()  # This reports a bad ca_file now, before any request.
        return self.factory()(settings, endpoint, key, network)

    async def discover(self, network: Network, connection: Table, asked: Asked) -> list[tuple[str, Table]]:
        """Returns the streams that `init` should write, each as some words for its name and its settings.

        `connection` holds the settings that are needed to reach the server.
        """
        return [(self.view.name, connection)]

    async def doctor(
        self, source: Opened, network: Network, results: Results, check_position: Callable[[], Awaitable[None]]
    ) -> None:
        """Runs this source's own checks of its server, and `check_position`, which all sources share."""
        await check_position()

    def position_of(self, witness: Witness) -> int | None:
        """Returns the last applied position in the source's feed, or None if its positions have no numbers."""
        return None

    def scope_of(self, binding: Mapping[str, str | None] | None) -> dict[str, str | None]:
        """Returns the part of a stream's binding that its view shows."""
        columns = [column for column in self.view.columns if column.kind == "binding"]
        return {column.name: (binding or {}).get(column.field or column.name) for column in columns}

    def parser(self) -> Callable[[str], Record]:
        """Returns the function that rebuilds a record from its stored JSON, for `Cache`, which has no config."""
        raise Misconfigured("Cache cannot read the records of this source. Read them with Mirror.")


PACKAGES = {
    "qilbeedb": "consumer.sources.qilbeedb",
    "steamcall": "consumer.sources.steamcall",
}
NAMES = PACKAGES.keys()


def descriptor(name: str) -> Descriptor[Any, Source]:
    """Returns the descriptor of the source with this name, importing its package on first use."""
    found: Descriptor[Any, Source] = import_module(PACKAGES[name]).DESCRIPTOR
    return found
