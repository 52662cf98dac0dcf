"""Provides stand-in servers to rehearse and test against. They share no code with the rest of the package."""

from .qilbee import Partition, Qilbee
from .server import Server
from .service import Refusal, Reply
from .steamcall import SteamCall

__all__ = ["Partition", "Qilbee", "Refusal", "Reply", "Server", "SteamCall"]
