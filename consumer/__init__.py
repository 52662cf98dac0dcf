"""What an application imports: the types that a handler or a sink is given, and the reader of a mirror."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from consumer.delivery.sinks import Put, Sink, SinkBatch, SinkStatus
    from consumer.model import Batch, Change, Db, Record, Removal
    from consumer.reader import Applied, Hit, Mirror, Stale, Status

__all__ = [
    "Applied",
    "Batch",
    "Change",
    "Db",
    "Hit",
    "Mirror",
    "Put",
    "Record",
    "Removal",
    "Sink",
    "SinkBatch",
    "SinkStatus",
    "Stale",
    "Status",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        """Imports on first use, since every command, `--help` too, starts by importing this package."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        modules = (import_module(f"consumer.{it}") for it in ("model", "delivery.sinks", "reader"))
        return next(getattr(module, name) for module in modules if hasattr(module, name))
