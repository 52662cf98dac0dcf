"""A handler's writes happen exactly once, and its failure halts the stream."""

import random
import time

import pytest

from tests.effects.support import COUNTING, NOTING, use_handler
from tests.engine.support import DAY, in_millis, shift_clocks
from tests.support import eventually


@pytest.mark.both
@pytest.mark.slow
def test_under_repeated_kills_every_event_is_counted_once(following):
    world, chance = following, random.Random(5)
    use_handler(world, COUNTING)
    for _ in range(5):
        world.source.write(600)
        daemon = world.start()
        eventually(lambda daemon=daemon: daemon.logs("following"))
        time.sleep(chance.uniform(0, 0.15))
        daemon.kill()
    world.once()
    assert world.rows("SELECT times, count(*) FROM counted GROUP BY times") == [(1, world.source.tip)]


@pytest.mark.both
def test_it_sees_loads_changes_silent_removals_and_corrections_each_with_its_reason(world):
    use_handler(world, NOTING)
    root, deleted, rejected = (world.source.create() for _ in range(3))
    child = world.source.derive([root])
    world.once()
    brief = world.source.create(valid_until_millis=int(time.time() * 1000) + 60_000)
    world.source.update(root)
    world.source.delete(deleted)
    world.source.review(rejected, "rejected")
    world.once()
    world.source.update(brief, valid_until_millis=int(time.time() * 1000) - 1)
    backup = world.qilbee.backup()
    lost = world.source.create()
    world.once()
    world.restore(backup)
    world.run("reconcile", "cache", "--allow-revived", "--apply", "--evidence", "INC-1")
    noted = set(world.rows("SELECT * FROM noted"))
    assert {row for row in noted if row[0] == "load"} == {("load", k, "put") for k in (root, deleted, rejected, child)}
    assert noted >= {
        ("change", root, "put"),
        ("change", child, "source_changed"),
        ("change", deleted, "deleted"),
        ("change", rejected, "hidden"),
        ("correction", lost, "reconciled"),
    }


@pytest.mark.both
def test_a_failure_rolls_back_halts_and_is_not_skipped_after_resume(following):
    world = following
    use_handler(world, COUNTING, "raise ValueError('tea ' + 'spilt')")
    world.source.write(5, "creates")
    failed = world.run("run", "--once", "--show-text", code=3)
    assert world.state() == ("halted", "handler_failed")
    assert len(failed.logs("handler_failed")) == 4
    assert "ValueError: tea spilt" in failed.logs("handler_failed")[0]["traceback"]
    status = world.run("status", code=3).out
    assert "raised ValueError at shop.py:" in status and "spilt" not in status
    assert world.mirror() == {}
    use_handler(world, COUNTING)
    world.run("resume", "cache")
    world.once()
    assert world.rows("SELECT sum(times) FROM counted") == [(5,)]


def test_a_failure_that_passes_is_retried_even_if_it_is_an_exit(following):
    use_handler(following, COUNTING, "if not os.path.exists('tried'): os.mkdir('tried'); sys.exit(0)")
    following.source.write(5, "creates")
    assert "SystemExit" in following.once().logs("handler_failed")[0]["traceback"]
    assert following.rows("SELECT sum(times) FROM counted") == [(5,)]


def test_a_failure_on_an_expiry_halts_though_the_feed_is_idle(following):
    world = following
    use_handler(world, "assert not batch.removals, batch.removals")
    world.source.create(valid_until_millis=in_millis(3600))
    world.once()
    daemon = world.start("run", "--show-text", before=shift_clocks(world, DAY))
    world.until_state("halted", "handler_failed")
    assert "reason='expired'" in daemon.logs("handler_failed")[0]["traceback"]


def test_a_failure_inside_a_reconcile_shows_its_traceback_and_the_same_command_finishes(following):
    world = following
    with world.source.unjournaled():
        world.source.create()
    use_handler(world, "raise KeyError('shelf')")
    assert (
        "raise KeyError("
        in world.run("reconcile", "cache", "--allow-revived", "--apply", "--evidence", "INC-2", code=1).err
    )
    use_handler(world, NOTING)
    world.run("reconcile", "cache", "--allow-revived", "--apply", "--evidence", "INC-2")
    assert world.rows("SELECT batch, what FROM noted") == [("correction", "put")]


@pytest.mark.postgres
def test_a_lost_connection_inside_the_handler_is_not_its_failure(following):
    cut = """
        if not os.path.exists('cut'):
            os.mkdir('cut')
            with contextlib.suppress(Exception):
                db.execute("SELECT pg_terminate_backend(pg_backend_pid())")
    """
    use_handler(following, COUNTING, cut)
    following.source.write(5, "creates")
    done = following.once()
    assert done.logs("retrying") and not done.logs("handler_failed")
    assert following.rows("SELECT sum(times) FROM counted") == [(5,)]


@pytest.mark.postgres
def test_two_streams_that_create_its_table_at_once_are_not_its_failure(world):
    until_the_other_waits = """
        if not os.path.exists('raced'):
            os.mkdir('raced')
            while not db.execute("SELECT 1 FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted").fetchone():
                time.sleep(0.01)
    """
    use_handler(world, NOTING, until_the_other_waits)
    world.add_stream("other", "porter", handler=world.stream["handler"])
    for agent in ("clerk", "porter"):
        world.qilbee.partition(agent_id=agent).create()
    done = world.once()
    assert "created the same table" in done.err and not done.logs("handler_failed")
    assert world.rows("SELECT count(*) FROM noted") == [(2,)]


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (None, "there is no module shop"),
        ("import not_installed", "No module named 'not_installed'"),
        ("def apply(:", "SyntaxError"),
        ("\nraise SystemExit(0)", "SystemExit at shop.py:2"),
        ("def other(batch, db): pass", "shop.py has no apply"),
        ("apply = 3", "is not a function"),
        ("async def apply(batch, db): pass", "is async"),
        ("class A:\n async def __call__(self, batch, db): pass\napply = A()", "is async"),
        ("def apply(batch, db): yield", "is a generator"),
        ("def apply(batch): pass", "two arguments"),
    ],
)
def test_a_handler_that_cannot_work_is_refused_at_start(world, code, said):
    world.stream["handler"] = "shop:apply"
    if code:
        (world.folder / "shop.py").write_text(code)
    error = world.once(code=2).err
    assert said in error and "shop:apply" in error
    assert not world.destination.exists()
