"""A webhook keeps a position of its own, so its receiver ends equal to the source whatever it has missed."""

import json
import signal
from itertools import pairwise

import pytest

from consumer.delivery import plan
from consumer.net.listener import Outgoing
from tests.commands.support import steamcall_stream
from tests.effects.support import COPYING, Cache, FiveSteps, attempts, copied, queues, use_handler, waiting
from tests.engine.support import DAY, loaded, reconcile, set_skew, shift_clocks
from tests.support import eventually


def reload(world, daemon):
    done = len(daemon.logs("reloaded"))
    world.save()
    daemon.signal(signal.SIGHUP)
    eventually(lambda: len(daemon.logs("reloaded")) > done)


def sequenced(hook):
    return [message["data"] for message in hook.messages if "sequence" in message["data"]]


def full_epochs(hook):
    return [data["epoch"] for data in sequenced(hook) if data["previous"] is None]


@pytest.mark.both
def test_a_webhook_that_is_out_of_the_config_for_one_reload_loses_nothing(world, add_hook):
    hook, doomed = add_hook(rule=FiveSteps), world.source.create()
    daemon = world.start()
    eventually(lambda: "stream.reconciled" in hook.types())
    webhooks = world.config.pop("webhooks")
    reload(world, daemon)
    world.source.write(20, "creates")
    world.source.delete(doomed)
    world.until_in_step()
    world.config["webhooks"] = webhooks
    reload(world, daemon)
    eventually(lambda: hook.equals(world.source))
    assert len(full_epochs(hook)) == 1 and len(hook.puts()) == 21


@pytest.mark.both
def test_a_new_webhook_gets_the_whole_mirror_unless_it_starts_now(world, add_hook):
    loaded(world, 100)
    hook, late = add_hook(message_bytes_max=8000), add_hook("late", start="now")
    newest = world.source.create()
    world.once()
    assert hook.equals(world.source) and [data["full"] for data in sequenced(hook) if "full" in data] == [True]
    assert all(later["previous"] == earlier["sequence"] for earlier, later in pairwise(sequenced(hook)))
    assert [put["record_id"] for put in late.puts()] == [newest] and late.types() == ["records.changed"]


@pytest.mark.both
@pytest.mark.parametrize("fast", [20, 120])
def test_a_worker_whose_clock_is_fast_does_not_hide_a_rebuild(world, add_hook, fast):
    hook, ids = add_hook(rule=FiveSteps, message_bytes_max=8000), world.source.write(100, "creates")
    world.once(before=set_skew(world, fast))
    [(first_position,)] = world.rows("SELECT max(position) FROM changes")
    world.destination.lose()
    world.source.delete(ids[0])
    world.source.create()
    world.once(code=3)
    reconcile(world)
    world.once()
    first, second = full_epochs(hook)
    assert hook.equals(world.source) and second > first
    assert world.rows("SELECT min(position) FROM changes")[0][0] > first_position


@pytest.mark.both
def test_after_a_drop_and_a_new_load_every_effect_equals_the_source(world, add_hook):
    hook = add_hook(rule=FiveSteps)
    use_handler(world, COPYING)
    ids = loaded(world, 30)
    world.run("drop", "cache", "--yes")
    assert hook.equals(world.source) and not world.rows("SELECT 1 FROM stream_status")
    for record_id in ids[:10]:
        world.source.delete(record_id)
    world.stream["consumer_id"] = "second"
    world.once()
    assert hook.equals(world.source) and copied(world) == world.source.visible() and len(copied(world)) == 20


@pytest.mark.both
@pytest.mark.parametrize("dropped_before", [False, True])
def test_a_drop_everywhere_empties_them_all_or_says_which_it_could_not(world, hook, dropped_before):
    use_handler(world, COPYING)
    loaded(world, 30)
    if dropped_before:
        world.run("drop", "cache", "--yes")
    hook.fail()
    assert "consumer detach cache indexer" in world.run("drop", "cache", "--everywhere", "--yes", code=1).err
    hook.recover()
    world.run("drop", "cache", "--everywhere", "--yes")
    assert not copied(world) and not hook.cache.db.execute("SELECT 1 FROM cache").fetchall()
    assert not world.rows("SELECT 1 FROM witness_streams UNION ALL SELECT 1 FROM witness_marks")


