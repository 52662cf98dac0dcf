"""The stream's version admits one writer, whatever has become of the locks."""

import contextlib

import pytest

from consumer.errors import Fenced
from consumer.store import fencing, open_database, streams
from consumer.store.streams import Report

pytestmark = pytest.mark.both


@pytest.fixture
def database(destination):
    with contextlib.closing(open_database(destination.url, "create", destination.settings.get("schema"))) as opened:
        with opened.write() as sql:
            streams.register(sql, {"cache": "qilbeedb"})
        yield opened


def stored(database):
    with database.read() as sql:
        return streams.named(sql, "cache", 0)


def claim(database, row, owner, now_millis, *, break_lock=False):
    return fencing.claim(database, [fencing.Claim(row, owner, break_lock)], now_millis).get(owner)


def test_a_replaced_writer_can_neither_write_nor_beat_nor_release(database):
    old = claim(database, stored(database), "daemon:old", 1)
    assert claim(database, stored(database), "daemon:new", 2, break_lock=True)
    before = stored(database)
    with pytest.raises(Fenced):
        old.write(lambda transaction: transaction.update(epoch=9), (), Report("following"), 3)
    with pytest.raises(Fenced):
        old.reread(3)
    with database.write() as sql:
        streams.heartbeats(sql, {(old.id, old.owner): Report("following")}, 3)
    fencing.release(database, [(old, Report())], 3)
    assert stored(database) == before


def test_a_claim_fails_if_the_writer_has_shown_a_sign_of_life_since(database):
    writer = claim(database, stored(database), "daemon:old", 1)
    seen = stored(database)
    with database.write() as sql:
        streams.heartbeats(sql, {(writer.id, writer.owner): Report("following")}, 2)
    assert claim(database, seen, "daemon:new", 3, break_lock=True) is None
    assert stored(database).owner == "daemon:old"
