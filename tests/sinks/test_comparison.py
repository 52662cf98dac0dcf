"""The `verified_at` that a sink's readers are given."""

from types import SimpleNamespace

from consumer.delivery.comparison import Comparison, Mirror
from consumer.store.cursors import Point, State
from consumer.store.streams import Progress


def test_a_sink_is_verified_only_as_far_as_it_has_come():
    comparison = Comparison(None, "cache", None)

    def verified(reached, position, verified_millis):
        cursor = SimpleNamespace(stream=SimpleNamespace(progress=Progress(loaded=True, position=position)))
        mirror = Mirror(cursor, "following", None, verified_millis)
        return comparison.status(mirror, State(Point(reached)), 1).verified_at_millis

    assert verified(reached=5, position=10, verified_millis=1000) is None
    assert verified(reached=10, position=20, verified_millis=2000) == 1000
    assert verified(reached=19, position=30, verified_millis=3000) == 1000
    assert verified(reached=30, position=30, verified_millis=4000) == 4000
