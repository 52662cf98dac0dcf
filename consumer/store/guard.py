"""Lends an open transaction to a handler: the part that is alike on both databases."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from consumer.model import Db, Rows

REFUSED = "A handler may not end the transaction, change its settings or write the worker's own tables."
ENDED = "The page's transaction has ended, so this db can no longer be used."


class Outage(Exception):
    """The destination failed under a handler, which is not to blame."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Fetched:
    """The rows alone: a cursor would lead back to the connection, and so to `commit`."""

    def __init__(self, rows: Iterable[tuple[Any, ...]]) -> None:
        self._rows = iter(rows)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return self._rows

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(self._rows, None)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)


class HandlerGuard(abc.ABC):
    """The guards go up at the first statement, so a handler that runs none costs nothing."""

    def __init__(self) -> None:
        self._open, self._guarded = True, False
        self._outage: Exception | None = None

    @contextlib.contextmanager
    def handler_db(self) -> Iterator[Db]:
        """Raises `Outage` if there was one, whatever the handler made of its error."""
        try:
            yield HandlerDb(self)
            if self._guarded:
                with self._watched():
                    self._check()
        finally:
            self._open = False
            if self._guarded:
                self._unguard()
            if self._outage:
                raise Outage(self._outage)

    def execute(self, sql: str, params: Sequence[Any]) -> Rows:
        if not self._open:
            raise RuntimeError(ENDED)
        with self._watched():
            if not self._guarded:
                self._guard()
                self._guarded = True
            return Fetched(self._run(sql, params))

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        if self._outage:
            raise self._outage
        try:
            yield
        except Exception as error:
            if self._is_outage(error):
                self._outage = error
            raise

    @abc.abstractmethod
    def _guard(self) -> None: ...

    @abc.abstractmethod
    def _unguard(self) -> None:
        """Called however the handler ended, so the transaction may be broken."""

    @abc.abstractmethod
    def _run(self, sql: str, params: Sequence[Any]) -> list[tuple[Any, ...]]: ...

    @abc.abstractmethod
    def _check(self) -> None:
        """Raises if the handler has left the transaction unfit to commit."""

    @abc.abstractmethod
    def _is_outage(self, error: Exception) -> bool: ...


class HandlerDb:
    """All that the handler holds."""

    def __init__(self, guard: HandlerGuard) -> None:
        self._guard = guard

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        return self._guard.execute(sql, params)
