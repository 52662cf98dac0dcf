"""`consumer move`, in both directions."""

import contextlib
import itertools
import os
import signal
import threading
import time
from functools import partial

import pytest

from consumer import Mirror
from consumer.errors import Misconfigured
from consumer.store import schema, views
from tests.commands.support import APPLY, halted
from tests.effects.support import COPYING, copied, use_handler
from tests.groups import support as groups
from tests.steamcall.support import SteamWorld
from tests.support import eventually, free_port
from tests.support.destinations import PASSWORD
from tests.support.world import STREAM

pytestmark = pytest.mark.both


def reader(place):
    return Mirror(place.url, schema=place.settings.get("schema"))


def test_a_moved_mirror_carries_on_with_its_history_and_sends_nothing_again(world, mover, hook):
    use_handler(world, COPYING)
    halted(world)
    world.run(*APPLY)
    odd = world.source.create("Café 茶叶 nul\0 tab\t back\\slash", tags=["é"], secondary="zebra", metadata={"a": 1})
    world.once()
    world.rows("UPDATE witness_marks SET revision = '18446744073709551615'")
    history, changes = world.run("history", STREAM, "--json").json(), world.run("tail", STREAM, "--from=0", "--once")
    with reader(mover.source) as mirror:
        records = list(mirror.records(STREAM))
    asked, sent, scans = world.qilbee.count(), len(hook.requests), world.qilbee.count("/query")

    assert "stay behind: copied" in mover.run(code=2).err and not mover.target.exists()
    done = mover.run("--yes", "--json").json()
    assert (done["records"], done["tables_left"], world.qilbee.count()) == (len(records), ["copied"], asked)
    assert mover.run("--json").json() == done, "repeating it is harmless"

    mover.use(mover.target)
    assert world.run("history", STREAM, "--json").json() == history
    assert world.run("tail", STREAM, "--from=0", "--once").out == changes.out
    assert {int(revision) for (revision,) in world.rows("SELECT revision FROM witness_marks")} == {2**64 - 1}
    with reader(mover.target) as mirror:
        assert list(mirror.records(STREAM)) == records
        for text in ("CAFE", "茶叶", "zebra", "slash"):
            assert [hit.record.record_id for hit in mirror.search(STREAM, text)] == [odd]
    world.once()
    assert (len(hook.requests), world.qilbee.count("/query")) == (sent, scans)
    assert copied(world) == world.source.visible()
    world.source.delete(odd)
    world.once()
    assert world.mirror() == copied(world) == world.source.visible() and hook.equals(world.source)
    assert hook.types()[sent:] == ["records.changed"]


def test_a_groups_members_and_a_sinks_cursors_move_too(world, mover, cache):
    sources = groups.loaded(world, stemming=True)
    tea = sources[groups.member(1)].create("brewing")
    world.once()
    mover.run()
    mover.use(mover.target)

    def indexes():
        """Each holds its stream's position, which any write to the sink would raise."""
        return {key: cache.client.hgetall(key) for key in cache.client.scan_iter(_type="hash")}

    before = indexes()
    world.once()
    assert groups.names(world) == sorted(sources)
    assert indexes() == before != {}, "a record was written again"
    with reader(mover.target) as mirror:
        assert [hit.record.record_id for hit in mirror.search("support.*", "brewed")] == [tea]


def test_every_table_of_ours_is_in_the_list_that_a_move_copies(world):
    world.source.write(1)
    world.once()
    tables = {
        "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table'",
        "postgres": "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()",
    }
    names = {name for (name,) in world.rows(tables[world.destination.kind])}
    assert {name for name in names if not name.startswith(("witness_search", "witness_erasure"))} == set(schema.TABLES)


