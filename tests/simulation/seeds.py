"""Which world each seed makes."""

from tests.simulation.qilbee_world import QilbeeWorld
from tests.simulation.steamcall_world import SteamCallWorld


def world_of(seed, trace=None):
    return (SteamCallWorld if seed % 8 == 7 else QilbeeWorld)(seed, trace)
