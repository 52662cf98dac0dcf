"""Deleted text leaves SQLite's files by itself."""

import contextlib
import random
import re
import sqlite3

import pytest

from consumer.store import open_database
from consumer.store.sqlite import erasure, search_merge
from consumer.store.sqlite.session import Session
from tests.engine.support import Gate, following, halts, loaded, reconcile, stored_ids
from tests.support import eventually, free_port

# The index stores a word without the letters that it shares with the one before, so we look for its end.
SECRET, TRACE = "jane roe tested qzanzibarpositive", b"zibarpositive"


def lingers(world, text=TRACE):
    return any(text in path.read_bytes() for path in world.folder.glob("mirror.db*"))


def until_gone(world, text=TRACE):
    eventually(lambda: not lingers(world, text), 20, every=0.1)


def mirrored(world):
    record = world.source.create(SECRET)
    loaded(world)
    world.rows("UPDATE witness_erasure SET erase_at_millis = NULL")  # so that the test need not wait
    assert lingers(world)
    return record


@contextlib.contextmanager
def held_reader(world):
    """`lingers` closes the file, which drops this process's locks on it, so look only afterwards."""
    with contextlib.closing(sqlite3.connect(world.destination.path)) as reader:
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
    delete(world)
    until_gone(world)
    assert not lingers(world, b"jane roe")


def test_no_old_copy_of_a_row_stays_in_a_page_that_was_rearranged(world):
    chance = random.Random(1)
    loaded(world)
    with contextlib.closing(open_database(str(world.destination.path), "write")) as database:
        with database.write() as sql:
            for number in range(3000):
                text = f"<{number}>" + "x" * chance.randrange(50, 1500)
                sql.run("INSERT INTO witness_displaced (id, record) VALUES (?, ?)", [chance.getrandbits(40), text])
            sql.run("DELETE FROM witness_displaced WHERE id % 3 > 0")
            kept = {text.partition("x")[0].encode() for (text,) in sql.rows("SELECT record FROM witness_displaced")}
        assert list(database.erase(now=True))[-1]
    assert set(re.findall(rb"<\d+>(?=xxx)", world.destination.path.read_bytes())) == kept
    assert world.rows("PRAGMA integrity_check") == [("ok",)]


def test_replaced_text_goes_while_writes_never_pause(world):
    record = mirrored(world)
    following(world)
    world.source.update(record, "negative")
    eventually(lambda: world.source.write(5) and not lingers(world), 20, every=0.05)


@pytest.mark.slow
def test_the_duty_outlasts_a_kill_and_is_done_while_every_stream_is_halted(world):
    record, backup = mirrored(world), world.qilbee.backup()
    daemon = following(world)
    with held_reader(world):
        world.source.delete(record)
        eventually(lambda: record not in stored_ids(world))
        world.restore(backup)
        world.until_state("halted", "history_incompatible")
        daemon.kill()
        keeper = sqlite3.connect(f"file:{world.destination.path}?mode=ro", uri=True)  # or the close would clear the WAL
        keeper.execute("SELECT 1 FROM witness_erasure").fetchall()
    keeper.close()
    assert lingers(world)
    world.start()
    until_gone(world)


def test_a_clean_stop_leaves_nothing(world):
    record = mirrored(world)
    daemon = following(world)
    world.source.delete(record)
    eventually(lambda: record not in stored_ids(world))
    assert daemon.stop().code == 0 and not lingers(world)


def make_large(world, due_in, erased_ago=3600):
    world.rows("UPDATE witness_streams SET progress = json_set(progress, '$.records', 200000)")
    world.rows("UPDATE witness_erasure SET erase_at_millis = (strftime('%s') + ?) * 1000", [due_in])
    world.rows("UPDATE witness_erasure SET erased_at_millis = (strftime('%s') - ?) * 1000", [erased_ago])


