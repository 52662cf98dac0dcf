"""A user's handler, as it runs inside the page's transaction."""

import inspect
import logging

from msgspec.structs import replace

from consumer.base.logs import log
from consumer.base.text import listed
from consumer.config import Config
from consumer.delivery.importing import WANTED, Apply, import_handler, place_of
from consumer.errors import Retryable
from consumer.model import Batch, Change, Record, Removal
from consumer.reasons import Reason
from consumer.store.database import Sql
from consumer.store.guard import REFUSED, Outage


class Handler:
    def __init__(self, name: str, function: Apply) -> None:
        self.name, self._function = name, function

    def apply(self, sql: Sql, batch: Batch) -> None:
        try:
            call(self._function, sql, batch)
        except Outage as outage:
            raise outage.error from None
        except BaseException as error:  # `sys.exit()` too
            # The error's text may quote a record or a secret, so it is left out.
            said = f"The handler {self.name} raised {type(error).__name__}{place_of(error)}."
            named: list[Record | Removal | Change] = [*batch.puts, *batch.removals, *batch.changes]
            ids = list(dict.fromkeys(it.record_id for it in named))
            logged = f"{said} The batch's records: {listed(ids)}."
            if REFUSED in getattr(error, "__notes__", ()):
                logged += f" {REFUSED}"
            # Critical, since commands log nothing less.
            log(logging.CRITICAL, "handler_failed", logged, trace=True, stream=batch.stream, record_ids=ids)
            raise Retryable(
                f"{said} Its traceback is in the log.", halt_as=Reason.HANDLER_FAILED, retry_after=1
            ) from None


def handler_of(config: Config, stream: str) -> Handler | None:
    name = config.stream(stream).handler
    return Handler(name, import_handler(name, config.folder)) if name else None


def call(function: Apply, sql: Sql, batch: Batch) -> None:
    own = replace(batch, puts=list(batch.puts), removals=list(batch.removals))  # we still need ours
    with sql.handler_db() as db:
        result = function(own, db)
        if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
            if inspect.iscoroutine(result):
                result.close()
            raise TypeError(f"The handler returned work that it had not done. {WANTED}")
