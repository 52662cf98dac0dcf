"""QilbeeDB: a journal of changes to memory records, with a checkpoint for each consumer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from consumer.model import Witness
from consumer.ports import Column, Journal, View
from consumer.reasons import Reason
from consumer.sources.descriptor import Asked, Descriptor, Directory, Table

if TYPE_CHECKING:
    from consumer.base.secrets import Key
    from consumer.doctor.results import Results
    from consumer.losses import SourceWriter
    from consumer.net.network import Network
    from consumer.sources.qilbeedb.settings import QilbeeStream
    from consumer.sources.qilbeedb.source import Qilbee

VIEW = View(
    "memories",
    [
        Column("record_id"),
        Column("revision"),
        Column("record", field="json"),
        Column("episode_type", field="kind"),
        Column("content", field="text"),
        Column("tags"),
        Column("created_at_millis"),
        Column("modified_at_millis"),
        Column("event_time_millis"),
        Column("valid_until_millis"),
        Column("expires_at_millis"),
        *(Column(name, "binding") for name in ("project_id", "agent_id", "mission_id", "visibility")),
        Column("metadata", field="metadata_json"),
    ],
)


class QilbeeDescriptor(Descriptor["QilbeeStream", "Qilbee"]):
    view = VIEW
    complete_listing = searchable = True
    halts_needing_dry_run = (Reason.PROTOCOL_VIOLATION, Reason.STORAGE_INCONSISTENCY)
    halts_barring_reconcile = (Reason.STORAGE_INCONSISTENCY,)

    def settings(self) -> type[QilbeeStream]:
        from consumer.sources.qilbeedb.settings import QilbeeStream

        return QilbeeStream

    def factory(self) -> type[Qilbee]:
        from consumer.sources.qilbeedb.source import Qilbee

        return Qilbee

    async def discover(self, network: Network, reach: Table, asked: Asked) -> list[tuple[str, Table]]:
        from consumer.sources.qilbeedb.setup import discover

        return await discover(network, reach, asked)

    async def first_group(self, network: Network, reach: Table, scopes: Table) -> tuple[Table, bool]:
        from consumer.sources.qilbeedb.setup import first_group

        return await first_group(network, reach, scopes)

    def directory(self, settings: QilbeeStream, network: Network, key: Key | None = None) -> Directory:
        from consumer.sources.qilbeedb.directory import Scopes

        return Scopes(settings, network, key)

    async def doctor(
        self, source: Qilbee, network: Network, results: Results, check_position: Callable[[], Awaitable[None]]
    ) -> None:
        from consumer.sources.qilbeedb.doctor import ServerChecks

        if await ServerChecks(source, network, results).run():
            await check_position()

    def position_of(self, witness: Witness) -> int:
        from consumer.sources.qilbeedb.wire import Position

        return Position.of(witness).applied.sequence

    def metadata_of(self, text: str) -> str:
        from consumer.sources.qilbeedb.wire import parse

        return parse(text).metadata_json

    def sources_of(self, text: str) -> list[str]:
        from consumer.sources.qilbeedb.wire import parse

        return [key for key, _ in parse(text).sources]

    def journal(self, settings: QilbeeStream, network: Network, key: Key | None) -> Journal:
        from consumer.sources.qilbeedb.journal import ScopeJournal

        return ScopeJournal(self.open(settings, network, key), network.runtime.random)

    def source_writer(self, settings: QilbeeStream, network: Network, key: Key | None) -> SourceWriter:
        from consumer.sources.qilbeedb.put_back import PutBack
        from consumer.sources.qilbeedb.writer import WriteClient

        return PutBack(self.open(settings, network), WriteClient(self.open(settings, network, key)) if key else None)


DESCRIPTOR = QilbeeDescriptor()
