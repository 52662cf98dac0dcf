"""A stand-in for QilbeeDB 0.14."""

from .core import Qilbee
from .partition import Partition

__all__ = ["Partition", "Qilbee"]