def test_whoever_was_forgotten_is_told_where_the_mirror_went(world, mover):
    world.source.write(20)
    world.once()
    with reader(mover.source) as mirror:
        (world.folder / "target.url").write_text(mover.target.url + "\n")
        where = world.run("move", "--to-file", "target.url", *mover.command[3:], "--json").json()["target"]
        with pytest.raises(Misconfigured) as raised:
            mirror.get(STREAM, "any")
    told = [str(raised.value), *(mover.refusal(mover.source, f"SELECT * FROM {view}") for view in views.names())]
    told.append(mover.refusal(mover.source))
    for command in (["run"], ["status"], ["verify", STREAM], ["tail", STREAM], APPLY, ["move", "--cancel"]):
        told.append(world.run(*command, code=2).err)
    told.append(world.run("move", "--to", "third.db", code=2).err)
    assert all(f"has moved to {where}" in it and PASSWORD not in it for it in told)
    assert mover.target.settings.get("schema", "mirror.db") in where and not (world.folder / "third.db").exists()


def test_a_restore_during_the_move_halts_and_the_halt_moves_too(world, mover):
    world.source.write(50, "creates")
    backup = world.qilbee.backup()
    world.source.write(10, "creates")
    world.once()
    mover.run()
    world.restore(backup)
    mover.use(mover.target)
    world.once(code=3)
    assert world.state() == ("halted", "history_incompatible")

    world.run("move", "--to", "third.db")
    world.config["destination"] = {"url": "third.db"}
    assert world.status()["reason"] == "history_incompatible"
    assert world.run(*APPLY, "--json").json()["removed"] == 10


@pytest.mark.slow
def test_a_running_worker_and_its_standby_stop_and_no_message_is_repeated(world, mover, hook):
    world.source.write(20)
    workers = [world.start()]
    world.until_in_step()
    world.config["ops"]["listen"] = f"127.0.0.1:{free_port()}"
    workers.append(world.start())
    eventually(lambda: workers[1].logs("standby"))
    hook.after, busy = lambda message: time.sleep(0.1), threading.Event()

    def write():
        while not busy.wait(0.01):
            world.source.write(3, "mixed")

    threading.Thread(target=write, daemon=True).start()
    try:
        eventually(lambda: len(hook.messages) > 3)
        mover.run()
    finally:
        busy.set()
    for worker in workers:
        assert worker.wait(20).code == 2 and "moved to" in worker.err and "Traceback" not in worker.err
    mover.use(mover.target)
    world.once()
    assert world.mirror() == world.source.visible() and hook.equals(world.source)
    assert len(set(hook.header("webhook-id"))) == len(hook.requests)


def around_each_commit(action):
    """Runs in the command's process."""
    from consumer.store.postgres.database import Postgres
    from consumer.store.sqlite.database import Sqlite

    moments = itertools.count()

    def watched(real):
        @contextlib.contextmanager
        def edit(database):
            with real(database) as editor:
                yield editor
                action(next(moments))
            action(next(moments))

        return edit

    Sqlite.edit, Postgres.edit = watched(Sqlite.edit), watched(Postgres.edit)


def die_at(wanted, moment):
    if moment == wanted:
        os.kill(os.getpid(), signal.SIGKILL)


def killed_at(moment):
    return partial(around_each_commit, partial(die_at, moment))


BEFORE_COPY_COMMITS, COPIED = 6, 7


@pytest.mark.slow
def test_a_kill_at_each_step_leaves_at_most_one_mirror_and_the_same_command_finishes(world, mover):
    world.source.write(30, "creates")
    world.once()
    backup, usable = mover.source.backup(), []
    for moment in itertools.count():
        code = world.start(*mover.command, before=killed_at(moment)).wait().code
        assert code in (0, -signal.SIGKILL)
        usable.append("")
        for name, place in (("old", mover.source), ("new", mover.target)):
            mover.use(place)
            usable[-1] += name if place.exists() and world.start("run", "--once").wait().code == 0 else ""
        mover.use(mover.source)
        mover.run()
        assert dict(mover.target.rows("SELECT record_id, record FROM memories")) == world.source.visible()
        assert "has moved" in mover.refusal(mover.source)
        if code == 0:
            break
        mover.source.restore(backup)
        mover.target.lose()
    assert [name for name, _ in itertools.groupby(usable)] == ["old", "", "new"]


