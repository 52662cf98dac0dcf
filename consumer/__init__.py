"""What an application imports: the types that a handler is given, and the reader of a mirror."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from consumer.model import Batch, Change, Db, Record, Removal
    from consumer.reader import Hit, Mirror, Stale, Status

__all__ = ["Batch", "Change", "Db", "Hit", "Mirror", "Record", "Removal", "Stale", "Status"]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        """Imports on first use, since every command, `--help` too, starts by importing this package."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("consumer.model"), name, None) or getattr(import_module("consumer.reader"), name)
