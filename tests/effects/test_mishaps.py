"""A restore or a drop that takes away what an effect relied on does not leave that effect silently wrong."""

import pytest

from consumer.net.listener import Outgoing
from tests.commands.support import steamcall_stream
from tests.effects.support import COPYING, FiveSteps, attempts, copied, use_handler
from tests.effects.test_cursors import reload
from tests.engine.support import following, loaded, reconcile
from tests.support import eventually


@pytest.mark.both
def test_a_running_worker_makes_a_cursor_again_that_a_restore_took_away(world, add_hook):
    loaded(world)
    backup, daemon, hook = world.destination.backup(), following(world), add_hook()
    reload(world, daemon)
    eventually(lambda: "stream.reconciled" in hook.types())
    world.destination.restore(backup)
    world.source.create()
    eventually(lambda: hook.equals(world.source))


def test_a_webhook_that_is_detached_and_still_configured_is_added_again(world, hook):
    loaded(world)
    following(world)
    world.run("detach", "cache", "indexer")
    world.source.create()
    eventually(lambda: hook.equals(world.source))


def test_a_full_epoch_that_a_restored_mirror_left_half_sent_sweeps_nothing(world, add_hook):
    hook = add_hook(rule=FiveSteps, message_bytes_max=4000)
    hook.before = lambda message: Outgoing(500) if hook.messages else None
    world.source.write(30, "creates")
    daemon = world.start()
    eventually(lambda: hook.messages and attempts(world) != [0])
    daemon.stop()
    backup = world.destination.backup()
    hook.recover()
    world.source.create()
    world.once()
    world.run("backfill", "cache", "--to", "indexer")
    world.destination.restore(backup)
    whole = []
    hook.after = lambda message: whole.append(hook.equals(world.source))
    world.once(code=3)
    reconcile(world)
    world.once()
    assert len(whole) > 2 and all(whole)


def test_a_drop_everywhere_is_refused_where_the_first_drop_could_keep_no_marks(world, hook):
    with steamcall_stream(world):
        world.once()
        assert "--everywhere" not in world.run("drop", "cache", "--yes").out
        assert "by hand" in world.run("drop", "cache", "--everywhere", "--yes", code=2).err


def test_a_drop_everywhere_says_that_it_cannot_empty_a_handler_that_has_left_the_config(world):
    use_handler(world, COPYING)
    loaded(world)
    world.run("drop", "cache", "--yes")
    del world.stream["handler"]
    assert "keeps its tables" in world.run("drop", "cache", "--everywhere", "--yes").err and copied(world)
