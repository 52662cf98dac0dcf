"""Work that is only repeated does not pass for progress."""

from tests.effects.support import use_handler
from tests.engine.support import loaded, reconcile


def test_a_handler_that_fails_late_in_a_page_of_the_load_halts(world):
    ids = sorted(world.source.write(700, "creates", words=2))
    use_handler(world, f"if any(put.record_id == {ids[600]!r} for put in batch.puts): raise ValueError()")
    world.once(code=3)
    assert world.state() == ("halted", "handler_failed")


def test_a_handler_that_fails_while_a_verify_is_due_halts(world):
    use_handler(world, "if any(put.text == 'poison' for put in batch.puts): raise ValueError()")
    loaded(world)
    reconcile(world)
    world.source.create("poison")
    world.once(code=3)
    assert world.state() == ("halted", "handler_failed")


def test_once_gives_up_and_says_why_when_its_verify_cannot_finish(world):
    loaded(world)
    reconcile(world)
    world.faults.add("/query", status=500, times=None)
    done = world.once(code=1, constants={"consumer.app.daemon.ONCE_PATIENCE_SECONDS": 6})
    assert "Nothing has moved" in done.err
    assert ["500" in line["message"] for line in done.logs("verify_retrying")] == [True]
