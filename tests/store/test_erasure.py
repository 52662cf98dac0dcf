"""The remains of deleted text leave SQLite's files on time, or at once when that is asked for."""

import contextlib
import os
import random
import re
import signal
import sqlite3
import subprocess
import time
from functools import partial

import pytest

from consumer.errors import Retryable
from consumer.store import open_database, streams
from consumer.store.fencing import Claim, claim
from consumer.store.sqlite import erasure
from consumer.store.sqlite.session import Session
from tests.engine.support import Gate, following, halts, loaded, reconcile, stored_ids, until_idle
from tests.fleet.support import pair, states
from tests.ops.support import figure
from tests.support import eventually, free_port

# The index stores a word without the letters that it shares with the one before, so we look for its end.
SECRET, TRACE = "jane roe tested qzanzibarpositive", b"zibarpositive"
SOON = 0.0001  # hours


def lingers(world, text=TRACE):
    """Another process reads the files, since closing one here would release this process's locks on it."""
    paths = list(world.folder.glob("mirror.db*"))
    return text in subprocess.run(["cat", *paths], capture_output=True).stdout


def until_gone(world, text=TRACE):
    eventually(lambda: not lingers(world, text), 20, every=0.1)


def mirrored(world):
    record = world.source.create(SECRET)
    loaded(world)
    assert lingers(world)
    return record


def deleted(world):
    """Leaves a mirror that has applied a delete, and has not erased it."""
    world.source.delete(mirrored(world))
    world.once()
    assert lingers(world)


def age(world, hours):
    world.rows("UPDATE witness_erasure SET unerased = unerased - ?", [int(hours * 3_600_000)])


def opened(world):
    return contextlib.closing(open_database(str(world.destination.path), "write"))