@pytest.mark.both
@pytest.mark.parametrize("rule", [Cache, FiveSteps])
def test_a_drop_everywhere_empties_a_receiver_that_is_ahead_of_a_restored_mirror(world, add_hook, rule):
    hook = add_hook(rule=rule)
    loaded(world, 3)
    backup = world.destination.backup()
    world.source.create()
    world.once()
    world.destination.restore(backup)
    world.run("drop", "cache", "--everywhere", "--yes")
    assert not hook.cache.db.execute("SELECT 1 FROM cache").fetchall()


def test_a_drop_everywhere_empties_a_receiver_that_had_nothing_when_the_mirror_was_backed_up(world, add_hook):
    loaded(world, 3)
    hook = add_hook(start="now")
    world.once()
    backup = world.destination.backup()
    world.source.create()
    world.once()
    world.destination.restore(backup)
    assert hook.cache.db.execute("SELECT 1 FROM cache").fetchall()
    world.run("drop", "cache", "--everywhere", "--yes")
    assert not hook.cache.db.execute("SELECT 1 FROM cache").fetchall()


@pytest.mark.parametrize("gone", ["key", "config"])
def test_a_drop_everywhere_needs_no_source(world, add_hook, gone):
    hook = add_hook(rule=FiveSteps)
    loaded(world, 3)
    if gone == "key":
        world.use_key("revoked")
    else:
        world.config["streams"] = {"other": world.stream}
    assert "could not be read" in world.run("drop", "cache", "--everywhere", "--yes").err
    assert not hook.cache.db.execute("SELECT 1 FROM cache").fetchall()


@pytest.mark.both
@pytest.mark.slow
def test_a_dead_receiver_costs_no_disk_and_holds_up_nothing(world, add_hook):
    dead, alive, record_id = add_hook("dead"), add_hook("alive"), world.source.create()
    dead.fail()
    world.start()
    for number in range(40):
        world.source.update(record_id, f"{number} {'tea ' * 15_000}")
        eventually(lambda: world.mirror() == world.source.visible())
    eventually(lambda: alive.equals(world.source))
    [queue] = queues(world, "list", "dead")
    assert (queue["state"], queue["records"]) == ("retrying", 1)
    assert world.rows("SELECT sum(length(state)) FROM witness_cursors")[0][0] < 20_000
    dead.recover()
    world.run("outbox", "retry")
    eventually(lambda: dead.equals(world.source))
    assert len(dead.puts()) == 1


@pytest.mark.both
def test_a_message_that_is_too_large_is_halved_at_once_and_follows_a_lower_limit(world, add_hook):
    hook = add_hook()
    hook.before = lambda message: Outgoing(413) if len(json.dumps(message)) > 20_000 else None
    loaded(world, 200)
    assert hook.equals(world.source) and len(hook.puts()) == 200 and len(hook.requests) > len(hook.messages)
    hook.fail()
    world.source.write(10, "creates")
    daemon = world.start()
    eventually(lambda: attempts(world) != [0])
    daemon.stop()
    hook.settings["message_bytes_max"], hook.requests = 3000, []
    hook.recover()
    world.once()
    assert hook.equals(world.source) and max(len(request.body) for request in hook.requests) <= 3000


@pytest.mark.both
def test_a_refused_record_is_named_and_its_echo_goes_when_it_changes(world, add_hook):
    hook, ids = add_hook(), world.source.write(40, "creates")
    hook.settings["url"] += "?token=hush-hush"
    world.source.update(ids[7], "poison pill")
    echo = Outgoing(422, b"\x1b[2Jcannot index 'poison pill' at /hook?token=hush-hush")
    hook.before = lambda message: echo if "poison" in json.dumps(message) else None
    daemon = world.start()
    [queue] = eventually(lambda: [it for it in queues(world) if it["refused_record"]])
    assert queue["refused_record"] == ids[7] and "cannot index 'poison pill'" in queue["answer"]
    listing, status = world.run("outbox").out, world.run("status").out
    assert ids[7] in listing and "poison" in listing and "\x1b" not in listing and "hush" not in listing
    assert ids[7] in status and ids[7] in daemon.err and "poison" not in status + daemon.err
    world.source.update(ids[7], "harmless")
    eventually(lambda: hook.equals(world.source))
    assert not world.rows("SELECT 1 FROM witness_refusals")


