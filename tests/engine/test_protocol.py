"""The rules of following: what is asked in which order, what is trusted, and what is dropped."""

import json

import pytest

from consumer.sources.qilbeedb.positions import LATE_SECONDS
from tests.engine.support import (
    Gate,
    Traffic,
    following,
    halts,
    in_millis,
    loaded,
    stored_ids,
    until_idle,
    until_polled,
)
from tests.support import eventually


def tip_in(diagnose):
    return diagnose.answer["diagnostics"]["high_watermark"]


def test_the_order_is_identity_diagnose_page_reads_diagnose_commit(world):
    loaded(world)
    horizon = world.source.cursor()
    world.source.write(3, "creates")
    traffic = Traffic(world)
    world.once()
    assert traffic.routes()[:5] == ["identity", "diagnose", "changes", "batch", "diagnose"]
    _, first, page, _, second, *_ = traffic
    assert first.request["witness"] == page.request["query"]["after"] == horizon
    assert page.request["query"]["through"] == second.request["witness"] == tip_in(first)
    assert traffic.to("checkpoints")[-1].request["command"]["cursor"] == world.source.cursor()


def test_a_diagnose_follows_each_pages_reads(world):
    loaded(world)
    world.stream["page_size"] = 10
    ids = world.source.write(200, "creates")
    traffic = Traffic(world)
    world.once()
    assert len(traffic.to("changes")) == 20
    for page in range(20):
        own = set(ids[page * 10 : page * 10 + 10])
        read_at = max(i for i, it in enumerate(traffic) if it.route == "batch" and own & {*it.request["record_ids"]})
        committed_at = next(
            i
            for i, it in enumerate(traffic)
            if it.route == "checkpoints" and it.request["command"]["cursor"]["sequence"] > 5 + page * 10
        )
        assert "diagnose" in traffic.routes()[read_at:committed_at]


def test_nothing_is_applied_before_its_diagnose_answers(world):
    loaded(world)
    world.source.create()
    gate, traffic = Gate(), Traffic(world)
    world.faults.add("/diagnose", skip=1, before=gate)
    daemon = world.start("run", "--once")
    gate.until_reached()
    assert len(traffic.to("batch")) == 1
    daemon.kill()
    gate.open()
    assert (len(world.mirror()), world.witness(), world.checkpoint()) == (5, (5, 5), 5)


def test_idle_polls_are_diagnoses_and_commit_nothing(world):
    loaded(world)
    daemon = following(world)
    traffic, said = Traffic(world), daemon.err
    until_polled(world, 10)
    assert set(traffic.routes()) == {"diagnose"}
    assert all(poll.request["witness"] == world.source.cursor() for poll in traffic)
    assert daemon.err == said


def test_the_witness_covers_a_read_that_is_newer_than_its_page(world):
    """The restore leaves `applied` valid, so only the horizon can show the loss."""
    record, *_ = loaded(world)
    world.source.update(record, "kept")
    backup = world.qilbee.backup()
    world.faults.add("/batch", before=lambda: world.source.update(record, "lost"))
    held = world.faults.add("/changes", skip=1, delay=60)
    daemon = world.start()
    eventually(lambda: held.fired and "lost" in world.mirror()[record])
    daemon.kill()
    assert world.witness() == (6, 7)
    world.faults.clear()
    world.restore(backup)
    halts(world, "history_incompatible")


def swap_two(answer):
    changes = answer["page"]["changes"]
    changes[0], changes[1] = changes[1], changes[0]


@pytest.mark.parametrize(
    "spoil",
    [
        swap_two,
        lambda answer: answer["scope"].update(project_id="other"),
        lambda answer: answer["page"]["changes"].__delitem__(2),
        lambda answer: answer["page"]["changes"][2]["cursor"].update(generation="another"),
        lambda answer: answer["page"]["high_watermark"].update(sequence=99),
        lambda answer: answer["page"]["next_cursor"].update(sequence=99),
    ],
    ids=["order", "scope", "gap", "history", "fence", "next_cursor"],
)
def test_a_page_is_checked_whole_before_any_of_it_is_read(world, spoil):
    loaded(world)
    world.source.write(4, "creates")
    world.faults.add("/changes", rewrite=spoil)
    traffic = Traffic(world)
    halts(world, "protocol_violation")
    assert not traffic.to("batch")


