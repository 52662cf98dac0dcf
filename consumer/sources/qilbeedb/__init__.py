"""Follows QilbeeDB, which has a journal of changes to memory records and a checkpoint for each consumer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from consumer.model import Record, Witness
from consumer.ports import Column, View
from consumer.reasons import Reason
from consumer.registry import Asked, Descriptor, Table

if TYPE_CHECKING:
    from consumer.doctor import Results
    from consumer.net import Network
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
    complete_listing = takes_put_back = searchable = True
    halts_needing_dry_run = (Reason.PROTOCOL_VIOLATION, Reason.STORAGE_INCONSISTENCY)
    halts_barring_reconcile = (Reason.STORAGE_INCONSISTENCY,)

    def settings(self) -> type[QilbeeStream]:
        from consumer.sources.qilbeedb.settings import QilbeeStream

        return QilbeeStream

    def factory(self) -> type[Qilbee]:
        from consumer.sources.qilbeedb.source import Qilbee

        return Qilbee

    async def discover(self, network: Network, connection: Table, asked: Asked) -> list[tuple[str, Table]]:
        from consumer.sources.qilbeedb.setup import discover

        return await discover(network, connection, asked)

    async def doctor(
        self, source: Qilbee, network: Network, results: Results, check_position: Callable[[], Awaitable[None]]
    ) -> None:
        from consumer.sources.qilbeedb.admin import ServerChecks

        if await ServerChecks(source, network, results).run():
            await check_position()

    def position_of(self, witness: Witness) -> int:
        from consumer.sources.qilbeedb.wire import Position

        return Position.of(witness).applied.sequence

    def parser(self) -> Callable[[str], Record]:
        from consumer.sources.qilbeedb.wire import parse

        return parse


DESCRIPTOR = QilbeeDescriptor()
