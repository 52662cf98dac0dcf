"""Queues a webhook's messages, as an effect of the page's transaction."""

from collections.abc import Mapping
from typing import Any

from consumer.config import WebhookSettings
from consumer.delivery import bodies
from consumer.errors import Blocked
from consumer.model import Batch
from consumer.store import outbox
from consumer.store.database import Sql
from consumer.store.outbox import RECORDS, Tail

RECONCILED = "stream.reconciled"


class Webhook:
    def __init__(self, name: str, settings: WebhookSettings) -> None:
        self.name, self._settings = name, settings
        self.sends_records = self.takes(RECORDS)

    def takes(self, kind: str) -> bool:
        return self._settings.types is None or kind in self._settings.types

    def admit(self, sql: Sql, stream_id: int) -> None:
        bound = self._settings.outbox_records_max
        if self.sends_records and outbox.records_waiting(sql, stream_id, self.name) >= bound:
            said = f"The outbox of webhook {self.name} is at its bound of {bound:,} records. Nothing is dropped."
            raise Blocked("outbox_full", said, retry_after=1)

    def spare(self, sql: Sql, stream_id: int) -> int:
        """The records that a backfill may add. It leaves half the bound to the stream, which must not block."""
        return (self._settings.outbox_records_max + 1) // 2 - outbox.records_waiting(sql, stream_id, self.name)

    def apply(self, sql: Sql, stream_id: int, batch: Batch, now_millis: int) -> None:
        if self.sends_records and (batch.puts or batch.removals):
            tail = Tail(sql, stream_id, self.name, now_millis)
            tail.append(bodies.changed(batch, tail.next_sequence, now_millis, self._settings.message_bytes_max))

    restate = apply

    def announce(
        self, sql: Sql, stream_id: int, stream: str, kind: str, detail: Mapping[str, Any], now_millis: int
    ) -> None:
        kind = f"stream.{kind}"
        follows_records = kind == RECONCILED and self.sends_records
        # A full reconcile sends no removal for what we have forgotten, so its notice is one that cannot be filtered.
        if self.takes(kind) or (follows_records and detail["full"]):
            tail = Tail(sql, stream_id, self.name, now_millis)
            sequence = tail.next_sequence()
            data = {"stream": stream} | {key: value for key, value in detail.items() if key != "receipt"}
            if kind == RECONCILED:  # the others overtake, so their numbers would mislead a receiver
                data["sequence"] = sequence
            tail.append([bodies.notice(kind, sequence, data, now_millis)], urgent=not follows_records)
