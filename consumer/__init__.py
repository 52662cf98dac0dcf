"""The Python API: the worker, the readers of a mirror and of its cache, their errors, and the types of their values."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from consumer.app.worker import Worker
    from consumer.cache import Cache
    from consumer.delivery.sinks import Put, Sink, SinkBatch, SinkStatus
    from consumer.errors import ConsumerError, Misconfigured, NoStream, Retry, Retryable, Stale, TimedOut
    from consumer.events import Event
    from consumer.model import Batch, Change, Db, Record, Removal
    from consumer.reader import Applied, Hit, Mirror, Status
    from consumer.store.database import NoMirror

__all__ = [
    "Applied",
    "Batch",
    "Cache",
    "Change",
    "ConsumerError",
    "Db",
    "Event",
    "Hit",
    "Mirror",
    "Misconfigured",
    "NoMirror",
    "NoStream",
    "Put",
    "Record",
    "Removal",
    "Retry",
    "Retryable",
    "Sink",
    "SinkBatch",
    "SinkStatus",
    "Stale",
    "Status",
    "TimedOut",
    "Worker",
]
MODULES = ("errors", "model", "delivery.sinks", "store.database", "cache", "reader", "app.worker")  # the lightest first

if not TYPE_CHECKING:  # Otherwise a type checker would accept any name.

    def __getattr__(name):
        """Imports a name at its first use, so that a reader or `consumer --help` does not load the whole worker."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        modules = (import_module(f"consumer.{it}") for it in MODULES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
