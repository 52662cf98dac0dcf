"""The chain of diagnoses, which a scan relies on with no other check beside it."""

import asyncio
from types import SimpleNamespace

import pytest

from consumer.base.runtime import Threads
from consumer.errors import Diverged
from consumer.sources.qilbeedb.positions import Horizon
from tests.engine.test_decisions import cursor


def test_a_tip_that_the_server_has_lost_is_never_replaced():
    async def diagnose(witness):
        return SimpleNamespace(witness_status="history_incompatible", high_watermark=cursor(9)), None

    api = SimpleNamespace(runtime=Threads(), key=SimpleNamespace(changed=lambda: False, folder="keys"))
    horizon = Horizon(SimpleNamespace(api=api, diagnose=diagnose), cursor(5))
    with pytest.raises(Diverged, match="position 5"):
        asyncio.run(horizon.advance())
    assert horizon.tip == cursor(5)
