"""Search is literal, ranked, and finds only what `memories` shows."""

import contextlib
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from consumer.errors import Misconfigured
from consumer.model import Record
from consumer.store import open_database
from consumer.store.records import Records
from tests.commands.support import halted, loaded, on_a_terminal, reader
from tests.support.world import STREAM

TEXTS = {
    "POL-358": "Ticket POL-358 is open",
    "don't": "We don't stock it",
    "20.04": "Ubuntu 20.04 again",
    "NOT": "It is not here",
    '"': 'She said "hello',
    "cafe": "Meet at the Café",
    "東京": "明日は東京に行きます",
    "数据库": "这个数据库很快",
    "ラーメン": "美味しいラーメンを食べた",
    "STRASSE": "Die Straße ist lang",
    "किताब": "यह किताब अच्छी है",
    "كتب": "كَتَبَ الولد",
    "after": "a\0 after a NUL",
    "%_": "Only 100%_ sure",
    "🎉": "Shipped 🎉",
}
DECOYS = ["358 and POL apart", "04 then 20", "京都の東", "don and t apart", "कातिब"]


def found(mirror, text, **filters):
    return [hit.record.record_id for hit in mirror.search(STREAM, text, **filters)]


@pytest.mark.both
def test_awkward_text_is_found_literally_and_snippets_show_it_unchanged(world):
    ids = {query: world.source.create(text) for query, text in TEXTS.items()}
    for text in DECOYS:
        world.source.create(text)
    world.once()
    with reader(world) as mirror:
        assert {query: found(mirror, query) for query in TEXTS} == {query: [key] for query, key in ids.items()}
        assert mirror.search(STREAM, "東京")[0].snippet == TEXTS["東京"]
        assert [found(mirror, text) for text in ("", "  ", "tick*", "ticket OR ubuntu", "text:open", "open 🎉")] == [
            []
        ] * 6
        with pytest.raises(Misconfigured, match="over 1,000 characters"):
            found(mirror, "x" * 1001)


@pytest.mark.both
def test_any_text_is_safe_to_search_for_and_finds_the_record_that_holds_it(world):
    world.source.create()
    world.once()
    place = world.destination
    characters = st.characters(codec="utf-8") | st.sampled_from("\"'*^:()-+\\%_?{} aZ9é\u0301ßİ東ｶ\0")

    @settings(suppress_health_check=list(HealthCheck))
    @given(st.text(characters, max_size=12), st.text(st.characters() | st.just("\udc80"), max_size=4))
    def check(text, other):
        with database.write() as sql:
            Records(sql, 1).remove(["it"])
            Records(sql, 1).add([Record("it", 1, r'"\u0000"', text=f"before {text} after")], 0, {})
        assert ("it" in found(mirror, text)) == bool(text.split())
        assert found(mirror, other, tags=[other], kind=other) == []

    database = open_database(place.url, "write", place.settings.get("schema"))
    with contextlib.closing(database), reader(world) as mirror:
        check()


@pytest.mark.both
def test_it_ranks_filters_limits_and_shows_the_match_in_a_long_text(world):
    create = world.source.create
    best = create("tea tea tea", tags=["stock", "urgent"])
    short = create("green", secondary="tea", tags=["stock"], episode_type={"Custom": "note"})
    long = create("é " * 500 + "the Téa is here " + "y " * 500)
    for _ in range(5):
        create("coffee")
    world.once()

    def search(*options):
        return world.run("search", STREAM, "tea", "--json", *options).json()

    hits = search()
    assert [hit["record_id"] for hit in hits] == [best, short, long]
    assert "the Téa is here" in hits[2]["snippet"]
    assert len(hits[2]["snippet"]) < 200
    assert search("--limit", 2) == hits[:2]
    assert search("--tag", "stock", "--tag", "urgent") == hits[:1]
    assert search("--type", "note") == hits[1:2]


@pytest.mark.both
def test_it_finds_only_what_the_view_shows(world):
    world.add_stream("other", "porter")
    world.qilbee.partition(agent_id="porter").create("alpha")
    world.source.activate()
    world.once()
    deleted = world.source.create("alpha")
    world.once()
    world.source.delete(deleted)
    world.once()
    beta = world.source.create("beta")  # on the row id that alpha had
    world.qilbee.clock = lambda: time.time() - 7200  # so the server still serves what has expired for us
    world.source.create("alpha", valid_until_millis=int(time.time() - 3600) * 1000)
    world.once()
    with reader(world) as mirror:
        assert (found(mirror, "alpha"), found(mirror, "beta")) == ([], [beta])
        assert [record.record_id for record in mirror.records(STREAM)] == list(world.mirror()) == [beta]


def test_the_command_refuses_a_halted_stream_unless_told(world):
    halted(world)
    assert "--allow-stale" in world.run("search", STREAM, "lost", code=3).err
    assert len(world.run("search", STREAM, "lost update", "--allow-stale", "--json").json()) == 3


def test_a_record_cannot_drive_the_terminal(world):
    world.source.create("tea \x1b]0;owned\x07 \u202e [blink]", episode_type={"Custom": "\x1b[2J"})
    loaded(world, 1)
    _, shown = on_a_terminal(world, "search", STREAM, "owned")
    assert r"\x1b[2J  tea \x1b]0;owned\x07 \u202e [blink]" in shown


@pytest.mark.both
def test_a_record_of_two_megabytes_with_one_very_long_word_is_found(world):
    words = " ".join(f"w{number}" for number in range(220_000))
    key = world.source.create(f"opening {'x' * 300_000} {words} closing")
    world.once()
    with reader(world) as mirror:
        assert found(mirror, "opening") == found(mirror, "closing") == [key]
