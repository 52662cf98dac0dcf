"""Which world each seed makes."""

from tests.simulation.put_back_world import PutBackWorld
from tests.simulation.qilbee_world import QilbeeWorld
from tests.simulation.restores_world import RestoresWorld
from tests.simulation.steamcall_world import SteamCallWorld


def world_of(seed, trace=None):
    return {3: RestoresWorld, 5: PutBackWorld, 7: SteamCallWorld}.get(seed % 8, QilbeeWorld)(seed, trace)
