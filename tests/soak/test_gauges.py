import pytest

from tests.soak.gauges import ALLOWED, report

STEADY = dict.fromkeys(ALLOWED, 30)


@pytest.mark.parametrize("gauge", ALLOWED)
def test_a_steady_leak_fails_the_soak_and_warming_up_does_not(gauge):
    assert report([STEADY | {gauge: 30 + step / 4} for step in range(100)])[1] == [gauge]
    assert report([STEADY | {gauge: min(step * 2, 30)} for step in range(100)])[1] == []
