import contextlib

import pytest

from tests.effects.support import Hook


@pytest.fixture
def following(world):
    world.source.activate()
    world.once()
    return world


@pytest.fixture
def add_hook(world):
    with contextlib.ExitStack() as stack:
        yield lambda *name, **settings: stack.enter_context(contextlib.closing(Hook(world, *name, **settings)))


@pytest.fixture
def hook(add_hook):
    return add_hook()
