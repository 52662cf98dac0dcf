"""A write that is based on an old reading changes nothing, even if its maker still holds the lock."""

import contextlib
import copy

import pytest
from msgspec.structs import replace

from consumer.errors import Fenced
from consumer.store import cursors, open_database, streams
from consumer.store.fencing import Claim, claim
from consumer.store.streams import Report

pytestmark = pytest.mark.both


@pytest.fixture
def writer(destination):
    with contextlib.closing(open_database(destination.url, "create", destination.settings.get("schema"))) as database:
        with database.write() as sql:
            streams.register(sql, {"cache": "qilbeedb"})
            row = streams.named(sql, "cache", 0)
        yield claim(database, [Claim(row, "daemon:only")], 1)["daemon:only"]


def test_a_writer_that_missed_its_own_commit_must_read_again(writer):
    unaware = copy.copy(writer)
    writer.write(lambda transaction: transaction.update(epoch=9), None, Report(), 2)
    with pytest.raises(Fenced):
        unaware.write(lambda transaction: None, None, Report(), 3)
    unaware.reread(3)
    assert unaware.write(lambda transaction: transaction.progress.epoch, None, Report(), 3) == 9


def test_a_stale_cursor_cannot_undo_a_later_move(writer):
    with writer.database.write() as sql:
        cursors.register(sql, [cursors.Wanted("cache", "indexer", takes_records=True, from_now=True)], 1)
        read = cursors.named(sql, "cache", "indexer")
        assert cursors.save(sql, read, replace(read.state, highest=7))
        assert cursors.save(sql, read, replace(read.state, highest=3)) is None
        assert cursors.named(sql, "cache", "indexer").state.highest == 7
