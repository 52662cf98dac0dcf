"""A backfill brings a new webhook or handler level, and never sets a record back."""

import signal

import pytest

from tests.effects.support import NOTING, use_handler, waiting
from tests.support import eventually

TO_INDEXER = ("backfill", "cache", "--to", "indexer", "--json")


@pytest.mark.both
def test_beside_a_busy_worker_no_older_version_follows_a_newer(world, add_hook):
    ids = world.source.write(600, "creates")
    world.once()
    hook = add_hook(outbox_records_max=400)
    daemon = world.start()
    world.until_state("following")
    backfill = world.start(*TO_INDEXER)

    def write_until_done():
        for record_id in ids[::100]:
            world.source.update(record_id)
        return backfill.code is not None

    eventually(write_until_done, 60)
    assert backfill.json()["records"] == 600
    eventually(lambda: hook.equals(world.source))
    revisions = {}
    for put in hook.puts():
        assert put["revision"] >= revisions.get(put["record_id"], 0)
        revisions[put["record_id"]] = put["revision"]
    assert not daemon.logs("blocked")


def test_it_respects_the_bound_resumes_after_a_kill_and_delivers_with_no_worker(world, add_hook):
    world.source.write(120, "creates")
    world.once()
    hook = add_hook(outbox_records_max=100)
    hook.fail()
    cut_short = world.start(*TO_INDEXER)
    eventually(lambda: hook.requests)
    cut_short.kill()
    assert world.rows("SELECT records FROM witness_queues") == [(50,)]
    hook.recover()
    world.run("outbox", "retry")
    done = world.run(*TO_INDEXER).json()
    assert (done["resumed_after"], done["records"], done["waiting"]) == (50, 70, 0)
    assert hook.equals(world.source) and len(hook.puts()) == 120 and not waiting(world)


@pytest.mark.both
def test_the_handler_gets_each_shown_record_once(world):
    shown = world.source.write(250, "creates")
    world.once()
    world.rows("UPDATE witness_records SET expires_at_millis = 1 WHERE record_id = ?", [shown.pop()])
    use_handler(world, NOTING)
    assert "Sent 249 records" in world.run("backfill", "cache", "--to", "handler").out
    assert sorted(world.rows("SELECT * FROM noted")) == [("backfill", key, "put") for key in sorted(shown)]


def test_a_worker_that_has_not_loaded_the_webhook_must_be_reloaded_first(world, add_hook):
    world.source.create()
    daemon = world.start()
    world.until_in_step()
    hook = add_hook()
    assert "SIGHUP" in world.run(*TO_INDEXER, code=1).err
    daemon.signal(signal.SIGHUP)
    eventually(lambda: daemon.logs("reloaded"))
    world.run(*TO_INDEXER)
    eventually(lambda: hook.equals(world.source))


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
    assert not hook.puts() and not waiting(world)
