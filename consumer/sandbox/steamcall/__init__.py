"""A stand-in for SteamCall's Project events."""

from .core import SteamCall

__all__ = ["SteamCall"]
