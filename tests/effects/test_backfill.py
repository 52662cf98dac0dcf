"""A backfill sends everything again, and never sets a record back."""

import pytest

from consumer.net.listener import Outgoing
from tests.effects.support import NOTING, use_handler, waiting
from tests.support import eventually

TO_INDEXER = ("backfill", "cache", "--to", "indexer", "--json")


@pytest.mark.both
def test_beside_a_busy_worker_it_is_a_full_epoch_and_no_older_version_follows_a_newer(world, add_hook):
    ids, hook = world.source.write(600, "creates"), add_hook(message_bytes_max=10_000)
    world.start()
    eventually(lambda: "stream.reconciled" in hook.types())
    with hook.cache.turn, hook.cache.db as db:
        db.execute("UPDATE cache SET record_id = 'stray' WHERE record_id = ?", [ids[1]])
    backfill = world.start(*TO_INDEXER)

    def write_until_done():
        for record_id in ids[::100]:
            world.source.update(record_id)
        return hook.types().count("stream.reconciled") == 2

    eventually(write_until_done, 60)
    assert backfill.wait().json()["records"] == 600
    eventually(lambda: hook.equals(world.source))
    revisions = {}
    for put in hook.puts():
        assert put["revision"] >= revisions.get(put["record_id"], 0)
        revisions[put["record_id"]] = put["revision"]
    first, second = (message["data"] for message in hook.messages if message["type"] == "stream.reconciled")
    assert second["epoch"] > first["epoch"] and (second["full"], second["reason"]) == (True, "backfill")


def test_with_no_worker_it_delivers_and_carries_on_where_it_stopped(world, add_hook):
    world.source.write(120, "creates")
    world.once()
    hook = add_hook(message_bytes_max=10_000)
    hook.before = lambda message: Outgoing(503) if len(hook.messages) == 3 else None
    stopped, sent = world.run(*TO_INDEXER).json(), len(hook.puts())
    assert (stopped["records"], stopped["waiting"]) == (120, 120 - sent) and sent
    hook.recover()
    done = world.run(*TO_INDEXER).json()
    assert (done["resumed_after"], done["records"], done["waiting"]) == (sent, 120 - sent, 0)
    assert hook.equals(world.source) and len(hook.puts()) == 120 and not waiting(world)


@pytest.mark.both
def test_the_handler_gets_each_record_once_more_beside_a_worker(world):
    ids = world.source.write(250, "creates")
    use_handler(world, NOTING)
    world.start()
    world.until_in_step()
    assert "Sent 250 records" in world.run("backfill", "cache", "--to", "handler").out
    assert sorted(world.rows("SELECT * FROM noted WHERE batch <> 'load'")) == [
        ("backfill", it, "put") for it in sorted(ids)
    ]
    world.source.create()
    world.until_in_step()


def test_an_unknown_name_another_scope_and_a_halted_stream_are_refused(world, add_hook):
    world.source.activate()
    backup = world.qilbee.backup()
    world.source.create()
    world.once()
    hook = add_hook()
    assert "called 'indxer'. It has: indexer" in world.run("backfill", "cache", "--to", "indxer", code=2).err
    world.stream["scope"]["agent_id"] = "porter"
    assert "binding_changed" in world.run(*TO_INDEXER, code=4).err
    world.stream["scope"]["agent_id"] = "clerk"
    world.restore(backup)
    world.once(code=3)
    assert "history_incompatible" in world.run(*TO_INDEXER, code=3).err
    assert not hook.puts()
