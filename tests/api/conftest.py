import pytest

from tests.sinks.conftest import cache

__all__ = ["cache"]


@pytest.fixture
def world(world):
    """The usual world with no `[ops]`, since an application seldom has one."""
    del world.config["ops"]
    return world
