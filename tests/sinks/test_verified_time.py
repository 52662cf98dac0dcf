"""The `verified_at` that a sink's readers are given."""

from consumer.delivery.sender import VerifiedTime
from consumer.store.cursors import CursorPosition


def test_a_sink_is_verified_only_as_far_as_it_has_come():
    verified = VerifiedTime()
    assert verified.advance(CursorPosition(5), mirror_position=10, mirror_millis=1000) is None
    assert verified.advance(CursorPosition(10), mirror_position=20, mirror_millis=2000) == 1000
    assert verified.advance(CursorPosition(19), mirror_position=30, mirror_millis=3000) == 1000
    assert verified.advance(CursorPosition(30), mirror_position=30, mirror_millis=4000) == 4000
    assert verified.advance(None, mirror_position=30, mirror_millis=5000) is None
