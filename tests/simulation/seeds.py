"""Which world each seed makes."""

from tests.simulation.qilbee_world import QilbeeWorld


def world_of(seed, trace=None):
    return QilbeeWorld(seed, trace)