def read_then_lose(world, restore):
    """The next batch read shows an update, which `restore` takes away before the read's diagnose."""
    record, *_ = loaded(world)
    world.source.update(record, "kept")
    backup = world.qilbee.backup()
    world.faults.add("/batch", before=lambda: world.source.update(record, "lost"), after=lambda: restore(backup))


def test_an_error_drops_what_was_fetched(world):
    def restore(backup):
        world.qilbee.restore(backup)
        world.faults.add("/diagnose", status=502)

    read_then_lose(world, restore)
    world.once()
    assert world.mirror() == world.source.visible()


def test_a_diagnose_on_a_reopened_connection_discards_its_reads(world):
    read_then_lose(world, world.qilbee.restore)
    world.faults.add("/diagnose", headers={"Connection": "close"})
    assert "on a new connection" in world.once().logs("discarded")[0]["message"]
    assert world.mirror() == world.source.visible()


def test_a_diagnose_that_comes_seconds_late_discards_its_reads(world):
    read_then_lose(world, world.qilbee.restore)
    world.faults.add("/diagnose", skip=1, delay=LATE_SECONDS + 0.1)
    assert "seconds after its reads" in world.once().logs("discarded")[0]["message"]
    assert world.mirror() == world.source.visible()


def test_a_peer_that_closes_every_connection_still_makes_progress(world):
    world.server.keep_alive = False
    world.stream["page_size"] = 20
    for _ in range(2):
        world.source.write(300, "mixed")
        assert sum("seconds after" not in line["message"] for line in world.once().logs("discarded")) <= 2
        assert world.mirror() == world.source.visible()


@pytest.mark.parametrize("route", ["/changes", "/batch"])
@pytest.mark.parametrize("written_on", [0, 9])
def test_a_restore_that_lost_only_what_was_never_applied_is_no_halt(world, route, written_on):
    record, *_ = loaded(world)
    backup = world.qilbee.backup()
    world.source.update(record, "lost")
    world.source.write(3, "creates")
    world.faults.add(route, before=lambda: (world.qilbee.restore(backup), world.source.write(written_on, "creates")))
    world.once()
    assert world.mirror() == world.source.visible()
    assert world.checkpoint() == world.source.tip == 5 + written_on


def test_a_feed_that_keeps_refusing_what_diagnose_accepts_halts_after_a_few_tries(world):
    loaded(world)
    world.source.create()
    refusal = world.faults.add("/changes", code="journal_history_conflict", times=None)
    halts(world, "protocol_violation")
    assert 2 < refusal.fired < 10


def test_a_daemon_halts_too_on_a_feed_that_keeps_refusing(world):
    loaded(world)
    following(world)
    world.faults.add("/changes", code="journal_history_conflict", times=None)
    world.source.create()
    world.until_state("halted", "protocol_violation")


@pytest.mark.parametrize(("times", "code"), [(1, 0), (None, 3)])
def test_a_read_older_than_its_event_is_never_applied(world, times, code):
    record, *_ = loaded(world)
    old = json.loads(world.mirror()[record])
    old["payload"]["content"]["primary"] = "stale"
    world.source.update(record, "new")
    world.faults.add("/batch", rewrite=lambda answer: answer["batch"]["entries"][0].update(record=old), times=times)
    world.once(code=code)
    assert "stale" not in world.mirror()[record]
    assert world.state() == (("halted", "protocol_violation") if code else ("stopped", None))


def test_a_row_never_goes_back_while_its_older_events_are_replayed(world):
    record, *_ = loaded(world)
    world.stream["page_size"] = 3
    world.rows("CREATE TABLE revisions (revision INTEGER)")
    world.rows(
        "CREATE TRIGGER seen AFTER INSERT ON witness_records BEGIN INSERT INTO revisions VALUES (new.revision); END"
    )
    for number in range(60):
        world.source.update(record, f"revision {number}")
    world.faults.add("/batch", after=lambda: world.source.update(record, "newer still"), times=3)
    traffic = Traffic(world)
    following(world)
    written = [revision for (revision,) in world.rows("SELECT revision FROM revisions ORDER BY rowid")]
    assert written == sorted(set(written)) and written[0] == 61
    assert len(traffic.ids_read()) <= 5


