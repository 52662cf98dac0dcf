"""Starts and audits the journal of a scope."""

from collections.abc import Callable
from random import Random
from typing import Any

from consumer.base.backoff import Backoff, persist
from consumer.errors import Misconfigured
from consumer.ports import Journal
from consumer.sources.qilbeedb.audit import Audit
from consumer.sources.qilbeedb.setup import TO_ACTIVATE, lacking
from consumer.sources.qilbeedb.source import Qilbee
from consumer.sources.qilbeedb.writer import own_credential


class ScopeJournal(Journal):
    def __init__(self, source: Qilbee, random: Random) -> None:
        self._source, self._random = source, random

    async def activate(self) -> tuple[int, bool]:
        client, credential = self._source.client, await own_credential(self._source)
        if lacks := lacking(credential, TO_ACTIVATE):
            raise Misconfigured(f"The key lacks {lacks}. Name a writer's key with --key-file or --key-env.")
        was_active = (await client.audit(None, None)).active
        return (await client.activate()).sequence, was_active

    async def audit(self, on_progress: Callable[[float | None], None]) -> dict[str, Any]:
        walk = Audit(self._source.client, on_progress)
        backoff = Backoff(self._random, lambda: walk.links)
        await persist(self._source.identify, backoff)
        return await persist(walk.run, backoff)
