"""The halts and blocks that the second release stored refuse readers by today's rule, and keep their advice."""

import contextlib
import json

import pytest

from tests.migration.conftest import Format2Replay
from tests.migration.test_format1 import migrate, reader

pytestmark = pytest.mark.both


@pytest.fixture
def world(tmp_path, destination):
    with contextlib.closing(Format2Replay(tmp_path, destination)) as made:
        yield made


def test_each_is_readable_or_not_and_says_its_advice_once(world):
    said = "The server does not know this key. Next: put a valid key in place, and check it with `consumer doctor`."
    report = json.dumps({"state": "blocked", "reason": "unauthorized", "message": said})
    world.rows(
        "UPDATE witness_streams SET state = 'blocked', reason = 'unauthorized', report = ? WHERE name = 'kept'",
        [report],
    )
    progress = world.progress("finished") | {
        "halt": {"reason": "handler_failed", "message": "It raised.", "at_millis": 1}
    }
    world.rows(
        "UPDATE witness_streams SET halted = 'handler_failed', progress = ? WHERE name = 'finished'",
        [json.dumps(progress)],
    )
    migrate(world)
    with reader(world) as mirror:
        found = {it.name: it for it in mirror.streams()}
    readable = {name: it.readable for name, it in found.items()}
    assert dict(world.rows("SELECT stream, readable FROM stream_status")) == readable
    assert {name for name in readable if not readable[name]} == {"halted", "kept", "loading"}
    assert (found["kept"].state, found["kept"].message) == ("blocked", said)
    assert found["halted"].message.count("Next: ") == 1 and "`consumer diagnose halted`" in found["halted"].next
    assert "`consumer resume finished`" in found["finished"].next
