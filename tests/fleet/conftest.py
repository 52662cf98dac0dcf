import contextlib

import pytest

from tests.fleet.relay import Relay


@pytest.fixture
def relay(cluster):
    with contextlib.closing(Relay(cluster)) as started:
        yield started