def test_an_interrupted_move_can_be_cancelled_and_its_copy_is_never_used(world, mover):
    world.source.write(5, "creates")
    world.once()
    mover.run(before=killed_at(COPIED), code=-signal.SIGKILL)
    told = world.once(code=2).err, world.run("status", code=2).err, world.run("doctor", code=1).out
    assert all("consumer move --cancel" in it for it in told)
    assert world.mirror() == world.source.visible(), "it can be read meanwhile"
    world.run("move", "--cancel")
    world.source.write(5, "creates")
    world.once()
    assert "unfinished copy" in mover.run(code=2).err and "unfinished copy" in mover.refusal(mover.target)


def test_a_target_whose_copy_was_killed_is_not_taken_for_a_new_mirror(world, mover):
    world.source.write(5, "creates")
    world.once()
    mover.run(before=killed_at(BEFORE_COPY_COMMITS), code=-signal.SIGKILL)
    assert not mover.target.rows("SELECT 1 FROM witness_records") and "unfinished copy" in mover.refusal(mover.target)
    mover.use(mover.target)
    assert "unfinished copy" in world.once(code=2).err
    mover.use(mover.source)
    mover.run()
    assert dict(mover.target.rows("SELECT record_id, record FROM memories")) == world.source.visible()


def interrupt_the_copy():
    from consumer.store import moving

    moving.start_afresh = lambda sql: signal.raise_signal(signal.SIGINT)


def spoil_the_copy():
    from consumer.store.postgres.session import Session as Postgres
    from consumer.store.sqlite.session import Session as Sqlite

    for session in (Postgres, Sqlite):
        session.add_records = lambda sql, columns, rows, ids, real=session.add_records: real(
            sql, columns, [(*row[:2], row[2].upper(), *row[3:]) for row in rows], ids
        )


def test_a_copy_that_differs_or_is_interrupted_is_undone_and_the_old_mirror_stays_in_use(world, mover):
    world.source.write(5, "creates")
    world.once()
    assert "witness_records differs" in mover.run(before=spoil_the_copy, code=1).err
    assert "Interrupted" in mover.run(before=interrupt_the_copy, code=1).err
    assert not mover.target.rows("SELECT 1 FROM witness_records")
    world.once()
    mover.run()


def test_a_bad_target_changes_nothing(world, mover, cluster):
    assert "no mirror" in mover.run(code=1).err and not mover.source.exists()
    world.source.write(5, "creates")
    world.once()
    mover.use(mover.target)
    world.stream["consumer_id"] = "another"
    world.once()
    del world.stream["consumer_id"]
    mover.use(mover.source)
    itself = [mover.source.url, *(["--schema", mover.source.schema] if mover.source.kind == "postgres" else [])]
    (world.folder / "notes.txt").write_text("not a database, but long enough to be taken for one " * 9)
    for arguments, said in (
        (mover.command[2:], "already holds a mirror"),
        (itself, "already holds a mirror"),
        (["no/folder.db"], "Cannot use"),
        (["notes.txt"], "not a SQLite database"),
        (["new.db", "--schema", "s"], "PostgreSQL only"),
        ([f"mysql://me:{PASSWORD}@127.0.0.1/db"], "must be"),
        ([cluster.url, "--schema", "Not Plain"], "--schema"),
        ([cluster.url, "--schema", "not_ours"], "permission denied"),
        (["new.db", "--cancel"], "one of"),
    ):
        error = world.run("move", "--to", *arguments, code=2).err
        assert said in error and PASSWORD not in error
    world.once()


class TestSteamCall:
    @pytest.fixture
    def world(self, tmp_path, destination):
        with contextlib.closing(SteamWorld(tmp_path, destination)) as made:
            yield made

    def test_each_delivery_is_either_refused_or_moved(self, world, mover):
        world.receive_webhooks()
        daemon, accepted = world.follow(), set()
        move = world.start(*mover.command)
        for _ in range(5000):
            event = world.steam.finish(captured=False)
            if (status := world.post(*world.steam.webhook(event))) is None or status >= 300:
                break
            accepted.add(event.id)
        assert move.wait().code == 0 and daemon.wait().code == 2 and "Traceback" not in daemon.err
        assert status in (None, 503), daemon.err
        assert {key for (key,) in mover.target.rows("SELECT event_id FROM witness_inbox")} == accepted != set()
        mover.use(mover.target)
        world.once()
        assert len(world.held()) >= len(accepted)
