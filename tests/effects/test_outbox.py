"""Splitting and merging messages changes nothing for a receiver."""

import contextlib
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from consumer.config import WebhookSettings
from consumer.delivery import bodies
from consumer.delivery.attempt import acknowledge, seconds_until_due
from consumer.delivery.webhook import Webhook
from consumer.model import Batch, Removal
from consumer.store import open_database, outbox, streams
from consumer.testing import memory

changes = st.dictionaries(st.sampled_from("abcdef"), st.none() | st.text(max_size=300), min_size=1)


def batch_of(change, epoch=1):
    puts = [memory(key, text) for key, text in change.items() if text is not None]
    return Batch("cache", "change", epoch, puts, [Removal(key, "deleted") for key in change if change[key] is None])


def last_words(drafts):
    said = {}
    for data in (json.loads(draft.body)["data"] for draft in drafts):
        puts = {put["record_id"]: put["payload"]["content"]["primary"] for put in data["puts"]}
        removals = dict.fromkeys(removal["record_id"] for removal in data["removals"])
        assert len(puts | removals) == len(data["puts"]) + len(data["removals"])
        said |= puts | removals
    return said


@given(st.lists(changes, min_size=1, max_size=5))
def test_messages_keep_to_the_cap_and_say_the_same_when_merged(history):
    numbers = itertools.count(2**52)
    drafts = [draft for change in history for draft in bodies.changed(batch_of(change), numbers.__next__, 0, 1024)]
    assert all(len(draft.body.encode()) <= 1024 or draft.records == 1 for draft in drafts)
    expected = {key: text for change in history for key, text in change.items()}
    assert last_words(drafts) == last_words([bodies.merged(drafts)]) == expected


def test_a_record_over_the_cap_goes_alone_whole_and_unchanged():
    batch = batch_of({"a": "small", "b": "東\0" * 2000, "c": "small"})
    drafts = list(bodies.changed(batch, itertools.count().__next__, 0, 2048))
    assert [draft.records for draft in drafts] == [1, 1, 1]
    assert batch.puts[1].json in drafts[1].body


@pytest.mark.both
def test_small_messages_merge_behind_the_one_in_flight_but_never_across_a_reconcile(destination):
    webhook = Webhook("indexer", WebhookSettings(url="https://indexer.example", secret_file="unused"))
    database = open_database(destination.url, "create", destination.settings.get("schema"))
    with contextlib.closing(database), database.write() as sql:
        streams.register(sql, {"cache": "qilbeedb"})
        for at, epoch in enumerate([1, 1, 1, 1, 2, 2]):
            webhook.apply(sql, 1, batch_of({f"r{at}": "tea"}, epoch), at)
        webhook.announce(sql, 1, "cache", "reconciled", {"epoch": 2, "full": False}, 6)
        webhook.apply(sql, 1, batch_of({"r0": None}, 2), 7)
        seen, backlog = [], outbox.backlog_of(sql, "cache", "indexer")
        assert seconds_until_due(backlog._replace(head=backlog.head._replace(due_millis=10**9)), 0) == 0
        while backlog:
            puts = json.loads(outbox.body_of(sql, backlog))["data"].get("puts")
            seen.append((backlog.messages, backlog.records, backlog.oldest_millis, puts and len(puts)))
            backlog = acknowledge(backlog, 10_000, sql)
    assert seen == [(8, 7, 0, 1), (5, 6, 1, 3), (3, 3, 4, 2), (2, 1, 6, None), (1, 1, 7, [])]