def test_run_once_on_a_large_mirror_erases_when_that_is_due(world):
    record = mirrored(world)
    make_large(world, due_in=600)
    world.source.delete(record)
    world.once()
    assert lingers(world)
    make_large(world, due_in=-1, erased_ago=5)  # the last round was quick, since the mirror was small then
    world.once()
    assert lingers(world)
    make_large(world, due_in=-1)
    world.once()
    assert not lingers(world)


def test_drop_erases_before_it_returns(world):
    world.add_stream("other", "porter")
    world.qilbee.partition(agent_id="porter").create()
    mirrored(world)
    make_large(world, due_in=600)
    world.run("drop", "cache", "--yes")
    assert not lingers(world)


def test_prune_erases_before_it_returns(world):
    loaded(world)
    backup = world.qilbee.backup()
    mirrored(world)
    world.restore(backup)
    halts(world, "history_incompatible")
    reconcile(world)
    make_large(world, due_in=600)
    following(world)
    assert lingers(world)
    world.run("history", "cache", "--prune")
    assert not lingers(world)


@pytest.mark.parametrize("statement", ["DELETE FROM witness_displaced", "UPDATE witness_displaced SET record = NULL"])
def test_the_end_of_a_kept_row_is_owed_an_erasure(world, statement):
    loaded(world)
    backup = world.qilbee.backup()
    mirrored(world)
    world.restore(backup)
    reconcile(world)
    with contextlib.closing(open_database(str(world.destination.path), "write")) as database:
        list(database.erase(now=True))
        with database.write() as sql:
            assert sql.run(statement)
        assert list(database.erase(now=True))[-1:] == [True]
        assert not lingers(world)


def test_a_reader_that_holds_the_text_keeps_the_duty_open(world):
    record = mirrored(world)
    with contextlib.closing(open_database(str(world.destination.path), "write")) as database:
        with held_reader(world):
            world.source.delete(record)
            world.once()
            assert list(database.erase(now=True)) == [False]
        assert list(database.erase(now=True)) == [True]
    assert not lingers(world)


def test_text_deleted_during_a_round_gets_a_round_of_its_own(world, monkeypatch):
    monkeypatch.setattr(erasure, "PAGES_PER_STEP", 8)
    mirrored(world)
    with contextlib.closing(open_database(str(world.destination.path), "write")) as database:
        world.rows(erasure.NOTE_DUTY)
        steps = database.erase(now=True)
        assert next(steps) is False
        world.rows(erasure.NOTE_DUTY)
        assert list(steps)[-1] is True
        assert list(database.erase(now=True))[-1:] == [True]
        assert list(database.erase(now=True)) == []


def test_the_index_stays_sound_and_clean_through_more_merges_than_optimize_survives(monkeypatch):
    monkeypatch.setattr(search_merge, "PAGES_PER_STEP", 1)
    sql, chance, held = Session(sqlite3.connect(":memory:", isolation_level=None)), random.Random(1), {}
    sql.run("CREATE VIRTUAL TABLE words USING fts5(text, content='')")
    sql.run("CREATE VIRTUAL TABLE terms USING fts5vocab(words, row)")
    search_merge.command(sql, "words", "pgsz", 64)
    for turn in range(1, 1101):
        for key in range(turn * 10, turn * 10 + chance.randrange(6)):
            held[key] = chance.randbytes(12).hex()
            sql.run("INSERT INTO words (rowid, text) VALUES (?, ?)", [key, held[key]])
        gone = {key: held.pop(key) for key in chance.sample(list(held), len(held) // chance.choice([1, 4, 9, 9]))}
        for key, word in gone.items():
            sql.run("INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)", [key, word])
        more = search_merge.begin(sql, "words")
        while more:
            more = search_merge.step(sql, "words", 1)
        stored = b"".join(block for (block,) in sql.rows("SELECT block FROM words_data"))
        assert not any(word[8:].encode() in stored for word in gone.values())
        assert {term for (term,) in sql.rows("SELECT term FROM terms")} == set(held.values())
    sql.run("INSERT INTO words (words) VALUES ('integrity-check')")
    assert len(search_merge.structure(sql, "words")[1]) <= search_merge.LEVELS_MAX + 2
