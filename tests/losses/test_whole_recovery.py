"""The installed worker, with a handler, a webhook and Redis, goes through a restore and one `reconcile --put-back`."""

import contextlib
import subprocess

import pytest

from tests.effects.support import COPYING, NOTING, Hook, copied, use_handler
from tests.losses.support import RECOVER, texts
from tests.sinks.support import Redis
from tests.support import eventually
from tests.support.processes import INSTALLED


@pytest.mark.both
def test_nothing_that_follows_the_mirror_ever_holds_the_deleted_record_again(world):
    source, erased = world.source, world.source.create("jane roe")
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    use_handler(world, COPYING, NOTING)

    def until_all_equal():
        cache.until_equal(source)
        eventually(lambda: hook.equals(source) and copied(world) == world.mirror() == source.visible())

    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(contextlib.closing(Redis(world.folder)))
        hook = stack.enter_context(contextlib.closing(Hook(world)))
        world.config["sinks"] = {"redis": {"url": cache.url}}
        world.save()
        worker = stack.enter_context(subprocess.Popen([INSTALLED, "run"], cwd=world.folder, stderr=subprocess.DEVNULL))
        stack.callback(worker.terminate)
        until_all_equal()
        backup = world.qilbee.backup()
        source.delete(erased)
        source.create("lost")
        until_all_equal()
        hook.messages.clear()
        world.rows("DELETE FROM noted")
        cache.client.config_set("notify-keyspace-events", "K$")
        writes = stack.enter_context(cache.client.pubsub(ignore_subscribe_messages=True))
        writes.psubscribe("__keyspace@0__:memory:cache:*")

        world.restore(backup)
        world.until_state("halted", "history_incompatible")
        subprocess.run([INSTALLED, *RECOVER], cwd=world.folder, check=True, stdout=subprocess.DEVNULL)
        until_all_equal()

        [copy] = source.visible()
        in_redis = [it["channel"].rpartition(":")[2] for _ in range(9) if (it := writes.get_message(timeout=0.02))]
        in_handler = [key for (key,) in world.rows("SELECT record_id FROM noted WHERE what = 'put'")]
        assert {*in_redis} == {*in_handler} == {put["record_id"] for put in hook.puts()} == {copy}
        assert (texts(world), "stream.put_back" in hook.types()) == (["lost"], False)
        eventually(lambda: world.status()["kept"] == {})
