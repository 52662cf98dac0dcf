"""What a handler gets from either database."""

from collections.abc import Iterable
from typing import Any

REFUSED = "A handler may not end the transaction, change its settings or write the worker's own tables."
ENDED = "The page's transaction has ended, so this db can no longer be used."


class Fetched:
    """The rows alone: a cursor would lead back to the connection, and so to `commit`."""

    def __init__(self, rows: Iterable[tuple[Any, ...]]) -> None:
        self._rows = iter(rows)

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(self._rows, None)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)
