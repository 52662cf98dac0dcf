"""Commands under the habits that people have: pipes, odd terminals, typed times, and words without their accents."""

import contextlib
import os
import re
import signal
import subprocess

import click
import pytest

from consumer.cli.terminal import parse_time
from consumer.store import open_database, search
from consumer.store.migrations import from_format2
from tests.commands.support import reader
from tests.effects.support import Hook
from tests.engine.support import loaded
from tests.support import eventually
from tests.support.processes import INSTALLED
from tests.support.world import STREAM

AT_3 = 1799031600000  # 2027-01-04T03:00:00Z


@pytest.mark.parametrize(
    "typed",
    [
        *("1799031600000", "2027-01-04T03:00:00Z", " 2027-01-04t03:00z\n", "2027-01-04 03:00", "20270104T030000Z"),
        *("2027-01-04T05:00:00.000+02:00", "2027-01-03 22:00:00 -0500", "2027-01-04 03:00:00+00"),
    ],
)
def test_a_time_is_read_rightly(typed):
    assert parse_time(None, None, typed) == AT_3


@pytest.mark.parametrize(
    "typed",
    [
        *("1801011512", "18010115120", "180101151200", "18010115120000", "202701040300", "1801011512.000", ""),
        *("2027-01-04+02:00", "2027-01-04-05:00", "2027-01-04T03.5", "2027-01-04T03:30.5", "04/01/2027", "2027-13-01"),
    ],
)
def test_a_time_that_could_be_misread_is_refused(typed):
    with pytest.raises(click.BadParameter, match="such as 2027"):
        parse_time(None, None, typed)


def test_tail_ends_when_its_reader_leaves_a_quiet_stream(world):
    loaded(world, 2)
    command = [INSTALLED, "tail", STREAM, "--from", "0"]
    with subprocess.Popen(command, cwd=world.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tail:
        try:
            assert tail.stdout.readline()
            tail.stdout.close()
            assert tail.wait(20) == 141 and b"Error" not in tail.stderr.read()
        finally:
            tail.kill()


@pytest.mark.both
def test_letters_with_a_stroke_are_found_by_their_plain_ones(world):
    texts = {"lodz": "Łódź", "sondag": "på søndag", "dang": "Đặng", "kirmizi": "k\u0131rm\u0131z\u0131", "aero": "Ærø"}
    ids = {query: world.source.create(text) for query, text in texts.items()}
    world.once()
    with reader(world) as mirror:
        for query, text in texts.items():
            for typed in (query, text):
                assert [hit.record.record_id for hit in mirror.search(STREAM, typed)] == [ids[query]]


@pytest.mark.parametrize(
    ("query", "decoy", "word", "stemming"),
    [
        ("cat", "concatenate", "Cat", False),
        ("lodz", "ß" * 200, "Łódź", False),
        ("die", "dinner", "dying", True),
        ("pol-358", "pol 3580", "POL-358", False),
        ("東京", "東", "東京", False),
        ("…", "...", "…!", False),
    ],
)
def test_a_snippet_shows_the_word_that_matched(world, query, decoy, word, stemming):
    world.stream["stemming"] = stemming
    world.source.create(f"{decoy} {'filler ' * 60}{word} {'filler ' * 60}")
    world.once()
    with reader(world) as mirror:
        assert word in mirror.search(STREAM, query)[0].snippet


def test_a_secret_file_that_hangs_holds_up_neither_its_webhook_nor_the_streams(world):
    hook = Hook(world)
    with contextlib.closing(hook):
        world.source.create()
        daemon = world.start()
        eventually(lambda: hook.equals(world.source))
        os.mkfifo(world.folder / "hung")  # Opening it blocks, as on a mount that has hung.
        (world.folder / "hung").replace(hook.secret_file)
        world.config["webhooks"]["indexer"]["timeout_seconds"] = 20
        world.save()
        daemon.signal(signal.SIGHUP)
        for _ in range(3):
            world.source.create()
            eventually(lambda: hook.equals(world.source))
        assert daemon.stop().code == 0


def fold_as_format_2_did():
    search.SPECIAL_LETTER = re.compile("(?!)")


@pytest.mark.both
@pytest.mark.parametrize("stemming", [False, True])
def test_the_upgrade_folds_those_letters_in_an_existing_index(world, stemming):
    world.stream["stemming"] = stemming
    ids = [world.source.create(text) for text in ("Łódź on søndags", "東京 café", "plain")]
    world.once(before=fold_as_format_2_did)
    database = open_database(world.destination.url, "write", world.destination.settings.get("schema"))
    with reader(world) as mirror, contextlib.closing(database):
        assert not mirror.search(STREAM, "lodz")
        with database.write() as sql:
            from_format2.fold_more_letters(sql)
        found = [mirror.search(STREAM, it)[0].record.record_id for it in ("lodz sondags", "東京 cafe", "plain")]
        assert found == ids


@pytest.mark.parametrize("words", [["--help"], ["status"], ["status", "--json"], ["verify", STREAM], ["runbook"]])
def test_a_command_whose_reader_has_gone_ends_quietly(world, words):
    loaded(world)
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([INSTALLED, *words], cwd=world.folder, stdout=writing, stderr=subprocess.PIPE, timeout=60)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("encoding", ["latin-1", "ascii", "cp932"])
def test_text_output_survives_the_terminals_encoding(world, encoding):
    world.source.create("Łódź 🎉 " + "tea " * 100)
    world.once()
    env = os.environ | {"PYTHONIOENCODING": encoding}
    done = subprocess.run([INSTALLED, "search", STREAM, "tea"], cwd=world.folder, env=env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"") and b"tea tea" in done.stdout


def test_key_files_that_hang_hold_up_only_their_own_streams(world):
    (mount := world.folder / "mount").mkdir()
    for name in ("ann", "bob", "eve"):
        world.add_stream(name, name, api_key_file="mount/api.key")
        world.qilbee.partition(agent_id=name).create()
    (mount / "api.key").write_text(world.qilbee.key)
    world.source.create()
    world.start()
    for name in world.config["streams"]:
        world.until_state("following", stream=name)
    os.mkfifo(mount / "hung")
    os.link(mount / "hung", mount / "pipe")
    (mount / "hung").replace(mount / "api.key")

    def being_read():
        with contextlib.suppress(OSError):
            return open(os.open(mount / "pipe", os.O_WRONLY | os.O_NONBLOCK), "wb")

    with eventually(being_read):
        polls = world.qilbee.count()
        while world.qilbee.count() < polls + 100:  # By then each stream has looked at its key again.
            world.source.create()
            world.until_in_step()
