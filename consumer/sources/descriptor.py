"""What the rest of the program may know about a kind of source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from consumer.base.secrets import Key
from consumer.errors import Misconfigured
from consumer.losses import SourceWriter
from consumer.model import Witness
from consumer.ports import Intake, Journal, Source, View
from consumer.reasons import Reason

if TYPE_CHECKING:
    from consumer.config.members import ScopeFields
    from consumer.config.settings import BaseStream
    from consumer.doctor.results import Results
    from consumer.net.network import Endpoint, Network

Settings = TypeVar("Settings", bound="BaseStream")
Opened = TypeVar("Opened", bound=Source)
Table = dict[str, Any]
Asked = Mapping[str, str | None]
"""The scope options of `init`."""


class Listed(NamedTuple):
    scope: ScopeFields
    owner: str | None  # the subject that it is private to


class Directory(Protocol):
    """Where a group's members come from. Both methods raise `Blocked` for a key that is not the one meant."""

    async def granted(self) -> list[ScopeFields] | None:
        """The scopes that the key itself names, or None if it has a policy in their place."""

    async def listed(self) -> list[Listed] | None:
        """With an administrator's key: every scope that holds records, or None if the key is another tenant's."""


class Descriptor(ABC, Generic[Settings, Opened]):
    """Each source's package has one, named DESCRIPTOR.

    The reader of a mirror loads it too, so a method imports what it needs only when it is called.
    """

    view: View
    complete_listing = False  # whether a record that a scan does not list is gone
    searchable = False  # whether its records have text
    limits: Sequence[str] = ()  # what it can never cover, as sentences
    history_window_seconds: int | None = None  # how far back its listing goes
    halts_needing_dry_run: Collection[Reason] = (Reason.PROTOCOL_VIOLATION,)  # a clean diagnose does not clear these
    halts_barring_reconcile: Collection[Reason] = ()

    @abstractmethod
    def settings(self) -> type[Settings]: ...

    @abstractmethod
    def factory(self) -> Callable[[Settings, Endpoint, Key, Network], Opened]: ...

    def open(self, settings: Settings, network: Network, key: Key | None = None) -> Opened:
        """Reads the files that the settings name, and sends nothing."""
        key, endpoint = key or Key(settings.api_key_file, settings.api_key_env), settings.endpoint()
        network.connect(endpoint).close()  # shows a bad ca_file now
        return self.factory()(settings, endpoint, key, network)

    async def discover(self, network: Network, reach: Table, asked: Asked) -> list[tuple[str, Table]]:
        """For `init`: each stream's settings, with words to name it by. `reach` has those that lead to the server."""
        return [(self.view.name, reach)]

    async def first_group(self, network: Network, reach: Table, scopes: Table) -> tuple[Table, bool]:
        """For `init`: the settings of a group with these globs, and whether a worker finds its members by itself."""
        raise Misconfigured("This source has no scopes to make a group of. Give each option once, with no glob.")

    def directory(self, settings: Settings, network: Network, key: Key | None = None) -> Directory | None:
        """`settings` may be a group's. It reads the files that they name, and sends nothing."""
        return None

    async def doctor(
        self, source: Opened, network: Network, results: Results, check_position: Callable[[], Awaitable[None]]
    ) -> None:
        """Makes the source's own checks of its server, around the one that all sources share."""
        await check_position()

    def position_of(self, witness: Witness) -> int | None:
        """The last applied position of the source's own feed, if that is numbered."""
        return None

    def metadata_of(self, text: str) -> str:
        """`Record.metadata_json` of a stored record, for a migration."""
        return "{}"

    def sources_of(self, text: str) -> list[str]:
        """The ids that a stored record is derived from, for a migration."""
        return []

    def journal(self, settings: Settings, network: Network, key: Key | None) -> Journal | None:
        return None

    def source_writer(self, settings: Settings, network: Network, key: Key | None) -> SourceWriter | None:
        """For `put-back`. With no key it can only plan."""
        return None

    def intake(self, settings: Settings) -> Intake | None:
        """For a stream that takes pushed events. It reads the signing keys."""
        return None
