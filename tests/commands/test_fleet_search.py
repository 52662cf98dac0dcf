"""Search over many streams, with any of the terms, filters, stemming, and no index at all."""

import signal
from datetime import datetime

import pytest

from consumer import Stale
from consumer.errors import Misconfigured
from consumer.store.postgres import session as postgres_session
from tests.commands.support import halted, reader
from tests.engine.support import reconcile
from tests.support import eventually
from tests.support.world import STREAM

pytestmark = pytest.mark.both


@pytest.fixture(params=[0, 10**6], ids=["by index", "by scan"])
def either_plan(request, monkeypatch):
    monkeypatch.setattr(postgres_session, "SCANNED_RECORDS_MAX", request.param)


def texts(world, *arguments, stream=STREAM, **options):
    with reader(world) as mirror:
        return [hit.record.text for hit in mirror.search(stream, *arguments, **options)]


def test_a_glob_ranks_streams_together_and_leaves_out_private_ones(world, either_plan):
    for agent, text in (("a", "tea and much else besides that"), ("b", "tea tea tea"), ("outside", "tea")):
        world.add_stream(agent if agent == "outside" else f"shop.{agent}", agent)
        world.qilbee.partition(agent_id=agent).create(text)
    world.add_stream("shop.diary", "a")["scope"]["visibility"] = "private"
    world.qilbee.partition(agent_id="a", visibility="private").create("secret tea")
    world.add_stream("shop.new", "no-journal-yet")
    world.once(code=1)
    hits = world.run("search", "shop.*", "tea", "--json").json()
    assert [hit["stream"] for hit in hits] == ["shop.b", "shop.a"]
    assert "shop.diary" in world.run("search", "shop.*", "tea", "--private").out
    assert texts(world, "tea", stream="shop.diary") == ["secret tea"]
    assert "--private" in world.run("search", "shop.d*", "tea", code=2).err
    assert "No stream" in world.run("search", "x*", "tea", code=2).err
    with reader(world) as mirror:
        scopes = {status.name: status.scope for status in mirror.streams()}
    assert scopes["shop.diary"] == {"project_id": "shop", "agent_id": "a", "mission_id": None, "visibility": "private"}


def test_a_glob_refuses_a_halted_stream(world):
    halted(world)
    assert "cache is halted" in world.run("search", "*", "tea", code=3).err
    assert world.run("search", "*", "lost", "--allow-stale", "--json").json()


def test_a_question_finds_its_rare_word_first(world, either_plan):
    for number in range(8):
        world.source.create(f"Where is the parcel {number}")
    world.source.create("Kettle ordered")
    world.source.create("Nothing alike")
    world.once()
    question = "Where is the kettle ?"
    assert texts(world, question) == []
    found = texts(world, question, any=True)
    assert found[0] == "Kettle ordered" and len(found) == 9
    assert "Kettle ordered" in world.run("search", STREAM, question, "--any", "--limit", "1").out


def test_filters_work_with_a_text_and_without(world):
    for day, text, value in ((1, "tea one", 3), (2, "tea two", "3"), (3, "cake", 3.0), (4, "tea four", True)):
        moment = int(datetime.fromisoformat(f"2026-03-0{day}T00:00Z").timestamp() * 1000)
        world.source.create(text, event_time_millis=moment, metadata={'a.b "c': value, "deep": {"n": 1}, "nul": "\0"})
    world.source.create("tea bare", event_time_millis=0)
    world.once()
    key = 'a.b "c'
    assert texts(world, where={key: "3"}) == ["cake", "tea two", "tea one"]
    assert texts(world, where={key: True}) == ["tea four"]
    assert [texts(world, where=it) for it in ({key: 1}, {"n": 1}, {"deep": '{"n":1}'}, {"none": None})] == [[]] * 4
    assert texts(world, "tea", since=datetime(2026, 3, 2), until=datetime(2026, 3, 4)) == ["tea two"]
    found = world.run("search", STREAM, "--since", "2026-03-02", "--where", f"{key}=3", "--json").json()
    assert [hit["snippet"] for hit in found] == ["cake", "tea two"]
    for mistake in (["--since", "03/02/2026"], ["--where", "key"], ["--where", "a=1", "--where", "a=2"], []):
        world.run("search", STREAM, *mistake, code=2)


def test_repeated_terms_count_once_and_too_many_words_are_refused(world):
    world.source.create("a b")
    world.once()
    assert texts(world, "a A " * 250) == ["a b"]
    for text in ("-".join("a" * 33), " ".join(f"w{number}" for number in range(33))):
        with pytest.raises(Misconfigured, match="over 32 words"):
            texts(world, text, any=True)


def test_the_index_follows_the_settings_with_no_reload_and_survives_a_writer_that_has_others(world):
    world.stream["search"] = False
    doomed, changed = world.source.create("Old zebras"), world.source.create("Café")
    world.source.write(1100, "creates", words=2)
    daemon = world.start()
    world.until_in_step()
    assert "search = true" in world.run("search", STREAM, "zebras", code=1).err
    eventually(lambda: daemon.logs("verified"))
    listed = world.qilbee.count("/query")
    world.stream.update(search=True, stemming=True)
    world.save()
    daemon.signal(signal.SIGHUP)
    eventually(lambda: world.progress()["indexing"] == "stems" and world.progress()["reindexed"] is None)
    assert texts(world, "zebra") == ["Old zebras"] and world.qilbee.count("/query") == listed
    daemon.stop()
    del world.stream["search"], world.stream["stemming"]
    world.source.delete(doomed)
    world.source.update(changed, "The zebras boiled")
    reconcile(world)
    assert texts(world, "boiling zebra") == ["The zebras boiled"] and not texts(world, "old zebra")
    world.once()
    assert (texts(world, "boiling"), texts(world, "zebras boiled")) == ([], ["The zebras boiled"])
    world.stream["search"] = False
    world.once()
    with pytest.raises(Stale, match="no search index"):
        texts(world, "zebras")
    if world.destination.kind == "sqlite":
        assert not world.rows("SELECT rowid FROM witness_search WHERE words MATCH 'zebr*'")


def test_a_glob_of_streams_with_no_index_says_what_builds_one(world):
    world.stream["search"] = False
    world.source.create("Old zebras")
    world.once()
    world.stream["search"] = True
    error = " ".join(world.run("search", "*", "zebras", code=2).err.split())
    assert "A worker with search = true builds it" in error and "search = false" not in error