@contextlib.contextmanager
def held_reader(world):
    with contextlib.closing(sqlite3.connect(f"file:{world.destination.path}?mode=ro", uri=True)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM unchecked_memories").fetchall()
        yield


def delete_while_following(world):
    record = mirrored(world)
    following(world)
    world.source.delete(record)


def delete_while_halted(world):
    record, backup = mirrored(world), world.qilbee.backup()
    loaded(world)
    world.restore(backup)
    halts(world, "history_incompatible")
    world.source.delete(record)
    reconcile(world)
    world.start()


def delete_in_a_load(world):
    ids = world.source.write(1200, "creates")
    world.source.update(min(ids), SECRET)
    world.faults.add("/query", skip=1, before=(gate := Gate()))
    world.start()
    gate.until_reached()
    eventually(lambda: lingers(world))
    world.source.delete(min(ids))
    gate.open()


def delete_with_the_receiver_down(world):
    (world.folder / "hook.secret").write_text("whsec_" + "A" * 44)
    world.config["webhooks"] = {"index": {"url": f"http://127.0.0.1:{free_port()}/", "secret_file": "hook.secret"}}
    record = world.source.create(SECRET)
    daemon = following(world)
    eventually(lambda: "attempt" in daemon.err)
    assert lingers(world)
    world.source.delete(record)


@pytest.mark.parametrize(
    "delete", [delete_while_following, delete_while_halted, delete_in_a_load, delete_with_the_receiver_down]
)
def test_a_record_deleted_in_any_state_is_in_none_of_our_files(world, delete):
    world.config["destination"]["erase_hours"] = SOON
    delete(world)
    until_gone(world)
    assert not lingers(world, b"jane roe")


def test_replaced_text_goes_while_writes_never_pause(world):
    world.config["destination"]["erase_hours"] = SOON
    record = mirrored(world)
    following(world)
    world.source.update(record, "negative")
    eventually(lambda: world.source.write(5) and not lingers(world), 20, every=0.05)


@pytest.mark.parametrize(("hours", "is_erased"), [(20, False), (23, True), (-5, True)])
def test_run_once_erases_when_the_day_is_nearly_up_or_the_clock_has_stepped_back(world, hours, is_erased):
    deleted(world)
    age(world, hours)
    assert bool(world.once().logs("erased")) == is_erased != lingers(world)


def test_a_worker_erases_while_every_stream_is_halted(world):
    deleted(world)
    backup = world.qilbee.backup()
    loaded(world)
    world.restore(backup)
    halts(world, "history_incompatible")
    age(world, 24)
    world.start()
    until_gone(world)


def test_no_old_copy_of_a_row_stays_in_a_page_that_was_rearranged(world):
    chance = random.Random(1)
    loaded(world)
    with opened(world) as database:
        with database.write() as sql:
            for number in range(3000):
                text = f"<{number}>" + "x" * chance.randrange(50, 1500)
                sql.run("INSERT INTO witness_displaced (id, record) VALUES (?, ?)", [chance.getrandbits(40), text])
            sql.run("DELETE FROM witness_displaced WHERE id % 3 > 0")
            kept = {text.partition("x")[0].encode() for (text,) in sql.rows("SELECT record FROM witness_displaced")}
        database.erase()
    assert set(re.findall(rb"<\d+>(?=xxx)", world.destination.path.read_bytes())) == kept
    assert world.rows("PRAGMA integrity_check") == [("ok",)]


def test_no_text_stays_after_a_vacuum_by_a_build_without_secure_delete(world):
    ids = [world.source.create(f"secret{number}x") for number in range(3000)]
    world.once()
    with contextlib.closing(sqlite3.connect(world.destination.path)) as db:
        db.executescript("PRAGMA secure_delete = OFF; VACUUM")
    for record in ids[::2]:
        world.source.delete(record)
    world.once()
    with opened(world) as database:
        database.erase()
    found = re.findall(rb"secret(\d+)x\"", world.destination.path.read_bytes())
    assert {int(number) for number in found} == set(range(1, 3000, 2))


def test_an_erasure_changes_no_row_of_ours_or_of_a_user(world):
    deleted(world)
    with contextlib.closing(sqlite3.connect(world.destination.path)) as db:
        db.executescript(
            """CREATE TABLE mine (note); INSERT INTO mine VALUES ('a'), ('b'), ('c'); DELETE FROM mine WHERE rowid < 3;
            CREATE TRIGGER "my ""own"" trigger" AFTER INSERT ON Witness_Records BEGIN INSERT INTO mine VALUES (1); END;
            CREATE UNIQUE INDEX my_index ON witness_records (kind, id)"""
        )
    queries = [
        "SELECT rowid, * FROM mine",
        "SELECT * FROM witness_records",
        "SELECT * FROM changes",
        "SELECT name, sql FROM sqlite_master ORDER BY name",
    ]
    before, word = list(map(world.rows, queries)), world.rows("SELECT content FROM memories")[0][0].split()[0]
    hits = world.run("search", "cache", word).out
    with opened(world) as database:
        database.erase()
    assert list(map(world.rows, queries)) == before and not lingers(world)
    assert world.run("search", "cache", word).out == hits


def test_drop_erases_before_it_returns(world):
    world.add_stream("other", "porter")
    world.qilbee.partition(agent_id="porter").create()
    mirrored(world)
    world.run("drop", "cache", "--yes")
    assert not lingers(world)


def kept_by_a_reconcile(world):
    loaded(world)
    backup = world.qilbee.backup()
    mirrored(world)
    world.restore(backup)
    reconcile(world)


def test_prune_erases_before_it_returns(world):
    kept_by_a_reconcile(world)
    following(world)
    assert lingers(world)
    world.run("history", "cache", "--prune", "--yes")
    assert not lingers(world)


@pytest.mark.parametrize("statement", ["DELETE FROM witness_displaced", "UPDATE witness_displaced SET record = NULL"])
def test_the_end_of_a_kept_row_calls_for_an_erasure(world, statement):
    kept_by_a_reconcile(world)
    with opened(world) as database:
        for _ in range(2):  # The second finds nothing to do.
            database.erase()
        assert not database.unerased_text()
        with database.write() as sql:
            assert sql.run(statement)
        assert database.unerased_text()
        database.erase()
        assert not lingers(world)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(erasure, "READER_WAIT_MILLIS", 1)


def test_an_erasure_does_not_begin_behind_a_reader(world, impatient):
    deleted(world)
    with opened(world) as database:
        with held_reader(world):
            with pytest.raises(Retryable, match="read transaction"):
                database.erase()
            assert database.sizes()["wal"] < 40_000
        assert database.unerased_text().obstacle == "reader"
        database.erase()
        assert not database.unerased_text() and not lingers(world)


def test_a_reader_that_arrives_during_an_erasure_costs_no_second_rebuild(world, impatient, monkeypatch):
    deleted(world)
    rebuilds, rebuild = [], erasure.rebuild
    with opened(world) as database:
        with contextlib.ExitStack() as readers:

            def watched(*arguments):
                rebuilds.append(readers.enter_context(held_reader(world)))
                rebuild(*arguments)

            monkeypatch.setattr(erasure, "rebuild", watched)
            with pytest.raises(Retryable, match="read transaction"):
                database.erase()
        assert database.unerased_text() and lingers(world)
        database.erase()
        assert len(rebuilds) == 1 and not database.unerased_text() and not lingers(world)


def test_the_command_erases_beside_a_worker_which_then_carries_on(world):
    record = mirrored(world)
    daemon = following(world)
    world.source.delete(record)
    eventually(lambda: record not in stored_ids(world))
    assert lingers(world)
    assert "Nothing that the mirror has deleted remains" in world.run("erase").out and not lingers(world)
    world.source.create()
    until_idle(world)
    assert {line["level"] for line in daemon.logs()} == {"info"}


WAIT_FOR_NO_READER = {f"{erasure.__name__}.READER_WAIT_MILLIS": 1}


def test_the_command_fails_behind_a_reader_and_drop_warns(world):
    deleted(world)
    with held_reader(world):
        said = world.run("erase", code=1, constants=WAIT_FOR_NO_READER).err
        assert "read transaction" in said and "`consumer erase" in said
        assert "still in the mirror's files" in world.run("drop", "cache", "--yes", constants=WAIT_FOR_NO_READER).err
    world.run("erase")
    assert not lingers(world)


@pytest.mark.postgres
def test_on_postgresql_the_command_gives_a_statement_that_does_the_work(world):
    world.source.delete(world.source.write(3, "creates")[0])
    world.once()
    query = "SELECT pg_relation_filenode('witness_records')"
    before, statement = world.rows(query), world.run("erase", code=1).err.splitlines()[-1]
    world.destination.rows(statement)
    assert world.rows(query) != before and world.mirror() == world.source.visible()


def test_an_overdue_erasure_shows_with_its_cause_until_it_is_done(world):
    def shown():
        problems = world.run("status", "--json").json()["problems"]
        return [problem["seen"] for problem in problems if problem["kind"] == "mirror"]

    deleted(world)
    age(world, 23.5)
    assert shown() == []
    age(world, 1)
    assert "No worker has begun" in shown()[0]
    world.config["destination"]["erase_hours"] = SOON
    with held_reader(world):
        daemon = world.start(constants=WAIT_FOR_NO_READER)
        eventually(lambda: world.get("/metrics") and figure(world, "consumer_erasure_overdue", cause="reader"))
        assert "read transaction" in daemon.logs("erasure_delayed")[0]["message"]
        eventually(lambda: "read transaction" in shown()[0])
        eventually(lambda: "read transaction" in world.run("doctor", "--offline").out)
    eventually(lambda: figure(world, "consumer_erasure_overdue") is None)
    assert shown() == [] and not lingers(world)


def in_the_rebuild(action):
    """Runs in the erasing process. The action comes when the tables are refilled and the index is empty."""
    index = Session.index_all_records
    Session.index_all_records = lambda session: (action(), index(session))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def pause():
    open("paused", "w").close()
    eventually(lambda: os.path.exists("go"), 90)


def assert_sound(world):
    assert world.rows("PRAGMA integrity_check") == [("ok",)]
    world.destination.rows("INSERT INTO witness_search (witness_search) VALUES ('integrity-check')")
    assert world.mirror() == world.source.visible()
    indexed = world.rows("SELECT rowid FROM witness_search ORDER BY 1")
    assert indexed == world.rows("SELECT id FROM witness_records ORDER BY 1")


def test_a_kill_inside_an_erasure_loses_nothing_and_the_next_one_finishes(world):
    deleted(world)
    world.run("erase", before=partial(in_the_rebuild, die), code=-signal.SIGKILL)
    assert (world.folder / "mirror.db-erase").stat().st_mode & 0o777 == 0o600
    assert_sound(world)
    world.run("erase")
    assert not lingers(world) and not (world.folder / "mirror.db-erase").exists()


def test_a_silent_writer_keeps_its_stream_until_an_erasure_is_over(world):
    def break_in(database, seconds_later):
        now = int((time.time() + seconds_later) * 1000)
        with database.read() as sql:
            row = streams.named(sql, "cache", now)
        return row.state, list(claim(database, [Claim(row, "daemon:rival", break_lock=True)], now))

    deleted(world)
    daemon = following(world)
    world.freeze_between_writes(daemon)
    world.rows("UPDATE witness_streams SET heartbeat_millis = heartbeat_millis - 12000")
    with opened(world) as database:
        database.erase()
        assert break_in(database, 15) == ("following", [])
        assert break_in(database, 25) == ("stopped", ["daemon:rival"])


ALLOW_A_LONG_PAUSE = {f"{erasure.__name__}.SLOWEST_BYTES_PER_SECOND": 1000}


@pytest.mark.slow
def test_a_long_erasure_makes_no_worker_look_dead(world, monkeypatch):
    deleted(world)
    world.config["ops"]["stuck_seconds"] = 5
    monkeypatch.setattr(world, "start", partial(world.start, constants=ALLOW_A_LONG_PAUSE))
    writer, standby = pair(world)
    [owner] = world.rows("SELECT owner FROM witness_streams")
    command = world.start("erase", before=partial(in_the_rebuild, pause))
    eventually((world.folder / "paused").exists)
    world.source.create()
    deadline = time.monotonic() + 33  # past the limits on a writer's silence and on a wait for the write lock
    while time.monotonic() < deadline:
        assert world.state() == ("following", None) and states(world, writer) == {"cache": "following"}
        assert [world.get("/livez", it.port)[0] for it in (writer, standby)] == [200, 200]
        time.sleep(0.5)
    (world.folder / "go").touch()
    assert command.wait().code == 0
    until_idle(world)
    assert world.rows("SELECT owner FROM witness_streams") == [owner] and not lingers(world)


@pytest.mark.parametrize("rounds", [6, pytest.param(40, marks=pytest.mark.slow)])
def test_churn_with_readers_backups_vacuums_and_kills_leaves_a_sound_mirror(world, rounds):
    """Each record's text names it, so at the end the files may hold only the texts that the source still has."""
    chance, texts = random.Random(1), {}
    world.config["destination"]["erase_hours"] = SOON
    loaded(world)
    daemon = following(world)
    for turn in range(rounds):
        for number in range(150):
            text = f"churn{turn}n{number}x " + "filler " * chance.randrange(200)
            texts[world.source.create(text)] = text
        for record in chance.sample(sorted(texts), 80):
            world.source.delete(record)
            del texts[record]
        with held_reader(world) if turn % 2 else contextlib.nullcontext():
            until_idle(world)
        with contextlib.closing(world.destination.backup()) as copy:
            assert copy.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        if turn % 3 == 0:
            world.destination.rows("VACUUM")
        elif turn % 3 == 1:
            world.start("erase", before=partial(in_the_rebuild, die)).wait()
        else:
            daemon.kill()
            daemon = world.start()
    until_idle(world)
    world.run("erase")
    assert daemon.stop().code == 0
    assert_sound(world)
    stored = b"".join(path.read_bytes() for path in world.folder.glob("mirror.db*"))
    assert set(re.findall(rb'"(churn\d+n\d+x) ', stored)) <= {text.split()[0].encode() for text in texts.values()}
