"""Stand-in servers to rehearse and test against. They share no code with the rest of the package."""

from .qilbee import Partition, Qilbee
from .reply import Refusal, Reply
from .server import Server
from .steamcall import SteamCall

__all__ = ["Partition", "Qilbee", "Refusal", "Reply", "Server", "SteamCall"]
