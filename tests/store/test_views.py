"""The views refuse what the reader refuses."""

import json
import sqlite3

import psycopg
import pytest

from consumer.store.records import jsonb_safe
from tests.commands.support import blocks, halted, sections, steamcall_stream
from tests.effects.support import use_handler
from tests.engine.support import loaded

pytestmark = pytest.mark.both
REFUSALS = (sqlite3.OperationalError, psycopg.Error)
[DOCUMENTED] = blocks(sections("reading.md")["Plain SQL"], "sql")
RELEASED = DOCUMENTED.replace("unchecked_", "")  # as the first release's manual gave it


@pytest.fixture
def one_halted(world):
    """`cache` is halted, and `other` has three sound records."""
    world.add_stream("other", "porter")
    world.qilbee.partition(agent_id="porter").write(3, "creates")
    halted(world)
    return world


def first_line(world, query):
    with pytest.raises(REFUSALS) as raised:
        world.rows(query)
    return str(raised.value).splitlines()[0]


def test_only_a_query_that_reaches_a_halted_stream_fails(one_halted):
    world = one_halted
    for query in ("count(*) FROM memories", "content FROM memories WHERE stream = 'cache' LIMIT 1"):
        said = first_line(world, f"SELECT {query}")
        assert "cache" in said and "history_incompatible" in said and "`consumer status`" in said
    for _ in ("without statistics", "with them"):
        for condition in ("= 'other'", "IN ('other', 'x')", "LIKE 'oth%'", "<> 'cache'"):
            for rest in ("", "AND record_id > '' ORDER BY record_id LIMIT 9"):
                assert len(world.rows(f"SELECT content FROM memories WHERE stream {condition} {rest}")) == 3
        assert world.rows(RELEASED, [0]) == []
        assert len(world.rows(RELEASED.replace("'cache'", "'other'"), [0])) == 3
        world.rows("ANALYZE")
    states = "SELECT DISTINCT stream, stream_state FROM unchecked_memories ORDER BY 1"
    assert world.rows(states) == [("cache", "halted"), ("other", "stopped")]


def test_a_query_that_matches_no_row_of_a_halted_stream_fails_too(one_halted):
    world = one_halted
    for _ in ("without statistics", "with them"):
        for condition in ("record_id = 'none'", "record_id IN (SELECT 'none')", "content = 'none'", "revision > 99"):
            assert "cache is halted" in first_line(world, f"SELECT * FROM memories WHERE {condition}")
            query = f"SELECT count(*) FROM memories WHERE stream = ? AND {condition}"
            assert "cache is halted" in first_line(world, query.replace("?", "'cache'"))
            assert world.rows(query, ["other"]) == [(0,)]
            assert world.rows(f"{DOCUMENTED} AND {condition}", [0]) == []
        world.rows("ANALYZE")
    assert world.rows("SELECT * FROM refreshes") == []


def test_a_mirror_that_was_lost_does_not_pass_for_an_empty_one(world):
    loaded(world, 1)
    world.destination.lose()
    world.once(code=3)
    assert "witness_missing" in first_line(world, "SELECT * FROM memories WHERE stream = 'cache'")


def test_the_released_query_holds_whatever_the_planner_believes(world):
    world.source.activate()
    backup = world.qilbee.backup()
    loaded(world, 1)
    world.restore(backup)
    world.once(code=3)
    for table in ("witness_streams", "witness_records"):
        world.rows(f"ANALYZE {table}")
        assert world.rows(RELEASED, [0]) == []


def test_a_handler_may_read_every_stream(one_halted):
    world = one_halted
    use_handler(world, 'assert db.execute("SELECT count(*) FROM memories").fetchone()[0] > 30')
    world.config["streams"]["other"]["handler"] = world.stream.pop("handler")
    world.qilbee.partition(agent_id="porter").create()
    assert not world.once(code=3).logs("handler_failed") and len(world.mirror("other")) == 4
    assert "cache" in first_line(world, "SELECT count(*) FROM memories")


def test_a_blocked_stream_is_refused_in_refreshes_too(world):
    with steamcall_stream(world):
        world.once()
        world.use_key("unknown")
        world.once(code=4)
    assert "cache is blocked (unauthorized)" in first_line(world, "SELECT * FROM refreshes")
    assert world.rows("SELECT DISTINCT stream_state FROM unchecked_refreshes") == [("blocked",)]


def test_memories_show_their_scope_and_metadata_that_jsonb_accepts(world):
    world.stream["scope"] |= {"visibility": "private", "mission_id": "audit"}
    source = world.qilbee.partition(visibility="private", mission_id="audit")
    source.create('He said "tea"\n東', metadata={"note": "a\0b \\u0000", "n": 1})
    source.create("a\0b")
    world.once()
    metadata = "metadata" if world.destination.kind == "sqlite" else "metadata::jsonb::text"
    rows = world.rows(f"SELECT content, {metadata}, project_id, agent_id, mission_id, visibility FROM memories")
    assert {row[0]: json.loads(row[1]) for row in rows} == {
        'He said "tea"\n東': {"note": "a\ufffdb \\u0000", "n": 1},
        "a\ufffdb": {},
    }
    assert {row[2:] for row in rows} == {("shop", "clerk", "audit", "private")}


def test_odd_metadata_is_made_safe(destination):
    odd = [r'{"\ud800": "\ud83d\ude00 \udc00"}', '{"n": 1e999999, "id": "1e99999"}', "[" * 30_000 + "]" * 30_000]
    safe = [jsonb_safe(text) for text in odd]
    assert [json.loads(text) for text in safe] == [{"\ufffd": "😀 \ufffd"}, {"n": None, "id": "1e99999"}, None]
    if destination.kind == "postgres":
        assert all(destination.rows("SELECT ?::jsonb::text", [text]) for text in safe)


def test_changes_lists_each_records_latest_entry_in_order(world):
    ids = loaded(world, 3)
    for change, record_id in ((world.source.delete, ids[0]), (world.source.update, ids[1])):
        change(record_id)
        world.once()
    assert world.rows("SELECT record_id, action, reason FROM changes WHERE stream = 'cache' ORDER BY position") == [
        (ids[2], "put", None),
        (ids[0], "removal", "deleted"),
        (ids[1], "put", None),
    ]


def test_changes_is_refused_whatever_the_filter_and_only_for_the_halted_stream(one_halted):
    world = one_halted
    for _ in ("without statistics", "with them"):
        for rest in ("LIMIT 1", "AND action = 'removal'", "AND position < 0", "AND position > 0 ORDER BY position"):
            assert "cache is halted" in first_line(world, f"SELECT * FROM changes WHERE stream = 'cache' {rest}")
            world.destination.rows(f"SELECT * FROM changes WHERE stream = 'other' {rest}")
        world.rows("ANALYZE")


def test_the_documented_forms_of_a_join_and_of_an_or_pass_over_a_halted_stream(one_halted):
    world = one_halted
    world.rows("CREATE TABLE wanted AS SELECT 'other' AS name UNION SELECT 'none'")
    join = "memories m JOIN wanted w ON m.stream = w.name WHERE"
    forms = [
        f"{join} m.stream IN ('other', 'none')",
        "memories WHERE stream IN ('other', 'none') AND (stream = 'other' AND revision = 1 OR content = 'tea')",
        *[f"{join} m.stream = ANY(ARRAY(SELECT name FROM wanted))"] * (world.destination.kind == "postgres"),
    ]
    for _ in ("without statistics", "with them"):
        assert [world.destination.rows(f"SELECT count(*) FROM {form}") for form in forms] == [[(3,)]] * len(forms)
        world.rows("ANALYZE")
