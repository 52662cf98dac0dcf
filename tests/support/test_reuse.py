"""A command that reuses a process sees nothing of the commands before it."""

import pytest

from tests.effects.support import use_handler


@pytest.fixture(autouse=True)
def pooling(monkeypatch):
    monkeypatch.delenv("TEST_NEW_PROCESSES", raising=False)


def test_options_and_constants_do_not_reach_the_next_command(world):
    world.source.write(3, "creates")
    first = world.run("run", "--once", "--log-level", "error", constants={"consumer.cli.COMMANDS": {"run": ""}})
    world.source.write(3, "creates")
    second = world.once()
    third = world.run("verify", "cache")
    assert first.pid == second.pid == third.pid
    assert not first.logs() and second.logs()


def test_a_process_that_loaded_a_handler_is_not_reused(world):
    world.source.activate()
    use_handler(world, "pass")
    assert world.once().pid != world.run("status", "--help").pid