def test_an_event_that_leaves_the_record_alone_or_deletes_it_needs_no_read(world):
    first, second, *_ = loaded(world)
    world.source.attach_embedding(first)
    world.source.delete(second)
    traffic = Traffic(world)
    world.once()
    assert not traffic.to("batch") and world.mirror() == world.source.visible()


def test_an_unknown_kind_of_change_means_read_again_and_take_it(world):
    redacted, purged, *_ = loaded(world)
    with world.source.unjournaled():
        world.source.delete(purged)
    world.source.emit("redacted", redacted)
    world.source.emit("purged", purged)

    def redact(answer):
        for entry in answer["batch"]["entries"]:
            if entry["record"]:
                entry["record"]["payload"]["content"]["primary"] = "[redacted]"

    world.faults.add("/batch", rewrite=redact, times=None)
    world.once()
    assert purged not in world.mirror()
    assert world.rows("SELECT revision, content FROM memories WHERE record_id = ?", [redacted]) == [(1, "[redacted]")]


def test_a_read_that_its_event_explains_is_made_once_and_any_other_twice(world):
    plain, rejected, *_ = loaded(world)
    world.source.update(plain)
    world.source.review(rejected, "rejected")
    traffic = Traffic(world)
    world.once()
    assert (traffic.ids_read().count(plain), traffic.ids_read().count(rejected)) == (1, 2)


def test_a_second_read_is_diagnosed_before_it_is_applied(world):
    record, *_ = loaded(world)
    world.source.review(record, "rejected")
    backup = world.qilbee.backup()

    def restore():
        world.qilbee.restore(backup)
        world.faults.add("/diagnose", drop="before")

    world.faults.add("/batch", skip=1, before=lambda: world.source.review(record, "approved"), after=restore)
    world.once()
    assert world.mirror() == world.source.visible() and record not in world.mirror()


@pytest.mark.both
def test_the_checkpoint_never_passes_what_is_durable(world):
    loaded(world)
    world.stream.update(page_size=10, commit_seconds=0)
    world.source.write(400, "mixed")
    leads = []
    world.faults.add("/checkpoints", after=lambda: leads.append(world.checkpoint() - world.witness()[0]), times=None)
    world.once()
    assert leads and max(leads) <= 0


@pytest.mark.parametrize("fault", [{"drop": "after"}, {"status": 500, "handled": True}, {"drop": "before"}])
def test_a_commit_with_an_uncertain_outcome_moves_the_checkpoint_once(world, fault):
    loaded(world)
    world.source.create()
    world.faults.add("/checkpoints", **fault)
    world.once()
    assert (world.checkpoint(), world.source.checkpoint("cache")["revision"]) == (6, 2)


def test_two_consumers_of_one_subject_never_share_an_idempotency_key(world):
    world.add_stream("twin", "clerk")
    traffic = Traffic(world)
    loaded(world)
    keys = [commit.request["command"]["idempotency_key"] for commit in traffic.to("checkpoints")]
    assert len(set(keys)) == len(keys) == 2 and world.checkpoint("twin") == 5


def test_our_own_commit_overtaking_a_diagnose_is_no_halt(world):
    loaded(world)
    world.stream.update(page_size=5, commit_seconds=0)
    world.source.write(100, "creates")
    world.faults.add("/diagnose", delay=0.02, times=None)
    done = world.once()
    assert not done.logs("discarded") and not done.logs("retrying")


def test_a_running_daemon_removes_an_expired_row_once_the_server_returns_null(world):
    loaded(world)
    following(world)
    brief = world.source.create("brief", valid_until_millis=in_millis(0.7))
    eventually(lambda: world.checkpoint() == 6 and brief not in stored_ids(world))
    until_idle(world)


@pytest.mark.parametrize("first_run", [True, False])
def test_once_ends_on_a_source_that_never_rests(world, first_run):
    world.source.write(200, "mixed")
    if not first_run:
        world.once()
    world.faults.add("", before=lambda: world.source.write(10, "mixed"), times=None)
    tip = world.source.tip
    world.once()
    assert tip <= world.checkpoint() == world.witness()[0] < world.source.tip