@pytest.mark.both
@pytest.mark.parametrize("mishap", ["emptied", "restored", "ahead"])
def test_a_receiver_that_keeps_a_witness_heals_with_its_next_message(world, hook, mishap):
    ids, backup = loaded(world, 20), Cache(":memory:")
    if mishap != "emptied":
        hook.cache.db.backup(backup.db)
    if mishap == "ahead":
        with backup.db as db:
            db.execute("UPDATE reached SET sequence = sequence + 3600 * 1000000")
    world.source.delete(ids[0])
    world.once()
    hook.cache = backup
    world.source.create()
    assert world.once().logs("webhook_out_of_step")
    first, second = full_epochs(hook)
    assert hook.equals(world.source) and second > first


def test_a_receiver_that_refuses_a_notice_as_out_of_step_still_hears_of_the_next_halt(world, hook):
    loaded(world, 3)
    backup = world.qilbee.backup()
    world.source.create()
    world.once()
    reconcile(world)
    hook.cache = Cache(":memory:")
    world.qilbee.restore(backup)
    assert len(world.once(code=3).logs("webhook_out_of_step")) == 1
    assert hook.messages[-1]["data"]["reason"] == "history_incompatible"
    reconcile(world)
    world.once()
    assert hook.equals(world.source)


def test_a_lost_answer_needs_no_full_epoch_and_a_changed_message_takes_a_higher_sequence(world, hook):
    [record_id] = loaded(world, 1)
    hook.after = lambda message: Outgoing(503, headers=[("Retry-After", "120")])
    world.source.update(record_id, "first")
    daemon = world.start()
    eventually(lambda: attempts(world) == [1])
    hook.recover()
    world.source.update(record_id, "second")
    world.until_in_step()
    world.run("outbox", "retry")
    eventually(lambda: hook.equals(world.source))
    lost, refused, accepted = (json.loads(request.body)["data"] for request in hook.requests[-3:])
    assert lost["sequence"] < refused["sequence"] < accepted["sequence"] and accepted["previous"] == lost["sequence"]
    assert len(full_epochs(hook)) == 1 and not daemon.logs("webhook_out_of_step")


def test_a_receiver_that_answers_409_to_everything_is_tried_with_backoff(world, hook):
    hook.before = lambda message: Outgoing(409, b'{"sequence": 0}')
    world.source.create()
    world.start()
    eventually(lambda: attempts(world) == [1])
    assert len(hook.requests) <= 2


def test_a_source_with_an_incomplete_listing_sends_no_full_notice(world, hook):
    with steamcall_stream(world):
        world.once()
        world.run("backfill", "cache", "--to", "indexer")
    assert set(hook.types()) == {"records.changed"} and len(full_epochs(hook)) == 2 and not waiting(world)


def test_a_poller_that_is_a_year_behind_misses_no_removal(world):
    ids = loaded(world)
    [(seen,)] = world.rows("SELECT max(position) FROM changes")
    for days, record_id in zip((0, 365), ids, strict=False):
        before = shift_clocks(world, days * DAY)
        world.source.delete(record_id)
        world.once(before=before)
    polled = world.rows("SELECT record_id, action FROM changes WHERE position > ? ORDER BY position", [seen])
    assert polled == [(ids[0], "removal"), (ids[1], "removal")]


@pytest.mark.both
@pytest.mark.slow
def test_at_full_speed_through_a_restore_all_three_copies_end_equal_to_the_source(world, hook):
    use_handler(world, COPYING)
    world.source.write(3000, "mixed")
    backup = world.qilbee.backup()
    world.start()
    world.source.write(3000, "mixed")
    eventually(lambda: len(hook.puts()) > 3000, 60)
    world.source.write(2000, "mixed")
    world.restore(backup)
    world.source.write(1000, "mixed")
    world.until_state("halted", "history_incompatible")
    reconcile(world)
    world.source.write(1000, "mixed")
    eventually(lambda: world.mirror() == copied(world) == world.source.visible() and hook.equals(world.source), 60, 0.5)


def test_a_full_notice_follows_the_last_record_of_an_epoch_that_takes_many_plans(world, add_hook):
    world.source.write(20 * plan.PLAN_MESSAGES, "creates")
    world.once()
    hook = add_hook(message_bytes_max=10_000)
    world.once()
    assert len(hook.messages) > plan.PLAN_MESSAGES + 1
    assert hook.messages[-1]["data"].get("full") and hook.equals(world.source)
