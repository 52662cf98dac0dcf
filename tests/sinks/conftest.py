import contextlib

import pytest

from tests.sinks.support import Redis


@pytest.fixture
def cache(world):
    """A Redis that the world's config names as the sink "redis"."""
    with contextlib.closing(Redis(world.folder)) as started:
        world.config["sinks"] = {"redis": {"url": started.url}}
        yield started
