import contextlib

import pytest

from tests.steamcall.support import SteamWorld


@pytest.fixture
def world(tmp_path, destination):
    with contextlib.closing(SteamWorld(tmp_path, destination)) as made:
        yield made
