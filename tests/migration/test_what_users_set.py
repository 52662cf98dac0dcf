"""An upgrade keeps what users have set on our views."""

import pytest

OPTIONS = "SELECT reloptions FROM pg_class WHERE oid = ?::regclass"


def migrate(world):
    world.start("run", "--once").wait()
    assert world.version() > 1


@pytest.mark.postgres
def test_a_views_options_outlast_its_replacement_and_reach_its_new_twin(world):
    world.rows("ALTER VIEW memories SET (security_barrier = true, security_invoker = true)")
    migrate(world)
    for view in ("memories", "unchecked_memories"):
        assert sorted(world.rows(OPTIONS, [view])[0][0]) == ["security_barrier=true", "security_invoker=true"]
    assert world.rows(OPTIONS, ["stream_status"]) == [(None,)]


def test_a_users_trigger_outlasts_the_replacement_of_its_view(world):
    world.rows("CREATE TRIGGER mine INSTEAD OF DELETE ON memories BEGIN SELECT RAISE(FAIL, 'ask the source'); END")
    migrate(world)
    assert world.rows("SELECT tbl_name FROM sqlite_master WHERE name = 'mine'") == [("memories",)]
