"""A user's handler, as an effect of the page's transaction."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from consumer.base.logs import log
from consumer.delivery.importing import WANTED, Apply, place_of
from consumer.errors import Retryable
from consumer.model import Batch
from consumer.store.database import Sql
from consumer.store.guard import Outage


class Handler:
    sends_records = False

    def __init__(self, name: str, function: Apply) -> None:
        self.name, self._function = name, function

    def admit(self, sql: Sql, stream_id: int) -> None:
        """It has no queue to fill."""

    def apply(self, sql: Sql, stream_id: int, batch: Batch, now_millis: int) -> None:
        try:
            call(self._function, sql, batch)
        except Outage as outage:
            raise outage.error from None
        except BaseException as error:  # `sys.exit()` too
            # The error's text may quote a record or a secret, so it goes to the log and no further.
            said = f"The handler {self.name} raised {type(error).__name__}{place_of(error)}."
            log(logging.CRITICAL, "handler_failed", said, trace=True, stream=batch.stream)  # commands log no less
            raise Retryable(f"{said} Its traceback is in the log.", halt_as="handler_failed", retry_after=1) from None

    def restate(self, sql: Sql, stream_id: int, batch: Batch, now_millis: int) -> None:
        """Its tables are lost and restored together with the mirror, so they have these records."""

    def announce(
        self, sql: Sql, stream_id: int, stream: str, kind: str, detail: Mapping[str, Any], now_millis: int
    ) -> None:
        """A handler that fails must not be able to prevent its own halt."""


def call(function: Apply, sql: Sql, batch: Batch) -> None:
    own = replace(batch, puts=list(batch.puts), removals=list(batch.removals))  # we still need ours
    with sql.handler_db() as db:
        result = function(own, db)
        if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
            if inspect.iscoroutine(result):
                result.close()
            raise TypeError(f"The handler returned work that it had not done. {WANTED}")
