import pytest

from .support import Caller


@pytest.fixture
def api():
    return Caller()
