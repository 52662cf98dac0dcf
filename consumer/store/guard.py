"""Lends an open transaction to a handler. Each database adds its own way to refuse what a handler may not do."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from consumer.model import Db, Rows

Connection = TypeVar("Connection")
REFUSED = "A handler may not end the transaction, change its settings or write the worker's own tables."
ENDED = "The page's transaction has ended, so this db can no longer be used."


class Outage(Exception):
    """The destination failed while a handler was using it, and the handler is not to blame."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class HandlerGuard(abc.ABC, Generic[Connection]):
    """Acts as the `db` that a handler gets.

    The guard is set up at the first statement, so a handler that runs none pays nothing for it.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection, self._open, self._guarded = connection, True, False
        self._outage: Exception | None = None

    @contextlib.contextmanager
    def lent(self) -> Iterator[Db]:
        """Lends the `db` for one call of the handler. It raises `Outage` after one, even if the handler caught it."""
        try:
            yield self
            if self._guarded:
                with self._watched():
                    self._check()
        finally:
            self._open = False
            if self._guarded:
                self._unguard()
            if self._outage:
                raise Outage(self._outage)

    def execute(self, sql: str, params: Sequence[Any] = ()) -> Rows:
        if not self._open:
            raise RuntimeError(ENDED)
        with self._watched():
            if not self._guarded:
                self._guard()
                self._guarded = True
            return Rows(self._run(sql, params))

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
    def _guard(self) -> None:
        """Makes the database refuse what a handler may not do."""

    def _unguard(self) -> None:
        """Takes the guard down, if `_check` has not. It runs however the handler ended, even with no transaction."""

    @abc.abstractmethod
    def _run(self, sql: str, params: Sequence[Any]) -> list[tuple[Any, ...]]: ...

    @abc.abstractmethod
    def _check(self) -> None:
        """Raises if the handler has left the transaction unfit to commit."""

    @abc.abstractmethod
    def _is_outage(self, error: Exception) -> bool:
        """Returns True if the destination is to blame for this error, and not the handler."""
