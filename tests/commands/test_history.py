"""`history` keeps and hands back what a repair displaced; `drop` retires a stream."""

import contextlib
import json
import resource
import signal
from decimal import Decimal

import msgspec
import pytest

from consumer.losses import Kept
from consumer.recovery import incident
from consumer.store import kept as stored
from consumer.store import open_database, streams
from consumer.store.schema import OWNED_TABLES
from tests.commands.support import APPLY, exported, halted, loaded, on_a_terminal
from tests.support.world import STREAM


@pytest.fixture
def repaired(world):
    halted(world)
    world.run(*APPLY)
    return world


def kept(world):
    return world.rows("SELECT count(*) FROM witness_displaced WHERE listed = 1")[0][0]


def test_it_lists_each_event_with_its_evidence_and_receipt(repaired):
    found = repaired.run("history", STREAM, "--json").json()
    halt, repair = found["events"]
    assert (halt["kind"], halt["reason"]) == ("halted", "history_incompatible")
    assert (repair["evidence"], [repair["receipt"]]) == ("INC-1", repaired.source.recoveries(STREAM))
    assert found["displaced"] == {"added": 1, "changed": 3, "removed": 5}
    assert "evidence INC-1; 13 added, 3 changed, 5 removed; receipt for" in repaired.run("history", STREAM).out


@pytest.mark.both
def test_an_export_is_private_whole_exact_and_one_harmless_line_a_row(world):
    loaded(world)
    backup = world.qilbee.backup()
    data = msgspec.Raw(b'{\n"n": 0.10000000000000000001,\r\n\t"big": 18446744073709551617}')
    lost = world.source.create("a\0b\u2028\x9b\x1b東京", data=data)
    world.once()
    text = world.mirror()[lost]
    world.restore(backup)
    world.run(*APPLY)
    world.run("history", STREAM, "--export", "lost.jsonl")
    path = world.folder / "lost.jsonl"
    [line] = path.read_text().splitlines()
    assert line.isprintable()
    assert json.loads(line, parse_float=Decimal)["record"] == json.loads(text, parse_float=Decimal)
    assert path.stat().st_mode & 0o777 == 0o600
    assert world.run("history", STREAM, "--export", "-").out == path.read_text()


def tiny_files():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))


def test_an_export_that_fails_leaves_no_file_spoils_none_and_prunes_nothing(repaired):
    (repaired.folder / "taken").write_text("mine")
    (repaired.folder / "link").symlink_to("nowhere")
    repaired.rows("UPDATE witness_displaced SET record = ?", [json.dumps("x" * 5000)])
    for target in ("taken", "link", "no/folder", "taken/below", ".", "", "-"):
        repaired.run("history", STREAM, "--export", target, "--prune", code=2)
    full = repaired.run("history", STREAM, "--export", "lost.jsonl", "--prune", code=2, before=tiny_files)
    assert "Cannot write lost.jsonl: File too large" in full.err
    assert (repaired.folder / "taken").read_text() == "mine"
    assert [path for name in ("lost*", "*.partial", "nowhere") for path in repaired.folder.glob(name)] == []
    assert kept(repaired) == 9


@pytest.mark.both
def test_export_and_prune_work_together_for_a_stream_that_has_left_the_config(repaired):
    repaired.config["streams"].clear()
    done = repaired.run("history", STREAM, "--export", "lost.jsonl", "--prune", "--json").json()
    assert (done["exported"], done["pruned"], kept(repaired), len(done["events"])) == (9, 9, 0, 2)


@pytest.mark.both
def test_a_prune_spares_rows_that_are_kept_after_the_export(repaired):
    place = repaired.destination
    with contextlib.closing(open_database(place.url, "write", place.settings.get("schema"))) as database:
        with database.write() as sql:
            ids, _ = incident.prunable(sql, streams.named(sql, STREAM, 0), None, None)
            stored.keep(sql, 1, 3, 0, [Kept("later", "added", "unknown")])
        assert incident.prune(database, 1, ids) == 9
    assert [row["record_id"] for row in exported(repaired)] == ["later"]


def test_prune_asks_on_a_terminal(repaired):
    code, shown = on_a_terminal(repaired, "history", STREAM, "--prune", typed="n\n")
    assert (code, kept(repaired)) == (1, 9)
    assert "delete 9 kept rows" in shown
    assert (on_a_terminal(repaired, "history", STREAM, "--prune", typed="y\n")[0], kept(repaired)) == (0, 0)


@pytest.mark.both
def test_a_displaced_row_is_purged_when_the_feed_deletes_its_record(repaired):
    changed = next(row["record_id"] for row in exported(repaired) if row["action"] == "changed")
    repaired.source.delete(changed)
    repaired.once()
    left = [row["record_id"] for row in exported(repaired, "later.jsonl")]
    assert (len(left), changed in left) == (8, False)


def test_drop_says_what_it_would_delete_and_needs_confirming(repaired):
    listed = "42 records, 9 displaced rows, 2 history entries, 0 undelivered messages"
    assert listed in repaired.run("drop", STREAM, code=2).err
    code, shown = on_a_terminal(repaired, "drop", STREAM, typed="\n")
    assert (code, listed in shown, len(repaired.mirror())) == (1, True, 42)
    code, shown = on_a_terminal(repaired, "drop", STREAM, typed="y\n")
    assert (code, f"remove [streams.{STREAM}]" in shown, repaired.state()) == (0, True, None)
    assert "halts it or loads it anew" in " ".join(shown.split())


@pytest.mark.both
def test_drop_deletes_one_stream_whole_beside_a_daemon_with_no_key_or_config_for_it(repaired):
    other = repaired.qilbee.partition(agent_id="porter")
    repaired.add_stream("other", "porter")
    other.create("Tea")
    daemon = repaired.start()
    repaired.until_state("following")
    del repaired.config["streams"][STREAM]
    assert repaired.run("drop", STREAM, "--yes", "--json").json()["deleted"]["records"] == 42
    for table in OWNED_TABLES:
        assert repaired.rows(f"SELECT 1 FROM {table} WHERE stream_id NOT IN (SELECT id FROM witness_streams)") == []
    other.create("More tea")
    repaired.until_in_step("other", other)
    assert len(repaired.run("search", "other", "tea", "--json").json()) == 2
    assert (daemon.code, repaired.state()) == (None, None)
    assert "have: other." in repaired.run("drop", STREAM, "--yes", code=2).err
